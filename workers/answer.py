"""Retrieval: two searches over local files run side by side, and feed one streamed answer."""

import re

from redraft import Context, Score
from workers.app import app
from workers.files import LIBRARY


def search(question: str, file: str) -> str:
    """The two paragraphs that share the most words with the question."""

    def words(text: str) -> set[str]:
        return set(re.findall(r"\w{4,}", text.lower()))

    paragraphs = (LIBRARY / file).read_text("utf-8").strip().split("\n\n")
    found = [paragraph for paragraph in paragraphs if words(paragraph) & words(question)]
    found.sort(key=lambda paragraph: -len(words(paragraph) & words(question)))
    return "\n".join(f"({file}) {paragraph}" for paragraph in found[:2]) or "Nothing found."


@app.job
async def answer(question: str, ctx: Context) -> str:
    return await ctx.chat(question, stream=True)


@answer.step(phase="init", role="system")
async def instructions() -> str:
    return "Answer from the observations only. Name the file that you used, in brackets."


# Retrieved text is not ours, so it gets the user's role and not the system's.
@answer.step(phase="observe", once=True, role="user")
def manual(question: str) -> str:
    return search(question, "manual.md")


@answer.step(phase="observe", once=True, role="user", optional=True)
def faq(question: str) -> str:
    return search(question, "faq.md")


@answer.scorer
async def cites_a_source(question: str, draft: str) -> Score:
    cited = "manual.md" in draft or "faq.md" in draft
    return Score(cited, None if cited else "Name the file that the answer comes from.")
