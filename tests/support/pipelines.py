"""Job files with stages, and a model that answers them."""

import json
import re
from collections import Counter
from pathlib import Path

from tests.support.model_server import own_words

CHAIN = """
[stages.en]
prompt = "en {name}"
excludes = ["poor"]

[stages.de]
prompt = "de {en}"
excludes = ["schlecht"]

[stages.fr]
prompt = "fr {en}"

[stages.tag]
prompt = "tag {de} {notes}"
"""

QUESTIONS = """
[stages.questions]
prompt = "ask {name}"
items = [2, 4]

[stages.answer]
each = "{questions}"
prompt = "answer {item}"
excludes = ["schlecht"]
"""


def reply_to(prompt):
    """Tells from the first word which stage asks, and gives what that was given in brackets."""
    stage, _, given = own_words(prompt).partition("\n")[0].partition(" ")
    if stage == "ask":
        return "\n".join(f"{n}. Q{n} of {given}?" for n in (1, 2, 3))
    if stage in ("de", "answer") and "hard" in given and (stage == "de" or "Q2" in given):
        return "Das ist schlecht."
    return f"{stage.upper()}({given})"


def unguarded(text):
    """The guards would take these replies for recitals of their prompts."""
    return re.sub(r"(?m)^prompt = ", "guards = false\nprompt = ", text)


def stages_of(prompts):
    return dict(Counter(re.match(r"\w+", each)[0].lower() for each in prompts))


class Pipe:
    """Runs a file through a pipeline, again and again."""

    def __init__(self, harness, text=CHAIN, count=4):
        self.harness, self.client, self.text, self.reply = harness, harness.client, text, reply_to
        self.rows = [{"id": n, "name": f"thing{n}", "notes": "none"} for n in range(count)]
        self.file = "in.jsonl"
        harness.model.default = lambda request: self.reply(request.messages[-1].content)

    def submit(self, **options):
        Path("pipe.toml").write_text(unguarded(self.text))
        Path(self.file).write_text("".join(json.dumps(row) + "\n" for row in self.rows))
        self.batch = self.client.submit_batch("pipe.toml", self.file, **options)
        return self.batch.submitted

    def run(self, **options):
        self.submit(**options)
        return self.drain()

    def drain(self):
        """Gives the number of calls for each stage."""
        self.harness.model.requests.clear()
        self.harness.drain()
        self.status = self.batch.wait(0)
        self.results = list(self.batch.results())
        counts = {status: rows for status, rows in self.status.counts.items() if rows}
        assert counts == Counter(each.status for each in self.results)
        assert self.batch.recount() == self.status
        return stages_of(each.messages[-1].content for each in self.harness.model.requests)

    def change(self, old, new):
        assert old in self.text
        self.text = self.text.replace(old, new)

    def stage(self, line, name):
        return self.client.get(self.results[line].stages[name].session_id)

    def edit(self, line, name, text):
        stage = self.stage(line, name)
        return self.client.approve(stage.session_id, edit=text, seen=stage.revision, overrule=True)

    @property
    def statuses(self):
        return [each.status.value for each in self.results]
