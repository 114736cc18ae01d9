"""A job file in place of a job, from Python."""

from pathlib import Path

import pandas as pd
import pytest
from pydantic import BaseModel

from redraft import App, Client, InvalidInput
from tests.support.model_server import last_prompt

JOB = 'prompt = "Describe {name}."\ncontains = ["{name}"]\nmax_chars = 20\n[policy]\nmax_attempts = 1\n'
ROWS = [{"id": "1", "name": "mug"}, {"id": "2", "name": "pan"}]


class Product(BaseModel):
    name: str


@pytest.fixture(autouse=True)
def files(in_an_empty_folder):
    Path("job.toml").write_text(JOB)
    Path("rows.csv").write_text("id,name\n1,mug\n2,pan\n")


def outcome(results):
    return [(each.status, len(each.attempts)) for each in results]


def test_a_file_a_frame_and_a_list_are_the_same_rows(harness):
    harness.model.default = "A mug."
    for rows in ("rows.csv", Path("rows.csv"), pd.DataFrame(ROWS), ROWS, iter(ROWS)):
        batch = harness.client.submit_batch(Path("job.toml"), rows, name="b")
        harness.drain()
        assert outcome(batch.results()) == [("passed", 1), ("exhausted", 1)]
    assert len(harness.model.requests) == 2
    batch = harness.client.submit_batch("job.toml", ROWS, name="b", policy={"max_attempts": 2})
    harness.drain()
    assert outcome(batch.results()) == [("passed", 1), ("exhausted", 2)]


def test_one_input_is_a_dict_or_a_model(harness):
    harness.model.default = "A mug that is far too long."
    result = harness.run("job.toml", Product(name="mug"), key="k")
    assert (result.job, *outcome([result])) == ("generate", ("exhausted", 1))
    assert harness.client.submit("job.toml", {"name": "mug"}, key="k").id == result.session_id
    assert harness.client.submit("job.toml", pd.Series({"name": "mug"}), key="k").created is False
    assert harness.client.session_for("job.toml", "k").id == result.session_id


@pytest.mark.parametrize(
    ("job", "input", "cause"),
    [
        ("job.toml", {"title": "mug"}, "no column named 'name'"),
        ("job.toml", {"name": ""}, "name: empty"),
        ("job.toml", "mug", "to be an object"),
        ("gone.toml", {"name": "mug"}, "gone.toml"),
    ],
)
def test_what_does_not_fit_is_refused_with_its_cause(harness, job, input, cause):
    with pytest.raises(InvalidInput, match=cause):
        harness.client.submit(job, input)


def test_a_client_that_does_not_trust_its_inputs_opens_no_file(harness):
    with Client(settings=harness.settings, trust_inputs=False) as client:
        assert client.submit("job.toml", {"name": "mug"}).get().job == "job.toml"
        assert client.submit_batch("job.toml", ROWS).status().job == "job.toml"


def test_an_app_runs_one_in_its_own_process(harness, model):
    model.reply = lambda body: last_prompt(body).partition("\n")[0].replace("Describe", "A fine")
    app = App(**dict(harness.settings) | {"model": "stand-in", "base_url": model.url})
    assert app.run("job.toml", {"name": "jug"}).output == "A fine jug."
    for rows in (pd.DataFrame(ROWS), iter(ROWS)):
        outputs = app.map("job.toml", rows, progress=False).to_pandas()["output"]
        assert outputs.tolist() == ["A fine mug.", "A fine pan."]
    assert len(model.requests) == 3
