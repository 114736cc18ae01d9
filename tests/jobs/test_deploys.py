"""A job's code changes, or fails, while its sessions are open."""

import itertools
import sqlite3

import pytest
from pydantic import BaseModel

from redraft import Checks, Job, Policy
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
    assert (result.output[0], len(made), result.version) == (f"AT {calls - 1}", calls, str(version))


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


class Old(BaseModel):
    name: str


class New(BaseModel):
    title: str


async def by_name(product: Old) -> str:
    return f"About {product.name}."


async def by_title(product: New) -> str:
    return f"On {product.title}."


OLD, NEW = Job(by_name, name="job"), Job(by_title, name="job", version=2)


@pytest.mark.parametrize("job", [OLD, "job"])
@pytest.mark.parametrize("cure", ["rollback", "resubmit"])
def test_an_input_that_no_longer_fits_waits_for_a_worker_or_a_resubmit(harness, job, cure):
    harness.include(OLD)
    session = harness.client.submit(job, {"name": "mug"}, key="k", delay=60)
    harness._clock.offset += 1
    harness.include(NEW)
    harness.drain()
    harness.advance(30 * 86400)
    result = session.get()
    assert (result.status, result.reason, result.version) == ("waiting", "unfit_input", None)
    [trouble] = [each for each in harness.client.troubles() if "no longer fits" in each.what]
    assert "title" in trouble.detail
    assert harness.run("job", {"colour": "red"}).reason == "invalid_input"
    if cure == "rollback":
        harness.include(OLD)
    else:
        harness.client.submit("job", {"title": "mug"}, key="k")
    harness.drain()
    result = session.get()
    expected = ("About mug.", "1") if cure == "rollback" else ("On mug.", "2")
    assert (result.output, result.version) == expected


def test_a_batch_waits_through_such_a_deploy_and_a_resubmit_decides_its_rows(harness):
    harness.include(OLD)
    rows = [{"id": 1, "name": "mug"}, {"id": 2, "name": "cup"}]
    batch = harness.client.submit_batch("job", rows, name="all")
    harness._clock.offset += 1
    harness.include(NEW)
    harness.drain()
    assert (batch.status().counts["waiting"], batch.status().standing) == (2, "held_up")
    harness.client.submit_batch("job", [{"id": 1, "title": "mug"}, rows[1]], name="all")
    harness.drain()
    assert [each.reason for each in batch.results()] == ["threshold", "invalid_input"]


@pytest.mark.parametrize("changed", ["input", "output"])
def test_a_post_step_waits_rather_than_get_another_type(forgiving, changed):
    async def as_a_model(product: Old) -> New:
        return New(title=product.name)

    got = []

    def version(generator):
        job = Job(generator, name="job", policy=Policy(review_below=1, max_attempts=1))
        job.scorer(lambda: 0, name="poor")
        job.step(
            lambda input, ctx: got.append((input, ctx.result.output)), name="save", phase="post"
        )
        return job

    id = forgiving.run(version(by_name), Old(name="mug")).session_id
    forgiving.include(version(by_title if changed == "input" else as_a_model))
    forgiving.client.approve(id)
    forgiving.drain()
    assert (got, forgiving.client.get(id).delivery) == ([], "behind")
    assert f"The {changed} does not fit" in forgiving.client.get(id).post_errors["save"]
    forgiving.include(version(by_name))
    forgiving.drain()
    assert got == [(Old(name="mug"), "About mug.")]


def allows_all(input, draft):
    return True


def forbids_cheap(input, draft):
    return "cheap" not in draft


@pytest.mark.parametrize("in_a_batch", [False, True])
@pytest.mark.parametrize("gate", ["new check", "edited function"])
@pytest.mark.parametrize("second", ["A fine mug.", "A cheap mug."])
def test_no_draft_passes_that_the_running_versions_gates_forbid(harness, gate, in_a_batch, second):
    judged = []

    def version(number):
        async def write(input, ctx):
            return await ctx.chat("Describe it.")

        def judge(input, draft):
            judged.append(draft)
            return 0.85 if "cheap" in draft else 0.8

        relax = {"step": 0.1, "floor": 0.5}
        policy = Policy(threshold=0.9, relax=relax, max_attempts=2, backoff={"initial": 60})
        job = Job(write, policy=policy, version=number)
        job.scorer(judge)
        if gate == "edited function":
            job.scorer(forbids_cheap if number == 2 else allows_all, name="gate", gate=True)
        elif number == 2:
            job.check(Checks(excludes=["cheap"], guards=False))
        return job

    harness.model.replies.extend(["A cheap mug.", second])
    harness.include(version(1))
    client = harness.client
    client.submit_batch("write", [{"id": 1}]) if in_a_batch else client.submit("write", {})
    harness.advance(0)
    harness.advance(1)
    harness.include(version(2))
    harness.drain()
    [result] = client.list()
    assert (result.passed, result.output, result.version) == ("fine" in second, second, "2")
    assert judged.count("A cheap mug.") == 1


def test_a_gate_that_was_edited_during_an_attempt_runs_again(harness):
    def version(gate):
        job = Job(lambda: "A cheap mug.", name="job", policy=Policy(max_attempts=1))
        job.scorer(gate, name="gate", gate=True)
        job.scorer(lambda input, draft, ctx: ctx.ask("Good?", bool), name="person")
        return job

    asked = harness.run(version(allows_all), None)
    harness.include(version(forbids_cheap))
    harness.client.answer(asked.session_id, asked.question.id, True)
    harness.drain()
    assert harness.client.get(asked.session_id).status == "exhausted"
