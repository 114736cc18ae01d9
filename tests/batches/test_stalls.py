"""No row holds up the others, and a batch stops by itself only when it should."""

import asyncio
from collections import Counter
from itertools import takewhile

import openai
import pytest

from redraft import Fail, Job
from tests.support.model_server import DROP, Failure, last_prompt
from tests.support.scripted import state


def rows(count, poison=lambda n: False):
    return [
        {"id": n, "prompt": f"{'poison' if poison(n) else 'row'} {n}", "contains": "cat"}
        for n in range(count)
    ]


def poisoned(fault, calls):
    """Healthy rows pass at their second attempt."""

    def reply(body):
        row = " ".join(body["messages"][0]["content"].split()[:2])
        calls[row] += 1
        return fault if "poison" in row else "cat" if calls[row] > 1 else "dog"

    return reply


@pytest.fixture
def served(new_harness, model):
    return new_harness(model="m", base_url=model.url, max_output_tokens=50)


def counts(batch):
    return {status.value: n for status, n in batch.status().counts.items() if n}


FAULTS = {"500": (Failure(500), 30), "503": (Failure(503), 30), "drop": (DROP, 15)}
POISONS = {"one": lambda n: n == 7, "some": lambda n: n % 20 == 0, "first": lambda n: n < 50}
QUICK = {("503", "some"), ("drop", "one")}
QUICK_OUTAGES = {(500, 1, 0), (503, 30, 10)}


@pytest.mark.parametrize(
    ("fault", "most", "poison"),
    [
        pytest.param(
            *FAULTS[fault],
            POISONS[where],
            id=f"{where}-{fault}",
            marks=() if (fault, where) in QUICK else pytest.mark.long,
        )
        for fault in FAULTS
        for where in POISONS
    ],
)
def test_rows_that_always_fail_end_and_the_others_get_all_their_attempts(
    served, model, fault, most, poison
):
    model.reply = poisoned(fault, calls := Counter())
    batch = served.client.submit_batch("generate", rows(160, poison), budget_tokens=10**6)
    served.drain()
    bad = sum(map(poison, range(160)))
    assert counts(batch) == {"passed": 160 - bad, "failed": bad}
    del calls["Say OK."]
    assert max(calls.values()) <= most
    assert served._clock.offset < 120
    assert "while others were answered" in next(
        each.error for each in batch.results() if not each.passed
    )


@pytest.mark.long
def test_a_second_run_of_rows_that_failed_ends_too_and_trips_nothing(served, model):
    model.reply = poisoned(Failure(500), calls := Counter())
    for _ in range(2):
        batch = served.client.submit_batch("generate", rows(120, lambda n: n % 4 == 0), name="b")
        served.drain()
        assert (batch.status().reason, counts(batch)) == (None, {"passed": 90, "failed": 30})
        served.db.delete(f"{served.prefix}rate:m")
    # Eight failures end the row in each run. Those that no answered call has followed do not count.
    assert max(calls.values()) <= FAULTS["500"][1]


@pytest.mark.parametrize(
    ("status", "size", "before"),
    [
        pytest.param(
            status, *rows, marks=() if (status, *rows) in QUICK_OUTAGES else pytest.mark.long
        )
        for status in (500, 503)
        for rows in [(1, 0), (30, 0), (30, 10), (150, 60)]
    ],
)
def test_an_outage_of_ten_minutes_fails_no_row_and_all_go_on_soon_after_it(
    served, model, status, size, before
):
    answered = []

    def reply(body):
        if len(answered) >= before and served._clock.offset < 600:
            return Failure(status)
        answered.append(served._clock.offset)
        return "cat"

    model.reply = reply
    batch = served.client.submit_batch("generate", rows(size))
    served.drain()
    assert counts(batch) == {"passed": size}
    after = [time for time in answered if time >= 600]
    assert after[0] < 625 and after[-1] - after[0] < 5
    assert len(model.requests) < size + 200


def test_an_outage_that_never_ends_expires_its_sessions(served, model):
    model.script(Failure(503))
    sessions = [
        served.client.submit("generate", {"prompt": f"{n}"}, policy={"max_age": 900})
        for n in range(5)
    ]
    served.drain()
    assert {state(each.get()) for each in sessions} == {("expired", "max_age")}
    assert 800 < served._clock.offset < 1000


def test_a_call_that_always_times_out_ends_and_shows_what_it_may_have_cost(served, model, time_out):
    model.reply = lambda body: (
        "OK" if last_prompt(body) != "poison" else time_out() or model.hang(body)
    )
    result = served.run("generate", {"prompt": "poison"})
    assert (*state(result), result.usage.lost_calls) == ("failed", "max_errors", 3)
    assert "timed out 3 times" in result.error and result.usage.lost_tokens > 150


def counted(decide):
    calls = Counter()

    def write(input, ctx):
        calls[input] += 1
        return decide(input, calls[input])

    job = Job(write)
    job.scorer(lambda input, draft: float(draft.startswith("good")))
    job.calls = calls
    return job


def refuse():
    raise Fail("This row is refused.")


@pytest.mark.long
def test_a_resume_does_not_trip_on_rows_that_failed_before(harness):
    def decide(n, _):
        if n == 900 and job.calls[n] == 1:
            harness.client.batch("b").pause()
        return refuse() if n % 20 == 0 else "good"

    harness.include(job := counted(decide))
    for _ in range(2):
        batch = harness.client.submit_batch(job, range(1500), name="b")
        harness.drain()
    assert (batch.status().reason, counts(batch)) == (None, {"passed": 1425, "failed": 75})


def test_a_resume_grants_no_extra_attempts(harness):
    def decide(n, call):
        return refuse() if call == 3 else f"bad {call}"

    harness.include(job := counted(decide))
    batch = harness.client.submit_batch(job, range(5))
    harness.drain()
    harness.db.hset(
        f"{harness.prefix}batch:{batch.id}", mapping={"state": "paused", "reason": "quota"}
    )
    batch.resume()
    harness.drain()
    assert [len(each.attempts) for each in batch.results()] == [3] * 5


def test_the_breaker_stops_a_large_batch_in_which_nothing_can_pass_and_names_the_check(harness):
    harness.model.default = lambda request: f"A dog, number {len(harness.model.requests)}."
    batch = harness.client.submit_batch("generate", [row | {"max_words": 50} for row in rows(3000)])
    harness.drain()
    status = batch.status()
    assert (status.state, status.reason) == ("paused", "breaker")
    assert "fail 'contains:cat'" in status.message
    assert len(harness.model.requests) < 1200


@pytest.mark.parametrize(
    ("decide", "options", "ends"),
    [
        (lambda n, call: "good" if call == 3 else f"bad {call}", {}, {"passed": 220}),
        (lambda n, call: f"bad {call}", {"policy": {"review_below": 1}}, {"paused": 220}),
        (lambda n, call: f"bad {call}", {"breaker": False}, {"exhausted": 220}),
        pytest.param(
            lambda n, call: "good" if call == 2 else "bad",
            {"policy": {"backoff": {"initial": 3600}}},
            {"passed": 220},
            marks=pytest.mark.long,
        ),
    ],
    ids=["late", "review", "no breaker", "long backoff"],
)
def test_a_batch_that_can_get_somewhere_runs_on(harness, decide, options, ends):
    harness.include(job := counted(decide))
    batch = harness.client.submit_batch(job, range(220), **options)
    harness.drain()
    assert (batch.status().reason, counts(batch)) == (None, ends)
    assert harness._clock.offset < 4200


@pytest.mark.parametrize("wait", ["86400", pytest.param("60", marks=pytest.mark.long), "0.01"])
def test_a_row_that_is_always_refused_ends_and_stops_nobody(served, model, wait):
    model.reply = poisoned(Failure(429, headers={"Retry-After": wait}), calls := Counter())
    batch = served.client.submit_batch("generate", rows(60, lambda n: n == 7))
    for _ in range(12):
        served.advance(30)
    assert counts(batch)["passed"] == 59
    served.drain()
    assert counts(batch) == {"passed": 59, "failed": 1}
    alone = takewhile(lambda body: "poison" in last_prompt(body), reversed(model.requests))
    assert len(list(alone)) <= 15
    # How often a short wait fits in while the others are in flight depends on the machine's speed.
    if float(wait) > 1:
        assert calls["poison 7"] < 25


@pytest.mark.parametrize("status", [500, pytest.param(504, marks=pytest.mark.long)])
def test_an_outage_in_a_batchs_last_quarter_is_not_blamed_on_its_rows(served, model, status):
    fault = Failure(status)

    def reply(body):
        return fault if "Late" in last_prompt(body) and served._clock.offset < 200 else "cat"

    model.reply, early = reply, rows(124)
    served.client.submit_batch("generate", early, name="b")
    served.drain()
    late = [{"id": f"late {n}", "prompt": f"Late {n}."} for n in range(36)]
    batch = served.client.submit_batch("generate", early + late, name="b")
    served.drain()
    assert counts(batch) == {"passed": 160}


def test_a_rows_own_words_in_an_error_do_not_pause_its_batch(served, model):
    def reply(body):
        echo = Failure(400, message=f"1 validation error: input={last_prompt(body)!r}")
        return echo if "limit" in last_prompt(body) else "cat"

    model.reply, asked = reply, {"id": "x", "prompt": "How do I raise my card's spending limit?"}
    batch = served.client.submit_batch("generate", [asked, *rows(20)], first_wave=2)
    served.drain()
    assert (batch.status().reason, counts(batch)) == (None, {"passed": 20, "failed": 1})


def test_own_calls_that_never_fit_the_timeout_are_not_paid_for_all_day(served, time_out):
    async def two(input, ctx):
        await ctx.reserve(input_tokens=100, output_tokens=100)
        await ctx.charge(input_tokens=100, output_tokens=100)
        await ctx.reserve(input_tokens=100, output_tokens=100)
        time_out()
        await asyncio.Event().wait()

    result = served.run(Job(two), None)
    assert state(result) == ("failed", "max_errors") and result.usage.calls <= 6


async def ask_with_own_sdk(model, prompt):
    async with openai.AsyncOpenAI(base_url=model.url, api_key="x", max_retries=0) as client:
        asked = [{"role": "user", "content": prompt}]
        reply = await client.chat.completions.create(model="m", messages=asked)
    return reply.choices[0].message.content


def test_an_own_call_that_is_never_charged_still_shows_that_an_outage_is_over(served, model):
    async def own(input, ctx):
        await ctx.reserve(input_tokens=100, output_tokens=100)
        return await ask_with_own_sdk(model, input["prompt"])

    model.reply = lambda body: Failure(503) if served._clock.offset < 3 else "OK"
    served.include(job := Job(own))
    batch = served.client.submit_batch(job, rows(8))
    served.drain()
    assert counts(batch) == {"passed": 8} and served._clock.offset < 15


def test_a_row_whose_own_sdk_keeps_failing_holds_up_no_retry(served, model):
    async def own(input, ctx):
        return await ask_with_own_sdk(model, input["prompt"])

    model.reply, job = poisoned(Failure(500), Counter()), Job(own)
    job.scorer(lambda input, draft: draft == "cat")
    served.include(job)
    batch = served.client.submit_batch(job, rows(5, lambda n: n == 3), budget_tokens=10**6)
    for _ in range(5):
        served.advance(10)
    assert counts(batch) == {"passed": 4, "waiting": 1}
