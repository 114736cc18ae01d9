"""`redraft run` on its embedded Redis, when that dies, is torn or has no disk."""

import json
import sys
import threading

import pytest
import redis

from tests.support.basics import until
from tests.support.embedded import limit_disk, server_of, survive_a_full_disk, tear
from tests.support.model_server import last_prompt

RUN = ("redraft", "run", "rows.jsonl", "--out", "out.jsonl", "--concurrency", "4")
ROWS = 40


@pytest.fixture
def folder(new_deployment, model):
    """A folder of rows. The model answers the first half at once, and the rest at `go`."""
    made = new_deployment(None)
    made.set(model="stand-in", base_url=model.url, app="")
    lines = (json.dumps({"id": n, "prompt": f"Row {n}"}) for n in range(ROWS))
    (made.folder / "rows.jsonl").write_text("\n".join(lines))
    made.go, made.data = threading.Event(), made.folder / ".redraft"

    def reply(body):
        if int(last_prompt(body).split()[1]) >= ROWS / 2:
            made.go.wait(60)
        return f"The answer to {last_prompt(body)}."

    model.reply = reply
    yield made
    made.go.set()
    if server := server_of(made.data):
        server.kill()


def halfway(folder, model):
    run = folder.start(*RUN)
    until(lambda: len(model.requests) == ROWS / 2 + 4, what="half of the rows")
    return run


def is_complete(folder):
    lines = (folder.folder / "out.jsonl").read_text().splitlines()
    return [json.loads(line)["output"] for line in lines] == [
        f"The answer to Row {n}." for n in range(ROWS)
    ]


def test_a_run_starts_its_redis_again_and_pays_for_nothing_twice(folder, model):
    run = halfway(folder, model)
    server_of(folder.data).kill()
    folder.go.set()
    assert run.wait(60) == 0, folder.logs()
    assert is_complete(folder) and len(model.requests) == ROWS
    assert "was started again" in folder.logs() and "Traceback" not in folder.logs()
    until(lambda: not server_of(folder.data), what="the last user to stop it")


@pytest.mark.long
def test_a_run_whose_redis_cannot_start_again_says_so_and_ends(folder, model):
    run = halfway(folder, model)
    (log := folder.data / "redis.log").unlink()
    log.mkdir()
    server_of(folder.data).kill()
    assert run.wait(90) != 0
    assert "Cannot keep the embedded Redis" in folder.logs() and "Traceback" not in folder.logs()
    log.rmdir()
    folder.go.set()
    folder.run(*RUN)
    assert is_complete(folder)


@pytest.mark.long
@pytest.mark.parametrize("freed", ["in time", "later"])
@pytest.mark.parametrize("sync", ["always", "everysec"], ids=["it stops", "it refuses writes"])
def test_a_run_says_that_the_disk_is_full_and_the_folder_works_again(folder, model, sync, freed):
    survive_a_full_disk(folder)
    run = halfway(folder, model)
    with redis.Redis.from_url((folder.data / "url").read_text()) as server:
        server.config_set("appendfsync", sync)
    limit_disk(run, folder.data, 1)
    folder.go.set()
    until(lambda: "Redis cannot write to its disk" in folder.logs(), what="the reason")
    assert "was started again" not in folder.logs()
    if freed == "in time":
        limit_disk(run, folder.data)
        assert run.wait(60) == 0, folder.logs()
        assert len(model.requests) == ROWS
    else:
        assert run.wait(90) != 0 and "Then run the same command again" in folder.logs()
        limit_disk(None, folder.data)
        folder.run(*RUN)
        assert len(model.requests) <= ROWS + 8
    assert is_complete(folder) and "Traceback" not in folder.logs()


@pytest.mark.parametrize("ending", [b"", b"\0" * 4096], ids=["cut", "zeros"])
@pytest.mark.long
def test_a_file_that_is_torn_inside_a_script_is_mended_at_the_first_start(folder, model, ending):
    folder.go.set()
    folder.run(*RUN)
    until(lambda: not server_of(folder.data))
    tear(folder.data, inside=b"line 30", ending=ending)
    (folder.data / "url").write_text("")  # as a start on a full disk leaves it
    assert "damaged part, which was cut off" in folder.cli("batch", "ls").stderr
    assert list((folder.data / "damaged").iterdir())
    status = json.loads(folder.cli("batch", "status", "rows.jsonl", "--json").stdout)
    assert (status["state"], status["rows"]) == ("loading", 0)
    folder.run(*RUN)
    assert is_complete(folder)


def test_it_syncs_every_write(folder):
    assert "appendfsync always" in folder.cli("doctor", "--no-call").stdout


def test_a_forked_child_prints_nothing_and_leaves_its_parents_connections_alone(fleet):
    program = """
import gc, logging, os, sys
from contextlib import suppress
from redraft import Client

def use():
    with suppress(TimeoutError):
        client.submit("work", {}).wait(0.05)

client = Client()
use()
for uses in (True, False):
    if (child := os.fork()) == 0:
        uses and use()
        gc.collect()
        sys.exit()
    os.waitpid(child, 0)
logging.basicConfig()
logging.getLogger("redraft.store").setLevel("DEBUG")
use()
"""
    [said] = fleet.run(sys.executable, "-W", "ignore", "-c", program).stderr.splitlines()
    assert "No worker serves" in said
