"""The parts of a text that a translation must keep: placeholders, tags, links and numbers."""

from __future__ import annotations

import html
import re
from collections import Counter
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from redraft.checks.prose import numbers_missing

_DEEPEST = 10
_BALANCED = r"\{(?:[^{}]++|" * _DEEPEST + "(?!)" + r")*+\}" * _DEEPEST
_BRACES = re.compile(rf"(?:[$%#](?=\{{\w+\}}))?(?P<all>{_BALANCED})")
_ICU = re.compile(r"\{\s*(\w+)\s*,\s*(plural|selectordinal|select)\s*,(.*)\}", re.DOTALL)
_ICU_CASE = re.compile(rf"(?:(offset:\s*\d+)\s+)?(?<![\w.-])(=?[\w.-]++)\s*(?P<all>{_BALANCED})")
_TAG = re.compile(r"<(/?)([A-Za-z][\w:.-]*|\d+)((?:\s+[\w:@.-]+(?:\s*=[^<>]*)?)*+)\s*/?>")
_ATTRIBUTE = re.compile(r"""([\w:@.-]+)\s*=\s*(?:"([^"]*)"|'([^']*)'|([^\s"']+))""")
_FOR_READERS = ("alt", "title", "placeholder", "aria-label")
LINK = re.compile(
    r"(?:(?:https?|ftp)://|www\.)[!#-;=?-\[\]-z|~À-ɏ]*[\w/=#]"
    r"|[\w.+-]{1,64}@[A-Za-z0-9-]+(?:\.[A-Za-z0-9-]+)+"
    r"|(?<=\]\()[^\s()]+(?=\))",
    re.ASCII,
)
# "50% off" and "100%ig" have none.
_PRINTF = re.compile(
    r"%%|(?:(?<!\d)%|%(?=[(\d]))(?:\d+\$|\([^()%]+\))?[-+#0]*(?:\d+|\*)?(?:\.(?:\d+|\*))?(?:hh?|ll?|z)?[sdifeEgGxXucr@]"
)
_VARIABLE = re.compile(r"(?<![\w$])\$[A-Za-z_]\w*(?:\(\w[\w.:]*\))?")
_OF_QT = re.compile(r"(?<!\d)%L?[1-9](?![\d$])")
_MINUS = re.compile(r"(?<![\w.,%°)\]])(?<!\d )[-−–](?=\d)")
_POSITION = re.compile(r"(?<=^%)\d+\$")


class Parts(NamedTuple):
    """A text's placeholders, tags and links, each with its count, and the text without them."""

    marks: Counter[str]
    prose: str


@lru_cache(64)
def parts_of(text: str) -> Parts:
    """Splits a text. Of an ICU plural or select, the cases count as prose."""
    marks: Counter[str] = Counter()

    def tag(found: re.Match[str]) -> str:
        kept, shown = [], []
        for name, *values in _ATTRIBUTE.findall(found[3]):
            if name.lower() in _FOR_READERS:
                shown.append("".join(values))
            else:
                kept.append(f' {name}="{html.unescape("".join(values))}"')
        marks[f"<{found[1]}{found[2]}{''.join(sorted(kept))}>"] += 1
        return f" {' '.join(shown)} "

    def braces(found: re.Match[str]) -> str:
        icu = _ICU.fullmatch(found["all"])
        if icu is None:
            marks[found[0]] += 1
            return " "
        own, cases = _cases_of(icu[1], icu[2], icu[3])
        marks.update(own)
        return f" {cases} "

    def plain(found: re.Match[str]) -> str:
        marks[found[0]] += 1
        return " "

    rest = re.sub(r"<(\w+://[^\s<>]+)>", r" \1 ", text)
    outside = _BRACES.sub(lambda found: braces(found) if _ICU.search(found[0]) else found[0], rest)
    rest = _BRACES.sub(braces, html.unescape(_TAG.sub(tag, outside)))
    rest = _VARIABLE.sub(plain, _PRINTF.sub(plain, LINK.sub(plain, rest)))
    return Parts(marks, rest)


def _cases_of(name: str, kind: str, body: str) -> tuple[set[str], str]:
    """Languages differ in their plural forms, so what the cases hold counts once for them all."""
    marks, texts = {f"{{{name}, {kind}, …}}"}, []
    for case in _ICU_CASE.finditer(body):
        offset, key, text = case[1], case[2], case["all"][1:-1]
        if kind == "select" or key == "other" or key.startswith("="):
            marks.add(f"{key} {{…}}")
        if offset:
            marks.add(offset.replace(" ", ""))
        if kind != "select" and "#" in text:
            marks.add("#")
        inner = parts_of(text)
        marks.update(inner.marks)
        texts.append(inner.prose)
    return marks, "\n".join(texts)


def to_keep(source: str) -> list[str]:
    """All that a draft must keep of a source, as it can be told to a model."""
    marks, prose = parts_of(source)
    return [*marks, *numbers_missing(prose, "")]


def differences(source: str, draft: str) -> tuple[list[str], list[str]]:
    """What of the source the draft lacks, and what it has of its own."""
    wanted, source_prose = parts_of(source)
    found, prose = parts_of(draft)
    if not any(map(_POSITION.search, wanted)):  # a translation numbers them to change their order
        found = Counter(_POSITION.sub("", each) for each in found.elements())
    if "%1" in _OF_QT.findall(source_prose):  # else "%5" is more likely a Turkish percentage
        wanted = wanted + Counter(_OF_QT.findall(source_prose))
        found = found + Counter(_OF_QT.findall(prose))
        source_prose, prose = _OF_QT.sub(" ", source_prose), _OF_QT.sub(" ", prose)
    missing = [*_counted(wanted - found, found), *numbers_missing(source_prose, prose)]
    added = [*_counted(found - wanted, wanted), *numbers_missing(prose, source_prose)]
    if len(_MINUS.findall(prose)) < len(_MINUS.findall(source_prose)):
        missing.append("the minus sign")
    if not (missing or added) and _is_nested(source) and not _is_nested(draft):
        missing.append("each closing tag after its opening tag, and none across another")
    return missing, added


def _is_nested(text: str) -> bool:
    tags = _TAG.findall(text)
    closed, open_tags = {name for slash, name, _ in tags if slash}, list[str]()
    for slash, name, _ in tags:
        if slash and open_tags[-1:] != [name]:
            return False
        if slash:
            open_tags.pop()
        elif name in closed:
            open_tags.append(name)
    return True


def _counted(difference: Counter[str], shared: Counter[str]) -> Iterator[str]:
    for mark in difference:
        yield f"one more {mark}" if shared[mark] else mark
