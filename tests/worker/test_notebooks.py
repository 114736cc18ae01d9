"""`app.run` and `app.map` in a real Jupyter kernel, in a script that is killed, and beside a fleet."""

import itertools
import json
import re
import sys
import threading

import pytest
from jupyter_client.manager import start_new_kernel

from tests.support.basics import ROOT, python_examples, until
from tests.support.deployment import kill
from tests.support.model_server import last_prompt


class Notebook:
    def __init__(self, fleet):
        self.manager, self.client = start_new_kernel(env=fleet.env, cwd=str(fleet.folder))

    def run(self, cell, error=None):
        """All that the cell shows."""
        shown = []
        reply = self.client.execute_interactive(cell, output_hook=shown.append, timeout=120)
        assert reply["content"].get("ename") == error, "\n".join(reply["content"]["traceback"])
        return "".join(
            str(each["content"].get("text") or each["content"].get("data", "")) for each in shown
        )


@pytest.fixture
def notebook(fleet_with_model):
    made = Notebook(fleet_with_model)
    yield made
    made.client.stop_channels()
    made.manager.shutdown_kernel(now=True)


def listing_for(body):
    name = re.search(r"name='(.*?)'", last_prompt(body))[1]
    return json.dumps({"title": f"A {name}", "bullets": ["Good."]})


@pytest.mark.long
def test_the_manuals_notebook_runs_and_survives_edits_and_an_interrupt(notebook, model):
    model.reply = listing_for
    imports, job, mapping = python_examples(ROOT / "docs/notebooks.md")
    notebook.run(imports), notebook.run(job)
    shown = notebook.run(mapping)
    assert '<progress value="2" max="2">' in shown and "A kettle" in shown
    assert len(model.requests) == 3 and "litres=None" in str(model.requests)

    def calls_after(*cells):
        before = len(model.requests)
        for cell in (*cells, mapping):
            notebook.run(cell)
        return len(model.requests) - before

    job = job.partition("one = ")[0]
    assert calls_after(imports, job, "product = 'a scratch value'") == 0
    counting = job.replace("    return await", "    log.append(TONE)\n    return await")
    assert calls_after("log, TONE = [], 'dry'", counting) == 2
    assert calls_after(counting) == 0
    assert calls_after("TONE = 'warm'") == 2
    scorer = "@listing.scorer\ndef liked(product, draft):\n    return {}"
    assert calls_after(scorer.format(0.9), mapping, scorer.format(0.95)) == 0
    for check in ("Checks(max_words={})", "lambda product: Checks(max_chars={}0)"):
        assert calls_after(f"listing.check({check.format(1)})") > 0
        assert "replaces" in notebook.run(f"listing.check({check.format(50)})")
        assert "2 passed" in notebook.run(mapping)
    assert "[0.95, 0.95]" in notebook.run("[row.score for row in batch.results()]")
    assert "Listing(title='A jug'" in notebook.run(
        "(await app.arun(listing, {'name': 'jug'})).output"
    )

    model.requests.clear()
    interrupted = threading.Event()

    def interrupt_at_the_tenth(body):
        if len(model.requests) >= 10 and not interrupted.is_set():
            interrupted.set()
            notebook.manager.interrupt_kernel()
        return listing_for(body)

    model.reply = interrupt_at_the_tenth
    many = "batch = app.map(listing, [{'name': f'pot {n}'} for n in range(100)], concurrency=2)"
    notebook.run(many, error="KeyboardInterrupt")
    assert len(model.requests) < 100
    assert "100/100: 100 passed" in notebook.run(many) and len(model.requests) == 100


SCRIPT = """
from tests.support.jobs import app
batch = app.map("generate", [{"prompt": f"Row {n}."} for n in range(30)], concurrency=3)
print(batch.status().counts["passed"])
"""


@pytest.mark.long
def test_a_killed_script_resumes_on_the_embedded_redis(new_deployment, model):
    here = new_deployment(None)
    here.set(model="stand-in", base_url=model.url, lease_seconds=1)
    (here.folder / "script.py").write_text(SCRIPT)
    number = itertools.count(1)
    model.reply = lambda body: model.hang(body) if 10 < next(number) <= 13 else "Fine."
    script = here.start(sys.executable, "script.py")
    until(lambda: len(model.requests) == 13)
    kill(script)
    done = here.run(sys.executable, "script.py", env={"REDRAFT_LEASE_SECONDS": "5"})
    assert (done.stdout, len(model.requests)) == ("30\n", 33)


@pytest.mark.long
def test_a_fleet_takes_over_what_waits_for_a_person(fleet):
    script = (
        "from tests.support.jobs import app\n"
        "orders, policy = {'scores': [0.1, 1]}, {'max_attempts': 1, 'review_below': 1}\n"
        "app.run('work', orders, policy=policy), app.map('work', [orders], policy=policy)"
    )
    worker = fleet.worker()
    fleet.run(sys.executable, "-c", script)
    for paused in fleet.client.inbox():
        fleet.client.retry(paused.session_id)
        assert fleet.client.wait(paused.session_id, 60).passed
    ran = [(attempt, int(pid) == worker.pid) for _, attempt, pid, _ in fleet.ledger.lines("start")]
    assert ran == [("1", False)] * 2 + [("2", True)] * 2
    retyped = (
        "from redraft import App, Job\ndef work(input) -> int: return 1\nApp().run(Job(work), 0)"
    )
    fleet.run(sys.executable, "-c", retyped)
    assert fleet.client.draft_schema(paused.session_id)["type"] == "string"


def test_an_embedded_redis_stays_the_same_after_a_change_of_folder(new_deployment):
    code = """
import os, redraft
app = redraft.App()
job = app.job(name="echo")(lambda text: text)
first = app.run(job, "a")
os.mkdir("sub"), os.chdir("sub")
print(first.output, app.run(job, "b", timeout=30).output)
"""
    assert new_deployment(None).run(sys.executable, "-c", code).stdout == "a b\n"
