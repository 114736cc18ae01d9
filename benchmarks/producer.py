"""Submits the workload to redraft."""

import asyncio

from benchmarks import stand_in, workload
from redraft import AsyncClient, Client
from redraft.client.synchronous import wait_for

client, concurrent = Client(), AsyncClient()


def passed():
    return client.overview().total("finished", "passed")


def fill(sessions, sleep=0, attempts=workload.ATTEMPTS, job="bench"):
    async def all_of_them():
        ids = []
        for start in range(0, sessions, 100):
            some = (
                concurrent.submit(job, {"sleep": sleep, "attempts": attempts})
                for _ in range(min(100, sessions - start))
            )
            ids += [session.id for session in await asyncio.gather(*some)]
        return ids

    return wait_for(all_of_them())


def submit(sessions, sleep, attempts=workload.ATTEMPTS, job="bench"):
    goal = passed() + sessions
    ids = fill(sessions, sleep, attempts, job)
    workload.poll(lambda: passed() == goal)

    last_draft = stand_in.TEXT.format(attempts) if job == "bench_chat" else workload.draft(attempts)

    async def check():
        results = await asyncio.gather(*map(concurrent.get, ids))
        return all((len(each.attempts), each.output) == (attempts, last_draft) for each in results)

    return lambda: wait_for(check())


def one_by_one(sessions):
    """As a service without async code does it."""
    input = {"sleep": 0, "attempts": workload.ATTEMPTS}
    ids = [client.submit("bench", input).id for _ in range(sessions)]
    results = [client.wait(id) for id in ids]
    return lambda: all(each.output == workload.draft(workload.ATTEMPTS) for each in results)


def round_trip(count):
    return workload.round_trips(
        count, lambda: client.submit("bench", {"sleep": 0, "attempts": 1}).wait()
    )


def only_fill(*arguments):
    fill(*arguments)
    return lambda: True


if __name__ == "__main__":
    workload.serve(submit=submit, one_by_one=one_by_one, round_trip=round_trip, fill=only_fill)
