"""Pictures in calls, rows and judges, with a model server and a web server that are reached over HTTP."""

import base64
import io
import json
from pathlib import Path

import pytest
from PIL import Image
from pydantic import BaseModel
from pydantic_ai import Agent, ImageUrl

from redraft import Client, Job, Policy, RetryLater, judge, read_rows
from redraft.jobs.job_file import read_job_file
from tests.support.model_server import Failure, Message, text_of
from tests.support.pictures import picture, pictures_sent, serving

RED, BLUE = picture("red"), picture("blue")
VERDICT = json.dumps({"issues": [], "grade": "excellent", "score": 1})


@pytest.fixture
def harness(new_harness, model):
    model.reply = lambda body: (
        VERDICT if "You judge" in text_of(body["messages"][0]) else "A square."
    )
    return new_harness(base_url=model.url, model="m", raise_errors=False)


@pytest.fixture
def site(tmp_path):
    (tmp_path / "red.png").write_bytes(RED)
    (tmp_path / "blue.png").write_bytes(BLUE)
    with serving(tmp_path) as server:
        yield server


@pytest.fixture
def caption():
    async def caption(photo: str, ctx) -> str:
        return await ctx.chat("Describe it.", images=[photo])

    return Job(caption)


def rows_of(harness, tmp_path, job='prompt = "Describe it."\nimage = "{photo}"', **options):
    (tmp_path / "job.toml").write_text(job)
    given = read_job_file(tmp_path / "job.toml")
    rows = read_rows(tmp_path / "rows.csv", prompt=given.prompt, defaults=given.defaults)
    batch = harness.client.submit_batch("generate", rows, **options)
    harness.drain()
    return list(batch.results())


def test_every_kind_of_picture_reaches_the_model(harness, model, site, either_client):
    bare = base64.b64encode(RED).decode()
    kinds = [
        "red.png",
        Path("red.png"),
        f"{site.url}/red.png",
        RED,
        bare,
        f"data:image/png;base64,{bare}",
    ]

    async def look(input, ctx) -> str:
        await ctx.chat("One.", images=Image.open(io.BytesIO(BLUE)), history=False)
        await ctx.chat(images=[picture("blue", format="BMP")], history=False)
        return await ctx.chat("All of them.", images=kinds)

    assert harness.run(Job(look), None).passed
    first, converted, every = map(pictures_sent, model.requests)
    assert (first, every) == ([BLUE], [RED] * 6)
    assert converted[0].startswith(b"\x89PNG")
    assert text_of(model.requests[2]["messages"][0]).strip() == "All of them."


@pytest.mark.parametrize("feedback", ["hint", "chat"])
def test_a_retry_and_a_later_turn_still_have_the_picture(harness, model, site, feedback):
    async def talk(photo: str, ctx) -> str:
        await ctx.chat("What is it?", images=photo)
        return await ctx.chat("Now in three words.")

    job = Job(talk, policy=Policy(max_attempts=2, feedback=feedback))
    job.scorer(lambda input, draft: 0, name="never")
    harness.run(job, "red.png")
    assert [*map(pictures_sent, model.requests)] == [[RED]] * 4


@pytest.mark.parametrize(
    ("photo", "said"),
    [
        ("gone.png", "No such file"),
        ("notes.txt", "not a PNG"),
        (".", "Is a directory"),
        ("{url}/gone.png", "HTTP 404"),
    ],
)
def test_a_picture_that_cannot_be_used_fails_its_row_at_no_cost(
    harness, model, site, caption, photo, said
):
    Path("notes.txt").write_text("secret")
    result = harness.run(caption, photo.format(url=site.url))
    assert (result.reason, model.requests) == ("invalid_input", [])
    assert said in result.error


def test_a_picture_server_that_fails_is_tried_again(harness, site, caption):
    site.errors += [503, 429]
    assert harness.run(caption, f"{site.url}/red.png").passed


@pytest.mark.parametrize(("name", "tokens"), [("gpt-4o-mini", 2833 + 5667 * 6), ("qwen-vl", 3000)])
def test_the_budget_allows_for_what_a_picture_is_billed(new_harness, model, caption, name, tokens):
    harness = new_harness(base_url=model.url, model=name)
    Path("wide.png").write_bytes(picture("red", (2048, 1024)))
    model.script(
        Message(
            "Red.",
            usage={"prompt_tokens": tokens, "completion_tokens": 1, "total_tokens": tokens + 1},
        )
    )
    batch = harness.client.submit_batch(caption, ["wide.png"] * 10, budget_tokens=4 * tokens)
    harness.include(caption)
    harness.drain()
    assert 0 < model.tokens <= 4 * tokens
    assert (batch.status().reason, batch.status().usage.overruns) == ("budget", 0)


class Photo(BaseModel):
    name: str
    photo: bytes


@pytest.mark.parametrize("given", ["bytes", "base64", "path", "read by the job"])
def test_the_judge_sees_the_picture_and_not_its_base64(harness, model, site, given):
    async def typed(input: Photo, ctx) -> str:
        assert input.photo == RED
        return await ctx.chat(input.name, images=[input.photo])

    async def plain(input: dict, ctx) -> str:
        photo = Path("red.png").read_bytes() if given == "read by the job" else input["photo"]
        return await ctx.chat(input["name"], images=[photo])

    waits = [RetryLater()]

    def in_a_later_pass(input, draft):
        if waits:
            raise waits.pop()
        return True

    job = Job(typed if given == "bytes" else plain)
    job.scorer(in_a_later_pass, gate=True)
    job.scorer(judge("True to the picture."))
    photo = base64.b64encode(RED).decode() if given == "base64" else "red.png"
    assert harness.run(
        job, Photo(name="Pen", photo=RED) if given == "bytes" else {"name": "Pen", "photo": photo}
    ).passed
    assert [*map(pictures_sent, model.requests)] == [[RED], [RED]]
    assert "iVBOR" not in "".join(map(text_of, model.requests[1]["messages"]))


@pytest.mark.parametrize("key", ['image = "{photo}"', 'images = ["photo"]'])
def test_a_job_file_takes_paths_from_the_folder_of_its_rows(
    harness, model, site, tmp_path, key, monkeypatch
):
    (tmp_path / "rows.csv").write_text(
        f'id,Photo\n1,red.png\n2,{site.url}/blue.png\n3,\n4,"[""red.png"", ""blue.png""]"\n'
    )
    monkeypatch.chdir("/")
    results = rows_of(harness, tmp_path, f'prompt = "Describe it."\nrubric = "True."\n{key}')
    assert [each.status for each in results] == ["passed", "passed", "failed", "passed"]
    assert "there is no picture" in results[2].error
    assert sorted(map(pictures_sent, model.requests)) == sorted([[RED], [BLUE], [RED, BLUE]] * 2)


@pytest.mark.parametrize("where", ["", "{url}/"])
def test_only_a_changed_picture_redoes_its_row(harness, model, site, tmp_path, where):
    at = where.format(url=site.url)
    (tmp_path / "rows.csv").write_text(f"photo\n{at}red.png\n{at}blue.png\n")
    model.reply = lambda body: f"{Image.open(io.BytesIO(pictures_sent(body)[0])).getpixel((0, 0))}"
    first = [each.output for each in rows_of(harness, tmp_path)]
    (tmp_path / "blue.png").touch()
    assert ([each.output for each in rows_of(harness, tmp_path)], len(model.requests)) == (first, 2)
    (tmp_path / "red.png").write_bytes(picture("black"))
    assert [each.output for each in rows_of(harness, tmp_path)] == ["(0, 0, 0)", first[1]]
    (tmp_path / "red.png").write_bytes(RED)
    (tmp_path / "blue.png").unlink()
    assert ([each.output for each in rows_of(harness, tmp_path)], len(model.requests)) == (first, 3)


def test_a_row_runs_once_its_missing_picture_is_there(harness, model, tmp_path):
    (tmp_path / "rows.csv").write_text("photo\nlate.png\n")
    assert rows_of(harness, tmp_path)[0].reason == "invalid_input"
    (tmp_path / "late.png").write_bytes(RED)
    assert [each.passed for each in rows_of(harness, tmp_path)] == [True]


def test_a_rubric_that_is_added_later_is_judged_with_the_picture(harness, model, site, tmp_path):
    (tmp_path / "rows.csv").write_text("photo\nred.png\n")
    rows_of(harness, tmp_path)
    rows_of(harness, tmp_path, 'prompt = "Describe it."\nimage = "{photo}"\nrubric = "True."')
    assert [*map(pictures_sent, model.requests)] == [[RED], [RED]]


def test_a_column_called_images_is_still_data(harness, model, site):
    assert harness.run("generate", {"prompt": "Describe it.", "images": ["red.png"]}).passed
    assert pictures_sent(model.requests[0]) == []


def test_nothing_that_a_stranger_names_is_opened(harness, model, site, caption):
    async def with_agent(url: str, ctx) -> str:
        return (await ctx.run_agent(Agent(), ["Describe it.", ImageUrl(url)])).output

    async def asking(input, ctx) -> str:
        return await ctx.chat("Describe it.", images=await ctx.ask("Which picture?"))

    url = f"{site.url}/red.png"
    harness.include(caption, Job(with_agent))
    harness.client.submit_batch(caption, [url], name="mine", key=None)
    harness.drain()
    del site.asked[:], model.requests[:]
    with Client(settings=harness.settings, trust_inputs=False) as stranger:
        sessions = [
            stranger.submit(job, each)
            for job, each in [(caption, "red.png"), (caption, url), ("with_agent", url)]
        ]
        rows = stranger.submit_batch(caption, [url, "blue.png"], name="mine")
        own = stranger.submit(caption, f"data:image/png;base64,{base64.b64encode(BLUE).decode()}")
        harness.drain()
        refused = [*(each.get() for each in sessions), list(rows.results())[1]]
        assert own.get().passed
        asked = harness.run(Job(asking), None)
        stranger.answer(asked.session_id, asked.question.id, "red.png")
        harness.drain()
        refused.append(harness.client.get(asked.session_id))
    assert ["was not opened" in each.error for each in refused] == [True] * 5
    assert (site.asked, [*map(pictures_sent, model.requests)]) == ([], [[BLUE]])


def test_text_over_http_leaves_a_session_only_the_pictures_that_it_had(harness, model, site):
    async def asking(name: str, ctx) -> str:
        await ctx.chat("One.", images=f"{name}.png", history=False)
        more = await ctx.ask("Which else?")
        await ctx.chat("Two.", images=f"{name}.png", history=False)
        return await ctx.chat("Three.", images=Path(more).resolve())

    async def looks(input, draft, ctx):
        return bool(await ctx.chat("Look.", images=draft)) and 0 if ".png" in draft else 0

    job, scoring = Job(asking), Job(lambda input: "", name="scoring")
    scoring.scorer(looks)
    with Client(settings=harness.settings, trust_inputs=False) as stranger:
        asked = harness.run(job, "blue")
        stranger.answer(asked.session_id, asked.question.id, "red.png")
        reviewed = harness.review(scoring, "words", key="k", input=1)
        with pytest.raises(TimeoutError):
            stranger.review(scoring, "red.png", key="k", timeout=0)
        harness.drain()
    for each in (asked, reviewed):
        assert "was not opened" in harness.client.get(each.session_id).error
    assert [*map(pictures_sent, model.requests)] == [[BLUE], [BLUE]]
    assert harness.run(job, "blue", answers=["red.png"]).passed


@pytest.mark.parametrize("format", ["BMP", "TIFF", "AVIF"])
def test_the_rarer_formats_can_be_in_an_input_or_a_step(harness, model, format):
    content = picture("red", format=format)

    def download() -> bytes:
        return content

    async def look(photo: bytes | str, ctx) -> str:
        assert await ctx.step("download", download) == content
        return await ctx.chat("Look.", images=[photo, Image.new("CMYK", (8, 8))])

    for given in (content, base64.b64encode(content).decode()):
        assert harness.run(Job(look), given).error is None


def test_a_damaged_or_missing_picture_costs_nothing(harness, model, site, tmp_path):
    Image.effect_noise((64, 64), 50).save("whole.png")
    Path("cut.png").write_bytes(Path("whole.png").read_bytes()[:500])
    Path("rows.csv").write_text("front,back\nred.png,\nred.png,cut.png\n")
    empty, cut = rows_of(harness, tmp_path, 'prompt = "Say."\nimages = ["{front}", "./{back}"]')
    assert "back: empty" in empty.error and "damaged" in cut.error and not model.requests


def test_the_judge_also_sees_a_picture_that_only_the_input_has(harness, model):
    async def first(photos: list[bytes], ctx) -> str:
        return await ctx.chat("Describe it.", images=photos[0])

    job = Job(first)
    job.scorer(judge("Like the second."))
    assert harness.run(job, [RED, BLUE]).passed
    assert [*map(pictures_sent, model.requests)] == [[RED], [RED, BLUE]]


def test_an_agent_and_its_judge_see_the_picture(harness, model, site):
    async def look(photo: str, ctx) -> str:
        return (await ctx.run_agent(Agent(), "Describe it.", images=[photo])).output

    job = Job(look)
    job.scorer(judge("True."))
    assert harness.run(job, "red.png").passed
    assert [*map(pictures_sent, model.requests)] == [[RED], [RED]]


def test_a_model_that_takes_no_pictures_says_so(harness, model, site, caption):
    model.script(Failure(400, message="This model does not support image input."))
    assert "does not support image input" in harness.run(caption, "red.png").error
