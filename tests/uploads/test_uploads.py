"""A batch from an uploaded file, through the console's forms."""

import html
import io
import re
import tomllib
from pathlib import Path

import pytest
import xlsxwriter
from fastapi.testclient import TestClient
from starlette.datastructures import FormData

from redraft.jobs.job_file import for_rows
from redraft.web.console.job_form import PART_LIMITS, JobForm
from redraft.web.server import create_server
from tests.support.basics import ROOT

CSV = "SKU;Name\r\nA-1;mug\r\nA-2;jug\r\nA-3;pot\r\n"
FORM = {"prompt": "Describe a {Name}.", "key": "sku", "model": "small"}


@pytest.fixture
def harness(new_harness):
    return new_harness(model="small", models="large", prices={"small": {"input": 1, "output": 2}})


@pytest.fixture
def web(harness):
    harness.model.default = lambda request: f"Fine. {len(harness.model.requests)}"
    browser = {"Accept": "text/html"}
    with TestClient(
        create_server(harness.settings), base_url="http://localhost", headers=browser
    ) as web:
        yield web


def upload(web, content=CSV, name="list.csv"):
    return web.post("/uploads", files={"file": (name, content)})


def press(web, page, action, files=None, **form):
    seen = re.search(r'name="seen" value="(\w*)">\n(<input|<section)', page.text)[1]
    to = re.search(r'id="job" method="post" action="(.*?)"', page.text)[1]
    return web.post(to, data={"action": action, "seen": seen} | form, files=files)


def words(page):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", page.text.partition("<main")[2])).split())


def settings_of(web, harness, name="list.csv"):
    batch = web.get(f"/batches/{harness.client.batch(name).id}")
    return web.get(re.search(r'id="change".*?href="(.*?)"', batch.text)[1])


def test_the_form_and_the_command_make_the_same_rows(harness, web):
    form = FORM | {"contains": "Fine\r\n", "max_words": "9", "system": "Be\r\nbrief."}
    page = upload(web)
    Path("job.toml").write_text(press(web, page, "download", **form).text)
    Path("list.csv").write_text(CSV)
    press(web, page, "run", **form)
    harness.drain()
    rows, policy = for_rows("job.toml", "list.csv", None)
    again = harness.client.submit_batch("generate", rows, policy=policy, key="SKU", name="other")
    harness.drain()
    assert (again.submitted.found, len(harness.model.requests)) == ({"list.csv": 3}, 3)


def test_a_newer_file_is_forecast_first_and_pays_for_its_changes_alone(harness, web):
    press(web, upload(web), "run", **FORM)
    harness.drain()
    old = settings_of(web, harness)
    newer = {"file": ("march.csv", CSV.replace("jug", "vase").replace("A-3;pot", "A-4;pan"))}
    page = press(web, old, "new_file", newer, **FORM)
    said = words(press(web, page, "forecast", **FORM))
    assert "2 rows would be written, of which 1 again" in said and "1 row would leave" in said
    assert "It would cost about $0.0" in said and len(harness.model.requests) == 3
    press(web, page, "run", **FORM)
    harness.drain()
    assert [each.key for each in harness.client.batch("list.csv").results()] == [
        "A-1",
        "A-2",
        "A-4",
    ]
    stale = press(web, old, "run", **FORM | {"prompt": "My own {Name}."})
    assert (
        stale.status_code == 409
        and "My own {Name}." in words(stale)
        and "a newer one" in words(stale)
    )
    assert len(harness.model.requests) == 5


def test_a_stale_form_takes_no_file_and_comes_back_with_the_present_budget(harness, web):
    press(web, upload(web), "sample", **FORM, budget="1", sample="1")
    harness.drain()
    old = settings_of(web, harness)
    harness.client.batch("list.csv").resume(budget_cost=5)
    stale = press(web, old, "new_file", {"file": ("march.csv", CSV)}, **FORM, budget="1")
    assert stale.status_code == 409 and "the rules that it has now" in words(stale)
    assert re.search(r'name="budget".*?value="5.0"', stale.text)


def test_a_chosen_file_is_taken_before_anything_is_run(harness, web):
    longer, job = ("more.csv", CSV + "A-4;pan\r\n"), ("job.toml", 'prompt = "Sell a {Name}."')
    assert "has 4 rows" in words(press(web, upload(web), "run", {"file": longer}, **FORM))
    assert "Sell a {Name}." in words(press(web, upload(web), "run", {"job_file": job}, **FORM))
    both = press(web, upload(web), "run", {"file": longer, "job_file": job}, **FORM)
    assert "Neither file was used" in words(both) and harness.client.batches() == []


def test_the_first_file_that_can_be_read_gives_the_key_and_shows_its_odd_columns(web):
    file = ("list.csv", "SKU,Size {cm},,Requirements\nA-1,3,x,2 batteries\n")
    page = press(web, upload(web, ""), "new_file", {"file": file}, prompt="Go.")
    assert '<option value="sku" selected>' in page.text
    assert re.findall('data-inserts="(.*?)"', page.text) == ["{SKU}", "{Requirements}"]
    assert "The column 'Requirements' is a check" in words(page)


def test_a_second_tab_and_a_file_of_the_same_name_replace_nothing(harness, web):
    page = upload(web)
    press(web, page, "run", **FORM)
    assert press(web, page, "run", **FORM | {"prompt": "Other {Name}"}).status_code == 409
    press(web, upload(web, "SKU,Name\nB-1,rug\n"), "run", **FORM)
    assert {(e.name, e.rows) for e in harness.client.batches()} == {
        ("list.csv", 3),
        ("list.csv (2)", 1),
    }


@pytest.mark.parametrize(
    ("job", "why"),
    [
        ('prompt = "{name}"\nimage = "/etc/hostname"', "cannot name images"),
        (
            '[stages.a]\nprompt = "{name}"\nimages = ["http://127.0.0.1:9/a.png"]',
            "cannot name images",
        ),
        ('[stages.a]\njob = "../job.toml"', "cannot name a job file"),
        ('[stages.a]\njob = "work"', "can only use prompts"),
        ('[stages.a]\njob = "os:system"', "job name"),
        ('[stages.a]\nprompt = "{name}"\nmodel = "local:/srv"', "not offered here"),
        ('prompt = "{name}"\n[policy]\nfallback = ["inner:model"]', "These are: small, large"),
        ('prompt = "{name}"\nbase_url = "http://127.0.0.1:9"', "no key 'base_url'"),
        ('prompt = "{name}"\njson_schema = {"$ref" = "file:///etc/hostname"}', "not allowed"),
        ("prompt = “{name}”", "straight quotes"),
    ],
)
def test_a_job_file_can_name_nothing_on_the_server(harness, web, job, why):
    page = upload(web)
    for refused in (
        press(web, page, "load_job", {"job_file": ("job.toml", job)}),
        press(web, page, "run", other=job),
    ):
        assert refused.status_code == 422 and why in words(refused)
    assert harness.client.batches() == []


def test_a_column_of_paths_is_not_opened(harness, web):
    Path("secret.png").write_bytes(b"x")
    page = upload(web, f"name,prompt_images\nmug,{Path('secret.png').resolve()}\n")
    press(web, page, "run", prompt="{name}")
    harness.drain()
    assert not any(each.passed for each in harness.client.batch("list.csv").results())


def test_a_pipeline_is_uploaded_sampled_and_run(harness, web):
    job = '[stages.en]\nprompt = "Describe {name}"\n[stages.de]\nprompt = "Translate {en}"\n'
    page = press(web, upload(web), "load_job", {"job_file": ("job.toml", f"\ufeff{job}")})
    assert 'id="prompt"' not in page.text and "Translate {en}" in words(page)
    form = {"other": job, "is_pipeline": "1", "model": "small", "sample": "1"}
    page = press(web, page, "sample", **form)
    harness.drain()
    page = web.get(page.url)
    assert "Projected cost" in words(page)
    press(web, page, "run", **form)
    harness.drain()
    assert (harness.client.batch("list.csv").status().pass_rate, len(harness.model.requests)) == (
        1,
        6,
    )


def test_a_file_that_is_not_clear_asks_in_the_forms_own_words(web):
    content = io.BytesIO()
    with xlsxwriter.Workbook(content) as book:
        for name in ("Mugs", "Jugs"):
            sheet = book.add_worksheet(name)
            sheet.write_row(0, 0, ["id", "Name"])
            sheet.write_row(1, 0, [1, f"one of the {name}"])
    page = upload(web, content.getvalue(), "C:\\Users\\ana\\shop.xlsx")
    assert "shop.xlsx has several sheets" in words(page) and "How it is read”" in words(page)
    assert not re.search(r"--\w+ ?\.|/tmp|Users", words(page))
    assert "one of the Jugs" in words(press(web, page, "read_again", sheet="Jugs"))


@pytest.mark.parametrize(
    ("content", "why"),
    [(b"", "has no rows"), (b"PAR1\x15", "Parquet"), (b"a\n" + b"1\n" * 100_001, "100,000 rows")],
    ids=["empty", "parquet", "long"],
)
def test_a_file_that_cannot_be_used_says_why(web, content, why):
    page = upload(web, content)
    assert why in words(page) and 'id="run"' not in page.text


def test_a_file_past_the_stated_size_is_refused(web):
    assert "at most 8 MB" in words(web.get("/uploads"))
    refused = upload(web, b"a" * (8 * 2**20 + 1))
    assert refused.status_code == 413 and "8,388,608 bytes" in words(refused)


@pytest.mark.parametrize(
    ("form", "why"),
    [
        ({"prompt": "Describe {colour}."}, "list.csv has no column named 'colour'"),
        ({"prompt": " "}, "Write a prompt."),
        ({"max_words": "many"}, "“Most words” must be a whole number"),
        ({"max_attempts": "0"}, "“Attempts for a row” should be greater than or equal to 1"),
        ({"min_words": "9", "max_words": "2"}, "“Fewest words” is above “Most words”"),
        ({"budget": "1,50"}, "such as 2.50"),
        ({"budget": "1", "model": "large"}, "price"),
        ({"other": 'prompt = "x"'}, "'prompt' is set in the form and in the other"),
    ],
)
def test_a_mistake_comes_back_with_all_that_was_typed(harness, web, form, why):
    page = press(web, upload(web), "run", **FORM | {"system": "Be kind."} | form)
    assert (page.status_code, harness.client.batches()) == (422, [])
    assert why in words(page) and "Be kind." in words(page)


def test_a_purge_takes_the_file_with_it(harness, web):
    press(web, upload(web), "run", **FORM)
    harness.drain()
    batch, page = harness.client.batch("list.csv"), settings_of(web, harness)
    harness.client.purge(next(batch.results()).session_id)
    said = words(web.get(page.url))
    assert "no longer kept" in said and "mug" not in said and FORM["prompt"] in said
    batch.purge()
    assert web.get(page.url).status_code == 404


ODD = """
prompt = "\\n Two\\nlines "
contains = "a, b"
excludes = [" spaced"]
max_words = 0
items = [1, 2]
[fields.b]
max_words = 3
contains = ["x"]
[fields.a]
[policy]
models = ["small", "large"]
threshold = 0.6
review_below = 0.6
"""


@pytest.mark.parametrize(
    "text",
    [ODD, *(each.read_text() for each in sorted(ROOT.glob("producers/samples/*.toml")))],
    ids=len,
)
def test_a_job_file_comes_back_from_its_form_as_it_was(text):
    keys = tomllib.loads(text)
    form = JobForm.of_keys(keys)
    sent = [*form.texts.items(), ("model", form.model), ("other", form.other)]
    sent += [("reviews", "on")] * form.reviews
    for part in form.parts:
        sent += zip(("part_name", *(f"part_{each}" for each in PART_LIMITS)), part, strict=True)
    as_a_browser_sends = [(name, value.replace("\n", "\r\n")) for name, value in sent]
    back = JobForm.of_sent(FormData(as_a_browser_sends)).keys()
    assert back == keys
    assert [[*back.get(each, ())] for each in ("fields", "stages")] == [
        [*keys.get(each, ())] for each in ("fields", "stages")
    ]
