"""A draft as a reader sees it, in any script and without markup: its terms, numbers and words."""

from __future__ import annotations

import html
import re
import unicodedata
from decimal import Decimal
from functools import lru_cache
from html.parser import HTMLParser
from itertools import pairwise

import regex

from redraft.core.text import is_empty

_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}ー\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}"
# Not \w: that takes in "_", and _a word_ in Markdown is still that word.
_LETTER = rf"[[\p{{L}}\p{{M}}\p{{N}}]--[{_UNSPACED}]]"
_IS_LETTER = regex.compile(_LETTER, regex.V1)
_WORD = regex.compile(rf"[[{_UNSPACED}]--\p{{M}}]|{_LETTER}[^\s—–{_UNSPACED}]*", regex.V1)
_RUN = regex.compile(rf"[{_UNSPACED}]|{_LETTER}+", regex.V1)
# The same two for ASCII text, which most is. They take a tenth of the time.
_ASCII_WORD = re.compile(r"(?a)[^\W_]\S*")
_ASCII_WORDS_APART = "".join(chr(n).lower() if chr(n).isalnum() else " " for n in range(128))
_RAISED = regex.compile("[²³]")
_INVISIBLE = regex.compile(r"[\u00ad\u200b\u2060\ufeff\ufe0f]")
_SIGNS = "™®©℠"
_SIGNS_APART = str.maketrans("™℠", "\ue000\ue001")
_NUMBERS_IN_A_ROW = regex.compile(r"\b\d++(?:,\d{1,2}\b){2,}")
_STAR_BETWEEN = regex.compile(r"(?<=\w)\*(?=\w)")
_EMPHASIS = "*`~"
_LOOKALIKES = str.maketrans("’‘ʼ‐‑‒–−", "'''-----")
# "I" is the capital of "i" and, in Turkish, of "ı", so it is not folded and matches both.
_CAPITAL_I = {"i": "[iI]", "ı": "[ıI]", "I": "[iıI]"}
_BETWEEN_WORDS = r"_*(?:-|\s+)_*"
_NUMBER = regex.compile(r"(?:\d{1,3}(?: \d{3}(?!\d)){1,6}|\d+)(?:[.,]\d+)*")
_GROUP_MARK = regex.compile(r"(?<=\d)[\u00a0\u2009\u202f\u066c'’](?=\d{3}(?!\d))")
_LIST_MARK = regex.compile(r"(?m)^[ \t]*(?:[-*•+]|\d{1,2}[.)])[ \t]+")

_INLINE = (
    "a|abbr|b|big|cite|code|del|em|font|i|ins|kbd|mark|q|s|small|span|strong|sub|sup|time|u|wbr"
)
_BLOCK = (
    "article|aside|blockquote|body|button|caption|dd|details|div|dl|dt|figcaption|figure|footer"
    "|h[1-6]|head|header|html|label|li|main|nav|ol|p|pre|script|section|style|summary|table|tbody"
    "|td|th|thead|title|tr|ul"
)
# "<22 kg and >9" has no tag, and `List<b>` has none that closes.
_IS_HTML = re.compile(
    rf"</(?:{_INLINE}|{_BLOCK})\s*>|<(?:br|hr|img|p|li)(?:\s[^<>]*)?/?>|<!--", re.IGNORECASE
)
_IS_INLINE = re.compile(_INLINE)
_ENTITY = re.compile(r"&(?:[a-zA-Z][a-zA-Z0-9]{1,30}|#\d{1,7}|#[xX][0-9a-fA-F]{1,6});")
_SPACES = re.compile(r"[ \t\r\n]+")


@lru_cache(8)  # each of a draft's terms asks for it
def _folded(text: str, dropped: str) -> str:
    """The text in one case and one Unicode form, without the marks that a reader looks past."""
    text = _INVISIBLE.sub("", text)
    text = _NUMBERS_IN_A_ROW.sub(lambda found: found[0].replace(",", ", "), text)
    if "*" in dropped:
        text = _STAR_BETWEEN.sub(" ", text)
    text = text.translate(dict.fromkeys(map(ord, dropped)))
    if text.isascii():
        return "I".join(map(str.lower, text.split("I")))
    # Normalized, a sign would turn into the letters "TM" and join the word before it.
    text = unicodedata.normalize("NFKC", text.translate(_SIGNS_APART)).replace("İ", "i")
    folded = "I".join(map(str.casefold, text.split("I")))
    return unicodedata.normalize("NFKC", folded).translate(_LOOKALIKES)


@lru_cache(1024)
def _pattern(term: str, whole: bool) -> tuple[regex.Pattern[str], str]:
    """A term's pattern, and the marks to drop from a text: those that the term does not ask for."""
    dropped = "".join(mark for mark in _SIGNS + _EMPHASIS if mark not in term)
    term = _folded(term, dropped).strip() or term
    first, *rest = regex.split(rf"(\s+|(?<={_LETTER})-(?={_LETTER}))", term, flags=regex.V1)
    body = _literal(first)
    for gap, word in zip(rest[::2], rest[1::2], strict=True):
        if gap == "-" and body[-1].isdecimal() and word[0].isdecimal():
            body += "-"  # 1-2 is neither 12 nor 1 2
        elif gap == "-" or _is_measure(body, word):
            body += f"(?:{_BETWEEN_WORDS})?"
        else:
            body += f"(?:{_BETWEEN_WORDS})"
        body += _literal(word)
    start = f"(?<!{_LETTER})" if _IS_LETTER.match(term[0]) else ""
    end = f"(?!{_LETTER})" if whole and _IS_LETTER.match(term[-1]) else ""
    if term[0].isdecimal():
        start += r"(?<!\d[.,])"
    if term[-1].isdecimal():  # 50 is not in 500 or in 50.5, but it is 50.00
        end += r"(?=[.,]00?(?![.,]?\d)|(?![.,]?\d))"
    return regex.compile(start + body + end, regex.V1), dropped


def _literal(word: str) -> str:
    pattern = ""
    for before, each in pairwise(f" {word}"):
        if _is_measure(before, each):
            pattern += " ?"
        pattern += _CAPITAL_I.get(each) or regex.escape(each)
    return pattern


def _is_measure(before: str, after: str) -> bool:
    """Whether a number meets its unit here, where a space may or may not stand."""
    return before[-1].isdecimal() and after[0].isalpha()


def occurs(term: str, text: str, *, whole: bool) -> bool:
    """Whether `term` is in `text`, from the start of a word or, with `whole`, as a whole word."""
    pattern, dropped = _pattern(term, whole)
    return pattern.search(_folded(text, dropped)) is not None


def words_of(text: str) -> list[str]:
    """The text's words in lower case, without punctuation, for comparing one text with another."""
    if text.isascii():
        return text.translate(_ASCII_WORDS_APART).split()
    return _RUN.findall(_folded(text, _SIGNS).lower())


def numbers_missing(text: str, source: str) -> list[str]:
    """The numbers in `text` that are not in `source`. The numbers of a list's lines do not count.

    "2 750" may be one number or two, so either reading will do. With a no-break space it is one.
    """
    known: set[Decimal] = set()
    for number in _numbers_in(source):
        for part in {number, *number.split(" ")}:
            known |= _readings(part) or {*map(Decimal, regex.findall(r"\d+", part))}

    def is_known(number: str) -> bool:
        readings = _readings(number)
        if readings & known or (not readings and number in source):
            return True
        first, _, rest = number.partition(" ")
        return bool(rest) and is_known(first) and is_known(rest)

    written = dict.fromkeys(_numbers_in(list_marks_removed(text)))
    return [number for number in written if not is_known(number)]


def _numbers_in(text: str) -> list[str]:
    text = _GROUP_MARK.sub("", _RAISED.sub(" ", text)).replace("\u066b", ".")  # the Arabic point
    return _NUMBER.findall(unicodedata.normalize("NFKC", text))


def _readings(number: str) -> set[Decimal]:
    """What a number may mean: 1,299 is 1299 in English and 1.299 in German."""
    number = number.replace(" ", "")
    return {
        Decimal(number.replace(group, "").replace(point, "."))
        for group, point in (",.", ".,")
        if regex.fullmatch(
            rf"(\d+|\d{{1,3}}(\{group}\d\d)*(\{group}\d{{3}})+)(\{point}\d+)?", number
        )
    }


def list_marks_removed(text: str) -> str:
    """The text without the bullet or the number that begins each line of a list."""
    return _LIST_MARK.sub("", text)


def list_items(text: str) -> list[str]:
    """The items of a list that is written as text: its marked lines, or else all of its lines."""
    lines = [line for line in text.splitlines() if line.strip()]
    return [line for line in lines if _LIST_MARK.match(line)] or lines


def count_characters(text: str) -> int:
    """The number of characters in `text`. A letter with its accent is one."""
    return len(unicodedata.normalize("NFC", text))


def count_words(text: str) -> int:
    """The number of words in `text`.

    In a script written without spaces, each character counts as a word.
    """
    return len((_ASCII_WORD if text.isascii() else _WORD).findall(text))


@lru_cache(8)  # each of a draft's checks asks for it
def visible_text(text: str, *, with_labels: bool = False) -> str:
    """The text without its tags, and with its entities read. Other text is left as it is.

    `with_labels` adds the `alt` and `title` texts, which only some readers meet.
    """
    if "<" in text and _IS_HTML.search(text):
        page = _Page(with_labels)
        page.feed(text)
        page.close()
        lines = (line.strip() for line in "".join(page.parts).split("\n"))
        return "\n".join(line for line in lines if line)
    if "&" in text:
        return _ENTITY.sub(lambda entity: html.unescape(entity[0]), text)
    return text


def has_no_text(text: str) -> bool:
    """Whether a reader would see nothing. A tag with attributes, such as an image, is something."""
    return is_empty(visible_text(text)) and "=" not in text


class _Page(HTMLParser):
    """Collects the text of a page, with a line for each block and a mark for each item of a list."""

    def __init__(self, with_labels: bool) -> None:
        super().__init__()
        self.parts: list[str] = []
        self._with_labels = with_labels
        self._is_hidden = False
        self._is_item = False

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self.handle_endtag(tag)
        self._is_hidden = tag in ("script", "style")
        self._is_item = self._is_item or tag == "li"
        if self._with_labels:
            self.parts += [f"\n{value}\n" for name, value in attrs if name in ("alt", "title")]

    def handle_endtag(self, tag: str) -> None:
        self._is_hidden = False
        if not _IS_INLINE.fullmatch(tag):
            self.parts.append("\n")

    def handle_data(self, data: str) -> None:
        if self._is_hidden:
            return
        if self._is_item and data.strip():
            data, self._is_item = f"- {data.lstrip()}", False
        # Text outside any tag may be Markdown, whose lines count.
        self.parts.append(data if "\n" in data.strip() else _SPACES.sub(" ", data))
