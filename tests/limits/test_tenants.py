"""Tenants take turns, and each has its own keys, usage, budget, list and purge."""

from datetime import UTC, datetime, timedelta

import pytest

from redraft import Conflict, InvalidInput, Job, NotFound, Policy, Status
from redraft.client.synchronous import wait_for
from redraft.storage.redis.queues import run_of

ASK = {"prompt": "Say it.", "guards": False}


def store_of(harness, use):
    async def run():
        return await use(harness._connection.store)

    return wait_for(run())


def taken(harness, slots, times):
    """The tenant of each message that a worker with so many free slots would get."""
    owners = []
    for _ in range(times):
        for message in store_of(harness, lambda store: store.queues.take(["default"], slots)):
            owners.append(harness.client.get(run_of(message)[1]).tenant)
    return owners


def submit(harness, tenant, count=1, job="generate", **options):
    return [harness.client.submit(job, ASK, tenant=tenant, **options) for _ in range(count)]


@pytest.fixture
def harness(new_harness):
    """Each call holds about 150 tokens, and uses 52."""
    made = new_harness(max_output_tokens=60, prices={"scripted": {"input": 1000, "output": 1000}})
    made.model.replies.extend(["word " * 49 + "end."] * 300)
    return made


def test_a_newcomer_goes_before_a_long_backlog(harness):
    submit(harness, "acme", 50)
    assert taken(harness, 1, 5) == ["acme"] * 5
    submit(harness, "globex")
    assert taken(harness, 1, 2) == ["globex", "acme"]


@pytest.mark.parametrize("slots", [1, 2, 3, 12])
def test_tenants_with_backlogs_get_equal_shares(harness, slots):
    for tenant in ("acme", "globex", "initech"):
        submit(harness, tenant, 20)
    owners = taken(harness, slots, 24 // slots)
    assert all(7 <= owners.count(each) <= 9 for each in ("acme", "globex", "initech")), owners


@pytest.mark.parametrize(("crowd", "single"), [(None, "globex"), ("acme", None)])
def test_sessions_with_no_tenant_neither_block_a_tenant_nor_wait_for_one(harness, crowd, single):
    submit(harness, crowd, 30)
    taken(harness, 1, 3)
    submit(harness, single)
    assert single in taken(harness, 1, 2)


def test_a_stream_of_newcomers_does_not_starve_a_backlog(harness):
    submit(harness, "acme", 20)
    owners = []
    for number in range(10):
        submit(harness, f"new-{number}")
        owners += taken(harness, 1, 1)
    assert owners.count("acme") >= 2, owners


def test_a_tenants_sessions_run_in_order_and_a_retry_takes_its_turn(harness):
    ran = []
    job = Job(
        lambda name: ran.append(name) or str(len(ran)),
        name="named",
        policy={"backoff": {"initial": 0}},
    )
    job.scorer(lambda name, draft: name != "a0" or ran.count(name) > 1)
    harness.include(job)
    sessions = [harness.client.submit(job, f"a{n}", tenant="acme") for n in range(120)]
    assert harness.client.overview().queues[0].depth == 120
    harness.drain()
    assert all(each.get().passed for each in sessions)
    assert ran.index("a0", 50) < 110 and {*ran[:50]} == {f"a{n}" for n in range(50)}


@pytest.mark.parametrize("limit", [{"requests_per_minute": 6}, {"tokens_per_minute": 600}])
@pytest.mark.parametrize("crowd", ["acme", None])
@pytest.mark.long
def test_tenants_take_turns_at_a_rate_limit(new_harness, limit, crowd):
    harness, asked = new_harness(rate_limits={"*": limit}, max_output_tokens=60), []

    async def ask(whose: str, ctx):
        reply = await ctx.chat(whose)
        asked.append(whose)
        return reply

    job = Job(ask)
    harness.include(job)
    harness.model.replies.extend(["word " * 49 + "end."] * 100)
    for _ in range(40):
        harness.client.submit(job, "crowd", tenant=crowd)
    harness.advance(0)
    harness.advance(11)
    before = len(asked)
    for _ in range(3):
        harness.client.submit(job, "few", tenant="globex")
    harness.drain()
    places = [n for n, whose in enumerate(asked[before:]) if whose == "few"]
    assert len(asked) == 43 and places[0] <= 1 and places[-1] <= 6, places


def test_each_call_takes_a_turn_and_a_tenants_oldest_session_goes_first(new_harness):
    harness, asked = new_harness(rate_limits={"*": {"requests_per_minute": 30}}), []

    async def ask(orders: tuple[str, int], ctx):
        for number in range(orders[1]):
            await ctx.chat(f"{orders[0]} {number}")
        return "Done."

    harness.include(job := Job(ask))
    harness.model.default = lambda request: asked.append(request.messages[-1].content) or "Fine."
    for number in range(8):
        harness.client.submit(job, (f"acme{number}", 4), tenant="acme")
        harness.client.submit(job, ("globex", 1), tenant="globex")
    harness.drain()
    assert len(asked) == 40 and sum(each.startswith("globex") for each in asked[:20]) == 8, asked
    assert asked.index("acme0 3") < asked.index("acme7 0"), asked


def test_post_steps_take_their_tenants_turn(harness):
    job = Job(lambda input: "draft", name="posting")
    job.step(lambda input: None, name="tell", phase="post")
    harness.include(job)
    for session in submit(harness, "acme", 10, job=job, delay=60):
        session.cancel()
    submit(harness, None)
    assert None in taken(harness, 1, 4)


def test_a_call_waits_for_the_next_period_rather_than_be_cut_short(new_harness):
    harness = new_harness(max_output_tokens=600)
    harness.model.default = "word " * 499 + "end."
    harness.client.tenant("acme").set_budget(tokens=1400, period=60)
    sessions = submit(harness, "acme", 4)
    harness.drain()
    assert all(each.get().passed for each in sessions)
    assert [each.max_tokens for each in harness.model.requests] == [600] * 4


def test_room_that_is_freed_goes_to_the_line_and_not_to_a_later_submit(new_harness):
    harness = new_harness(rate_limits={"*": {"requests_per_minute": 1}})
    harness.model.replies.extend(["Fine."] * 3)
    submit(harness, "acme")
    harness.advance(0)
    [waiting] = submit(harness, "globex")
    harness.advance(0)
    harness.db.hdel(f"{harness.prefix}rate:scripted", "requests_at")
    [later] = submit(harness, "acme")
    harness.advance(0)
    assert (waiting.get().status, later.get().reason) == ("waiting", "rate_limit")
    harness.drain()
    assert waiting.get().passed and later.get().passed


def test_each_tenant_has_its_own_keys(harness):
    [ours], [theirs], [nobodys] = (submit(harness, each, key="k") for each in ("a", "b", None))
    assert len({ours.id, theirs.id, nobodys.id}) == 3
    assert not submit(harness, "a", key="k")[0].created
    assert harness.client.session_for("generate", "k", tenant="b").get().tenant == "b"
    for other in ("b", None):
        with pytest.raises(Conflict, match="not of this tenant"):
            submit(harness, other, session_id=ours.id, on_change="restart", rerun=True)


@pytest.mark.parametrize("name", ["", "a b", "a:b", "x" * 129, 7])
def test_a_bad_name_is_refused(harness, name):
    for use in (lambda: submit(harness, name), lambda: harness.client.tenant(name)):
        with pytest.raises(InvalidInput, match="tenant name"):
            use()


def test_usage_and_lists_are_the_tenants_own(harness):
    ours, acme = submit(harness, "acme", 5), harness.client.tenant("acme")
    submit(harness, "globex", 2), submit(harness, None)
    assert acme.status().open[Status.QUEUED] == 5
    ours[0].cancel()
    harness.drain()
    results = [each.get() for each in ours]
    assert acme.usage().tokens == sum(each.usage.tokens for each in results) > 0
    assert acme.usage().cost == pytest.approx(sum(each.usage.cost for each in results))
    assert (acme.status().sessions, sum(acme.status().open.values())) == (5, 0)
    first = acme.list(limit=3)
    listed = [*first, *acme.list(cursor=first.cursor)]
    assert [each.session_id for each in listed] == [each.id for each in reversed(ours)]
    assert [each.session_id for each in acme.list(status="cancelled")] == [ours[0].id]
    assert not acme.list(job="other").items and harness.client.tenant("nobody").usage().calls == 0


def test_an_expired_result_leaves_the_list_and_its_usage_stays(new_harness):
    harness = new_harness(result_ttl=60)
    harness.model.default = "A draft."
    submit(harness, "acme")
    harness.drain()
    harness.advance(61)
    acme = harness.client.tenant("acme")
    assert (acme.status().sessions, acme.list().items, acme.usage().calls) == (0, [], 1)


@pytest.mark.parametrize("cap", [{"tokens": 500}, {"cost": 0.5}])
def test_a_budget_holds_its_tenant_alone_until_it_renews(harness, cap):
    acme = harness.client.tenant("acme")
    renews = acme.set_budget(**cap, period=3600).renews_at
    ours, [theirs] = submit(harness, "acme", 25), submit(harness, "globex")
    for _ in range(3):
        harness.advance(2)
    status, waiting = acme.status(), acme.list(status="waiting").items
    assert theirs.get().passed and 300 < status.usage.tokens == status.spent_tokens <= 500
    assert len(waiting) == status.open[Status.WAITING] > 10
    assert {each.reason for each in waiting} == {"budget"}
    assert all(f"renews at {renews:%Y-%m-%d %H:%M:%S} UTC" in each.error for each in waiting)

    versions = [each.updated_at for each in waiting]
    harness.advance(600)
    assert [each.updated_at for each in acme.list(status="waiting")] == versions

    harness.advance(3000)
    assert 300 < acme.status().spent_tokens <= 500 < acme.usage().tokens
    assert acme.status().renews_at == renews + timedelta(hours=1)
    harness.drain()
    assert all(each.get().passed and each.get().usage.calls == 1 for each in ours)


@pytest.mark.parametrize("raised", [{"tokens": 10_000}, {}])
def test_raising_or_lifting_a_budget_lets_the_waiting_go_at_once(harness, raised):
    acme = harness.client.tenant("acme")
    acme.set_budget(tokens=5, period="day")
    sessions = submit(harness, "acme", 3)
    harness.advance(2)
    assert acme.status().open[Status.WAITING] == 3 and "renews" not in sessions[0].get().error
    budget = acme.set_budget(**raised).budget
    assert (budget and budget.period) == ("day" if raised else None)
    harness.advance(0)
    assert all(each.get().passed and not each.get().error for each in sessions)


def test_setting_the_same_budget_again_keeps_its_count(harness):
    acme = harness.client.tenant("acme")
    acme.set_budget(tokens=1000, period=7200)
    submit(harness, "acme")
    harness.drain()
    assert acme.set_budget(tokens=1000, period=7200).spent_tokens == acme.usage().tokens > 0
    assert acme.set_budget(tokens=1000, period=3600).spent_tokens == 0


@pytest.mark.parametrize(
    ("now", "month", "day"),
    [
        ("2031-12-31T12:00", "2032-01-01", "2032-01-01"),
        ("2032-02-28T12:00", "2032-03-01", "2032-02-29"),
        ("2100-02-02T00:01", "2100-03-01", "2100-02-03"),
    ],
)
def test_days_and_months_are_the_calendars(harness, now, month, day):
    def utc(text):
        return datetime.fromisoformat(text).replace(tzinfo=UTC)

    harness.advance((utc(now) - datetime.now(UTC)).total_seconds())
    acme = harness.client.tenant("acme")
    assert acme.set_budget(cost=1).renews_at == utc(month)
    assert acme.set_budget(cost=1, period="day").renews_at == utc(day)


@pytest.mark.parametrize(
    "bad", [{"tokens": 0}, {"cost": -1}, {"cost": 1, "period": "week"}, {"period": "day"}]
)
def test_a_bad_budget_is_refused(harness, bad):
    with pytest.raises(InvalidInput, match="budget is not valid"):
        harness.client.tenant("acme").set_budget(**bad)


def test_a_sessions_own_budget_still_ends_it(harness):
    harness.client.tenant("acme").set_budget(tokens=10_000)
    result = harness.run("generate", ASK, tenant="acme", policy=Policy(max_tokens=5))
    assert (result.status, result.reason) == ("exhausted", "budget")


def test_a_purge_leaves_only_the_tenants_usage_and_budget(harness):
    acme = harness.client.tenant("acme")
    acme.set_budget(tokens=200)
    secret = {"prompt": "A private matter."}
    ours = [harness.client.submit("generate", secret, tenant="acme") for _ in range(5)]
    harness.advance(2)
    [theirs] = submit(harness, "globex")
    ours += [harness.client.submit("generate", secret, tenant="acme") for _ in range(600)]
    with pytest.raises(Conflict, match="open sessions"):
        acme.purge()
    before = acme.status()
    assert acme.purge(force=True) == 605
    harness.drain()
    assert theirs.get().passed and acme.usage() == before.usage and before.usage.calls
    assert (acme.status().budget, acme.status().spent_tokens) == (
        before.budget,
        before.spent_tokens,
    )
    with pytest.raises(NotFound):
        ours[0].get()
    keys = [*harness.db.scan_iter(f"{harness.prefix}*")]
    assert [key for key in keys if "acme" in key or any(each.id in key for each in ours)] == [
        f"{harness.prefix}tenant:acme"
    ]
    assert acme.purge() == 0


def rows(count):
    return [ASK | {"id": n} for n in range(count)]


@pytest.mark.parametrize("tenant", ["acme", None])
def test_an_urgent_request_overtakes_its_own_tenants_backlog(harness, tenant):
    submit(harness, tenant, 50)
    [urgent] = submit(harness, tenant, urgent=True)
    taking = store_of(harness, lambda store: store.queues.take(["default"], 1))
    assert [run_of(message)[1] for message in taking] == [urgent.id]


def test_an_urgent_request_overtakes_its_own_tenants_wait_for_a_rate_limit(new_harness):
    harness = new_harness(rate_limits={"scripted": {"requests_per_minute": 1}})
    harness.model.default = "Fine."
    backlog = submit(harness, "acme", 20)
    harness.advance(0)
    [urgent] = submit(harness, "acme", urgent=True)
    harness.advance(0)
    harness.advance(61)
    assert urgent.get().passed and sum(each.get().passed for each in backlog) == 1


def test_a_tenants_budget_and_spend_cover_its_batch(harness):
    client, acme = harness.client, harness.client.tenant("acme")
    acme.set_budget(tokens=500)
    batch = client.submit_batch("generate", rows(20), name="all", tenant="acme", budget_tokens=9000)
    for _ in range(20):
        harness.advance(1)
    status = batch.status()
    assert 0 < acme.usage().tokens == status.usage.tokens <= 500
    assert (status.tenant, status.standing) == ("acme", "held_up")
    assert "budget of the tenant 'acme'" in status.waiting_for
    acme.set_budget(tokens=5000)
    harness.drain()
    [line] = client.spend(by=["tenant", "month"])
    assert (line.tenant, line.calls, batch.status().counts["passed"]) == ("acme", 20, 20)
    assert line.input_tokens + line.output_tokens == acme.usage().tokens


def test_a_batchs_own_budget_still_pauses_it_under_its_tenants(harness):
    harness.client.tenant("acme").set_budget(tokens=9000)
    batch = harness.client.submit_batch("generate", rows(20), tenant="acme", budget_tokens=300)
    harness.drain()
    assert (batch.status().state, batch.status().reason) == ("paused", "budget")


def test_tenants_share_no_batch_no_draft_and_no_inbox_and_a_purge_takes_the_batch(harness):
    client, policy = harness.client, {"review_below": 1, "max_attempts": 1}
    failing = [each | {"contains": "nothing"} for each in rows(3)]
    for name in ("acme", "globex"):
        client.submit_batch("generate", failing, name=f"of-{name}", tenant=name, policy=policy)
        harness.drain()
    assert len(harness.model.requests) == 6
    assert [each.tenant for each in client.inbox(tenant="acme")] == ["acme"] * 3
    for other in ("globex", None):
        with pytest.raises(Conflict, match="belongs to the tenant 'acme'"):
            client.submit_batch("generate", failing, name="of-acme", tenant=other)
    with pytest.raises(Conflict, match="open sessions"):
        client.tenant("acme").purge()
    assert client.tenant("acme").purge(force=True) == 3
    assert [each.name for each in client.batches()] == ["of-globex"]
    assert {each.tenant for each in client.inbox()} == {"globex"}
    assert {each.kind for each in client.history(tenant="acme")} == {"call"}
