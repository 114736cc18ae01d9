"""`keeps`, `language`, `choices` and a range of `items`."""

from pathlib import Path

import pytest
from pydantic import ValidationError

from redraft import Checks, read_rows
from tests.checks.test_checks import feedback

PLURAL = "{n, plural, one {# file in {dir}} other {# files in {dir}}}"
SELECT = "{who, select, she {Her page} other {Their page}}"


@pytest.mark.parametrize(
    ("source", "draft"),
    [
        ("%s has %d files", "%d Dateien hat %s"),
        ("%s of %s", "%2$s 中的 %1$s"),
        ("Hi %(name)s, %.2f left, %@ %lld", "%@ %lld übrig: %.2f, %(name)s"),
        ("50% off, 100% sure", "50 % Rabatt, 100%ig sicher"),
        ("Save 20%", "%20 tasarruf"),
        ("Save 5% at -5 °C, 3-4 days", "−5 °C'de %5 tasarruf, 3 – 4 gün"),
        ("Hi {name}, {{count}} ${sum} {0:>5}", "{0:>5} ${sum} {{count}} {name}"),
        (
            PLURAL,
            "{n, plural, one {# plik w {dir}} few {# pliki w {dir}} other {# plików w {dir}}}",
        ),
        (PLURAL, "{n,plural,other{{dir}に#個}}"),
        (SELECT, "{who, select, she {Ihre Seite} other {Deren Seite}}"),
        (
            '<a href="/x?a=1&amp;b=2" title="Go">Go</a><br>',
            "<br/><a title='Los' href='/x?a=1&b=2'>Los</a>",
        ),
        ('<a href="{url}"><0>Go</0></a>', '<a href="{url}"><0>Los</0></a>'),
        ("See https://a.example/p%20d?x=1.", "（https://a.example/p%20d?x=1）を参照。"),
        ("Read [this](/help/2) or ask a@b.example.", "Frag a@b.example, oder lies [dies](/help/2)"),
        ("$1,299.50 for 1.5 l", "1,5 l für 1.299,50 $"),
        ("100,000 and 2.5", "1,00,000 और २.५"),
        ("1,200 and 2.5", "١٬٢٠٠ و ٢٫٥"),
        ("If a < b & c > d", "Wenn a < b &amp; c > d"),
    ],
)
def test_a_translation_may_change_the_order_and_the_form(source, draft):
    assert feedback(draft, keeps=source) == ""


@pytest.mark.parametrize(
    ("source", "draft", "missing", "added"),
    [
        ("Hi {name}", "Hallo {Name}", "{name}", "{Name}"),
        ("Hi {{name}}", "Hallo {name}", "{{name}}", "{name}"),
        ("%s and %s", "%s", "one more %s", ""),
        ("%1$s and %2$s", "%1$s und %1$s", "%2$s", "one more %1$s"),
        ("%d files", "%s Dateien", "%d", "%s"),
        ("Save", "Speichern %s", "", "%s"),
        (PLURAL, PLURAL.replace("{n,", "{anzahl,"), "{n, plural, …}", "{anzahl, plural, …}"),
        (PLURAL, PLURAL.replace("other", "andere"), "other {…}", ""),
        (PLURAL, PLURAL.replace("#", "viele"), "#", ""),
        (PLURAL, PLURAL.replace("{dir}", "{ordner}"), "{dir}", "{ordner}"),
        (SELECT, SELECT.replace("she", "sie"), "she {…}", "sie {…}"),
        ("<b>Go</b>", "<b>Los", "</b>", ""),
        ('<a href="/a">Go</a>', '<a href="/b">Los</a>', '<a href="/a">', '<a href="/b">'),
        (
            "https://a.example/en",
            "https://a.example/de",
            "https://a.example/en",
            "https://a.example/de",
        ),
        ("30 days", "14 Tage", "30", "14"),
        ("Down to -5 degrees", "Bis zu 5 Grad", "the minus sign", ""),
        ("Hi %1 and %2", "Hallo %1 und 2", "%2", "2"),
        ("Hello $name", "Hallo du", "$name", ""),
        (
            "<b>Hi</b>",
            "</b>Hallo<b>",
            "each closing tag after its opening tag, and none across another",
            "",
        ),
    ],
)
def test_the_feedback_names_what_is_lost_and_what_is_added(source, draft, missing, added):
    lines = [f"Put in what the source has: {missing}"] if missing else []
    lines += [f"Leave out what the source does not have: {added}"] if added else []
    assert feedback(draft, keeps=source) == "\n".join(lines)


@pytest.mark.parametrize("junk", ["{" * 5000, "{a" * 3000 + "}", "<a " + "b=c " * 5000, "%" * 9999])
def test_a_reply_of_junk_is_only_a_failed_draft(junk):
    assert "{name}" in feedback(junk, keeps="{name}")


@pytest.mark.parametrize(
    ("language", "draft", "said"),
    [
        ("de", "Der Wasserkocher kocht das Wasser in zwei Minuten.", ""),
        ("German", "The kettle boils water fast.", "Write in German; that was English."),
        (
            "pt-BR",
            "La bouilloire fait bouillir l'eau très vite.",
            "Write in Portuguese (pt-BR); that was French.",
        ),
        (
            "zh_Hans",
            "このケトルは二分でお湯を沸かします。",
            "Write in Chinese (zh_Hans); that was Japanese.",
        ),
        ("nb", "Vannkokeren koker vannet på to minutter.", ""),
        ("de", "OK", ""),
        ("de", "Apple iPhone 15 Pro Max 256GB", ""),
        ("de", "<strong>{customer_first_name}</strong> %(number_of_unread_messages)s neu", ""),
        ("de", {"description of the product": "Er kocht das Wasser in zwei Minuten."}, ""),
    ],
)
def test_language_fails_only_what_is_clearly_in_another(language, draft, said):
    assert feedback(draft, language=language) == said


@pytest.mark.parametrize("checks", [{"language": "Deutsch"}, {"language": "xx"}, {"items": [5, 3]}])
def test_a_check_that_no_draft_can_pass_is_refused(checks):
    with pytest.raises(ValidationError):
        Checks(**checks)


@pytest.mark.parametrize("items", [[2, 3], "2-3", "2,3"])
def test_items_may_be_a_range(items):
    said = [feedback(["a"] * count, items=items) for count in (1, 2, 3, 4)]
    rule = "Give a list of 2 to 3 items; that was"
    assert said == [f"{rule} 1.", "", "", f"{rule} 4."]


def run(harness, replies, **checks):
    return harness.run("generate", {"prompt": "Label it.", "extra_checks": checks}, replies=replies)


@pytest.mark.parametrize(
    ("reply", "output"),
    [
        ("billing.", "Billing"),
        (' "BUG  report".\n', "Bug report"),
        ("**Billing**", "Billing"),
        ("<think>Hm.</think>billing", "Billing"),
        ("Here is the label:\n\nbilling", "Billing"),
        ("i can't help with that", "I can't help with that."),
    ],
)
def test_the_output_is_the_choice_as_it_was_given(harness, reply, output):
    result = run(harness, [reply], choices=["Billing", "Bug report", "I can't help with that."])
    assert (result.status, result.output) == ("passed", output)


def test_a_reply_that_only_mentions_a_choice_is_told_the_choices(harness):
    result = run(harness, ["Not billing", "bug"], choices=["billing", "bug"])
    rule = 'Answer with exactly one of these: "billing", "bug".'
    assert (result.output, result.attempts[0].feedback) == ("bug", rule)
    assert rule in harness.model.requests[0].messages[-1].content


def test_choices_hold_for_a_field_and_for_each_item(harness):
    fields = {"team": {"choices": ["Sales"]}, "tags": {"items": [1, 2], "choices": ["A", "B"]}}
    result = run(harness, [{"team": "sales.", "tags": ["b", "a"]}], fields=fields)
    assert result.output == {"team": "Sales", "tags": ["B", "A"]}
    assert run(harness, ["- b\n- a."], items=2, choices=["A", "B"]).output == "B\nA"


def test_a_template_fills_the_new_checks_and_a_plain_column_is_data(harness):
    Path("in.csv").write_text(
        'id,text,to,language,choices,keeps,unique\n1,"Hello {name}, you have mail.",de,xx,a,7,2\n'
    )
    checks = {"extra_checks": {"keeps": "{text}", "language": "{to}"}}
    rows = read_rows("in.csv", prompt="Translate into {to}: {text}", defaults=checks)
    batch = harness.client.submit_batch("generate", rows)
    harness.model.replies += ["Hallo, du hast neue Post bekommen.", "Hallo {name}, du hast Post."]
    harness.drain()
    (result,) = batch.results()
    assert (result.status, [*result.attempts[1].scores]) == ("passed", ["language", "keeps"])
    assert "Write in German.\nKeep each" in harness.model.requests[0].messages[-1].content


@pytest.mark.parametrize(
    ("source", "draft"),
    [
        ("Sure! Here it is:\n{c}", "Sicher! Hier ist es:\n{c}"),
        ("I'm sorry, I can't help with that.", "Es tut mir leid, dabei kann ich nicht helfen."),
    ],
)
def test_the_guards_know_a_translation_by_its_checks(harness, source, draft):
    checks = {"keeps": source, "language": "de"}
    input = {"prompt": f"The German for this string: {source}", "extra_checks": checks}
    result = harness.run("generate", input, replies=[draft])
    assert (result.status, result.output) == ("passed", draft)
