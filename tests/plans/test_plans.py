import pytest

from redraft import Conflict, Job, Policy, Score, Workflow, guess_progress
from tests.support.scripted import failing, state


def planned(plan, scores=None, moves=None, **policy):
    """`scores` gives a step's scores in turn. `moves` gives what it does to the plan, once."""
    moves = dict(moves or {})

    async def write(input, ctx):
        text = ctx.plan.current_step_text
        job.ran.append(text)
        moves.pop(text, lambda plan: None)(ctx.plan)
        return f"{text}{ctx.attempt}"

    job = Job(write, policy=Policy(**policy))
    job.ran, job.made = [], job.planner(failing(0, then=plan))
    job.scorer(
        lambda input, draft, ctx: Score(
            (scores or {}).get(draft[:-1], [1] * 9)[ctx.attempt - 1], draft
        )
    )
    return job


def test_each_step_has_its_own_attempts_feedback_and_best_draft(harness):
    job, seen = planned({"one": ["a", "b"], "two": ["c"]}, {"a": [0, 0, 0.9], "b": [0, 0.85]}), []
    job.step(
        lambda input, ctx: seen.append(
            (ctx.feedback, ctx.plan.outputs, [(f.name, f.current_step) for f in ctx.plan.frames])
        ),
        name="look",
    )
    result = harness.run(job, None)
    assert (result.status, result.output, result.score, job.made.calls) == (
        "passed",
        ["a3", "b2", "c1"],
        0.85,
        1,
    )
    assert [attempt.step for attempt in result.attempts] == [0, 0, 0, 1, 1, 2]
    assert seen[3:] == [
        (None, ["a3"], [("two", 0), ("one", 1)]),
        ("b1", ["a3"], [("two", 0), ("one", 1)]),
        (None, ["a3", "b2"], [("two", 0)]),
    ]


def test_a_step_that_runs_out_of_attempts_ends_the_plan_with_what_there_is(harness):
    result = harness.run(planned(["a", "b", "c"], {"b": [0.1, 0.4, 0.2]}), None)
    assert (*state(result), result.output, result.score) == (
        "exhausted",
        "max_attempts",
        ["a1", "b2"],
        0.4,
    )


def test_a_reviewer_can_pass_one_step_and_the_plan_goes_on(harness):
    id = harness.run(
        planned(["a", "b"], {"a": [0.1]}, max_attempts=1, review_below=0.5), None
    ).session_id
    harness.client.approve(id, edit="mine")
    harness.drain()
    assert (*state(harness.client.get(id)), harness.client.get(id).output) == (
        "passed",
        "approved",
        ["mine", "b1"],
    )


@pytest.mark.parametrize(
    ("scores", "move", "ran", "status"),
    [
        ({"b": [0]}, lambda plan: plan.advance(), "abcd", "exhausted"),
        ({}, lambda plan: plan.back(), "ababcd", "passed"),
        ({}, lambda plan: plan.push("extra", ["x", "y"]), "abxycd", "passed"),
        ({}, lambda plan: plan.break_out(), "abd", "passed"),
        ({}, lambda plan: plan.restart(), "ababcd", "passed"),
    ],
)
def test_a_job_moves_its_own_plan(harness, scores, move, ran, status):
    job = planned({"one": ["a", "b", "c"], "two": ["d"]}, scores, {"b": move})
    assert (harness.run(job, None).status, "".join(job.ran)) == (status, ran)


def test_a_step_that_keeps_pushing_keeps_its_best_draft_and_its_count_of_attempts(harness):
    job = planned(["a", "b"], {"a": [0.4]}, max_attempts=2)
    job.scorer(
        lambda input, draft, ctx: draft.startswith("fix") or ctx.plan.push("help", ["fix"]) or True,
        gate=True,
    )
    result = harness.run(job, None)
    assert (job.ran, result.status, result.output, result.best_attempt) == (
        ["a", "fix", "a"],
        "exhausted",
        ["fix1", "a1"],
        1,
    )


def test_a_reprocess_does_not_run_a_recorded_step_again(harness):
    harness.include(job := planned(["a", "b"], auto_advance=False))
    batch = harness.client.submit_batch(job, [1])
    harness.drain()
    harness.advance(4000)
    assert batch.reprocess() == 1
    harness.drain()
    assert (job.ran, batch.page()[0].output) == (["a", "b"], ["a1", "b1"])


def test_a_move_survives_a_replay_that_skips_the_generator(forgiving):
    job = planned(["a", "b"], moves={"a": lambda plan: plan.push("extra", ["x"], {"why": 1})})
    job.scorer(failing(1, then=1), name="flaky")
    job.scorer(
        lambda input, draft, ctx: ctx.plan.context == ({"why": 1} if draft == "x1" else None)
    )
    assert forgiving.run(job, None).output == ["a1", "x1", "b1"]


def test_a_move_that_is_not_possible_says_so(harness):
    with pytest.raises(Conflict, match="at its first step"):
        harness.run(planned(["a"], moves={"a": lambda plan: plan.back()}), None)
    paused = harness.run(planned(["a", "b"], auto_advance=False), None).session_id
    with pytest.raises(Conflict, match="at its first step"):
        harness.client.back(paused)
    with pytest.raises(Conflict, match="has no plan"):
        harness.client.advance(harness.client.submit("generate", {}, delay=9).id)
    harness.client.cancel(paused)
    with pytest.raises(Conflict, match="is cancelled"):
        harness.client.restart(paused)


def test_a_caller_drives_a_plan_and_restart_restores_popped_frames(harness):
    job = planned(
        [Workflow(name="one", steps=["a"]), Workflow(name="two", steps=["b", "c", "d"])],
        auto_advance=False,
    )
    result = harness.run(job, None)
    assert (*state(result), result.output) == ("paused", "caller", ["a1"])
    for move, *arguments in [
        ("advance",),
        ("push", "extra", ["x", "y"]),
        ("break_out",),
        ("restart",),
        ("advance",),
        ("back",),
    ]:
        getattr(harness.client, move)(result.session_id, *arguments)
        harness.drain()
    result = harness.client.get(result.session_id)
    assert ("".join(job.ran), job.made.calls) == ("abxcaba", 1)
    assert [frame.name for frame in result.plan.frames] == ["two", "one"]
    assert harness.client.break_out(result.session_id).plan.current.text == "b"
    assert harness.client.break_out(result.session_id).passed


def test_a_move_by_the_client_fences_the_pass_that_is_running(harness):
    job = planned(["a", "b"])
    job.scorer(
        lambda input, draft, ctx: bool(draft != "a1" or harness.client.advance(ctx.session_id))
    )
    result = harness.run(job, None)
    assert (result.output, result.plan.steps[0].skipped, len(result.attempts)) == (
        ["b1"],
        "advanced past",
        1,
    )


def test_max_steps_pauses_and_the_same_input_goes_on(harness):
    job = planned(list("abcde"), max_steps=2)
    for ran, status in (("ab", "paused"), ("abcd", "paused"), ("abcde", "passed")):
        assert (harness.run(job, None, key="k").status, "".join(job.ran)) == (status, ran)
        harness.advance(10**6)


def test_only_what_is_done_is_skipped_and_a_rerun_looks_again(harness):
    job, world = planned(list("abcd")), {"a", "c"}
    job.inspector(lambda: sorted(world))
    job.progress(lambda input, steps, ctx: {step: f"{step} exists" for step in ctx.findings})
    result = harness.run(job, None, key="k")
    assert (job.ran, [step.skipped for step in result.plan.steps]) == (
        ["b", "d"],
        ["a exists", None, "c exists", None],
    )
    world |= {"b", "d"}
    assert (*state(harness.run(job, None, key="k", rerun=True)), len(job.ran)) == (
        "passed",
        "threshold",
        2,
    )


@pytest.mark.parametrize(
    ("reply", "skipped"),
    [
        ([2, 9], [1, 8]),
        ([5, 1, 2, 3, 4], [0, 1, 2]),
        ([1, 11], []),
        ("Probably the first few.", []),
    ],
)
def test_a_models_guess_is_capped_and_an_unclear_one_skips_nothing(harness, reply, skipped):
    job = planned(list("abcdefghij"))
    job.inspector(lambda: "some files")
    job.progress(guess_progress())
    reply = (
        reply
        if isinstance(reply, str)
        else {"done": [{"number": n, "evidence": "seen"} for n in reply]}
    )
    steps = harness.run(job, None, replies=[reply]).plan.steps
    assert [position for position, step in enumerate(steps) if step.skipped] == skipped


def test_a_planner_that_returns_nonsense_is_an_error_that_says_what_it_should_return(forgiving):
    assert "a list of texts" in forgiving.run(planned("just text"), None).error


def building(outside, *, effect=False, sees=lambda step: True, **policy):
    """Writes steps a to e into `outside`. Its progress check `sees` those that are there."""

    def write(input, ctx) -> str:
        job.calls.append(step := ctx.plan.current_step_text)
        if step == input:
            ctx.ask("Go on?")
        if not effect:
            outside[step] = "written"
        return f"text {step}"

    job = Job(write, policy=Policy(**policy))
    job.calls = []
    job.inspector(lambda _: sorted(outside))
    job.planner(lambda _: [*"abcde"])
    job.progress(lambda _, steps, ctx: [step for step in ctx.findings if sees(step)])
    if effect:
        job.effect(lambda _, draft, ctx: outside.update({ctx.plan.current_step_text: draft}))
    return job


@pytest.mark.parametrize("how", ["submit", "rerun", "advance"])
@pytest.mark.parametrize("effect", [False, True])
def test_a_resumed_plan_makes_again_what_vanished_and_skips_what_was_done_by_hand(
    harness, how, effect
):
    outside = {"a": "there before"}
    job = building(outside, effect=effect, max_steps=2)
    result = harness.run(job, None, key="k")
    assert (state(result), job.calls, sorted(outside)) == (
        ("paused", "max_steps"),
        [*"bc"],
        [*"abc"],
    )
    del outside["a"], outside["b"]
    outside["d"] = "by hand"
    while not result.done:
        if how == "advance":
            harness.client.advance(result.session_id)
        else:
            harness.client.submit(job, None, key="k", rerun=how == "rerun")
        harness.drain()
        result = harness.client.get(result.session_id)
    assert (result.status, sorted(outside), outside["d"]) == ("passed", [*"abcde"], "by hand")
    assert job.calls[2:] == ([*"ae"] if effect else [*"abe"])  # an effect needs no new draft
    assert result.output == [f"text {step}" for step in "abce"]


def test_a_progress_check_that_cannot_see_a_step_does_not_undo_it(harness):
    job = building({}, sees=lambda step: False, max_steps=2)
    while not harness.run(job, None, key="k").done:
        pass
    assert job.calls == [*"abcde"]


def test_a_step_that_is_to_run_again_is_not_skipped_for_its_old_work(harness):
    job = building({}, max_steps=2)
    id = harness.run(job, None).session_id
    for move in (harness.client.back, harness.client.restart):
        move(id)
        harness.drain()
    assert job.calls == [*"ab", *"bc", *"ab"]


def test_an_answered_step_is_finished_before_the_plan_goes_back(harness):
    job = building(outside := {})
    result = harness.run(job, "c")
    outside.clear()
    harness.client.answer(result.session_id, result.question.id, "yes")
    harness.drain()
    assert (harness.client.get(result.session_id).status, job.calls) == ("passed", [*"abccabde"])


@pytest.mark.parametrize("weak", "be")
def test_a_step_that_a_person_approves_gets_its_effect(harness, weak):
    job = building(outside := {}, effect=True, max_attempts=1, review_below=0.8)
    job.scorer(lambda _, draft: draft != f"text {weak}")
    result = harness.run(job, None)
    assert weak not in outside
    harness.client.approve(result.session_id, edit="mine")
    harness.drain()
    assert state(harness.client.get(result.session_id)) == ("passed", "approved")
    assert outside == {step: "mine" if step == weak else f"text {step}" for step in "abcde"}


def test_rerun_on_a_session_that_waits_for_a_person_says_why_it_does_not_act(harness):
    job = building({})
    harness.run(job, "a", key="k")
    with pytest.raises(Conflict, match="still open"):
        harness.client.submit(job, "a", key="k", rerun=True)
