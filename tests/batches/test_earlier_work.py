"""Work follows the rows and not the path, and two jobs never share theirs."""

import csv
import itertools
import json
import re
from pathlib import Path

import pandas
import pytest

from redraft import Conflict, read_rows
from redraft.core.errors import RedraftError
from tests.support.model_server import last_prompt

PRODUCTS = "id,name,size\n1,kettle,20\n2,mug,3\n3,pan,\n"
JOB = 'prompt = "Describe a {name} of size {size}."\n'


class Desk:
    """Runs files through job files. Every draft is different."""

    def __init__(self, harness):
        self.harness, self.client, numbers = harness, harness.client, itertools.count(1)
        harness.model.default = lambda request: f"Text {next(numbers)}."
        Path("job.toml").write_text(JOB)
        Path("a.csv").write_text(PRODUCTS)

    def run(self, rows, job="job.toml", **options):
        """Gives the number of calls."""
        self.harness.model.requests.clear()
        self.harness.drain()
        self.batch = self.client.submit_batch(job, rows, **options)
        self.harness.drain()
        return len(self.harness.model.requests)

    def edit(self, position, text):
        result = self.batch.page()[position]
        self.client.approve(result.session_id, edit=text, seen=result.revision, by="ana")

    @property
    def texts(self):
        return {each.input["name"]: each.output for each in self.batch.results()}


@pytest.fixture
def desk(harness):
    return Desk(harness)


def saved(name, text):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(text)
    return name


SAME_ROWS = {
    "renamed": lambda: saved("b.csv", PRODUCTS),
    "sorted": lambda: saved("sub/b.csv", "size,name,id\n,pan,3\n3,mug,2\n20,kettle,1\n"),
    "with 20.0": lambda: saved("a.csv", "id,name,size\n1,kettle,20.0\n2,mug,3.0\n3,pan,\n"),
    "with ids as 1.0": lambda: saved("a.csv", "id,name,size\n1.0,kettle,20\n2.0,mug,3\n3.0,pan,\n"),
    "with another column": lambda: saved("b.csv", PRODUCTS.replace("\n", ",x\n")),
    "as a frame": lambda: pandas.read_csv("a.csv"),
    "as dicts": lambda: [*csv.DictReader(PRODUCTS.splitlines())],
}


@pytest.mark.parametrize("how", SAME_ROWS)
@pytest.mark.parametrize("key", ["id", None])
def test_the_same_rows_cost_no_call_and_keep_an_edit(desk, how, key):
    assert desk.run("a.csv", key=key) == 3
    desk.edit(1, "My mug.")
    before, first = desk.texts, desk.batch.name
    rows = SAME_ROWS[how]()
    preview = desk.client.submit_batch("job.toml", rows, key=key, dry_run=True).submitted
    assert desk.run(rows, key=key) == 0
    assert desk.texts == before and before["mug"] == "My mug."
    done = desk.batch.submitted
    assert (done, done.kept, done.edits, done.retired) == (preview, 3, 1, 0)
    assert done.found == {first: 3} or desk.batch.name == first
    assert desk.run(rows, key=key) == 0 and desk.texts == before


@pytest.mark.parametrize("back_to", ["a.csv", "c.csv"])
@pytest.mark.parametrize("later", ["edit", "reject", "undo"])
def test_the_latest_decision_on_a_row_counts_wherever_it_was_made(desk, later, back_to):
    desk.run("a.csv")
    desk.edit(0, "An early edit.")
    desk.run(saved("b.csv", PRODUCTS))
    copy = desk.batch.page()[0]
    desk.harness.advance(1)
    if later == "edit":
        desk.edit(0, "A later edit.")
    elif later == "reject":
        desk.client.reject(copy.session_id, seen=copy.revision)
    else:
        desk.client.undo(copy.session_id)
    wanted = desk.batch.page()[0]
    assert (wanted.status, wanted.output) != (copy.status, copy.output)
    for found in (1 if back_to == "a.csv" else 3, 0):
        assert desk.run(saved(back_to, PRODUCTS)) == 0
        assert sum(desk.batch.submitted.found.values()) == found
        first = desk.batch.page()[0]
        assert (first.status, first.output) == (
            wanted.status,
            wanted.output,
        )
        assert desk.batch.status().rows == 3


def test_drafts_that_were_bought_afresh_count_over_an_earlier_edit(desk):
    desk.run("a.csv")
    desk.edit(0, "An edit.")
    desk.harness.advance(1)
    desk.run(saved("b.csv", PRODUCTS), fresh=True)
    fresh = desk.texts
    for name in ("b.csv", "c.csv"):
        assert (desk.run(saved(name, PRODUCTS)), desk.texts) == (0, fresh)


def test_a_renamed_file_gets_the_results_of_an_earlier_prompt_too(desk):
    desk.run("a.csv")
    first = desk.texts
    saved("job.toml", JOB.replace("Describe", "Praise"))
    desk.run("a.csv")
    saved("job.toml", JOB)
    assert (desk.run(saved("b.csv", PRODUCTS)), desk.texts) == (0, first)


def test_a_files_batch_under_a_short_name_is_an_error_that_gives_the_full_one(desk):
    desk.run("a.csv")
    for wrong in (
        lambda: desk.run(saved("more.csv", "id,name,size\n4,pot,9\n"), name="a.csv", append=True),
        lambda: desk.client.spend(batch="a.csv"),
        lambda: desk.client.history(batch="a.csv"),
    ):
        with pytest.raises(RedraftError, match=re.escape(str(Path("a.csv").resolve()))):
            wrong()


def test_a_single_session_takes_20_point_0_for_20(desk):
    sizes = ({"prompt": "Hi.", "size": size} for size in (20.0, 20, 20.0))
    assert [desk.client.submit("generate", each, key="k").created for each in sizes] == [
        True,
        False,
        False,
    ]


def test_a_copy_is_held_to_the_new_rules_and_says_where_it_came_from(desk):
    desk.run("a.csv")
    original = desk.batch.page()[0].session_id
    saved("job.toml", JOB + 'excludes = ["2"]\n')
    assert desk.run(saved("b.csv", PRODUCTS + "4,jug,1\n")) == 2
    assert [each.passed for each in desk.batch.results()] == [True] * 4
    assert desk.batch.status().usage.calls == 2
    history = desk.client.history(desk.batch.page()[0].session_id)
    assert [each.copy_of for each in history if each.kind == "copied"] == [original]
    assert (history[0].kind, history[0].session_id) == ("call", original)
    assert [each.output for each in desk.client.batch(str(Path("a.csv").resolve())).page()][
        1
    ] == "Text 2."


def test_rows_that_were_cut_short_go_on_under_the_new_name(desk):
    saved(
        "job.toml", JOB + 'contains = "5"\n[policy]\nmax_attempts = 2\nbackoff = {initial = 60}\n'
    )
    batch = desk.client.submit_batch("job.toml", "a.csv")
    desk.harness.advance(0)
    batch.pause()
    assert desk.run(saved("b.csv", PRODUCTS)) == 3
    assert [len(each.attempts) for each in desk.batch.results()] == [2, 2, 2]


def test_repeated_rows_each_get_their_own_draft(desk):
    def texts():
        return [each.output for each in desk.batch.results()]

    assert desk.run(saved("a.csv", "name,size\n" + "mug,3\n" * 3)) == 3
    before = texts()
    assert desk.run(saved("b.csv", "name,size\n" + "mug,3\n" * 5)) == 2
    assert desk.run(saved("c.csv", "name,size\n" + "mug,3\n" * 6)) == 1
    assert texts()[:3] == before and len({*texts()}) == 6
    assert desk.run(saved("d.csv", "id,name,size\n1,mug,3\n")) == 1
    assert desk.run(saved("e.csv", "id,name,size\n2,mug,3\n")) == 1


def test_a_new_twin_in_front_of_a_row_gets_its_own_draft(desk):
    desk.run(saved("a.csv", "name,size,shop\nmug,3,north\n"))
    assert desk.run(saved("a.csv", "name,size,shop\nmug,3,south\nmug,3,north\n")) == 1
    assert [each.output for each in desk.batch.results()] == ["Text 2.", "Text 1."]


def test_twins_that_differ_in_a_cell_that_is_not_read_keep_their_own_edits(desk):
    desk.run(saved("a.csv", "name,size,shop\nmug,3,Oslo\nmug,3,Rome\n"))
    desk.edit(1, "For Rome.")
    assert desk.run(saved("b.csv", "name,size,shop\nmug,3,Rome\nmug,3,Oslo\n")) == 0
    assert [each.output for each in desk.batch.results()] == ["For Rome.", "Text 1."]


def test_fresh_drafts_are_bought_on_request_and_tenants_share_none(desk):
    desk.run("a.csv")
    assert desk.run(saved("b.csv", PRODUCTS), fresh=True) == 3
    row = {"id": "1", "name": "kettle", "size": "20"}
    outputs = {desk.harness.run("job.toml", row, key="1", tenant=each).output for each in "xy"}
    assert len(outputs | {desk.texts["kettle"]}) == 3


@pytest.mark.parametrize(
    "other",
    [
        'prompt = "In French: {name}."\n',
        JOB + "max_words = 9\n",
        JOB + '[policy]\nmodels = ["b"]\n',
    ],
)
@pytest.mark.parametrize("path", ["french.toml", "fr/job.toml"])
def test_two_jobs_on_one_file_keep_apart_and_editing_one_changes_only_that(desk, other, path):
    desk.run("a.csv")
    desk.edit(0, "Mein Kessel.")
    first, german = desk.batch.name, desk.texts
    assert desk.run("a.csv", saved(path, other)) == 3
    desk.edit(1, "Ma tasse.")
    second, french = desk.batch.name, desk.texts
    assert second == f"{first} ({path})" and not {*german.values()} & {*french.values()}
    assert (desk.run("a.csv"), desk.batch.name, desk.texts) == (0, first, german)
    assert desk.run("a.csv", saved(path, 'prompt = "A poem on {name}."\n')) == 2
    assert (desk.batch.name, desk.batch.submitted.to_review) == (second, 1)
    assert (desk.run("a.csv"), desk.texts) == (0, german)


def test_any_earlier_prompt_gets_its_results_back(desk):
    texts = []
    for number in range(7):
        desk.run("a.csv", saved("job.toml", f'prompt = "Style {number}: {{name}}."\n'))
        texts.append(desk.texts)
    for number in (0, 5, 1, 0):
        assert desk.run("a.csv", saved("job.toml", f'prompt = "Style {number}: {{name}}."\n')) == 0
        assert desk.texts == texts[number]


@pytest.mark.long
def test_a_moved_folder_standard_input_and_map_pay_nothing(new_deployment, model):
    alone = new_deployment(None)
    alone.set(model="stand-in", base_url=model.url, app="")
    model.reply = lambda body: f"On {len(last_prompt(body))} letters, take {len(model.requests)}."
    (project := alone.folder / "project").mkdir()
    (project / "in.csv").write_text(PRODUCTS)
    (project / "job.toml").write_text(JOB)

    def run(file, stdin=""):
        done = alone.cli("run", file, "--job", "job.toml", "--out", "out.jsonl", stdin=stdin)
        lines = (alone.folder / "out.jsonl").read_text().splitlines()
        return done.stderr, [json.loads(line)["output"] for line in lines][:3]

    alone.folder = project
    run("in.csv")
    session = json.loads(alone.cli("show", "2", "--json").stdout)
    alone.cli("approve", session["session_id"], "--edit", "My mug.", "--seen", session["revision"])
    _, texts = run("in.csv")
    alone.folder = project.rename(project.with_name("moved"))
    said, moved = run("in.csv")
    assert (moved, texts[1], len(model.requests)) == (texts, "My mug.", 3)
    assert (
        f"1 edit kept; nothing to pay. Earlier work was found for 3 of them in {project}/in.csv"
        in said
    )
    assert (run("-", PRODUCTS + "4,jug,1\n")[1], len(model.requests)) == (texts, 4)
    mapped = (
        "import redraft; print([r.output for r in redraft.App().map('job.toml', 'in.csv').page()])"
    )
    assert (alone.run("python", "-c", mapped).stdout.strip(), len(model.requests)) == (
        str(texts),
        4,
    )
    alone.cli("run", "in.csv", "--job", "job.toml", "--no-resume")
    assert len(model.requests) == 7


def test_read_rows_without_a_job_file_is_one_job_whatever_its_prompt(desk):
    for prompt in ("One {name}.", "Two {name}."):
        desk.run(read_rows("a.csv", prompt=prompt), "generate")
    assert len(desk.client.batches()) == 1


def test_a_job_file_cannot_restart_anothers_single_session_unless_it_was_renamed(desk):
    client, kettle = desk.client, {"name": "kettle", "size": 2}
    first = client.submit("job.toml", kettle, key="1")
    saved("slogan.toml", 'prompt = "A slogan for a {name}."')
    with pytest.raises(Conflict, match=r"session of job\.toml.*'slogan:1'"):
        client.submit("slogan.toml", kettle, key="1", on_change="restart")
    desk.harness.drain()
    assert "Describe a kettle" in first.get().input["prompt"]
    Path("job.toml").rename("new.toml")
    assert not client.submit("new.toml", kettle, key="1", on_change="restart").created
