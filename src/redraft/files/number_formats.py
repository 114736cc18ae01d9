"""A number as a spreadsheet shows it under a format code, such as `0.0%` or `dd/mm/yyyy`.

The codes are those of ECMA-376, part 1, section 18.8.31. What a sheet takes from its reader's
region is fixed here: a decimal point, commas between thousands, and English names.
"""

from __future__ import annotations

import operator
import re
from collections.abc import Callable, Sequence
from datetime import datetime, timedelta
from decimal import ROUND_HALF_UP, Context, Decimal
from fractions import Fraction
from functools import lru_cache
from typing import NamedTuple

BUILT_IN = {
    **dict(enumerate(["General", "0", "0.00", "#,##0", "#,##0.00"])),
    **dict(enumerate(["$#,##0;($#,##0)"] * 2 + ["$#,##0.00;($#,##0.00)"] * 2, 5)),
    **dict(enumerate(["0%", "0.00%", "0.00E+00", "# ?/?", "# ??/??"], 9)),
    # 14 and 22 are the reader's own short date, so they get the one form that cannot be misread.
    **dict(enumerate(["yyyy-mm-dd", "d-mmm-yy", "d-mmm", "mmm-yy", "h:mm AM/PM"], 14)),
    **dict(enumerate(["h:mm:ss AM/PM", "h:mm", "h:mm:ss", "yyyy-mm-dd hh:mm"], 19)),
    **dict(enumerate(["#,##0;(#,##0)"] * 2 + ["#,##0.00;(#,##0.00)"] * 2, 37)),
    **dict(enumerate(["#,##0;(#,##0)", "$#,##0;$(#,##0)", "#,##0.00;(#,##0.00)"], 41)),
    **dict(enumerate(["$#,##0.00;$(#,##0.00)", "mm:ss", "[h]:mm:ss", "mm:ss.0", "##0.0E+0"], 44)),
}
"""The codes that a workbook names only by their number."""

_TOKEN = re.compile(
    r'"[^"]*"|[\\_*].|\[[^\]]*\]|general|am/pm|a/p|e[+-]|y+|m+|d+|h+|s+|.', re.IGNORECASE
)
_CONDITION = re.compile(r"\[(<=|>=|<>|<|>|=)\s*(-?\d+(?:\.\d+)?)\]")
_COMPARISONS = {
    "<": operator.lt,
    "<=": operator.le,
    "=": operator.eq,
    "<>": operator.ne,
    ">=": operator.ge,
    ">": operator.gt,
}
_TIME = re.compile(r"[ymdhs]+|\[(h+|m+|s+)\]|am/pm|a/p", re.IGNORECASE)
_DIGITS = ("0", "#", "?")
_MONTHS = (
    *("January", "February", "March", "April", "May", "June"),
    *("July", "August", "September", "October", "November", "December"),
)
_DAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")
_EXACT = Context(prec=1000, rounding=ROUND_HALF_UP)
_LONGEST_CODE = 255


class _Section(NamedTuple):
    """One part of a code, between semicolons."""

    tokens: list[str]
    holds: Callable[[Decimal], bool] | None


def general(number: float) -> str:
    """A number with no format: its 15 digits in full, where a narrow column would cut them short."""
    if number.is_integer() and abs(number) < 1e21:
        return str(int(number))
    text = f"{number:.15g}"
    return f"{Decimal(text):f}" if 1e-21 < abs(number) < 1e21 else text


def shown(number: float, code: str, *, from_1904: bool = False) -> str | None:
    """The number under the code, or None if a sheet cannot show it, as with a date before 1900."""
    value, sections = Decimal(f"{number:.15g}"), _sections(code)[:3]
    sections = [each for each in sections if "@" not in each.tokens]
    if not sections or not value.is_finite() or len(code) > _LONGEST_CODE:
        return general(number)
    tokens, has_own_sign = _section_for(value, sections)
    if any(map(_TIME.fullmatch, tokens)):
        return _as_time(number, tokens, from_1904)
    text = _as_number(abs(value), tokens).strip()
    is_signed = value < 0 and not has_own_sign and re.search("[1-9]", text)
    return f"-{text}" if is_signed else text


@lru_cache(1024)
def _sections(code: str) -> list[_Section]:
    sections = [_Section([], None)]
    for token in _TOKEN.findall(code):
        if token == ";":
            sections.append(_Section([], None))
        elif found := _CONDITION.fullmatch(token):
            compare, bound = _COMPARISONS[found[1]], Decimal(found[2])
            sections[-1] = sections[-1]._replace(holds=lambda n, c=compare, b=bound: c(n, b))  # type: ignore[misc]
        else:
            sections[-1].tokens.append(token)
    return sections


def _section_for(value: Decimal, sections: Sequence[_Section]) -> tuple[list[str], bool]:
    """Its tokens, and whether it is only for negative numbers, and so says that in its own way."""
    if not any(each.holds for each in sections):
        if value < 0 and len(sections) > 1:
            return sections[1].tokens, True
        if value == 0 and len(sections) > 2:
            return sections[2].tokens, True
        return sections[0].tokens, False
    for tokens, holds in sections:
        if holds is None or holds(value):
            return tokens, holds is not None and not holds(Decimal(0))
    return ["General"], False


def _literal(token: str) -> str:
    """What a token prints by itself. Of those in brackets, only a currency prints anything."""
    if len(token) > 1 and token[0] == "[":
        return token[2:-1].partition("-")[0] if token[1] == "$" else ""
    marked = {'"': token[1:-1], "\\": token[1:], "_": " ", "*": ""}
    return marked.get(token[0], token) if len(token) > 1 else token


def _as_number(value: Decimal, tokens: list[str]) -> str:
    lowered = [token.lower() for token in tokens]
    value = value.scaleb(2 * tokens.count("%"))
    if "general" in lowered or not any(token in _DIGITS for token in tokens):
        return "".join(
            general(float(value)) if low == "general" else _literal(token)
            for token, low in zip(tokens, lowered, strict=True)
        )
    for at, token in enumerate(lowered):
        if token in ("e+", "e-"):
            return _scientific(value, tokens[:at], tokens[at], tokens[at + 1 :])
        if (
            token == "/"
            and at
            and tokens[at - 1] in _DIGITS
            and re.match(r"[\d#?]", "".join(tokens[at + 1 :]))
        ):
            return _fraction(value, tokens[:at], tokens[at + 1 :])
    return _fixed(value, tokens)


def _fixed(value: Decimal, tokens: list[str]) -> str:
    """A comma between digits groups the thousands, and each one after them divides by a thousand."""
    places = [at for at, token in enumerate(tokens) if token in _DIGITS] or [0]
    point = tokens.index(".") if "." in tokens[: places[-1] + 2] else len(tokens)
    grouped, kept = False, list[str]()
    for at, token in enumerate(tokens):
        if token != "," or not (kept and kept[-1] in _DIGITS):
            kept.append("point" if at == point else token)
        elif tokens[at + 1 : at + 2] and tokens[at + 1] in _DIGITS:
            grouped = True
        else:
            value = value.scaleb(-3)
    point = kept.index("point") if "point" in kept else len(kept)
    before, after = kept[:point], kept[point + 1 :]
    decimals = sum(token in _DIGITS for token in after)
    rounded = value.quantize(Decimal(1).scaleb(-decimals), context=_EXACT)
    whole, _, part = f"{rounded:f}".partition(".")
    digits = iter(part.rstrip("0"))
    rest = "".join(
        next(digits, ("0" if token == "0" else "")) if token in _DIGITS else _literal(token)
        for token in after
    )
    has_point = point < len(kept) and (not decimals or re.search(r"\d", rest))
    return _whole(whole.lstrip("0"), before, grouped) + ("." if has_point else "") + rest


def _whole(digits: str, tokens: Sequence[str], grouped: bool = False) -> str:
    """Digits fill their places from the right, and the first place takes any that are left."""
    places = [at for at, token in enumerate(tokens) if token in _DIGITS]
    zeros = next((len(places) - n for n, at in enumerate(places) if tokens[at] == "0"), 0)
    digits = digits.rjust(zeros, "0")
    left = [
        digit + ("," if grouped and rank > 0 and rank % 3 == 0 else "")
        for rank, digit in enumerate(reversed(digits))
    ]
    parts = [*map(_literal, tokens)]
    for at in reversed(places):
        parts[at] = left.pop(0) if left else ""
    parts.insert(places[0] if places else len(parts), "".join(reversed(left)))
    return "".join(parts)


def _scientific(value: Decimal, before: list[str], mark: str, after: list[str]) -> str:
    point = before.index(".") if "." in before else len(before)
    step = max(1, sum(token in _DIGITS for token in before[:point]))
    decimals = sum(token in _DIGITS for token in before[point:])
    power = value.adjusted() // step * step if value else 0
    if round(value.scaleb(-power), decimals) >= 10**step:
        power += step
    sign = ""
    if power < 0:
        sign = "-"
    elif mark[1] == "+":
        sign = "+"
    return f"{_fixed(value.scaleb(-power), before)}{mark[0]}{sign}{_whole(str(abs(power)), after)}"


def _fraction(value: Decimal, before: list[str], after: list[str]) -> str:
    places = [at for at, token in enumerate(before) if token in _DIGITS]
    below = re.split(r"[^\d#?]", "".join(after))[0]
    exact = Fraction(value)
    if below.isdecimal() and int(below):
        top, bottom = int(exact * int(below) + Fraction(1, 2)), int(below)
    else:
        top, bottom = exact.limit_denominator(10 ** len(below) - 1).as_integer_ratio()
    has_whole = places[-1] - places[0] >= len(places)
    whole, top = divmod(top, bottom) if has_whole else (0, top)
    number = f"{whole or ''} {top}/{bottom}".strip() if top else str(whole)
    return "".join(
        [*map(_literal, before[: places[0]]), number, *map(_literal, after[len(below) :])]
    )


def _as_time(days: float, tokens: list[str], from_1904: bool) -> str | None:
    lowered = [token.lower() for token in tokens]
    if days < 0 or days > 2_957_000:
        return None
    span = timedelta(seconds=round(days * 86400, lowered.count("0")))
    # Spreadsheets count a 29 February 1900, which never was.
    start = datetime(1904, 1, 1) if from_1904 else datetime(1899, 12, 31 if days < 60 else 30)
    time = start + span
    twelve = "am/pm" in lowered or "a/p" in lowered
    units = [(at, low.lstrip("[")[0]) for at, low in enumerate(lowered) if _TIME.fullmatch(low)]
    minutes = {
        at
        for n, (at, _) in enumerate(units)
        if (n and units[n - 1][1] == "h") or (n + 1 < len(units) and units[n + 1][1] == "s")
    }
    fraction, parts = iter(f"{time.microsecond:06}"), []
    for at, (token, low) in enumerate(zip(tokens, lowered, strict=True)):
        size = len(low.strip("[]"))
        if not _TIME.fullmatch(low):
            parts.append(next(fraction, "0") if token == "0" else _literal(token))
        elif low[0] == "[":
            seconds = {"h": 3600, "m": 60, "s": 1}[low[1]]
            parts.append(f"{int(span.total_seconds()) // seconds:0{size}}")
        elif low[0] == "a":
            parts.append(token.split("/")[time.hour >= 12])
        elif low[0] == "y":
            parts.append(str(time.year) if size > 2 else f"{time.year % 100:02}")
        elif low[0] in "md" and size > 2:
            name = _MONTHS[time.month - 1] if low[0] == "m" else _DAYS[time.weekday()]
            if size == 3:
                name = name[:3]
            elif low == "mmmmm":
                name = name[0]
            parts.append(name)
        else:
            hour = (time.hour % 12 or 12) if twelve else time.hour
            month = time.minute if at in minutes else time.month
            number = {"m": month, "d": time.day, "h": hour, "s": time.second}[low[0]]
            parts.append(f"{number:0{min(size, 2)}}")
    return "".join(parts).strip()
