"""A caller drives a session: with a plan of its own, at its own pace, or by the job's own rule."""

import pytest

from redraft import Checks, Conflict, InvalidInput, Job, Plateau, Policy, Score, Workflow
from tests.support.model_server import own_words


def scored(scores, rule=None, **policy):
    async def write(prompt: str, ctx) -> str:
        return f"{await ctx.chat(prompt)} {ctx.attempt}"

    job = Job(write, policy=Policy(**policy))
    job.scorer(lambda input, draft, ctx: Score(scores[ctx.attempt - 1], "Livelier."), name="lively")
    if rule:
        job.completion(rule)
    return job


@pytest.fixture
def harness(harness):
    harness.model.default = "Draft"
    return harness


@pytest.fixture
def steps():
    async def steps(input, ctx) -> str:
        return ctx.plan.current_step_text.upper()

    return Job(steps)


@pytest.mark.parametrize(
    "plan", [["a", "b"], {"one": ["a"], "two": ["b"]}, [Workflow(name="w", steps=["a", "b"])]]
)
def test_a_plan_comes_with_the_submit(harness, steps, plan):
    assert harness.run(steps, None, plan=plan).output == ["A", "B"]


def test_a_callers_plan_takes_the_place_of_the_planner_and_keeps_the_rest(harness, steps):
    applied = []
    steps.planner(lambda input: 1 / 0)
    steps.progress(lambda input, texts: ["a"])
    steps.effect(lambda input, draft: applied.append(draft))
    assert harness.run(steps, None, plan=["a", "b"]).output == applied == ["B"]


def test_a_caller_moves_its_own_plan(harness, steps):
    id = harness.run(steps, None, plan=["a", "b"], policy={"auto_advance": False}).session_id
    with pytest.raises(Conflict):
        harness.client.retry(id)
    harness.client.advance(id)
    harness.drain()
    assert harness.client.get(id).output == ["A", "B"]


def test_another_plan_under_a_key_is_another_input(harness, steps):
    first = harness.run(steps, None, key="k", plan=["a"])
    assert harness.run(steps, None, key="k", plan=["a"]).created_at == first.created_at
    with pytest.raises(Conflict, match="another input"):
        harness.run(steps, None, key="k", plan=["b"])
    assert harness.run(steps, None, key="k", plan=["b"], on_change="restart").output == ["B"]


@pytest.mark.parametrize("plan", [[], "one step", [1], [""], 7])
def test_a_plan_that_is_none_is_refused_at_the_submit(harness, steps, plan):
    with pytest.raises(InvalidInput):
        harness.client.submit(steps, None, plan=plan)


def test_the_built_in_job_follows_a_plan(harness):
    result = harness.run(
        "generate", {"prompt": "A fable."}, plan=["Begin.", "End."], replies=["Once.", "Fin."]
    )
    assert result.output == ["Once.", "Fin."]
    assert (
        own_words(harness.model.requests[1].messages[0].content)
        == "A fable.\n\nWritten so far:\n\nOnce.\n\nNow do only this step: End."
    )


def test_a_caller_paces_the_retries_and_reads_the_conversation(harness):
    paused = harness.run(scored([0.1, 0.2, 0.3], auto_retry=False), "Write.")
    session = harness.client.session(paused.session_id)
    assert (paused.status, paused.reason, paused.output) == ("paused", "caller", "Draft 1")
    assert [(each.role, each.content) for each in session.messages()] == [
        ("user", "Write."),
        ("assistant", "Draft"),
    ]
    for note, heard, reason in [
        (None, "Livelier.", "caller"),
        ("Rhyme.", "Rhyme.", "max_attempts"),
    ]:
        harness.client.retry(session.id, note=note)
        with pytest.raises(Conflict):
            harness.client.retry(session.id)
        harness.drain()
        assert heard in harness.model.requests[-1].messages[-1].content
        assert session.get().reason == reason
    assert len(harness.model.requests) == 3


def test_a_paced_session_can_be_accepted_and_goes_stale_if_it_is_left(harness):
    job = scored([0.1], auto_retry=False, stale_after=60)
    accepted, left = harness.run(job, "One."), harness.run(job, "Two.")
    assert harness.client.approve(accepted.session_id).passed
    harness.advance(61)
    left = harness.client.get(left.session_id)
    assert (left.reason, left.output) == ("stale", "Draft 1")


def twice_good(attempts):
    return sum(each.score >= 0.5 for each in attempts) >= 2


@pytest.mark.parametrize(
    ("rule", "status", "reason", "attempts"),
    [
        (twice_good, "passed", "threshold", 3),
        (lambda attempts: "pass", "passed", "threshold", 1),
        (lambda attempts: "retry", "exhausted", "max_attempts", 4),
        (lambda attempts: "stop", "exhausted", "rule", 1),
        (lambda attempts: "review", "paused", "review", 1),
        (lambda attempts: None if attempts[1:] else "retry", "passed", "threshold", 2),
    ],
)
def test_a_completion_rule_takes_the_place_of_the_policys(harness, rule, status, reason, attempts):
    result = harness.run(
        scored([0.9, 0.1, 0.6, 0.1], rule, max_attempts=4, plateau=Plateau()), "Write."
    )
    assert (result.status, result.reason, len(result.attempts), result.output) == (
        status,
        reason,
        attempts,
        "Draft 1",
    )


def test_no_rule_passes_a_draft_that_is_unusable_or_failed_a_gate(harness):
    job = scored([1, 1, 1], lambda attempts: "pass")
    job.check(Checks(contains="good"))
    result = harness.run(job, "Write.", replies=["", "bad", "good"])
    assert (result.output, len(result.attempts)) == ("good 3", 3)


@pytest.mark.parametrize(
    ("rule", "said"),
    [(lambda attempts: 1 / 0, "ZeroDivisionError"), (lambda attempts: "done", "gave 'done'")],
)
def test_a_faulty_rule_fails_the_session_and_keeps_its_draft(harness, rule, said):
    result = harness.run(scored([1], rule), "Write.")
    assert (result.reason, result.unscored_draft, said in result.error) == (
        "job_failed",
        "Draft 1",
        True,
    )


def test_a_changed_rule_decides_again_and_pays_only_for_what_it_wants(harness):
    def run(rule, **policy):
        harness.include(job := scored([0.6, 0.7, 0.1], rule))
        batch = harness.client.submit_batch(job, ["Write."], name="rows", policy=policy)
        harness.drain()
        (result,) = batch.results()
        return result.status, len(harness.model.requests)

    assert run(lambda attempts: "stop") == ("exhausted", 1)
    assert run(lambda attempts: "pass") == ("passed", 1)
    assert run(lambda attempts: "pass", threshold=0.95) == ("passed", 1)
    assert run(twice_good) == run(twice_good) == ("passed", 2)
    assert run(None) == ("exhausted", 3)


def test_a_rule_sees_the_attempts_of_one_step(harness):
    seen = []
    job = scored([0.5, 0.6], lambda attempts: seen.append(len(attempts)) or twice_good(attempts))
    assert harness.run(job, "Write.", plan=["a", "b"]).output == ["Draft 2"] * 2
    assert seen == [1, 2, 1, 2]


def test_a_rerun_with_auto_retry_lets_paced_rows_go_on(harness):
    harness.include(job := scored([0.1, 0.9]))
    for policy, status in [({"auto_retry": False}, "paused"), (None, "passed")]:
        batch = harness.client.submit_batch(job, ["Write."], name="rows", policy=policy)
        harness.drain()
        assert [each.status for each in batch.results()] == [status]
    assert len(harness.model.requests) == 2
