"""A job file in place of a job, from Python."""

import asyncio
from pathlib import Path

import pandas as pd
import pytest
from pydantic import BaseModel

from redraft import App, AsyncClient, Client, Conflict, InvalidInput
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


def test_a_local_run_cannot_restart_the_session_of_another_job_file(harness, model):
    Path("slogan.toml").write_text('prompt = "A slogan for a {name}."')
    model.reply = lambda body: "A fine jug."
    app = App(**dict(harness.settings) | {"model": "stand-in", "base_url": model.url})
    first = app.run("job.toml", {"name": "jug"}, key="1")
    with pytest.raises(Conflict, match=r"session of job\.toml"):
        app.run("slogan.toml", {"name": "jug"}, key="1", on_change="restart")
    assert harness.client.get(first.session_id).output == "A fine jug."


def test_of_two_job_files_that_submit_one_key_at_once_one_is_refused(harness):
    Path("slogan.toml").write_text('prompt = "A slogan for a {name}."')

    async def both():
        async with AsyncClient(settings=harness.settings) as client:
            submits = [
                client.submit(file, {"name": "jug"}, key="1", on_change="restart")
                for file in ("job.toml", "slogan.toml")
            ]
            return await asyncio.gather(*submits, return_exceptions=True)

    assert sorted(isinstance(each, Conflict) for each in asyncio.run(both())) == [False, True]
