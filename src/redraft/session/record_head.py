"""What a stored session says of itself: what was submitted, and where it stands."""

from __future__ import annotations

import json
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any, cast

from redraft.session.attempt import NANO, Usage, no_usage
from redraft.session.change import Isolation
from redraft.session.edition import Standing
from redraft.session.status import Reason, Status

_USAGE_FIELDS = (*Usage.model_fields,)


def moment(seconds: float) -> datetime:
    """A time on Redis's clock, in UTC."""
    return datetime.fromtimestamp(seconds, UTC)


def usage_of(fields: Mapping[str, str]) -> Usage:
    """The usage of a session or a batch, which count it in fields of the same names."""
    if fields.keys().isdisjoint(("calls", "lost_calls", "input_tokens", "cost")):
        return no_usage()
    counts = {name: int(fields[name]) for name in _USAGE_FIELDS if name in fields}
    return Usage(**{name: n / NANO if name.endswith("cost") else n for name, n in counts.items()})


class RecordHead:
    """The plain fields of a stored session. `Record` adds those that hold its work."""

    def __init__(self, id: str, now: float, fields: Mapping[str, str]) -> None:
        self.id, self._fields = id, fields
        self.now = now
        """Redis's clock at the time of reading. No rule reads any other clock."""

    # What was submitted

    @property
    def job(self) -> str:
        """The job's name, which is "unknown" if a damaged record has lost it."""
        return self._fields.get("job", "unknown")

    @property
    def key(self) -> str | None:
        """The caller's key, or the row's."""
        return self._fields.get("key")

    @property
    def batch(self) -> str | None:
        """The id of its batch, if it is a row."""
        return self._fields.get("batch")

    @property
    def tenant(self) -> str | None:
        """Whose session it is."""
        return self._fields.get("tenant")

    @property
    def failed_before(self) -> bool:
        """Whether it is a row that failed in an earlier run, for a cause of its own."""
        return "failed_before" in self._fields

    @property
    def queue(self) -> str | None:
        """The queue that it was submitted to. A row runs on its batch's."""
        return self._fields.get("queue")

    @property
    def retired(self) -> bool:
        """Whether it is a row that its batch's input no longer has."""
        return "retired" in self._fields

    @property
    def origin(self) -> str | None:
        """Where the row stands in its file, such as "line 7"."""
        return self._fields.get("origin")

    @property
    def input(self) -> Any:
        """The input, as a JSON value."""
        return json.loads(self._fields["input"])

    @property
    def trusted(self) -> bool:
        """Whether a worker may open paths and URLs for it. Not if its input came over HTTP."""
        return "trusted" in self._fields

    @property
    def tainted(self) -> bool:
        """Whether it has since been given text over HTTP, such as an answer."""
        return "tainted" in self._fields

    @property
    def fingerprint(self) -> str:
        """A hash of the input, which tells a repeated submit from a changed one."""
        return self._fields["fingerprint"]

    @property
    def supplied(self) -> str | None:
        """The fingerprint of the caller's latest draft, or None if the job writes its own."""
        return self._fields.get("supplied")

    @property
    def traceparent(self) -> str | None:
        """The OpenTelemetry trace of its submit."""
        return self._fields.get("trace")

    @property
    def order(self) -> str:
        """Its number among all submits. A session that starts afresh gets a new one."""
        return self._fields["order"]

    # Where it stands

    @property
    def status(self) -> Status:
        """What a caller sees."""
        return Status(self._fields["status"])

    @property
    def reason(self) -> Reason | None:
        """Why it has that status."""
        return Reason(self._fields["reason"]) if "reason" in self._fields else None

    @property
    def error(self) -> str | None:
        """What went wrong last, with secrets removed."""
        return self._fields.get("error")

    @property
    def standing(self) -> str:
        """The status and the reason, for a message."""
        status, reason = self._fields.get("status"), self._fields.get("reason")
        return f"{status} ({reason})" if reason else str(status)

    @property
    def stands(self) -> Standing:
        """Where it stands, in the form in which that can be put back."""
        updated = self.updated_at and self.updated_at.timestamp()
        return Standing(status=self.status, reason=self.reason, error=self.error, updated=updated)

    @property
    def settled(self) -> bool:
        """There is nothing more to wait for: it is paused, or final with its post steps done."""
        busy = self._fields.get("status") in ("queued", "running", "waiting")
        return not busy and self._fields.get("wrapping") != "yes"

    @property
    def post_steps_unknown(self) -> bool:
        """It finished before any worker had said whether its job has post steps."""
        return self._fields.get("wrapping") == "maybe"

    @property
    def overdue(self) -> tuple[Status, Reason] | None:
        """What a paused session has become by now, if its time to expire has passed."""
        due, expires = self.due_at, self._fields.get("expires")
        if self.status is Status.PAUSED and due and self.now >= due.timestamp() and expires:
            return Status.EXPIRED, Reason(expires)
        return None

    @property
    def version(self) -> str:
        """A mark that changes with each commit or amendment, so that two cannot cross."""
        return self._fields["version"]

    @property
    def resumed(self) -> bool:
        """It has come back from a pause, or from its end, and its plan has not been looked at since."""
        return "resumed" in self._fields

    @property
    def crashes(self) -> int:
        """How many times in a row its worker has died under it."""
        return int(self._fields.get("crashes", 0))

    @property
    def crashed_in(self) -> Isolation | None:
        """How isolated it was when its worker last died, if it was already a suspect then."""
        return cast(Isolation | None, self._fields.get("guilty"))

    @property
    def created_at(self) -> datetime | None:
        """When it was submitted."""
        return self._time("created")

    @property
    def updated_at(self) -> datetime | None:
        """When it was last written."""
        return self._time("updated")

    @property
    def due_at(self) -> datetime | None:
        """When its timer is over."""
        return self._time("due")

    def _time(self, field: str) -> datetime | None:
        return moment(int(self._fields[field]) / 1000) if field in self._fields else None
