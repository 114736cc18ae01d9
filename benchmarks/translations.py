"""`keeps` and `language` on the translations that come with Django, which its community has written."""

import gettext
from pathlib import Path

import django

from benchmarks.tables import row
from redraft.checks.gates import gates_of
from redraft.checks.spec import CheckSpec

LANGUAGES = (
    *("ar", "bg", "ca", "cs", "da", "de", "el", "es", "fi", "fr", "gl", "hi", "hr", "id", "it"),
    *("ja", "ko", "ms", "nb", "nl", "pl", "pt", "ru", "sk", "sv", "tr", "uk", "vi", "zh_Hans"),
)


def fails(draft, **check):
    (gate,) = gates_of(CheckSpec(**check))
    return gate.test(draft) is not None


def translations():
    for language in LANGUAGES:
        for path in sorted(Path(django.__file__).parent.glob(f"**/{language}/LC_MESSAGES/*.mo")):
            with path.open("rb") as file:
                catalog = vars(gettext.GNUTranslations(file))["_catalog"]
            for source, text in catalog.items():
                if isinstance(source, str) and source and "\x04" not in source and source != text:
                    yield language, source, text


def main():
    pairs = [*translations()]
    row(
        "Characters in the source",
        "Strings",
        "`keeps` fails",
        "`language` fails",
        "Left in English: caught",
    )
    row(*["---"] * 5)
    for name, least, most in (("Under 20", 0, 20), ("20 to 39", 20, 40), ("40 or more", 40, 10**6)):
        some = [each for each in pairs if least <= len(each[1]) < most]
        counts = (
            sum(fails(text, keeps=source) for _, source, text in some),
            sum(fails(text, language=language) for language, _, text in some),
            sum(fails(source, language=language) for language, source, _ in some),
        )
        row(name, f"{len(some):,}", *(f"{count / len(some):.1%}" for count in counts))


if __name__ == "__main__":
    main()
