"""The manual's examples run, and it agrees with the code."""

import re
import sys
import types

import pytest

from redraft import Policy, Reason
from redraft.storage.redis.scripts import LUA
from redraft.testing import Harness
from scripts import reference as reference_table
from tests.support import releases
from tests.support.basics import ROOT, python_examples
from tests.support.surface import surface

PAGES = [
    ROOT / "README.md",
    ROOT / "CONTRIBUTING.md",
    ROOT / "CHANGELOG.md",
    *sorted(ROOT.glob("docs/**/*.md")),
]


@pytest.mark.parametrize(
    "page",
    # tests/worker/test_notebooks.py runs the notebook's examples in a real kernel.
    [page for page in PAGES[3:] if python_examples(page) and page.name != "notebooks.md"],
    ids=lambda page: str(page.relative_to(ROOT)),
)
def test_a_pages_examples_run(page, monkeypatch):
    run_examples(page, monkeypatch)


def test_the_examples_of_the_latest_release_run(tmp_path, monkeypatch):
    pages = sorted(releases.checkout(releases.COMMITS["1.1"], tmp_path).glob("docs/*.md"))
    pages = [page for page in pages if python_examples(page) and page.name != "notebooks.md"]
    assert len(pages) > 10
    for page in pages:
        run_examples(page, monkeypatch)


def run_examples(page, monkeypatch):
    monkeypatch.setitem(sys.modules, "example", module := types.ModuleType("example"))
    exec(compile("\n".join(python_examples(page)), page, "exec"), vars(module))
    tests = [value for name, value in vars(module).items() if name.startswith("test_")]
    assert tests
    for test in tests:
        with Harness() as harness:
            test(harness)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_and_flags_exist(page):
    text = page.read_text()
    for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", text):
        linked = page.parent / target if target else page
        assert linked.exists()
        headings = re.findall(r"(?m)^#+ (.*)", linked.read_text().lower()) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]
    flags = {line.rpartition(" ")[2] for line in surface()} | {
        "--help",
        "--fix",
        "--scale",
        "--rows",
        "--strict",
        "--instant",
    }
    assert set(re.findall(r"(?<![\w-])--[a-z][\w-]+", text)) <= flags


def test_the_reference_names_every_reason_and_policy_field():
    reference = (ROOT / "docs/reference.md").read_text()
    assert [name for name in [*Reason, *Policy.model_fields] if f"`{name}`" not in reference] == []


def test_every_name_that_the_latest_release_showed_is_still_documented(tmp_path):
    released = releases.checkout(releases.COMMITS["1.1"], tmp_path)
    for_users = {*released.glob("docs/*.md"), released / "README.md"}
    for_users -= {released / "docs/architecture.md", released / "docs/storage.md"}
    shown = set()
    for page in for_users:
        for code in re.findall(r"`([^`\n]+)`", re.sub(r"(?s)```.*?```", "", page.read_text())):
            shown.update(re.findall(r"[A-Za-z]\w+(?:-\w+)*", code))
    present = "".join(page.read_text() for page in PAGES)
    assert len(shown) > 500
    assert " ".join(name for name in shown if name not in present) == ""


def test_the_files_that_the_architecture_names_exist():
    named = re.findall(r"`([\w/]+(?:\.py|\.lua|/))`", (ROOT / "docs/architecture.md").read_text())
    files = [
        f"{path}/" if path.is_dir() else str(path)
        for top in ("src", "tests", "scripts")
        for path in (ROOT / top).rglob("*")
    ]
    assert len(named) > 30
    assert [name for name in named if not any(file.endswith(f"/{name}") for file in files)] == []


def test_every_control_field_is_explained():
    control = re.search(r"(?s)local CONTROL = {(.*?)}", (LUA / "lib/sessions.lua").read_text())
    page = (ROOT / "src/redraft/storage/README.md").read_text()
    assert [name for name in re.findall(r"'(\w+)'", control[1]) if f"`{name}`" not in page] == []


def test_nothing_public_has_disappeared_and_nothing_new_is_unlisted():
    listed, found = (
        set((ROOT / "tests/fixtures/public-surface.txt").read_text().splitlines()),
        set(surface()),
    )
    assert listed - found == set(), "Programs written against a release rely on these."
    assert found - listed == set(), (
        "Add these to the list, if they are meant to be public for good."
    )


def test_the_references_tables_are_as_the_code_has_them():
    page = reference_table.PAGE.read_text()
    assert "| `budget_cost` |" in page and "| `GET /v1/inbox` | viewer |" in page
    assert page == reference_table.updated(page), "Run: python scripts/reference.py"
