import json
import random
import re
from pathlib import Path

import pytest
from pydantic import BaseModel

from redraft import Checks, Context, InvalidInput, Job, Policy
from redraft.core.interruptions import NamedFailure, Outage
from redraft.core.status import Reason
from redraft.llm.request import Reply
from redraft.reports.page import report_page

NAMES = [
    a + b + c
    for a in "bdfgklmnprst"
    for b in ("alo", "eri", "umo", "iva", "ose")
    for c in "bdfgklmnprst"
]


def name_in(text):
    return re.search(r"Describe (\w+)", text)[1]


def own(request):
    return name_in(request.messages[-1].content)


def shown(request):
    """Each example's name and answer."""
    turns = [each for each in request.messages if each.role != "system"][:-1]
    return [(name_in(a.content), b.content) for a, b in zip(turns[::2], turns[1::2], strict=True)]


def rows(count, start=0, **more):
    names = NAMES[start : start + count]
    return [
        {"id": name, "prompt": f"Describe {name}", "contains": "fine", **more} for name in names
    ]


class Shop:
    def __init__(self, harness):
        self.harness, self.client = harness, harness.client
        self.reply = lambda request: f"A fine {own(request)} for you."
        harness.model.default = lambda request: self.reply(request)

    def run(self, given, job="generate", name="shop", policy=None, **options):
        self.harness.model.requests.clear()
        policy = {"examples": 1} if policy is None else policy
        self.batch = self.client.submit_batch(job, given, name=name, policy=policy, **options)
        self.harness.drain()
        self.results = {each.key: each for each in self.batch.results()}
        return [*self.harness.model.requests]

    def add(self, start, **options):
        (request,) = self.run(rows(1, start), append=True, **options)
        return shown(request)

    def id(self, number):
        return self.results[NAMES[number]].session_id


@pytest.fixture
def shop(harness):
    return Shop(harness)


def test_no_row_sees_another_by_default_or_with_an_answer_key(shop):
    for policy in (
        {},
        {"examples": 2, "tell_checks": False},
        {"learn": True, "tell_checks": False},
    ):
        requests = shop.run(rows(20), name=str(policy), policy=policy, fresh=True, first_wave=1)
        assert {len(each.messages) for each in requests} == {1}
        assert shop.batch.report().examples is None


def test_passed_rows_are_earlier_turns_after_the_system_message_and_stay_the_same(shop):
    requests = shop.run(rows(30, system="Be brief."), policy={"examples": 2}, first_wave=1)
    last = requests[-1]
    assert [each.role for each in last.messages] == ["system", *["user", "assistant"] * 2, "user"]
    assert last.messages[1] == requests[0].messages[1]
    assert shown(last)[0] == (NAMES[0], f"A fine {NAMES[0]} for you.")
    assert all(each.messages[:-1] == last.messages[:-1] for each in requests[5:])
    result = shop.results[own(last)]
    assert result.attempts[0].examples == tuple(shop.results[n].session_id for n, _ in shown(last))
    (call,) = shop.client.history(result.session_id, kind="call").items
    assert [each.role for each in call.prompt] == ["system", "user"]


def test_an_example_has_no_feedback_and_its_tidied_text(shop):
    replies = iter(["Poor.", 'Here is the description:\n\n"A fine thing for you."'])
    shop.reply = lambda request: next(replies, "This is fine too.")
    first, _ = shop.run(rows(1))
    (request,) = shop.run(rows(1, 1), append=True)
    assert [each.content for each in request.messages[:2]] == [
        first.messages[0].content,
        "A fine thing for you.",
    ]


def test_edits_come_first_then_approvals_and_a_purged_or_rejected_row_stops_being_one(shop):
    shop.reply = lambda r: f"A {'poor' if own(r) in NAMES[1:3] else 'fine'} {own(r)} for you."
    shop.run(rows(4), policy={"review_below": 1, "max_attempts": 1})
    policy = {"examples": 3}
    assert {name for name, _ in shop.add(10, policy=policy)} == {NAMES[0], NAMES[3]}
    shop.client.approve(shop.id(1), overrule=True)
    shop.client.approve(shop.id(2), edit="Fine words by a person.")
    assert shop.add(11, policy=policy)[:2] == [
        (NAMES[2], "Fine words by a person."),
        (NAMES[1], f"A poor {NAMES[1]} for you."),
    ]
    shop.client.purge(shop.id(2))
    shop.client.reject(shop.id(1), seen=shop.client.get(shop.id(1)).revision)
    later = [name for name, _ in shop.add(12, policy=policy)]
    assert len(later) == 3
    assert not {*later} & {*NAMES[1:3]}
    assert "by a person" not in str(shop.client.history(limit=500).items)


def test_examples_change_no_row(shop):
    shop.run(rows(8), policy={})
    for policy in ({"examples": 2}, {"examples": "learned"}, {"learn": True}, {}):
        assert shop.run(rows(8), policy=policy) == []
        assert shop.batch.submitted.changed == 0


def test_rows_that_were_taken_over_are_examples_and_those_of_an_earlier_prompt_are_not(shop):
    Path("job.toml").write_text('prompt = "Describe {id}"\ncontains = ["fine"]')
    given = [{"id": name} for name in NAMES[:4]]
    shop.run(given[:2], "job.toml", name="old", policy={})
    assert shop.run(given[:2], "job.toml") == []
    assert shown(*shop.run(given[2:3], "job.toml", append=True))
    Path("job.toml").write_text('prompt = "Describe {id} well"\ncontains = ["fine"]')
    assert not shown(*shop.run(given[3:], "job.toml", append=True))


def test_each_stage_has_its_own(shop):
    stages = '[stages.a]\nprompt = "Describe {id}"\n[stages.b]\nprompt = "Describe {id} again"'
    Path("job.toml").write_text(stages)
    requests = shop.run([{"id": name} for name in NAMES[:12]], "job.toml", first_wave=1)
    for request in requests:
        assert len({"again" in e.content for e in request.messages if e.role == "user"}) == 1
    report = shop.batch.report()
    assert all(each.examples.with_examples.passed > 5 for each in report.stages.values())
    assert "Examples of the stage b" in report_page(report)


def test_single_sessions_see_only_those_of_their_own_tenant(shop):
    def submit(number, tenant):
        shop.client.submit("generate", rows(1, number)[0], tenant=tenant, policy={"examples": 3})
        shop.harness.drain()
        return [name for name, _ in shown(shop.harness.model.requests[-1])]

    shop.run(rows(2, 20), tenant="a")
    tenants = ["a", "b", None, "a", "b", None]
    seen = [submit(number, tenant) for number, tenant in enumerate(tenants)]
    assert seen == [[], [], [], NAMES[:1], NAMES[1:2], NAMES[2:3]]


@pytest.mark.parametrize("meanwhile", ["edit", "purge"])
def test_a_resumed_attempt_sees_the_same_unless_it_has_been_withdrawn(shop, meanwhile):
    shop.run(rows(2), first_wave=1)
    first, usual = shop.id(0), shop.reply

    def down(request):
        raise Outage("down", 1000)

    shop.reply = down
    shop.client.submit_batch(
        "generate", rows(1, 5), name="shop", policy={"examples": 1}, append=True
    )
    shop.harness.advance(0)
    before = shop.harness.model.requests[-1]
    assert shown(before)[0][0] == NAMES[0]
    if meanwhile == "edit":
        shop.client.approve(first, edit="Fine words.", seen=shop.client.get(first).revision)
    else:
        shop.client.purge(first)
    shop.reply = usual
    shop.harness.drain()
    after = shop.harness.model.requests[-1]
    assert after is not before
    assert shown(after) == (shown(before) if meanwhile == "edit" else [])
    assert shop.batch.status().active == 0


def test_a_copy_does_not_pass_and_the_retry_is_not_shown_what_it_copied(shop):
    usual = shop.reply
    shop.reply = lambda request: shown(request)[0][1] if shown(request) else usual(request)
    shop.run(rows(3), first_wave=1)
    copied, second = shop.results[NAMES[2]].attempts
    assert (copied.flaw, copied.examples, second.examples) == ("copied", (shop.id(0),), ())
    assert all(each.output == f"A fine {name} for you." for name, each in shop.results.items())
    assert shop.batch.report().examples.with_examples.copied == 2


def test_a_request_that_examples_make_too_long_is_sent_without_them(shop):
    usual = shop.reply

    def short_context(request):
        if shown(request):
            raise NamedFailure(Reason.BAD_REQUEST, "The prompt is too long.")
        return usual(request)

    shop.reply = short_context
    assert len(shop.run(rows(3), first_wave=1)) == 5
    assert all(e.passed and not e.attempts[0].examples for e in shop.results.values())


class Listing(BaseModel):
    title: str


def test_a_job_of_your_own_gets_them_in_its_conversation_alone(shop):
    async def listing(input: dict, ctx: Context) -> Listing:
        made = await ctx.chat(f"Describe {input['id']}", output=Listing)
        await ctx.chat("Describe nothing", history=False)
        return made

    job = Job(listing)
    shop.harness.include(job)
    job.check(Checks(rubric="It is kind."))
    shop.reply = lambda r: json.dumps(
        {"title": r.messages[-1].content[9:], "score": 1, "reason": "ok"}
    )
    requests = shop.run(rows(2), job, first_wave=1, policy={"examples": 1, "threshold": 0})
    (with_examples,) = [e for e in requests if "assistant" in {turn.role for turn in e.messages}]
    assert shown(with_examples) == [(NAMES[0], json.dumps({"title": NAMES[0]}))]


def test_a_job_that_reshapes_its_reply_is_shown_the_reply(shop):
    async def wrapped(input: dict, ctx: Context) -> dict:
        return {"text": await ctx.chat(f"Describe {input['id']}")}

    job = Job(wrapped)
    shop.harness.include(job)
    job.check(Checks(contains=["fine"]))
    requests = shop.run(rows(2), job, first_wave=1)
    assert shown(requests[-1]) == [(NAMES[0], f"A fine {NAMES[0]} for you.")]


def by_chance(without, with_examples, seed=0):
    def reply(request):
        chance = with_examples if shown(request) else without
        word = "fine" if random.Random(f"{own(request)}{seed}").random() < chance else "poor"
        asked = sum(len(each.content.split()) for each in request.messages)
        return Reply(f"A {word} {own(request)} for you.", asked, 5)

    return reply


@pytest.mark.parametrize(("without", "with_examples", "least"), [(0.1, 0.9, 60), (0.7, 0.2, 65)])
def test_it_learns_whether_examples_help(shop, without, with_examples, least):
    shop.reply = by_chance(without, with_examples)
    shop.run(rows(120), policy={"learn": True, "max_attempts": 1})
    assert shop.batch.status().counts["passed"] >= least
    report = shop.batch.report()
    examples = report.examples
    assert examples.with_examples.attempts + examples.without.attempts == 120
    better = examples.with_examples if with_examples > without else examples.without
    assert better.attempts > 60
    assert 0.4 < better.similarity < 0.6
    assert {*examples.by_set[0].examples} <= {*NAMES}
    assert "With examples," in report_page(report)


def test_examples_that_gain_nothing_are_not_worth_their_tokens(shop):
    shop.reply = by_chance(1, 1)
    requests = shop.run(rows(100), policy={"examples": "learned"})
    assert sum(bool(shown(each)) for each in requests[50:]) < 5


def test_learn_turns_on_what_is_not_set_beside_it():
    def learned(policy):
        return policy.examples, policy.feedback, policy.ladder

    assert learned(Policy(learn=True)) == ("learned", "learned", "fixed")
    pool = Policy(models=("a", "b"), examples=2)
    assert learned(pool.merged({"learn": True, "examples": "0"})) == (0, "learned", "learned")
    assert learned(pool.merged({"learn": True})) == ("learned", "learned", "learned")
    assert learned(pool.merged({"learn": True}).merged({"learn": False})) == (0, "hint", "fixed")
    for wrong in (9, -1, True, "some", 1.5):
        with pytest.raises(InvalidInput, match="from 0 to 8"):
            pool.merged({"examples": wrong})
