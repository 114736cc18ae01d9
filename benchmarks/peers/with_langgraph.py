"""LangGraph with its Postgres checkpointer: one node for each attempt, and a conditional edge back.

LangGraph's library has no queue, so this one process invokes all the sessions at once.
"""

import asyncio
import uuid
from typing import TypedDict

from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver
from langgraph.graph import END, START, StateGraph
from psycopg.rows import dict_row
from psycopg_pool import AsyncConnectionPool

from benchmarks import workload


class Session(TypedDict):
    sleep: float
    number: int
    draft: str
    score: float


async def attempt(state):
    if state["sleep"]:
        await asyncio.sleep(state["sleep"])
    number = state["number"] + 1
    return {"number": number, "draft": workload.draft(number), "score": workload.score(number)}


async def decide(state):
    return END if state["score"] >= 0.8 else "attempt"


async def build():
    options = {"autocommit": True, "prepare_threshold": 0, "row_factory": dict_row}
    pool = AsyncConnectionPool(workload.URL, max_size=20, kwargs=options, open=False, timeout=300)
    await pool.open()
    await (saver := AsyncPostgresSaver(pool)).setup()
    builder = (
        StateGraph(Session)
        .add_node(attempt)
        .add_edge(START, "attempt")
        .add_conditional_edges("attempt", decide)
    )
    return builder.compile(checkpointer=saver)


def submit(sessions, sleep):
    async def all_of_them():
        threads = ({"configurable": {"thread_id": str(uuid.uuid4())}} for _ in range(sessions))
        return await asyncio.gather(
            *(graph.ainvoke({"sleep": sleep, "number": 0}, thread) for thread in threads)
        )

    states = runner.run(all_of_them())
    return lambda: all(state["draft"] == workload.draft(3) for state in states)


if __name__ == "__main__":
    runner = asyncio.Runner()
    graph = runner.run(build())
    workload.serve(submit=submit)
