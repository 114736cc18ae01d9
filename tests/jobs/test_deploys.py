"""A job's code changes, or fails, while its sessions are open."""

import itertools
import sqlite3

import pytest

from redraft import Job
from tests.support.scripted import failing


@pytest.fixture
def deploy(harness):
    """Pauses a session under one function, and answers all its questions under another."""
    harness.model.default = lambda request: request.messages[-1].content.upper()

    def deploy(before, after, **options):
        result = harness.run(Job(before, name="job"), None)
        harness.include(Job(after, name="job", **options))
        while result.question:
            harness.client.answer(
                result.session_id, result.question.id, result.question.text.lower()
            )
            harness.drain()
            result = harness.client.get(result.session_id)
        return result, [request.messages[-1].content for request in harness.model.requests]

    return deploy


async def first(input, ctx):
    return [await ctx.chat("body"), await ctx.ask("Tone?")]


def test_a_call_added_above_another_gets_its_own_reply_and_the_other_keeps_its(deploy):
    async def second(input, ctx):
        return [await ctx.chat("title"), await ctx.chat("body"), await ctx.ask("Tone?")]

    result, calls = deploy(first, second)
    assert (result.output, calls) == (["TITLE", "BODY", "tone?"], ["body", "title"])


def test_a_call_whose_prompt_was_edited_is_made_again(deploy):
    async def second(input, ctx):
        return [await ctx.chat("summary"), await ctx.ask("Tone?")]

    assert deploy(first, second)[0].output == ["SUMMARY", "tone?"]


def test_an_answer_goes_to_its_own_question(deploy):
    async def second(input, ctx):
        return [await ctx.ask("Length?"), await ctx.ask("Tone?")]

    result, _ = deploy(first, second)
    assert result.output == ["length?", "tone?"]
    assert [each.question for each in result.interactions] == ["Tone?", "Length?"]


def test_steps_of_one_name_keep_their_own_values_when_they_swap(deploy):
    ran = []

    def load(name):
        ran.append(name)
        return name

    async def before(input, ctx):
        return [
            await ctx.step("load", load, "a"),
            await ctx.step("load", load, "b"),
            await ctx.ask("Q"),
        ]

    async def after(input, ctx):
        return [
            await ctx.step("load", load, "b"),
            await ctx.step("load", load, "a"),
            await ctx.ask("Q"),
        ]

    assert (deploy(before, after)[0].output, ran) == (["b", "a", "q"], ["a", "b"])


@pytest.mark.parametrize("in_a_thread", [False, True])
@pytest.mark.parametrize(("version", "calls"), [(1, 1), (2, 2)])
def test_a_prompt_that_varies_is_the_same_call_until_the_code_or_the_version_changes(
    deploy, in_a_thread, version, calls
):
    clock = itertools.count()

    async def timed(input, ctx):
        return [await ctx.chat(f"at {next(clock)}"), await ctx.ask("Q")]

    def plain(input, ctx):
        return [ctx.chat(f"at {next(clock)}"), ctx.ask("Q")]

    job = plain if in_a_thread else timed
    result, made = deploy(job, job, version=version)
    assert (result.output[0], len(made), result.version) == (f"AT {calls - 1}", calls, "1")


def test_an_iterator_reaches_its_step_whole(harness):
    async def adding(input, ctx):
        return await ctx.step("add", sum, (number for number in range(4)))

    assert harness.run(Job(adding), None).output == 6


class Rejected(Exception):
    pass


@pytest.mark.parametrize(
    ("error", "times", "calls"),
    [
        (ConnectionError, 4, 1),
        (sqlite3.OperationalError, 4, 1),
        (RuntimeError, 2, 1),
        (Rejected, 4, 2),  # it may be about the reply, so the last try gets a new one
        (ValueError, 2, 3),
    ],
)
def test_an_error_costs_the_reply_only_if_it_may_be_about_it(forgiving, error, times, calls):
    save = failing(times, error)

    async def saving(input, ctx):
        return await save(await ctx.chat("Write."))

    forgiving.model.default = "text"
    result = forgiving.run(Job(saving), None)
    assert (result.status, result.usage.calls) == ("passed", calls)
