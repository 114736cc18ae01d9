"""Flower's settings, read by `redraft flower`. Any of Flower's options can go here."""

# A task's name is its job, its argument is its session, and its result is the decision.
tasks_columns = "name,args,state,result,received,runtime,worker,uuid"
max_tasks = 50_000
natural_time = True
purge_offline_workers = 300
