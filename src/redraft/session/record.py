"""A session as it was read from the store. Each part is parsed when it is first needed."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from functools import cached_property, lru_cache
from typing import Any

from redraft.errors import Conflict
from redraft.session.attempt import NANO, Attempt, Usage
from redraft.session.plan import Plan
from redraft.session.policy import Policy
from redraft.session.progress import Progress
from redraft.session.status import Reason, Status

FORMAT = 1
"""The version of stored data that this release writes, and the newest that it reads."""

ATTEMPT_SCOPE = "a/"
SESSION_SCOPE = "s/"
MESSAGES_KEY = f"{SESSION_SCOPE}@messages"


def draft_key(candidate: int = 0) -> str:
    return f"{ATTEMPT_SCOPE}{candidate}/@draft"


def moment(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, UTC)


def policy_fields(policy: Policy) -> dict[str, str]:
    """The wipe runs in Lua, and needs `keep_drafts` without parsing the policy."""
    return {"policy": policy.model_dump_json(), "keep_drafts": "1" if policy.keep_drafts else ""}


def usage_of(fields: Mapping[str, str]) -> Usage:
    """Sessions and batches count their usage in fields of the same names."""
    if "calls" not in fields:
        return _no_usage()
    return Usage(
        input_tokens=int(fields.get("input_tokens", 0)),
        output_tokens=int(fields.get("output_tokens", 0)),
        cost=int(fields.get("cost", 0)) / NANO,
        calls=int(fields["calls"]),
    )


@lru_cache(1)
def _no_usage() -> Usage:
    return Usage()


@lru_cache(256)
def _policy(stored: str) -> Policy:
    return Policy.model_validate_json(stored)


class Record:
    """A damaged field raises `ValueError` or `KeyError` when it is read."""

    def __init__(
        self,
        id: str,
        now: float,
        fields: Mapping[str, str],
        attempts: Sequence[str] = (),
        drafts: Sequence[str] = (),
    ) -> None:
        self.id = id
        self.now = now
        """Redis's clock at the time of reading. No rule reads any other clock."""
        self.fields = fields
        self.stored_attempts = attempts
        self._drafts = drafts

    @property
    def job(self) -> str:
        return self.fields["job"]

    @property
    def status(self) -> Status:
        return Status(self.fields["status"])

    @property
    def reason(self) -> Reason | None:
        return Reason(self.fields["reason"]) if "reason" in self.fields else None

    @property
    def settled(self) -> bool:
        """There is nothing more to wait for: it is paused, or final with its post steps done."""
        busy = self.fields.get("status") in ("queued", "running", "waiting")
        return not busy and self.fields.get("wrapping") != "yes"

    @property
    def standing(self) -> str:
        status, reason = self.fields.get("status"), self.fields.get("reason")
        return f"{status} ({reason})" if reason else str(status)

    @property
    def overdue(self) -> tuple[Status, Reason] | None:
        """What a paused session has become by now, if its time to expire has passed."""
        due = self.seconds("due")
        if self.status is Status.PAUSED and due and self.now >= due and "expires" in self.fields:
            return Status.EXPIRED, Reason(self.fields["expires"])
        return None

    @property
    def newer(self) -> bool:
        version = self.fields.get("format", "")
        return version.isdecimal() and int(version) > FORMAT

    def readable(self) -> Record:
        """Itself, if this release may change it. Otherwise raises `Conflict`."""
        if self.newer:
            raise Conflict(f"Session {self.id} is stored in a newer format. Upgrade redraft.")
        try:
            _ = (
                self.status,
                self.reason,
                self.policy,
                self.progress,
                self.plan,
                self.fields["version"],
            )
        except (ValueError, KeyError):
            raise Conflict(f"Session {self.id} is damaged. Rerun it or purge it.") from None
        return self

    @property
    def supplied(self) -> bool:
        """Its drafts come from the caller."""
        return "supplied" in self.fields

    @property
    def usage(self) -> Usage:
        return usage_of(self.fields)

    @cached_property
    def policy(self) -> Policy | None:
        """None until the first pass has fixed it."""
        return _policy(self.fields["policy"]) if "policy" in self.fields else None

    @cached_property
    def progress(self) -> Progress:
        return Progress.model_validate_json(self.fields.get("progress", "{}"))

    @cached_property
    def plan(self) -> Plan | None:
        return Plan.model_validate_json(self.fields["plan"]) if "plan" in self.fields else None

    def json(self, field: str) -> Any:
        return json.loads(self.fields.get(field, "null"))

    def seconds(self, field: str) -> float | None:
        return int(self.fields[field]) / 1000 if field in self.fields else None

    def time(self, field: str) -> datetime | None:
        seconds = self.seconds(field)
        return None if seconds is None else moment(seconds)

    def attempts(self, last: int | None = None) -> list[Attempt]:
        """Every attempt, or the `last` few. Those whose drafts were loaded carry them."""
        first_draft = len(self.stored_attempts) - len(self._drafts)
        start = 0 if last is None else len(self.stored_attempts) - last
        attempts = []
        for index in range(max(start, 0), len(self.stored_attempts)):
            attempt = Attempt.model_validate_json(self.stored_attempts[index])
            if index >= first_draft:
                draft = json.loads(self._drafts[index - first_draft])
                attempt = attempt.model_copy(update={"draft": draft})
            attempts.append(attempt)
        return attempts

    def twin(self, digest: str) -> Attempt | None:
        """The attempt of this round that had the same draft, found without parsing the others."""
        for stored in self.stored_attempts[len(self.stored_attempts) - self.progress.attempts :]:
            if digest in stored and (twin := Attempt.model_validate_json(stored)).digest == digest:
                return twin
        return None
