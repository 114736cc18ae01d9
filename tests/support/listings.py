"""Jobs whose drafts need a reviewer. A product's `grades` are its attempts' scores."""

from typing import Literal

from pydantic import BaseModel, Field, field_validator

from redraft import App, Backoff, Checks, Context, Policy, Score

app = App()
FOR_REVIEW = Policy(max_attempts=2, threshold=0.8, review_below=0.8, backoff=Backoff(initial=0))


class Product(BaseModel):
    name: str
    grades: list[float] = [0.3, 0.5]


class Listing(BaseModel):
    title: str
    bullets: list[str]
    tone: Literal["warm", "plain"] = "plain"
    stars: int = Field(3, ge=1, le=5)
    note: str | None = None

    @field_validator("title")
    @classmethod
    def is_not_shouted(cls, title):
        assert not title.isupper(), "it is in capitals"
        return title


class Shipping(BaseModel):
    speed: Literal["today", "this week"]
    boxes: int = Field(ge=1, le=9)
    fragile: bool


async def grade(product: Product, draft, ctx: Context) -> Score:
    return Score(product.grades[min(ctx.attempt, len(product.grades)) - 1], "Say what it is for.")


@app.job(policy=FOR_REVIEW)
async def blurb(product: Product, ctx: Context) -> str:
    return f"{product.name}, take {ctx.attempt}."


@app.job(policy=FOR_REVIEW)
async def listing(product: Product, ctx: Context) -> Listing:
    return Listing(title=f"{product.name}, take {ctx.attempt}", bullets=["Steel", "Two litres"])


@app.job
async def shipment(name: str, ctx: Context) -> dict:
    return (await ctx.ask(f"How should {name} be sent?", Shipping)).model_dump()


for job in (blurb, listing):
    job.scorer(grade)
    job.check(Checks(excludes=["guaranteed"]))
    job.check(lambda product: Checks(contains=[product.name]))


def products(*names, grades=(0.3, 0.5)):
    return [{"id": name, "name": name, "grades": [*grades]} for name in names]
