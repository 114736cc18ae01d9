import pytest

from tests.support.delivery import BATCH, finish, number, rows, sent, submit, wait_until


def test_a_rerun_keeps_the_calls_that_it_does_not_touch(worker, provider):
    given = rows(6, contains="row")
    batch = sent(worker, provider, given)
    given[1]["prompt"] = "row 11"
    given[2]["max_words"] = 9
    submit(worker, given, policy={"delivery": "now"})
    finish(worker, provider, batch, 6)
    assert [(number(call)) for call in provider.billed if not call.half_price] == [11]
    assert list(batch.results())[1].output.endswith("row 11")


@pytest.mark.parametrize(("change", "judged"), [({"max_words": 9}, 3), ({"rubric": "Short."}, 6)])
def test_a_judges_call_is_kept_if_the_new_checks_would_make_the_same(
    worker, provider, change, judged
):
    given = rows(3, contains="row", rubric="Plain.")
    batch = sent(worker, provider, given)
    provider.end(provider.latest)
    wait_until(worker, lambda: len(provider.sizes) == 2)
    provider.end(provider.latest)
    submit(worker, [row | change for row in given])
    finish(worker, provider, batch, 3)
    assert sum("You judge" in call.text for call in provider.billed) == judged


@pytest.mark.parametrize(
    ("then", "model"), [("openai:gpt-5-mini", "gpt-5-mini"), ("openai:gpt-4o-mini", "gpt-4o-mini")]
)
def test_a_reply_is_used_only_while_its_model_is_in_the_pool(worker, provider, then, model):
    policy = BATCH | {"ladder": "learned", "models": ["openai:gpt-4o-mini"]}
    batch = sent(worker, provider, rows(2, contains="row"), policy=policy)
    submit(worker, rows(2, contains="row"), policy=policy | {"models": [then], "delivery": "now"})
    provider.holds = False
    worker.drain()
    assert {result.attempts[0].model for result in batch.results()} == {then}
    assert [call.model for call in provider.billed][2:] == [model] * 2 * (model != "gpt-4o-mini")


def test_a_bad_rung_that_is_added_later_loses_no_reply(worker, provider):
    ladder = ["openai:gpt-4o-mini", "openai-chat:gpt-4o"]
    batch = sent(worker, provider, rows(4), policy=BATCH | {"models": ladder[:1]})
    submit(worker, rows(4), policy=BATCH | {"models": ladder})
    provider.holds = False
    worker.drain()
    assert batch.status().reason == "bad_model"
    finish(worker, provider, submit(worker, rows(4), policy=BATCH | {"models": ladder[:1]}), 4)


def test_replies_that_a_paused_batch_had_not_read_outlast_its_deadline(worker, provider):
    batch = sent(worker, provider, rows(4), deadline=3600)
    batch.pause()
    provider.end(provider.latest)
    wait_until(worker, lambda: batch.status().state == "done", step=600)
    finish(worker, provider, submit(worker, rows(4)), 4)


def test_calls_that_were_not_sent_follow_a_rerun_to_another_delivery(worker, provider):
    submit(worker, rows(4))
    worker.advance(0)
    finish(worker, provider, submit(worker, rows(4), policy={"delivery": "now"}), 4)
    assert provider.sizes == []


@pytest.mark.parametrize(("first", "then"), [("now", "batch"), ("batch", "now")])
def test_a_row_that_a_new_rule_sends_back_takes_the_new_delivery(worker, provider, first, then):
    finish(worker, provider, submit(worker, rows(2, contains="row"), policy={"delivery": first}), 2)
    provider.reply = lambda call: "A new row."
    batch = submit(worker, rows(2, contains="new"), policy={"delivery": then})
    finish(worker, provider, batch, 2)
    assert [call.half_price for call in provider.billed[2:]] == [then == "batch"] * 2


@pytest.mark.parametrize("when", ["still there", "come back", "being judged"])
def test_going_back_to_a_prompt_buys_none_of_its_replies_again(worker, provider, when):
    first = rows(3, contains="row", rubric="Plain.")
    second = [row | {"prompt": f"Again: {row['prompt']}"} for row in first]
    batch = sent(worker, provider, first)
    provider.slow_to_cancel, ours = True, provider.latest
    if when == "being judged":
        provider.end(ours)
        wait_until(worker, lambda: provider.latest is not ours)
        ours = provider.latest
    submit(worker, second)
    wait_until(worker, lambda: provider.latest is not ours)
    if when == "come back":
        provider.end(ours)
        wait_until(worker, lambda: len(batch.status().at_provider) == 1)
    submit(worker, first)
    worker.advance(5)
    for each in provider.batches.values():
        provider.end(each)
    finish(worker, provider, batch, 3)
