"""A small catalogue, and a model that writes about it, for the tests of second runs."""

import json
import re
from collections import Counter
from pathlib import Path

from pydantic import BaseModel

from redraft import App, Job, read_rows
from tests.support.model_server import own_words

GENERATE = App().jobs["generate"]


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


class Shop:
    """Runs a file of products, again and again. The job is at hand, or only a worker has it."""

    def __init__(self, harness, at_hand, count=20):
        self.harness, self.client, self.at_hand = harness, harness.client, at_hand
        self.rows, self.prompt, self.checks, self.policy = (
            [*map(product, range(count))],
            "Describe {name}.",
            {},
            {},
        )
        self.job = GENERATE
        harness.model.default = lambda request: listing(request.messages[-1].content)

    def submit(self, **options):
        Path("in.jsonl").write_text("".join(json.dumps(row) + "\n" for row in self.rows))
        self.harness.include(self.job)
        rows = read_rows("in.jsonl", prompt=self.prompt, defaults=self.checks)
        self.batch = self.client.submit_batch(
            self.job if self.at_hand else self.job.name, rows, policy=self.policy, **options
        )
        return self.batch.submitted

    def run(self, **options):
        """Gives the number of calls for drafts, and for verdicts."""
        self.harness.model.requests.clear()
        self.submit(**options)
        self.harness.drain()
        return kinds_of(self.prompts)

    @property
    def prompts(self):
        return [own_words(each.messages[-1].content) for each in self.harness.model.requests]

    @property
    def results(self):
        return list(self.batch.results())

    @property
    def shown(self):
        return [(each.status, each.output, each.outdated, each.updated_at) for each in self.results]

    def edit(self, text):
        """Rows 3, 7, 11... go to review, and a person rewrites the first."""
        self.checks, self.policy = (
            self.checks | {"rubric": "Bold."},
            {"max_attempts": 1, "review_below": 0.8},
        )
        self.run()
        self.client.approve(self.results[3].session_id, edit=text, overrule=True)


def without(shown, *positions):
    return [each for position, each in enumerate(shown) if position not in positions]


class Product(BaseModel):
    name: str


def own_job(*checks, version=1):
    async def describe(product: Product, ctx) -> str:
        return await ctx.chat(f"Describe {product.name}.")

    job = Job(describe, version=version)
    for each in checks:
        job.check(each)
    return job
