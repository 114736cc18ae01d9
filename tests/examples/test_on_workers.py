import json
import random
import threading

import pytest

from tests.examples.test_examples import NAMES, name_in, rows
from tests.support.basics import until


def by_chance(without, with_examples):
    """Without examples, the passes are spread evenly, so that only the learner's own luck is left."""

    def reply(body):
        name = name_in(body["messages"][-1]["content"])
        has_passed = NAMES.index(name) * round(100 * without) % 100 < 100 * without
        if len(body["messages"]) > 1:
            has_passed = random.Random(name).random() < with_examples
        return f"A {'fine' if has_passed else 'poor'} {name} for you."

    return reply


@pytest.mark.long
@pytest.mark.parametrize("flags", [[], ["--concurrency", "200"]])
@pytest.mark.parametrize(("without", "with_examples", "least"), [(0.05, 0.9, 420), (0.7, 0.2, 384)])
def test_600_rows_with_one_attempt_get_most_of_the_better_rate(
    fleet_with_model, model, without, with_examples, least, flags
):
    fleet, model.reply = fleet_with_model, by_chance(without, with_examples)
    (fleet.folder / "rows.jsonl").write_text("".join(json.dumps(e) + "\n" for e in rows(600)))
    command = ["run", "rows.jsonl", "--learn", "--max-attempts", "1", *flags]
    said = fleet.cli(*command).stdout
    (batch,) = fleet.client.batches()
    assert batch.counts["passed"] >= least
    assert "With examples," in said
    fleet.cli(*command)
    assert len(model.requests) == 600


@pytest.mark.long
def test_an_attempt_whose_worker_is_killed_sees_the_same_examples_again(fleet_with_model, model):
    fleet, model.reply, asked = fleet_with_model, by_chance(1, 1), threading.Event()
    worker, options = fleet.worker(), {"name": "shop", "policy": {"examples": 1}, "append": True}
    first = fleet.client.submit_batch("generate", rows(3), **options | {"append": False})
    first.wait(60)
    model.reply = lambda body: asked.set() or model.hang(body)
    batch = fleet.client.submit_batch("generate", rows(1, 3), **options)
    until(asked.is_set, what="the call")
    worker.kill()
    for result in [*first.results()][:3]:
        fleet.client.approve(result.session_id, edit="Other fine words.", seen=result.revision)
    model.reply = by_chance(1, 1)
    fleet.worker()
    assert batch.wait(60).counts["passed"] == 4
    before, after = (each["messages"] for each in model.requests[3:])
    assert len(before) == 3
    assert after == before
