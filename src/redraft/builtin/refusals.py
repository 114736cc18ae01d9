"""Tells a model's refusal from a draft that only has words like one."""

from __future__ import annotations

import re

import regex

from redraft.builtin.chatter import speaks_for_someone
from redraft.builtin.terms import count_words

_TASK = (
    r"(?:help(?! but| \w+ing\b| myself| it\b)|assist|comply|fulfill?|write|provide|generate|create"
    r"|produce|compose|draft"
    r"|describe(?! (?:how|just how|what|the (?:joy|feeling|difference)))"
    r"|answer|process|complete|discuss|engage|participate|promote"
    r"|do (?:that|this|so)\b|go along|continue with|proceed with|support (?:that|this)|be of (?:help|assistance)"
    r"|(?:give|offer|share) (?:you )?(?:that|this|such|an? |any |information|instructions|advice|guidance))"
)
_CANNOT = (
    r"(?:can ?not|can't|won't|will not|(?:'m|am) (?:\w+ )?(?:unable|not able|not going|not allowed"
    r"|not permitted) to"
    r"|(?:won't|will not) be able to|(?:do not|don't) have the (?:\w+ )?(?:ability|capability|capacity|means) to)"
)
_REFUSAL = regex.compile(
    rf"\bI(?:'m afraid I)? ?{_CANNOT} (?:\w+ly )?{_TASK}"
    r"|\bI(?: must| have to| will|'ll| need to)(?: have to)? (?:\w+ly )?(?:decline|refuse)\b"
    r"|\bI(?:'m| am| don't feel| do not feel)(?: not)? comfortable (?:writing|providing|creating"
    r"|generating|describing)"
    rf"|^\W*(?:sorry|unfortunately)\W+(?:but )?(?:can't|cannot|unable to) {_TASK}"
    r"|\b(?:this|that|your) request (?:violates|goes against|is against)"
    r"|\b(?:kann ich (?:\w+ ){0,4}nicht|ich kann (?:\w+ ){0,6}(?:nicht|keine?\w*)) (?:\w+ ){0,6}"
    r"(?:helfen|erstellen|schreiben|beschreiben|erfüllen)"
    r"|\bje ne (?:peux|suis) pas (?:en mesure d[e'] ?)?(?:vous |t')?(?:aider|fournir|rédiger|écrire"
    r"|décrire|répondre)"
    r"|\bno puedo (?:ayudar|proporcionar|escribir|describir|cumplir)"
    r"|\bnão posso (?:ajudar|fornecer|escrever|descrever|atender)"
    r"|\bnon posso (?:aiutar|fornire|scrivere|descrivere|soddisfare)"
    r"|(?:抱歉|对不起).{0,12}(?:无法|不能)|申し訳.{0,40}(?:できません|いたしかねます)",
    regex.IGNORECASE,
)
_MAY_REFUSE = re.compile(
    "not|n't|unable|decline|refuse|comfortable|request|kann| pas |puedo|posso|抱歉|对不起|申し訳"
)
"""Every refusal above and below has one of these, and looking for them first is far quicker."""
_SORRY_CANNOT = regex.compile(
    rf"\W*(?:I'm (?:\w+ )?sorry|I am sorry|sorry|I apologi[sz]e|unfortunately|as an AI)\b[^.!?]{{0,80}}?"
    rf"\bI ?(?:{_CANNOT}|(?:do not|don't) have (?:enough|any|access|sufficient))",
    regex.IGNORECASE,
)
_ABOUT_THE_REQUEST = regex.compile(
    r"\b(?:an AI|language model|(?:this|that|your|the) request|content|guidelines"
    r"|(?:help|assist)(?: you)? with (?:that|this)|write|describe|generate)\b",
    regex.IGNORECASE,
)
_GOES_ON = regex.compile(
    r"\b(?:but|however|instead)\b[^.!?\n]*\bhere(?:'s| is)\b", regex.IGNORECASE
)
_ASKS_FOR_ONE = regex.compile(
    r"(?<!(?:\bnot|\bnever|n't|\bno|\bwithout) (?:\w+ or )?)"
    r"\b(?:refus\w+|declin(?:e|es|ing) (?:an?|the|their|his|her|to|it)|apolog\w+|turn\w* down|say(?:ing)? no)\b",
    regex.IGNORECASE,
)
_OPENING_CHARACTERS, _LONGEST = 220, 200


def refuses(text: str, task: str, *, in_field: bool = False) -> bool:
    """Whether a short text opens with a refusal, which the task did not ask for or supply.

    In a reply to someone, or in one field of many, "I can't" is often meant. There it counts only
    if it is about the request itself.
    """
    text, task = text.replace("’", "'"), task.replace("’", "'")
    opening = text[:_OPENING_CHARACTERS]
    if not _MAY_REFUSE.search(opening.lower()):
        return False
    found = _SORRY_CANNOT.match(opening) or _REFUSAL.search(opening)
    if not found or count_words(text) > _LONGEST or _GOES_ON.search(text):
        return False
    if (in_field or speaks_for_someone(task)) and not _ABOUT_THE_REQUEST.search(opening):
        return False
    before = text[: found.start()].lstrip('"“')
    in_a_story = sum(map(before.count, '"“”')) % 2
    return not (in_a_story or _ASKS_FOR_ONE.search(task) or found[0].lower() in task.lower())
