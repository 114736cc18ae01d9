"""A pass that has ended is freed at once, with no wait for the collector.

An agent's run is not, since pydantic-ai leaves cycles. A soak in system/test_chaos.py covers it.
"""

import gc
import weakref

import pytest

from redraft import Job
from redraft.engine.state import SessionState
from tests.support.basics import until
from tests.support.pictures import picture


async def plain(input, ctx):
    return "Done."


async def chat(input, ctx):
    return await ctx.chat("Hello.")


async def pictures(input, ctx):
    return await ctx.chat("What is this?", images=[picture("red")])


@pytest.fixture
def sessions(monkeypatch):
    """The states of all passes that are still in memory, with the collector off."""
    alive, build = weakref.WeakSet(), SessionState.__init__
    monkeypatch.setattr(
        SessionState, "__init__", lambda self, *args: alive.add(self) or build(self, *args)
    )
    gc.disable()
    yield alive
    gc.enable()


@pytest.mark.parametrize("generator", [plain, chat, pictures])
def test_a_pass_that_has_ended_is_freed(new_harness, model, sessions, generator):
    harness = new_harness(base_url=model.url, model="m")
    harness.include(job := Job(generator))
    submitted = [
        harness.client.submit(job, n, tenant="acme", policy={"keep_calls": True}) for n in range(6)
    ]
    harness.drain()
    assert all(session.get().passed for session in submitted)
    until(lambda: not sessions, what="the passes to be freed")
