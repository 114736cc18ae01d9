"""Every use of a private part of Celery or kombu.

Celery's own consumer takes one message for each round trip, in another thread than the runs.
So the pool takes messages itself, many at a time, and gives each to Celery's handler for its
task. From there on it is an ordinary task: events, `inspect` and revoking all work.
"""

from __future__ import annotations

import json
import logging
from typing import Any

from celery import Celery
from celery.app.utils import Settings as CelerySettings
from celery.loaders.app import AppLoader
from kombu.message import Message

from redraft.worker.celery_guest import share_current_app

log = logging.getLogger("redraft.worker")

RUN_TASK = "redraft.pass"
_EVENT_BUFFER = 500


def _nothing(*args: Any, **kwargs: Any) -> None:
    """Stands for an acknowledgement: a popped message is gone, and the due index watches it."""


class _OwnSettings(CelerySettings):  # type: ignore[misc]
    """Celery's settings, without the variables that it lets overrule an app's own broker."""

    broker_url = property(lambda self: self.get("broker_url"))
    broker_read_url = broker_write_url = broker_url
    result_backend = property(lambda self: self.get("result_backend"))


class OwnCelery(Celery):  # type: ignore[misc]
    """A Celery app that ignores the `CELERY_*` variables. They are meant for the user's own app.

    They stay in the environment, because a job may send tasks to that app.
    """

    def __init__(self, name: str) -> None:
        # Not the current app: the user's own Celery app may live in the same process.
        super().__init__(name, set_as_current=False, fixups=[], loader=_OwnLoader)

    def set_current(self) -> None:
        """Does nothing, though a worker asks for it: a `@shared_task` goes to the current app."""

    def set_default(self) -> None:
        """Be the app of every thread only if the user has none."""
        if not share_current_app():
            super().set_default()

    def _load_config(self) -> Any:
        settings = super()._load_config()
        object.__setattr__(settings, "__class__", _OwnSettings)
        return settings


class _OwnLoader(AppLoader):  # type: ignore[misc]
    def read_configuration(self, env: str = "") -> None:
        """There is none: `CELERY_CONFIG_MODULE` names the user's own."""


class ConsumerLink:
    """A Celery worker's consumer, as the pool drives it from the event loop's thread."""

    def __init__(self, consumer: Any) -> None:
        self._consumer = consumer

    def take_over(self) -> None:
        """Stop Celery's own consuming. Call it each time that the consumer has (re)connected."""
        consumer = self._consumer
        consumer.task_consumer.channel.qos.can_consume = lambda: False
        if dispatcher := consumer.event_dispatcher:
            # Its default wakes the main thread and publishes for every single event.
            dispatcher.on_send_buffered = None
            dispatcher.buffer_limit = _EVENT_BUFFER

    def queues(self) -> list[str] | None:
        """The queues to consume, which Flower can change. None while the consumer reconnects."""
        tasks = self._consumer.task_consumer
        return sorted(queue.name for queue in tasks.queues) if tasks else None

    def deliver(self, raw: str) -> None:
        """Give a popped message to Celery's handler for its task."""
        try:
            envelope = json.loads(raw)
            if envelope["headers"]["task"] != RUN_TASK:
                self._consumer.call_soon(self._deliver_stock, envelope)
                return
            properties, body = envelope["properties"], json.loads(envelope["body"])
            message = Message(  # with no content type, Celery takes the body as decoded
                body,
                delivery_tag=properties["delivery_tag"],
                delivery_info=properties["delivery_info"],
                properties=properties,
                headers=envelope["headers"],
            )
            message._decoded_cache = body
            self._consumer.strategies[RUN_TASK](message, None, _nothing, _nothing, ())
        except Exception as error:
            log.warning("Dropped a message that is not valid (%s).", type(error).__name__)

    def send_event(self, type: str, **fields: Any) -> None:
        """Have the main thread publish an event that no task of Celery's stands behind."""

        def send() -> None:
            if dispatcher := self._consumer.event_dispatcher:
                dispatcher.send(type, **fields)
                self.flush_events_now()

        self._consumer.call_soon(send)

    def flush_events(self) -> None:
        """Have the main thread publish the buffered events, because publishing blocks."""
        self._consumer.call_soon(self.flush_events_now)

    def flush_events_now(self) -> None:
        """Publish the buffered events from this thread."""
        if dispatcher := self._consumer.event_dispatcher:
            with dispatcher.mutex:
                # Celery keeps all that it could not publish, without limit. Events may be lost.
                while len(dispatcher._outbound_buffer) > 20:
                    dispatcher._outbound_buffer.popleft()
            dispatcher.flush()

    def _deliver_stock(self, envelope: dict[str, Any]) -> None:
        """A task that the user added to the Celery app takes the usual way."""
        queue = envelope["properties"]["delivery_info"]["routing_key"]
        self._consumer.task_consumer.channel.connection._deliver(envelope, queue)
