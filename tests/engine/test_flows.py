import asyncio

import pytest

from redraft import Fail, InvalidInput, Job, Message, Policy
from redraft.worker.diagram import flow_diagram, graph_diagram
from tests.support.scripted import failing, scoring, state, turns


async def chatting(input, ctx):
    return await ctx.chat("Now answer.", stream=True)


def says(text, seconds=0):
    async def step():
        step.calls += 1
        await asyncio.sleep(seconds)
        return text

    step.calls = 0
    return step


def test_each_phase_runs_as_often_as_it_should_and_puts_its_output_in_its_place(harness):
    job, steps = Job(chatting, policy=Policy(feedback="none")), {}
    for name, options in {
        "load": {"phase": "pre"},
        "rules": {"phase": "init", "role": "system"},
        "task": {"phase": "init"},
        "slow": {"phase": "observe"},
        "web": {"phase": "observe", "once": True, "role": "user"},
        "think": {"after": ["slow"]},
        "save": {"phase": "post"},
    }.items():
        steps[name] = job.step(says(name.upper(), 0.05 * (name == "slow")), name=name, **options)
    job.scorer(lambda input, draft, ctx: draft == "two" and ctx.outputs["load"] == "LOAD")
    assert harness.run(job, None, replies=["one", "two"]).passed
    assert [step.calls for step in steps.values()] == [1, 1, 1, 2, 1, 2, 1]
    assert (
        turns(harness.model.requests[0])
        == turns(harness.model.requests[1])
        == [
            ("system", "RULES"),
            ("user", "TASK"),
            ("system", "[Observation from slow]: SLOW"),
            ("user", "[Observation from web]: WEB"),
            ("assistant", "THINK"),
            ("user", "Now answer."),
        ]
    )


def test_a_step_starts_as_soon_as_its_own_inputs_are_there_and_a_join_waits_for_all(harness):
    job, second_ran = (
        Job(lambda input, ctx: ctx.outputs["join"], name="job", policy=Policy(timeout=10)),
        asyncio.Event(),
    )

    @job.step
    async def slow():
        await second_ran.wait()  # this would never end if steps ran in waves

    job.step(says("1"), name="first")

    @job.step(after="first")
    async def second(input, ctx):
        second_ran.set()
        return sorted(ctx.outputs)

    job.step(
        lambda input, ctx: [sorted(ctx.outputs), ctx.outputs["second"]],
        name="join",
        after=["slow", "second"],
    )
    assert harness.run(job, None).output == [["first", "second", "slow"], ["first"]]


def test_a_step_can_rewrite_the_history_and_the_change_survives_a_replay(forgiving):
    job = Job(chatting)
    job.step(says("A long opening."), name="opening", phase="init")
    job.step(says("beside"), name="beside", phase="observe")

    @job.step
    async def summarise(input, ctx):
        ctx.messages[:] = [Message("user", f"Summary of {len(ctx.messages)}.")]

    job.step(
        lambda input, ctx: ctx.messages.append({"role": "user", "content": "P.S."}),
        name="add",
        after=["summarise"],
    )
    job.step(failing(1, then=None), name="flaky", after=["add"])
    forgiving.run(job, None, replies=["done"])
    assert [text for _, text in turns(forgiving.model.requests[0])] == [
        "Summary of 1.",
        "[Observation from beside]: beside",
        "P.S.",
        "Now answer.",
    ]


def test_when_one_parallel_step_fails_the_others_stay_checkpointed(forgiving):
    job = scoring(1)
    slow = job.step(says("ok", 0.05), name="slow")
    flaky = job.step(failing(2), name="flaky")
    later = job.step(says("ok"), name="later", after=["flaky"])
    broken = job.step(failing(99), name="broken", phase="observe", optional=True)
    assert forgiving.run(job, None).passed
    assert (slow.calls, flaky.calls, later.calls, broken.calls) == (1, 3, 1, 1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"after": ["b"]}, "'b' waits for itself"),
        ({"after": ["nope"]}, "'b' waits for 'nope', which is unknown"),
        ({"after": ["a"], "phase": "pre"}, r"'b' \(pre\) cannot wait for 'a'"),
        ({"phase": "later"}, "phase must be one of"),
        ({"name": "a"}, "two steps named 'a'"),
        ({"optional": True}, "only an observation"),
    ],
)
def test_a_flow_that_cannot_run_is_refused_when_it_is_defined(options, message):
    job = scoring(1)
    job.step(says(""), name="a")
    with pytest.raises(InvalidInput, match=message):
        job.step(says(""), **{"name": "b"} | options)


@pytest.mark.parametrize(
    "status", ["passed", "exhausted", "failed", "rejected", "cancelled", "expired"]
)
def test_post_steps_run_once_for_every_final_status(harness, status):
    policies = {
        "rejected": {"review_below": 1},
        "cancelled": {"review_below": 1},
        "expired": {"max_age": 0.5},
    }
    job, seen = scoring(*[float(status == "passed")] * 3, **policies.get(status, {})), []
    if status == "failed":
        job.step(failing(1, Fail("No.")), name="check", phase="pre")
    job.step(
        lambda input, ctx: seen.append((ctx.result.status, ctx.result.error)),
        name="note",
        phase="post",
    )
    id = harness.run(job, None).session_id
    if action := {"rejected": harness.client.reject, "cancelled": harness.client.cancel}.get(
        status
    ):
        action(id)
        with pytest.raises(TimeoutError):
            harness.client.wait(id, 0)
        harness.drain()
    result = harness.client.wait(id, 0)
    assert (
        seen == [(status, result.error)] == [(result.status, "No." if status == "failed" else None)]
    )


def test_post_steps_run_for_a_session_cancelled_before_any_worker_knew_its_job(harness):
    job = scoring(1)
    note = job.step(says(""), name="note", phase="post")
    session = harness.client.submit("scored", None)
    assert session.cancel() == session.wait(0)
    harness.include(job)
    harness.drain()
    assert (note.calls, job.calls) == (1, [])


def test_post_steps_retry_by_themselves_and_one_that_gives_up_shows(forgiving):
    job = scoring(1)
    steady = job.step(says("receipt"), name="steady", phase="post")
    flaky = job.step(failing(2), name="flaky", phase="post", after=["steady"])
    broken = job.step(failing(99), name="broken", phase="post", tries=4)
    blocked = job.step(says(""), name="blocked", phase="post", after=["broken"])
    result = forgiving.run(job, None)
    assert (*state(result), result.error, job.calls) == ("passed", "threshold", None, [1])
    assert (steady.calls, flaky.calls, broken.calls, blocked.calls) == (1, 3, 4, 0)
    assert result.post_errors == {
        "broken": "ValueError: broken",
        "blocked": "It did not run, because 'broken' gave up.",
    }


def test_a_late_or_reconnecting_reader_catches_up(harness):
    job = Job(chatting)
    job.step(says("hi"), name="look", phase="observe")
    session = harness.client.session(harness.run(job, None, replies=["The answer."]).session_id)
    events = list(session.events())
    assert [(e.id, e.type, e.state or e.score or e.status) for e in events] == [
        (1, "step", "started"),
        (2, "step", "finished"),
        (3, "text", "started"),
        (4, "score", 1),
        (5, "decision", "passed"),
    ]
    assert (events[0].phase, events[2].text) == ("observe", "The answer.")
    assert list(session.events(after=3)) == events[3:]


def test_the_event_log_is_capped_and_keeps_its_numbers(harness):
    async def busy(input, ctx):
        for _ in range(1100):
            await ctx.step("tick", says(0))

    events = list(harness.client.session(harness.run(Job(busy), None).session_id).events())
    assert [event.id for event in events] == list(range(103, 1103))


def test_diagrams_show_the_nodes_and_each_steps_phase():
    assert "Assess --> " in graph_diagram()
    job = scoring(1)
    for name, options in (
        ("a", {"phase": "pre"}),
        ("b", {"phase": "observe"}),
        ("c", {}),
        ("d", {"phase": "post"}),
    ):
        job.step(says(""), name=name, **options)
    lines = [line.strip() for line in flow_diagram(job).splitlines()]
    assert 'n1["[OBSERVE] b"]:::observe_phase' in lines
    assert {line for line in lines if "-->" in line} == {
        "n0 --> n1",
        "n0 --> n2",
        "n1 --> n4",
        "n2 --> n4",
        "n4 --> n5",
        "n5 --> n3",
    }
    assert sum(line.startswith("classDef") for line in lines) == 5
