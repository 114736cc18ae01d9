"""Reviews a post against its brief. The writer supplies each draft through `client.review`."""

from pydantic import BaseModel

from redraft import Checks, Fail, Policy, Relax
from workers.app import app


class Brief(BaseModel):
    topic: str
    audience: str
    must_mention: list[str] = []
    max_words: int = 300


@app.job(policy=Policy(max_attempts=4, relax=Relax(step=0.05, floor=0.7), review_below=0.6))
async def post_review(brief: Brief) -> str:
    raise Fail("This job only reviews. Send the post with client.review('post_review', ...).")


def against(brief: Brief) -> Checks:
    return Checks(
        contains=brief.must_mention,
        max_words=brief.max_words,
        requirements=[f"It is about {brief.topic}.", f"It suits {brief.audience}."],
        rubric="Concrete, accurate and easy to read, with no filler.",
    )


post_review.check(against)
