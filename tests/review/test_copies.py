"""A row that several batches share is reviewed once, and its text is traced through them all."""

import itertools
from pathlib import Path

import pytest

from redraft import Conflict

JOB = 'prompt = "Describe a {name}."\ncontains = ["steel"]\n[policy]\nmax_attempts = 1\nreview_below = 1\n'
STAGES = '[stages.en]\njob = "job.toml"\n[stages.de]\nprompt = "In German: {en}"\n'
ROWS = "sku,name\n1,kettle\n2,mug\n3,pan\n"


class Desk:
    """The kettle passes, and the mug and the pan wait for a person."""

    def __init__(self, harness):
        self.harness, self.client, numbers = harness, harness.client, itertools.count(1)

        def reply(request):
            prompt = request.messages[-1].content.splitlines()[0]
            if prompt.startswith("In German"):
                return f"Auf Deutsch {prompt.partition(': ')[2]}"
            return f"Text {next(numbers)}{', steel' * ('kettle' in prompt)}."

        harness.model.default = reply
        for name, text in {"job.toml": JOB, "stages.toml": STAGES, "a.csv": ROWS}.items():
            Path(name).write_text(text)

    def run(self, job, file, **options):
        """Gives the results by name."""
        self.harness.advance(1)
        self.batch = self.client.submit_batch(job, file, **options)
        self.harness.drain()
        return {each.input["name"]: each for each in self.batch.results()}

    def waiting(self, **which):
        return [each.input["prompt"] for each in self.client.inbox(**which)]


@pytest.fixture
def desk(harness):
    """A job file on its own, then as a stage, and then that on the renamed file."""
    desk = Desk(harness)
    desk.first = desk.run("job.toml", "a.csv", key="sku")
    desk.first_batch = desk.batch
    desk.run("stages.toml", "a.csv")
    Path("a.csv").rename("b.csv")
    desk.last = desk.run("stages.toml", "b.csv")
    assert len(harness.model.requests) == 4
    return desk


def test_the_inbox_has_each_row_once_and_a_batchs_own_inbox_has_all_of_its_rows(desk):
    both = ["Describe a mug.", "Describe a pan."]
    assert desk.waiting() == desk.waiting(batch=desk.first_batch.id) == both
    assert {each.batch for each in desk.client.inbox()} == {desk.batch.id}
    counts = desk.client.inbox_counts()
    assert (counts.total, [*counts.batches.values()]) == (2, [2, 2, 2])


@pytest.mark.parametrize("where", ["first", "last"])
def test_a_verdict_on_any_copy_is_one_on_all_and_so_is_its_undo(desk, where):
    mug, pan = (getattr(desk, where)[name].session_id for name in ("mug", "pan"))
    desk.client.approve(mug, edit="A steel mug.", by="Ana")
    pan = desk.client.reject(pan, by="Ana").session_id
    assert desk.client.inbox_counts().batches == {}
    with pytest.raises(Conflict, match="edit by Ana"):
        desk.client.reject(desk.first["mug"].session_id)

    now = desk.run("stages.toml", "b.csv")
    assert now["mug"].output == {"en": "A steel mug.", "de": "Auf Deutsch A steel mug."}
    assert (now["pan"].status, desk.batch.submitted.found) == ("rejected", {})
    assert [each.status for each in desk.first_batch.results()] == ["passed", "passed", "rejected"]

    desk.client.undo(pan)
    assert desk.waiting() == desk.waiting(batch=desk.first_batch.id) == ["Describe a pan."]


def test_a_retry_is_paid_for_once_and_brings_no_older_copy_to_the_inbox(desk):
    desk.harness.advance(1)
    desk.client.retry(desk.last["mug"].session_id)
    assert desk.waiting() == ["Describe a pan."]
    desk.harness.drain()
    assert sorted(desk.waiting()) == ["Describe a mug.", "Describe a pan."]
    assert len(desk.harness.model.requests) == 5


def test_a_copy_with_other_rules_or_other_drafts_is_left_to_its_own_review(desk):
    Path("job.toml").write_text(JOB.replace('["steel"]', '["steel", "cheap"]'))
    Path("c.csv").write_text(ROWS.replace("pan", "pot"))
    stricter = desk.run("job.toml", "c.csv", key="sku")
    for name in ("mug", "pan"):
        desk.client.approve(desk.first[name].session_id)
    assert [desk.client.get(stricter[n].session_id).status for n in ("mug", "pot")] == [
        "paused"
    ] * 2


def test_a_correction_of_a_passed_row_reaches_a_stage_that_is_two_copies_away(desk):
    kettle = desk.first["kettle"]
    desk.harness.advance(1)
    desk.client.approve(kettle.session_id, edit="Fine steel.", seen=kettle.revision)
    now = desk.run("stages.toml", "b.csv")
    assert now["kettle"].output == {"en": "Fine steel.", "de": "Auf Deutsch Fine steel."}


def test_a_rows_history_has_its_stages_and_the_work_that_it_took_over(desk):
    desk.client.approve(desk.last["mug"].session_id, edit="A steel mug.", by="Ana")
    desk.harness.drain()
    original = desk.client.get(desk.first["mug"].session_id)
    desk.client.reject(original.session_id, seen=original.revision, by="Bo")

    entries = desk.client.history(desk.last["mug"].session_id)
    prompts = [each.prompt[-1].content.splitlines()[0] for each in entries if each.kind == "call"]
    assert prompts == ["Describe a mug.", "In German: A steel mug."]
    assert [each.by for each in entries if each.kind == "decision"] == ["Ana"]


def test_a_file_keeps_its_key_under_another_job_or_name_and_another_file_does_not_get_it(desk):
    assert [each.key for each in desk.last.values()] == ["1", "2", "3"]
    assert desk.run("stages.toml", "b.csv")["mug"].key == "2"
    Path("reviews.csv").write_text("sku,name,stars\n1,kettle one,5\n1,kettle two,4\n")
    found = desk.run("job.toml", "reviews.csv").values()
    assert [(each.key, each.status) for each in found] == [(None, "passed")] * 2
