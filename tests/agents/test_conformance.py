"""pydantic-ai's own suite for durable engines, on real passes and a real Redis."""

import asyncio

import pytest
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.durable_exec.conformance import DurableEngineSuite, EngineRun

from redraft import Job
from redraft.agents.running import Durability


class AddedByRunAgent(AbstractCapability):
    """The suite builds each agent with the engine's capability. A user builds one without."""

    engine_spec = Durability.engine_spec


class Engine:
    """A recovery is a new session that starts with the checkpoints of an earlier one."""

    name = "redraft"

    def __init__(self, harness):
        self.harness, self.runs = harness, {}

    def durability(self):
        return AddedByRunAgent()

    async def run(self, agent, prompt):
        return await asyncio.to_thread(self._run, agent, prompt, {})

    async def recover(self, run, *, after=None):
        agent, prompt, journal = self.runs[run.id]
        kept = {key: journal[key] for key in run.units[:after]}
        return await asyncio.to_thread(self._run, agent, prompt, kept)

    def _run(self, agent, prompt, journal):
        run = EngineRun("", "")

        async def agentic(prompt: str, ctx) -> str:
            try:
                run.output = (await ctx.run_agent(agent, prompt)).output
            except Exception as error:
                run.output = error
            entries = ctx._session.checkpoints._entries
            run.units = [*journal, *(key for key in entries if key not in journal)]
            self.runs[ctx.session_id] = agent, prompt, dict(entries)
            return "over"

        harness = self.harness
        harness.include(job := Job(agentic))
        run.id = harness.client.submit(job, prompt).id
        if journal:
            harness.db.hset(f"{harness.prefix}journal:{run.id}", mapping=journal)
        harness.drain()
        return run


class TestRedraft(DurableEngineSuite):
    @pytest.fixture
    def anyio_backend(self):
        return "asyncio"

    @pytest.fixture
    def engine(self, harness):
        return Engine(harness)
