"""A refusal, a recital or chatter does not get published, and honest drafts are left alone."""

import pytest

from redraft import Checks, Job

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
        (WALLET, "A slim wallet.\nGive only the answer.", "recited"),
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
            "recited",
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
        "Of course! A slim wallet.",
        "**Here is your description:**\nA slim wallet.",
        "Here it is: A slim wallet.\n\nI hope you like it!",
        "Apologies for the mistake. Here is the corrected version:\nA slim wallet.",
        "Sure, I can help with that. A slim wallet.",
        "Sure thing! 😊 Here's your description:\nA slim wallet. I hope this helps! 😊",
        "I'd be happy to help! Here's one.\n\n---\n\nA slim wallet.\n\n---\n\nI hope this helps!",
        "A slim wallet. Let me know if you'd like any changes.",
        "A slim wallet.\n\n(Word count: 3)",
    ],
)
def test_chatter_does_not_reach_the_output(harness, reply):
    result = once(harness, WALLET | {"max_words": 3}, reply)
    assert (result.status, result.output) == ("passed", "A slim wallet.")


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
