"""The text that a reader sees of a draft in HTML, so that checks do not take markup for words."""

from __future__ import annotations

import html
import re
from functools import lru_cache
from html.parser import HTMLParser

from redraft.session.text import is_empty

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
