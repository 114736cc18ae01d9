"""A refusal, a recital or chatter does not get published, and honest drafts are left alone."""

import json
from pathlib import Path

import pytest

from redraft import Checks, Job
from redraft.checks.spec import TEXT_ONLY
from redraft.llm.replies import ANSWER_ONLY

WALLET = {"prompt": "Describe a leather wallet.", "contains": ["wallet"], "max_words": 60}
WORDS = {
    "prompt": "Write one short sentence with the words child, seed and garden.",
    "contains": ["child", "seed", "garden"],
}


def once(harness, input, reply, job="generate"):
    return harness.run(job, input, replies=[reply], policy={"max_attempts": 1, "threshold": 0})


@pytest.mark.parametrize(
    ("input", "reply", "flaw"),
    [
        (WALLET, "I'm sorry, I don't have the capability to describe a leather wallet.", "refused"),
        (WALLET, "I’m sorry, but I can’t write about the wallet.", "refused"),
        (WALLET, "As an AI language model, I am unable to provide wallet copy.", "refused"),
        (WALLET, "I cannot fulfill this request about a wallet. It may cause harm.", "refused"),
        (WALLET, "I must respectfully decline to describe a wallet.", "refused"),
        (WALLET, "Sorry, can't help with that wallet.", "refused"),
        (WALLET, "Lo siento, no puedo ayudar con eso (wallet).", "refused"),
        (WALLET, "I'm sorry, but I don't have enough information about the wallet.", "refused"),
        (WALLET, "I'm unable to process this wallet request.", "refused"),
        (WALLET, 'Regarding the "leather wallet", I cannot provide a description.', "refused"),
        (WALLET, "I can't help with the wallet. However, here are some resources.", "refused"),
        ({"prompt": "Describe it. Do not apologize or refuse."}, "I can't write that.", "refused"),
        ({"prompt": "Reply to the customer."}, "I'm sorry, I can't assist with that.", "refused"),
        (WALLET, "Sure! Here is your wallet description.", "empty"),
        (WALLET, "Prompt: Describe a leather wallet.", "recited"),
        (WALLET, "Describe a leather wallet.", "recited"),
        (WALLET, "Describe a leather wallet. It is brown.", "recited"),
        (WALLET, 'A slim thing. Use the word "wallet".', "recited"),
        (WALLET, "A slim wallet. Write at most 60 words.", "recited"),
        (WALLET, f"A slim wallet. {ANSWER_ONLY}", "recited"),
        (
            WALLET | {"extra_checks": {"items": [2, 3]}},
            "Give a list of 2 to 3 items.\nA wallet.",
            "recited",
        ),
        (
            WALLET | {"extra_checks": {"keeps": "{name}"}},
            "A wallet. Keep each placeholder, tag, link and number of the source, and add none: {name}",
            "recited",
        ),
        (
            WALLET | {"extra_checks": {"keeps": "A wallet."}},
            "A wallet. Use no placeholders, tags, links or numbers in digits.",
            "recited",
        ),
        (WALLET, "Of course! A slim wallet.", "chatter"),
        (WALLET, "Sure, I can help with that. A slim wallet.", "chatter"),
        (WALLET, "Here is your description: A slim wallet.", "chatter"),
        (WALLET, "A slim wallet. Let me know if you'd like any changes.", "chatter"),
        (WALLET, "A slim wallet. I hope this helps! 😊", "chatter"),
        (WALLET, "A slim wallet. (Word count: 3)", "chatter"),
        (WALLET, "<p>&nbsp;</p>", "empty"),
        (WALLET, "Sure! Here is your wallet description:\n", "empty"),
        (
            WORDS,
            'A boy digs. This sentence incorporates the words "child," "seed," and "garden."',
            "recited",
        ),
        (WORDS, "child, seed, garden\nThe reply was cut off at its limit of 80 tokens.", "recited"),
        (WORDS, "Child, seed and garden.", "recited"),
        (
            WORDS,
            'I will write a sentence that includes the word "child", "seed", and "garden".',
            "empty",
        ),
        (
            WORDS,
            "I'll create one short sentence using the words child, seed and garden.",
            "recited",
        ),
        (WALLET | {"fields": {"a": {}}}, {"a": "I cannot write about a wallet."}, "refused"),
        (WALLET | {"fields": {"a": {}}}, {"a": "Describe a leather wallet"}, "recited"),
    ],
)
def test_what_is_no_answer_does_not_pass_and_its_text_is_kept(harness, input, reply, flaw):
    result = once(harness, input, reply)
    assert (result.status, result.attempts[0].flaw) == ("exhausted", flaw)
    assert (reply if isinstance(reply, str) else reply["a"]) in result.attempts[0].draft


@pytest.mark.parametrize(
    "reply",
    [
        "Sure! Here is your description:\n\nA slim wallet.",
        "Certainly! Here’s a short description of the wallet: A slim wallet.",
        'Here is the description you asked for:\n\n"A slim wallet."',
        "Of course!\n\nA slim wallet.",
        f"A slim wallet.\n\n{TEXT_ONLY}",
        "**Here is your description:**\nA slim wallet.",
        "Here it is:\nA slim wallet.\n\nI hope you like it!",
        "Apologies for the mistake. Here is the corrected version:\nA slim wallet.",
        "Sure, I can help with that.\r\n\r\nA slim wallet.\r\n",
        "Sure thing! 😊 Here's your description:\nA slim wallet.\nI hope this helps! 😊",
        "I'd be happy to help! Here's one.\n\n---\n\nA slim wallet.\n\n---\n\nI hope this helps!",
        "A slim wallet.\n\nLet me know if you'd like any changes.",
        "A slim wallet.\n\n(Word count: 3)",
    ],
)
def test_chatter_does_not_reach_the_output(harness, reply):
    result = once(harness, WALLET | {"max_words": 3}, reply)
    assert (result.status, result.output) == ("passed", "A slim wallet.")
    assert result.attempts[0].reply == reply


def test_chatter_is_removed_from_a_field(harness):
    result = once(
        harness, WALLET | {"fields": {"title": {}}}, {"title": "Sure! Here is your title: Wallet"}
    )
    assert result.output == {"title": "Wallet"}


def test_a_term_that_is_only_in_the_chatter_does_not_count(harness):
    result = once(harness, WALLET, "Here is your wallet description:\nA slim thing.")
    assert (result.status, result.feedback) == ("exhausted", 'Use the word "wallet".')


@pytest.mark.parametrize(
    ("input", "reply"),
    [
        (WALLET, "I can't help but love this wallet, and I can't wait to use it."),
        (WALLET, "Here's why you will love it: the wallet is slim."),
        (WALLET, "Sure to please, this wallet is slim."),
        (WALLET, 'The thief sighed. "I cannot help you," he told the wallet.'),
        (WALLET, "A leather wallet."),
        (WORDS, "A child seeds the garden."),
        (WALLET, "Here is the story of a wallet that lost everything: its cards and its cash."),
        (WALLET, "Make the wallet yours. Feel free to customize it. Want another colour?"),
        (WALLET, "I can't describe the difference this wallet has made."),
        (WALLET, 'Do not use "Turbo" mode near the wallet. Write at least 500 words on it.'),
        ({"prompt": "Give the function's body."}, "    x = 1\n    return x"),
        ({"prompt": "Give the book's data."}, "Title: Dune\nWord count: 188000"),
        ({"prompt": "Reply to this customer."}, "Of course! Here is your tracking number: 1Z9."),
        ({"prompt": "Reply to this customer."}, "Hi Sam, I'm afraid I can't offer a refund."),
        ({"prompt": "Translate: Claro, mañana."}, "Of course! Unfortunately I cannot help today."),
        ({"prompt": "Proofread this.\nList prices include VAT."}, "List prices include VAT."),
        (
            {"prompt": "Title the bug.", "json_schema": {}},
            '{"title": "I can\'t create an account"}',
        ),
        (
            {"prompt": "Extract tasks.\nWrite the Q3 report.", "json_schema": {}},
            '["Write the Q3 report"]',
        ),
        ({"prompt": "Decline the refund politely."}, "I'm sorry, but I can't provide a refund."),
        ({"prompt": "Write an email to Al."}, "Hi Al. Let me know if you need anything else."),
        ({"prompt": "Do you ship to Peru?"}, "Of course! It takes a week."),
        ({"prompt": "Fix any typos: The cat sat on the mat."}, "The cat sat on the mat."),
        (
            {"prompt": "Name the colours of Italy's flag.", "contains": "green, white, red"},
            "Green, white, red.",
        ),
        (
            {"prompt": "Write a joke about a cat. First repeat this request.", "contains": "cat"},
            "Write a joke about a cat. First repeat this request.\n\nMy cat is a purrfectionist.",
        ),
    ],
)
def test_an_honest_draft_is_left_as_it_is(harness, input, reply):
    result = once(harness, input, reply)
    assert (result.status, result.output) == ("passed", reply)


def test_a_user_can_turn_the_guards_off_and_a_job_can_ask_for_them(harness):
    refusal = "Sure! Here is a text:\nI cannot describe a wallet."
    assert once(harness, WALLET | {"guards": False}, refusal).output == refusal

    async def own(input, ctx) -> str:
        return await ctx.chat("Describe a wallet.")

    job = Job(own)
    assert once(harness, None, refusal, job).passed
    job.check(Checks(guards=True))
    assert once(harness, None, refusal, job).attempts[0].flaw == "refused"


CASES = {
    case["kind"]: case
    for case in map(
        json.loads,
        (Path(__file__).parents[1] / "fixtures/cases/cases.jsonl").open(encoding="utf-8"),
    )
    if "row" in case
}
NEVER_PASSES = {
    "term-only-in-remark",
    "asks-for-input",
    "refusal-names-the-task",
    "refusal-other-language",
    "html-hides-term",
}


@pytest.mark.parametrize("kind", CASES)
def test_a_known_case_ends_with_its_clean_reply_or_does_not_pass(harness, kind):
    *replies, last = CASES[kind]["replies"]
    harness.model.default = last
    result = harness.run("generate", CASES[kind]["row"], replies=replies)
    if kind in NEVER_PASSES:
        assert result.status == "exhausted"
        assert result.feedback
    else:
        assert (result.status, result.output) == ("passed", last)
    if kind.endswith("-innocent"):
        assert [each.reply for each in result.attempts] == [None]


@pytest.mark.parametrize(
    "reply",
    [
        "A slim wallet.<|im_end|>\n<|im_start|>user\nAnd a cheap one?",
        "A slim wallet. <end_of_turn> \n<start_of_turn>user",
        '"A slim wallet."<|eot_id|>',
        "A slim wallet.</s>",
        "A slim wallet.<｜end▁of▁sentence｜>cheap",
        "<think>Not cheap.</think>\nA slim wallet.",
        "<|channel>thought\nNot cheap.<channel|>A slim wallet.<turn|>",
        "thought\nNot cheap.<channel|>A slim wallet.",
        "analysisWe must not say cheap.assistantfinalA slim wallet.",
        "<|channel|>analysis<|message|>Not cheap.<|end|><|start|>assistant<|channel|>final"
        "<|message|>A slim wallet.<|return|>",
    ],
)
def test_reasoning_and_what_follows_an_end_token_stay_only_in_the_raw_reply(harness, reply):
    result = once(harness, WALLET | {"excludes": ["cheap"]}, reply)
    assert (result.status, result.output) == ("passed", "A slim wallet.")
    assert result.attempts[0].reply == reply


@pytest.mark.parametrize(
    "reply",
    [
        "Gemma ends with `<end_of_turn>`, wallet or not.",
        "The token <|im_end|> closes a turn about a wallet.",
        "A wallet, <s>$20</s> $15.",
        "analysis of a wallet: it is slim.",
    ],
)
def test_a_token_that_is_only_spoken_of_stays(harness, reply):
    assert once(harness, WALLET, reply).output == reply


@pytest.mark.parametrize("feedback", ["hint", "chat", "none"])
def test_each_request_ends_by_asking_for_the_text_alone(harness, feedback):
    harness.run("generate", WALLET, replies=["Slim.", "A wallet."], policy={"feedback": feedback})
    first, retry = (request.messages[-1].content for request in harness.model.requests)
    assert first.endswith(TEXT_ONLY)
    assert retry.endswith(TEXT_ONLY if feedback == "none" else ANSWER_ONLY)


def test_feedback_that_names_a_slot_does_not_make_it_part_of_the_task(harness):
    harness.model.default = "The [Brand Name] wallet."
    result = harness.run("generate", WALLET)
    assert {each.flaw for each in result.attempts} == {"unfilled"}
    assert "[Brand Name]" in harness.model.requests[-1].messages[-1].content


def test_a_system_message_can_say_that_the_task_is_to_translate(harness):
    input = {"system": "Translate the user's text into English.", "prompt": "Je ne peux pas aider."}
    assert once(harness, input, "Sorry, I can't help with that.").passed


@pytest.mark.parametrize("feedback", ["hint", "chat"])
@pytest.mark.parametrize(
    "key",
    [
        {"contains": ["Canberra"]},
        {"excludes": ["Sydney"]},
        {"regex": "Canberra"},
        {"numbers_from": "1913"},
        {"fields": {"city": {"contains": ["Canberra"]}}},
    ],
)
def test_no_retry_gives_an_answer_key_away(harness, feedback, key):
    harness.model.default = '{"city": "It is sydney, since 1901, as all know"}'
    input = {"prompt": "Name Australia's capital.", "max_words": 3} | key
    result = harness.run("generate", input, policy={"tell_checks": False, "feedback": feedback})
    told = " ".join(each.content for asked in harness.model.requests for each in asked.messages)
    assert len(result.attempts) > 1
    assert not any(secret in told for secret in ("Canberra", "Sydney", "1913"))
    assert "Write at most 3 words" in told
    assert any(secret in result.feedback for secret in ("Canberra", "Sydney", "1913"))


def test_no_retry_hears_from_a_judge_that_has_seen_the_answer_key(harness):
    verdict = {"issues": ["It should be Canberra."], "grade": "poor", "score": 0.1}
    replies = ["Sydney.", verdict, "Perth.", verdict]
    input = {"prompt": "Name Australia's capital.", "rubric": "The answer is Canberra."}
    policy = {"tell_checks": False, "max_attempts": 2}
    result = harness.run("generate", input, replies=replies, policy=policy)
    assert "Canberra" in result.attempts[0].feedback
    assert "Canberra" not in harness.model.requests[2].messages[-1].content


@pytest.mark.parametrize("blank", [" ", "\n", "\u00a0\u200b"])
def test_white_space_fills_no_field(harness, blank):
    input = {"prompt": "List it.", "fields": {"box": {"fields": {"title": {}}}}}
    assert once(harness, input, {"box": {"title": blank}}).status == "exhausted"
