import asyncio
import math
from contextlib import suppress
from datetime import date

import pytest
from pydantic import BaseModel, ConfigDict, Field

from redraft import Fail, InvalidInput, Job, Policy, RetryLater, Score
from redraft.worker import graph as running
from tests.support.scripted import failing, scoring, state


class Product(BaseModel):
    name: str
    since: date | None = None


class Listing(BaseModel):
    model_config = ConfigDict(strict=True)
    title: str = Field(alias="Title")
    on: date


def test_a_session_retries_with_backoff_until_it_passes(harness):
    result = harness.run(scoring(0.2, 0.5, 0.8), None)
    assert (*state(result), result.output, result.score) == ("passed", "threshold", "draft 3", 0.8)
    assert [attempt.number for attempt in result.attempts] == [1, 2, 3]
    delays = [
        event.delay for event in harness.client.session(result.session_id).events() if event.delay
    ]
    assert delays == [pytest.approx(1, rel=0.101), pytest.approx(2, rel=0.101)]
    assert (
        result.attempts[2].started_at - result.attempts[1].started_at
    ).total_seconds() >= delays[1]


def test_the_first_best_draft_comes_back_when_attempts_run_out(harness):
    result = harness.run(scoring(0.6, 0.2, 0.6), None)
    assert (*state(result), result.output, result.best_attempt) == (
        "exhausted",
        "max_attempts",
        "draft 1",
        1,
    )
    assert (result.passed, result.done, result.attempts_exhausted, result.can_retry) == (
        False,
        True,
        True,
        False,
    )
    assert not result.is_best_so_far


def test_the_wipe_leaves_the_result_and_drops_the_other_drafts(harness):
    result = harness.run(scoring(0.1, 0.9), None)
    assert harness.db.keys(f"{harness.prefix}*{result.session_id}") == []
    assert [attempt.draft for attempt in result.attempts] == [None, None]
    kept = harness.run(scoring(0.1, 0.9, keep_drafts=True), None)
    assert [attempt.draft for attempt in kept.attempts] == ["draft 1", "draft 2"]


def test_inputs_and_drafts_are_typed_by_the_annotations(harness, app):
    @app.job
    def listing(product: Product, ctx) -> Listing:
        return Listing(Title=product.name, on=product.since)

    @listing.scorer
    def typed(product, draft) -> bool:
        return isinstance(product.since, date) and isinstance(draft, Listing)

    result = harness.run(listing, {"name": "Kettle", "since": "2020-01-02"})
    assert result.passed
    assert result.output == Listing(Title="Kettle", on=date(2020, 1, 2))
    assert harness.client.get(result.session_id).output == {"Title": "Kettle", "on": "2020-01-02"}


def test_an_input_that_does_not_fit_names_the_field(harness, app):
    @app.job
    async def named(product: Product) -> str:
        return product.name

    with pytest.raises(InvalidInput, match="name: Field required"):
        harness.run(named, {})
    result = harness.run("named", {"name": "x", "since": "soon"})
    assert state(result) == ("failed", "invalid_input")
    assert "since" in result.error


def test_a_validators_error_is_stored_without_secrets(harness, app, monkeypatch):
    monkeypatch.setenv("SHOP_API_KEY", "sk-very-secret-key")

    class Checked(BaseModel):
        name: str

        def model_post_init(self, context):
            raise ConnectionError("No answer from https://shop.example/?key=sk-very-secret-key")

    @app.job
    async def named(product: Checked) -> str:
        return product.name

    with pytest.raises(InvalidInput, match="name: Field required"):
        harness.run(named, {})
    result = harness.run("named", {"name": "x"})
    assert state(result) == ("failed", "invalid_input")
    assert "ConnectionError" in result.error and "sk-very" not in result.error


def test_scores_are_a_weighted_mean_and_a_failed_gate_skips_them(harness, app):
    job = app.job(name="weighted")(lambda input, ctx: ["bad", "good"][ctx.attempt - 1])
    judged = []
    job.scorer(lambda input, draft: judged.append(draft) or 1.0, weight=3, name="heavy")
    job.scorer(lambda input, draft: Score(0.2, "light", {"k": 1}), name="light")
    job.scorer(lambda input, draft: draft == "good", gate=True, name="gate")
    result = harness.run(job, None)
    assert judged == ["good"]
    assert [(a.score, a.feedback) for a in result.attempts] == [
        (0, "The check 'gate' failed."),
        (0.8, "light"),
    ]
    assert result.passed
    assert result.attempts[1].details == {"k": 1}


def test_a_failed_gate_never_passes_however_low_the_bar(harness):
    input = {"prompt": "p", "contains": ["cat", "dog", "owl", "eel"]}
    result = harness.run(
        "generate", input, replies=["cat dog owl"], policy={"threshold": 0, "max_attempts": 1}
    )
    assert (result.status, result.score, result.feedback) == (
        "exhausted",
        0.75,
        'Use the word "eel".',
    )


@pytest.mark.parametrize("score", [math.nan, None, -0.1, 1.5, "0.9", math.inf])
def test_a_score_that_is_no_score_is_an_error_and_never_a_zero(forgiving, score):
    job = Job(lambda: "paid for", name="job")
    job.scorer(lambda: score)
    result = forgiving.run(job, None)
    assert (*state(result), result.attempts, result.score) == ("failed", "max_errors", [], None)
    assert "from 0 to 1" in result.error
    assert result.unscored_draft == "paid for"


def test_errors_spend_no_attempt_and_count_only_in_a_row(forgiving):
    raised = []

    async def generate(input, ctx):
        raised.append(ctx.attempt)
        if raised.count(ctx.attempt) < 2:
            raise ValueError("once for each attempt")
        return str(ctx.attempt)

    job = Job(generate, policy=Policy(max_errors=2))
    job.scorer(lambda input, draft: draft == "3")
    result = forgiving.run(job, None)
    assert (result.status, len(result.attempts), result.error) == ("passed", 3, None)


@pytest.mark.parametrize(
    "error", [SystemExit, KeyboardInterrupt, asyncio.CancelledError, StopIteration]
)
@pytest.mark.parametrize("plain", [False, True])
def test_any_exception_is_only_its_own_sessions_error(forgiving, error, plain):
    def raises():
        raise error

    result = forgiving.run(
        Job(raises if plain else failing(9, error), name="job"), None, policy={"max_errors": 2}
    )
    assert state(result) == ("failed", "max_errors")


def test_fail_stops_at_once_and_retry_later_counts_nothing(harness):
    stop, later = failing(9, Fail("No such product.")), failing(20, RetryLater(after=30))
    failed = harness.run(Job(stop, name="stop"), None)
    assert (*state(failed), failed.error, stop.calls) == (
        "failed",
        "job_failed",
        "No such product.",
        1,
    )
    passed = harness.run(Job(later, name="later"), None)
    assert (passed.status, len(passed.attempts)) == ("passed", 1)
    assert (passed.updated_at - passed.created_at).total_seconds() == pytest.approx(600, abs=30)


def test_a_scorers_error_does_not_regenerate_the_draft_or_repeat_other_scorers(forgiving):
    generate, steady, flaky = failing(0), failing(0, then=1), failing(3, then=1)
    job = Job(generate, name="job")
    job.scorer(steady, name="steady")
    job.scorer(flaky, name="flaky")
    assert forgiving.run(job, None).passed
    assert (generate.calls, steady.calls, flaky.calls) == (1, 1, 4)


def test_steps_last_for_an_attempt_or_with_once_for_the_session(forgiving, app):
    each, once, flaky = failing(0), failing(0), failing(1)

    @app.job
    async def job(input, ctx):
        for _ in range(2):
            await ctx.step("each", each)
        await ctx.step("once", once, once=True)
        await flaky()
        return str(ctx.attempt)

    job.scorer(lambda input, draft: draft == "2")
    assert forgiving.run(job, None).passed
    assert (each.calls, once.calls) == (4, 1)


def test_a_plain_function_uses_the_context_without_await(harness, app):
    def launch() -> date:
        return date(2020, 1, 2)

    @app.job
    def plain(input, ctx):
        return f"{ctx.step('launch', launch).year} {ctx.chat('Hi')} {ctx.ask('Who?')}"

    assert harness.run(plain, None, replies=["hello"], answers=["me"]).output == "2020 hello me"
    assert len(harness.model.requests) == 1


def test_parallel_calls_replay_to_the_right_callers_in_any_order(harness, app):
    passes = []

    @app.job
    async def parallel(input, ctx):
        passes.append(1)

        async def chain(name, slow):
            await asyncio.sleep(0.03 * slow)
            return await ctx.chat(name, history=False)

        replies = await asyncio.gather(chain("a", len(passes) == 1), chain("b", len(passes) > 1))
        await ctx.ask("Go on?")
        return replies

    harness.model.default = lambda request: request.messages[-1].content.upper()
    assert harness.run(parallel, None, answers=["yes"]).output == ["A", "B"]
    assert len(harness.model.requests) == 2


def test_a_call_whose_error_was_caught_does_not_replay_as_the_next_one(harness, app):
    fetched = []

    async def fetch(name):
        fetched.append(name)
        if name == "a":
            raise ConnectionError
        return name.upper()

    @app.job
    async def job(input, ctx):
        pages = {}
        for name in "ab":
            with suppress(ConnectionError):
                pages[name] = await ctx.step("fetch", fetch, name)
        await ctx.ask("Go on?")
        return pages

    assert harness.run(job, None, answers=["yes"]).output == {"b": "B"}
    assert fetched == ["a", "b", "a"]


def test_a_call_that_the_job_tried_again_replays_as_its_success(harness, app):
    send = failing(1, ConnectionError)

    @app.job
    async def job(input, ctx):
        for _ in range(3):
            with suppress(ConnectionError):
                sent = await ctx.step("send", send, "letter")
                break
        await ctx.ask("Go on?")
        return sent

    assert harness.run(job, None, answers=["yes"]).output == "fine"
    assert send.calls == 2


class Order:
    def __init__(self, number):
        self.number = number


@pytest.mark.parametrize(
    ("wrap", "unwrap"),
    [
        (lambda number: bytes([255, number]), lambda scan: scan[1]),
        (Order, lambda order: order.number),
        (lambda number: (each for each in [number]), sum),
    ],
    ids=["bytes", "objects", "generators"],
)
def test_a_parallel_call_that_failed_does_not_replay_as_its_sibling(forgiving, app, wrap, unwrap):
    calls, flaky = [], failing(1, ConnectionError)

    async def read(given):
        number = unwrap(given)
        calls.append(number)
        if number == 1:
            await flaky()
        return number

    @app.job
    async def job(input, ctx):
        return await asyncio.gather(*(ctx.step("read", read, wrap(each)) for each in (1, 2)))

    assert forgiving.run(job, None).output == [1, 2]
    assert calls == [1, 2, 1]


def test_parallel_calls_on_bytes_replay_to_the_right_callers_in_any_order(harness, app):
    runs = []

    @app.job
    async def job(input, ctx):
        async def read(number):
            if number == 1 and not runs:
                runs.append(1)
                await asyncio.sleep(0.03)
                raise RetryLater(0)
            return await ctx.step("read", lambda scan: scan[1], bytes([255, number]))

        return await asyncio.gather(read(1), read(2))

    assert harness.run(job, None).output == [1, 2]


def test_a_reply_that_caused_an_error_is_not_replayed(forgiving, app):
    @app.job
    async def parse(input, ctx):
        return [await ctx.chat("first"), int(await ctx.chat("second"))]

    assert forgiving.run(parse, None, replies=["kept", "not a number", "7"]).output == ["kept", 7]


def test_a_step_that_is_down_does_not_cost_the_reply_before_it(forgiving, app):
    save = failing(3, ConnectionError)

    @app.job
    async def saving(input, ctx):
        return await ctx.step("save", save, await ctx.chat("Write."))

    assert forgiving.run(saving, None, replies=["only once"]).passed


def test_the_context_has_the_history_the_best_and_the_feedback(harness, app):
    seen = []

    @app.job
    async def curious(input, ctx) -> Product:
        seen.append(
            (
                ctx.attempt,
                [a.draft.name for a in ctx.history],
                ctx.best and ctx.best.draft.name,
                ctx.feedback,
            )
        )
        return Product(name=f"v{ctx.attempt}")

    curious.scorer(lambda input, draft, ctx: Score(0.5 / ctx.attempt, f"after {draft.name}"))
    harness.run(curious, None)
    assert seen == [
        (1, [], None, None),
        (2, ["v1"], "v1", "after v1"),
        (3, ["v1", "v2"], "v1", "after v2"),
    ]


def test_no_model_says_how_to_set_one(new_harness):
    result = new_harness(model=None).run("generate", {"prompt": "p"})
    assert state(result) == ("failed", "bad_model")
    assert "REDRAFT_MODEL" in result.error


def test_the_librarys_runner_takes_the_same_path_as_stepping(new_harness, monkeypatch):
    visited = []
    for node in running.NODES:

        async def recording(self, ctx, original=node.run):
            visited.append(type(self).__name__)
            return await original(self, ctx)

        running.build_graph()  # built from the real annotations first
        monkeypatch.setattr(node, "run", recording)

    def path():
        job = scoring(0.1, 0.9)
        job.step(failing(1), name="flaky", phase="pre")
        job.step(failing(0), name="after", phase="post")
        assert new_harness(raise_errors=False).run(job, None).passed
        return [visited.pop(0) for _ in range(len(visited))]

    async def through_runner(run, services):
        first = running.NODES[0]()
        return await running.build_graph().run(state=run, deps=services, inputs=first)

    stepped = path()
    monkeypatch.setattr(running, "step_by_step", through_runner)
    assert path() == stepped
    assert set(stepped) == {node.__name__ for node in running.NODES} - {"Rescore", "RunStages"}
    assert stepped[-12:-4] == [
        "LoadSession",
        "Prepare",
        "Generate",
        "Assess",
        "RecordAttempt",
        "CheckCompletion",
        "FinishAndWipe",
        "BuildResult",
    ]


def test_a_draft_that_json_cannot_hold_is_an_error_and_is_not_stored_as_null(forgiving, app):
    @app.job
    async def priced(input) -> dict[str, float | None]:
        return {"price": float("nan")}

    result = forgiving.run(priced, None)
    assert (result.status, result.output) == ("failed", None)
    assert "cannot be stored as JSON" in result.error
