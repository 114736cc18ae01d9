"""Fails when a part of Celery or kombu that redraft relies on has changed.

After an upgrade, read the changed source against runtime/celery_internals.py and runtime/pool.py,
run the system tests, and then put the new digests here.
"""

import hashlib
import inspect

import pytest
from celery.events.dispatcher import EventDispatcher
from celery.worker import request, strategy
from celery.worker.consumer import Consumer
from kombu.message import Message
from kombu.transport import redis, virtual

RELIED_ON = {
    strategy.default: "7d90575ada5e",
    request.create_request_cls: "871f30fe1cfe",
    Consumer.call_soon: "914e951f150b",
    EventDispatcher.send: "eb70b87b4c68",
    EventDispatcher.flush: "4e9a6b4ec6a9",
    Message.decode: "a1b8bad8584c",
    redis.MultiChannelPoller.on_poll_start: "414f76caaa67",
    redis.Channel._q_for_pri: "f3997660680d",
    virtual.Message.__init__: "c90d08ccfa2e",
    virtual.Transport._deliver: "799e242f3ec5",
}


@pytest.mark.parametrize("function", RELIED_ON, ids=lambda function: function.__qualname__)
def test_the_source_that_the_pool_relies_on_is_unchanged(function):
    assert (
        hashlib.sha256(inspect.getsource(function).encode()).hexdigest()[:12] == RELIED_ON[function]
    )


def test_the_batch_lane_is_kombus_lowest_priority():
    from redraft.store.intake import _BULK

    assert f"{redis.Channel.sep}{redis.Channel.priority_steps[-1]}" == _BULK
