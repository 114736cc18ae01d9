"""A small catalogue, and a model that writes about it, for the tests of second runs."""

import json
import re
from collections import Counter


def product(n, **cells):
    return {"id": n, "name": f"thing{n}", "notes": "none"} | cells


def listing(prompt):
    """One row in ten says "cheap" and one in five "shiny", unless the feedback forbids it.

    The judge gives 0.7 to one row in four, and 0.9 to the rest and to every second draft.
    """
    if prompt.startswith("{"):
        brief = json.loads(prompt)
        n = int(re.search(r"\d+", brief["task"])[0])
        weak = n % 4 == 3 and "better" not in brief["draft"] and brief["rubric"] != "Anything."
        return json.dumps(
            {
                "issues": ["Be bolder."] * weak,
                "grade": "fair" if weak else "good",
                "score": 0.7 if weak else 0.9,
            }
        )
    name, n = re.search(r"([a-z]+(\d+))", prompt).groups()
    is_retry = "Give only the answer." in prompt
    words = [word for word, every in (("cheap", 10), ("shiny", 5)) if int(n) % every == 0]
    words = [word for word in words if not (is_retry and f'"{word}"' in prompt)]
    return (
        " ".join(
            [
                "A",
                *["better"] * is_retry,
                *words,
                name,
                "for",
                "a",
                "poem" if "poem" in prompt else "home",
            ]
        )
        + "."
    )


def kinds_of(prompts):
    """How many of the requests were for a draft, and how many for a verdict."""
    counts = Counter("judge" if prompt.startswith("{") else "draft" for prompt in prompts)
    return counts["draft"], counts["judge"]
