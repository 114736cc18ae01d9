"""Follows docs/tutorial.md, with its own files and commands."""

import json
import re
import shlex

import httpx2
import pytest
from python_calamine import CalamineWorkbook

from tests.support.basics import ROOT, until
from tests.support.batch_provider import BatchProvider
from tests.support.sheets import write_sheet

PAGE = (ROOT / "docs/tutorial.md").read_text()


def blocks(language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", PAGE)


def listing_for(prompt):
    """The mug is perfect until that is forbidden, and the apron always has too many pockets."""
    brand, name = re.search(r"for the (\w+) ([\w ]+)\.", prompt).groups()
    praise = "perfect" if name == "mug" and "perfect" not in prompt else "good"
    description = "It has 9 pockets." if name == "apron" else f"A {praise} {name} for every day."
    return json.dumps({"title": f"{brand} {name}", "description": description})


def reply_to(prompt):
    if "into German" not in prompt:
        return listing_for(prompt) if "listing" in prompt else "OK"
    return "Sie hat 2 Taschen." if "2 pockets" in prompt else "Ein gutes Stück für jeden Tag."


def sheet(path):
    header, *rows = CalamineWorkbook.from_path(path).get_sheet_by_index(0).to_python()
    return [dict(zip(header, row, strict=True)) for row in rows]


@pytest.mark.long
def test_the_tutorial_works_as_written(new_deployment):
    here = new_deployment(None)
    commands = iter(
        line.partition("#")[0]
        for line in "".join(blocks("sh")).replace("\\\n", "").splitlines()
        if line.startswith("redraft")
    )

    def step(start, code=0):
        command = next(commands)
        assert command.startswith(f"redraft {start}")
        done = here.run(*shlex.split(command), code=code)
        print(f"$ {command}\n{done.stderr}{done.stdout}")
        return done.stderr + done.stdout

    (rows,), (job, other_prompt, new_rule, pipeline) = blocks("csv"), blocks("toml")
    (here.folder / "products.csv").write_text(rows)
    (here.folder / "listing.toml").write_text(job)
    (here.folder / "plain.toml").write_text(re.sub(r"prompt = .*\n", other_prompt, job))
    (here.folder / "german.toml").write_text(pipeline)
    with BatchProvider() as provider:
        provider.reply = lambda call: reply_to(call.text)
        here.set(model="openai:gpt-4o-mini", app="")
        here.env |= provider.env
        assert "answers" in step("doctor")
        assert "plain.toml" in step("compare")
        assert len(sheet(here.folder / "drafts.xlsx")) == 2
        assert "5 (83%)" in step("run", code=1)
        asked = [call.text for call in provider.billed if "That was" not in call.text]
        assert sum("shop listing for the Norvik kettle" in each for each in asked) == 1

        (here.folder / "listing.toml").write_text(re.sub(r"excludes = .*\n", new_rule, job))
        calls = len(provider.billed)
        assert "5 kept, 1 to redo" in step("run")
        step("run", code=1)
        assert len(provider.billed) == calls + 1

        step("inbox")
        (row,) = sheet(here.folder / "review.xlsx")
        row |= {"description": "It has 2 pockets.", "decision": "approve"}
        write_sheet(here.folder / "review.xlsx", [[*row], [*row.values()]])
        step("inbox --apply")
        step("run")
        assert {each["status"] for each in sheet(here.folder / "listings.xlsx")} == {"passed"}
        assert "It has 2 pockets." in step("history")

        step("run")
        lines = sheet(here.folder / "german.xlsx")
        assert [each["status"] for each in lines] == ["passed"] * 6
        assert lines[3]["de"] == "Sie hat 2 Taschen."
        assert len(provider.billed) == calls + 1 + 6
        calls += 6

        step("schedule add")
        worker = here.start(*shlex.split(next(commands)))
        flower, console = (here.server(*shlex.split(next(commands))) for _ in range(2))
        with (here.folder / "products.csv").open("a") as file:
            file.write("0047,Tarn,ladle,steel\n")
        step("schedule run")
        until(lambda: [*here.folder.glob("out/*.xlsx")], 90, "the night's export")
        assert len(sheet(next(here.folder.glob("out/*.xlsx")))) == 7
        assert [call.half_price for call in provider.billed[calls + 1 :]] == [True]

        page = httpx2.get(f"{console}/find?q=0047", follow_redirects=True, trust_env=False)
        assert "Tarn ladle" in page.text
        session = page.url.path.rpartition("/")[2]
        until(lambda: session in httpx2.get(f"{flower}/api/tasks", trust_env=False).text)
        worker.terminate()
        provider.shutdown()
    assert next(commands, None) is None
