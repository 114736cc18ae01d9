"""Plain Celery on its threads pool: GET the session, SET it, and `apply_async` the next attempt."""

import json
import time
import uuid

import redis
from celery import Celery

from benchmarks import workload

app = Celery(broker=workload.URL, backend=workload.URL)
app.conf.update(worker_send_task_events=True, broker_pool_limit=100)
db = redis.Redis(
    connection_pool=redis.BlockingConnectionPool.from_url(workload.URL, max_connections=100)
)


@app.task(name="attempt", ignore_result=True)
def attempt(id):
    session = json.loads(db.get(id))
    if session["sleep"]:
        time.sleep(session["sleep"])
    number = len(session["scores"]) + 1
    session["scores"].append(workload.score(number))
    session["draft"] = workload.draft(number)
    db.set(id, json.dumps(session))
    if session["scores"][-1] < 0.8:
        attempt.apply_async([id])
    else:
        db.incr("finished")


@app.task(name="instant")
def instant():
    return workload.draft(1)


def submit(sessions, sleep):
    goal, ids = (
        int(db.get("finished") or 0) + sessions,
        [str(uuid.uuid4()) for _ in range(sessions)],
    )
    for id in ids:
        db.set(id, json.dumps({"sleep": sleep, "scores": []}))
        attempt.apply_async([id])
    workload.poll(lambda: int(db.get("finished") or 0) == goal)
    return lambda: all(json.loads(each)["draft"] == workload.draft(3) for each in db.mget(ids))


if __name__ == "__main__":
    workload.serve(
        submit=submit,
        round_trip=lambda count: workload.round_trips(count, lambda: instant.delay().get()),
    )
