"""DBOS on Postgres: a queued async workflow with one step for each attempt.

DBOS is a library inside the application, so this one process both submits and works.
"""

import asyncio

import psycopg
from dbos import DBOS

from benchmarks import workload

DBOS(config={"name": "bench", "system_database_url": workload.URL, "log_level": "ERROR"})


@DBOS.step()
async def attempt(number, sleep):
    if sleep:
        await asyncio.sleep(sleep)
    return workload.draft(number), workload.score(number)


@DBOS.workflow()
async def session(sleep):
    for number in range(1, workload.ATTEMPTS + 1):
        draft, score = await attempt(number, sleep)
        if score >= 0.8:
            break
    return draft


def succeeded():
    return counting.execute(
        "select count(*) from dbos.workflow_status where status = 'SUCCESS'"
    ).fetchone()[0]


def submit(sessions, sleep):
    goal = succeeded() + sessions
    handles = [queue.enqueue(session, sleep) for _ in range(sessions)]
    workload.poll(lambda: succeeded() == goal)
    return lambda: all(handle.get_result() == workload.draft(3) for handle in handles)


if __name__ == "__main__":
    DBOS.launch()
    # Its default of one second between polls would only add to the makespan.
    queue = DBOS.register_queue("bench", polling_interval_sec=0.1)
    counting = psycopg.connect(workload.URL, autocommit=True)
    workload.serve(submit=submit)
