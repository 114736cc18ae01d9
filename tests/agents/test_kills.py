"""An agent with tools survives a kill at every one of its steps, on real workers."""

from collections import Counter

import pytest

from tests.support.basics import until
from tests.support.deployment import kill
from tests.support.model_server import calling

STEPS = ["request1", "order", "customer", "request2", "refund", "request3", "end"]
REPLIES = [
    calling(("look_up", {"what": "order"}), ("look_up", {"what": "customer"})),
    calling(("refund", {})),
    "Refunded.",
]


@pytest.fixture
def fleet(fleet_with_model, model):
    fleet = fleet_with_model

    def reply(body):
        name, turn = (
            body["messages"][0]["content"],
            sum(each["role"] == "assistant" for each in body["messages"]),
        )
        fleet.ledger.write(name, step := f"request{turn + 1}")
        return model.hang(body) if (fleet.folder / f"{name}.{step}").exists() else REPLIES[turn]

    model.reply = reply
    fleet.set(app="tests.support.agent_jobs:app", lease_seconds=3)
    return fleet


def taken(fleet, name):
    return Counter(step for (step,) in fleet.ledger.lines(name))


def approving(fleet, condition):
    def look():
        for each in fleet.client.inbox():
            fleet.client.answer(each.session_id, each.question.id, True)
        return condition()

    until(look)


def hangs_at(fleet, session, name, step):
    """The tool beside one that hangs has its checkpoint by then."""
    tools = sum(each.type == "step" for each in session.log().events)
    return taken(fleet, name)[step] and (step not in ("order", "customer") or tools)


@pytest.mark.long
def test_a_kill_repeats_only_the_step_that_was_in_flight(fleet):
    """One session hangs at each step, so that one kill lands on them all."""
    for step in STEPS:
        (fleet.folder / f"{step}.{step}").touch()
    worker = fleet.worker()
    sessions = {step: fleet.client.submit("support", step) for step in STEPS}
    approving(
        fleet, lambda: all(hangs_at(fleet, each, step, step) for step, each in sessions.items())
    )
    kill(worker)
    for step in STEPS:
        (fleet.folder / f"{step}.{step}").unlink()
    fleet.worker()
    approving(fleet, lambda: all(each.get().done for each in sessions.values()))
    for step, session in sessions.items():
        result = session.get()
        assert (result.output, len(result.interactions)) == ("Refunded.", 1)
        assert taken(fleet, step) == Counter([*STEPS, step])
        assert (result.usage.calls, result.usage.lost_calls) == (3, step.startswith("request"))


@pytest.mark.long
@pytest.mark.timeout(900)
def test_one_session_outlives_a_kill_at_each_step_in_turn(fleet):
    steps = [step for step in STEPS if step != "customer"]
    for step in steps:
        (fleet.folder / f"one.{step}").touch()
    session = fleet.client.submit("support", "one")
    for step in steps:
        worker = fleet.worker()
        approving(fleet, lambda: hangs_at(fleet, session, "one", step))  # noqa: B023
        kill(worker)
        (fleet.folder / f"one.{step}").unlink()
    fleet.worker()
    assert session.wait(60).output == "Refunded."
    assert taken(fleet, "one") == Counter([*STEPS, *steps])
