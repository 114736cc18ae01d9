"""A session as it was read from the store. Each part is parsed when it is first needed."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache
from itertools import takewhile
from typing import Any, Literal

from redraft.errors import Conflict
from redraft.session.attempt import NANO, Attempt, Usage
from redraft.session.checkpoint_keys import draft_key
from redraft.session.edition import EDITION_FIELDS, Edition, Rescore, read_editions
from redraft.session.identity import digest
from redraft.session.plan import Plan
from redraft.session.policy import Policy, check_overrides
from redraft.session.progress import Funds, Progress
from redraft.session.recipe import Made
from redraft.session.record_head import RecordHead, usage_of
from redraft.session.status import Reason, Status
from redraft.session.transcript import CALL_FIELD, ModelCall, read_calls
from redraft.session.undo import Undo

AUDIT_ENTRY = "."
"""Starts the inbox entry of a row in an audit, which so sorts before those that start with a score."""


@lru_cache(256)
def _policy(stored: str) -> Policy:
    return Policy.model_validate_json(stored)


@lru_cache(256)
def _overrides(stored: str) -> Mapping[str, Any]:
    return check_overrides(_policy(stored))


@lru_cache(256)
def _merged(policy: Policy, overrides: str) -> Policy:
    return policy.merged(_overrides(overrides))


@lru_cache(256)
def _made(stored: str) -> Made:
    return Made.model_validate_json(stored)


class Record(RecordHead):
    """A stored session, read through typed properties. docs/storage.md explains its fields.

    A damaged field raises `ValueError` or `KeyError` when it is read.
    """

    def __init__(
        self,
        id: str,
        now: float,
        fields: Mapping[str, str],
        attempts: Sequence[str] = (),
        drafts: Sequence[str] = (),
    ) -> None:
        super().__init__(id, now, fields)
        self._attempts, self._drafts = attempts, drafts

    # What it has done

    @cached_property
    def overrides(self) -> Mapping[str, Any]:
        """The fields of the policy that the caller set."""
        stored = self._fields.get("overrides")
        return _overrides(stored) if stored else {}

    @cached_property
    def policy(self) -> Policy | None:
        """The policy that it runs under. None until the first pass has fixed it."""
        return _policy(self._fields["policy"]) if "policy" in self._fields else None

    def policy_under(self, jobs_own: Policy) -> Policy:
        """Its policy or, before its first pass, the job's with the caller's overrides."""
        overrides = self._fields.get("overrides")
        return self.policy or (_merged(jobs_own, overrides) if overrides else jobs_own)

    @property
    def job_version(self) -> str | None:
        """The job's version at the first pass. None before that, or if release 1.0 ran it."""
        return self._fields.get("job_version")

    @property
    def stamp(self) -> str | None:
        """A hash of the recipe that a row ran under. None before its first pass."""
        return self._fields.get("stamp")

    @property
    def made(self) -> Made | None:
        """What a row was made with. None before its first pass, or if release 1.0 ran it."""
        return _made(self._fields["made"]) if "made" in self._fields else None

    @cached_property
    def rescore(self) -> Rescore | None:
        """There while its scores are by rules that have since changed."""
        stored = self._fields.get("rescore")
        return Rescore.model_validate_json(stored) if stored else None

    @cached_property
    def earlier(self) -> list[Record]:
        """What a row was before reruns changed it, the latest first."""
        editions = read_editions(self._fields.get("earlier", ""))
        return [Record(self.id, self.now, *edition) for edition in editions]

    @property
    def edition(self) -> Edition:
        """Its result as it is now, in the form in which an earlier one is kept."""
        fields = {name: self._fields[name] for name in EDITION_FIELDS if name in self._fields}
        return Edition(fields | self._said, self._attempts, self._drafts)

    @property
    def calls(self) -> list[ModelCall]:
        """The calls that `keep_calls` has kept, oldest first."""
        return read_calls(self._said)

    @property
    def _said(self) -> dict[str, str]:
        return {name: each for name, each in self._fields.items() if name.startswith(CALL_FIELD)}

    @property
    def pictures(self) -> Mapping[str, str]:
        """The hash of each picture that it has opened, by its path or URL."""
        return json.loads(self._fields["pictures"]) if "pictures" in self._fields else {}

    @property
    def shown(self) -> tuple[str, ...]:
        """The pictures that the generator sent for the latest draft, if a scorer may want them."""
        return tuple(json.loads(self._fields.get("shown", "[]")))

    @cached_property
    def progress(self) -> Progress:
        """What one pass hands to the next."""
        return Progress.model_validate_json(self._fields.get("progress", "{}"))

    def wants_funds(self, funds: Funds) -> bool:
        """Whether it gave up for its batch's budget, and the batch now has more `funds`."""
        gave_up = self.progress.gave_up
        return bool(gave_up and funds.exceed(gave_up.funds) and not self.decision)

    @cached_property
    def plan(self) -> Plan | None:
        """Its plan, once it has one."""
        return Plan.model_validate_json(self._fields["plan"]) if "plan" in self._fields else None

    @property
    def usage(self) -> Usage:
        """What its model calls have used."""
        return usage_of(self._fields)

    @property
    def spent(self) -> tuple[int, float]:
        """The tokens and the dollars that count against the session's own budget."""
        return int(self._fields.get("spent_tokens", 0)), int(
            self._fields.get("spent_cost", 0)
        ) / NANO

    @property
    def best_json(self) -> str | None:
        """The best draft as it is stored. On a plan, the current step's."""
        return self._fields.get("best")

    @property
    def best_draft(self) -> Any:
        """The best draft, as a JSON value."""
        return json.loads(self.best_json or "null")

    @property
    def unscored_json(self) -> str | None:
        """The checkpoint of a draft that was written but not scored when the session stopped."""
        return self._fields.get("unscored")

    @property
    def unscored_checkpoint(self) -> dict[str, str]:
        """That draft as a journal, from which a new pass would go on."""
        return {draft_key(): self.unscored_json} if self.unscored_json else {}

    @property
    def has_unread_replies(self) -> bool:
        """It was stopped with calls in a provider's batch, and has kept its checkpoints for them."""
        return "unread" in self._fields

    @property
    def attempt_count(self) -> int:
        """How many attempts are stored."""
        return len(self._attempts)

    def attempts(self, last: int | None = None) -> list[Attempt]:
        """Every attempt, or the `last` few. Those whose drafts were loaded carry them."""
        first_draft = len(self._attempts) - len(self._drafts)
        start = 0 if last is None else len(self._attempts) - last
        attempts = []
        for index in range(max(start, 0), len(self._attempts)):
            attempt = Attempt.model_validate_json(self._attempts[index])
            if index >= first_draft and attempt.flaw is None:
                draft = json.loads(self._drafts[index - first_draft])
                attempt = attempt.model_copy(update={"draft": draft})
            attempts.append(attempt)
        return attempts

    def attempt(self, number: int) -> Attempt:
        """One attempt as it is stored, with no draft unless that has a flaw."""
        return Attempt.model_validate_json(self._attempts[number - 1])

    def attempt_with_draft(self, digest: str) -> Attempt | None:
        """The attempt of this round whose draft has this digest. The others are not parsed."""
        progress = self.progress
        for stored in self._attempts[max(progress.total - progress.attempts, progress.stale) :]:
            if digest in stored and (same := Attempt.model_validate_json(stored)).digest == digest:
                return same
        return None

    # What people have seen and done

    @property
    def revision(self) -> str:
        """A hash of all that a person decides on. It starts with a letter, so a sheet keeps it as text.

        Unlike `version`, it stays the same through a write that changes nothing that they see.
        """
        progress, get = self.progress, self._fields.get
        people = (
            len(progress.interactions),
            len(progress.undone),
            progress.answer_key,
            self.in_audit,
        )
        question = progress.question and progress.question.id
        shown = [get(name, "") for name in ("input", "status", "reason", "best", "plan")]
        return "r" + digest(
            "\0".join([self.id, *shown, *self._attempts, repr((people, question))]), 6
        )

    @property
    def was_replaced(self) -> bool:
        """Whether a resubmit or a rerun has changed its input or its draft since it first waited.

        The field `waited` is "yes" from its first time in the inbox. A rerun puts a hash of what a
        person may have seen there, and a fresh start "replaced", which matches nothing.
        """
        return self._fields.get("waited", "yes") not in ("yes", self._shown)

    def waited_after_a_rerun(self, *, afresh: bool = False) -> str | None:
        """The field `waited` for a rerun to write. None if no person can have seen the row."""
        waited = self._fields.get("waited")
        if not (waited or self._fields.get("inbox") or self.decision):
            return None
        if afresh:
            return "replaced"
        return waited if self.was_replaced else self._shown

    @property
    def waited_after_a_person(self) -> str | None:
        """The same for a person's action. What that itself brings about is no rerun's doing."""
        return "yes" if self._fields.get("waited") == self._shown else None

    @property
    def _shown(self) -> str:
        return digest("\0".join(self._fields.get(name, "") for name in ("fingerprint", "best")), 6)

    @cached_property
    def decision(self) -> Literal["edit", "approve", "reject"] | None:
        """What a person made of the draft, unless they then asked for another.

        An edit stays one when it is approved again, and on a plan when later steps have run.
        """
        if self.status is Status.REJECTED:
            return "reject"
        done = self.progress.interactions[::-1]
        latest = [*takewhile(lambda each: each.kind in ("approve", "edit", "reject"), done)]
        wrote = next((each for each in latest if each.kind == "edit" or each.attempt), None)
        steps = self.plan.steps if self.plan else ()
        stands = done if any(step.state == "approved" or step.held for step in steps) else [wrote]
        if any(each and each.kind == "edit" for each in stands):
            return "edit"
        return "approve" if latest and latest[0].kind != "reject" else None

    @property
    def held(self) -> bool:
        """Whether a rerun has sent a text that a person approved back to the inbox."""
        if self.plan:
            return any(step.held for step in self.plan.steps)
        return bool(self.decision) and self.reason is Reason.REVIEW

    @property
    def in_audit(self) -> bool:
        """Whether it waits in the inbox as one of a random sample."""
        return self._fields.get("inbox", "").startswith(AUDIT_ENTRY)

    @property
    def undo(self) -> Undo | None:
        """What it was before its last decision. session/undoing.py says whether that still holds."""
        stored = self._fields.get("undo")
        return Undo.model_validate_json(stored) if stored else None

    def readable(self) -> Record:
        """Itself, unless it is damaged. Then it raises `Conflict`."""
        try:
            _ = self.status, self.reason, self.policy, self.progress, self.plan, self.version
        except (ValueError, KeyError):
            raise Conflict(f"Session {self.id} is damaged. Rerun it or purge it.") from None
        return self


def readable(records: Iterable[Record]) -> Iterator[Record]:
    """Those that are not damaged."""
    for record in records:
        with suppress(Conflict):
            yield record.readable()
