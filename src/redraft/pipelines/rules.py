"""Which stages a row needs now, and how it stands, given what its stages have come to so far."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from redraft.core.attempt import seconds_of
from redraft.core.change import Change, Destination, Finish, NewInput, Pause, Queue, Wait
from redraft.core.errors import InvalidInput
from redraft.core.ids import canonical, digest, fingerprint, stage_id
from redraft.core.record import Record
from redraft.core.result import has_text, output_and_score, result_of, stopped_at, why_not_passed
from redraft.core.stages import ITEM, LIVE, PRECEDENCE, Line, RowStages, StageResult
from redraft.core.status import Reason, Status
from redraft.core.validation import clip, encode
from redraft.pipelines.definition import MOST_ITEMS, Node, Pipeline

_LONGEST_WHY = 500


class Seen(NamedTuple):
    """A stage's session as it was last read."""

    result: StageResult
    output: Any
    why: str | None
    fingerprint: str

    @classmethod
    def of(cls, record: Record, stage: str) -> Seen:
        """From its record, which may be damaged."""
        whole = result_of(record)
        is_at_work = not (whole.done or whole.status is Status.PAUSED)
        result = StageResult(
            stage=stage,
            session_id=record.id,
            status=Status.WAITING if is_at_work else whole.status,
            reason=None if is_at_work else whole.reason,
            score=whole.score,
            attempts=len(whole.attempts),
            seconds=seconds_of(whole.attempts),
            usage=whole.usage,
            decision=whole.decision,
        )
        has_output = whole.reason is not Reason.CORRUPT and (whole.passed or has_text(record))
        why = whole.question.text if whole.question else whole.error or why_not_passed(whole)
        if whole.decision == "reject":
            why = whole.interactions[-1].note if whole.interactions else None
        output = output_and_score(record)[0] if has_output else None
        content = record.stored.fields.get("fingerprint", "")
        return cls(result, output, why and clip(why, _LONGEST_WHY), content)


@dataclass
class PipelineRow:
    """A row, with what is known of its stages by their ids."""

    id: str
    key: str
    cells: Mapping[str, Any]
    position: int
    origin: str
    trusted: bool
    earlier_work: Mapping[str, str] = field(default_factory=dict)
    seen: dict[str, Seen] = field(default_factory=dict)


class Visit(NamedTuple):
    """A stage whose input is ready. `seen` is None unless its session is known to have that input."""

    node: Node
    path: str
    id: str
    input: NewInput
    seen: Seen | None

    @property
    def label(self) -> str:
        """What tells it from the row's other stages."""
        return self.node.name + self.path

    @property
    def is_at_rest(self) -> bool:
        """Whether its session has this input, and has ended or paused."""
        return self.seen is not None and self.seen.result.status is not Status.WAITING


class _Branch(NamedTuple):
    """A line, as far as it has been followed."""

    values: Mapping[str, Any]
    visits: tuple[Visit, ...] = ()
    stops: tuple[Line, ...] = ()
    path: str = ""


class Walk:
    """One pass through a row's stages."""

    def __init__(self, pipeline: Pipeline, row: PipelineRow, max_bytes: int) -> None:
        self._pipeline, self._row, self._max_bytes = pipeline, row, max_bytes
        self._items = 0
        self.to_come: list[tuple[Node, int]] = []
        """The stages that wait for one at work, each with the depth down to which the items are known."""
        self._ends = [(_line_of(each), each.visits) for each in self._branches(0, _Branch({}))]

    @property
    def visits(self) -> dict[str, Visit]:
        """The stages that the row should have now, by their ids."""
        return {each.id: each for _, visits in self._ends for each in visits}

    @property
    def lines(self) -> list[Line]:
        """Its lines, in the order of their items."""
        return [line for line, _ in self._ends]

    def without_a_place(self, before: RowStages | None, *, afresh: bool) -> list[Line]:
        """The lines that need a place under a target, and have none from `before`.

        What a person has passed needs none. After a submit, which may have lowered the target, the
        lines that are at work ask `afresh`.
        """
        was = {line.path: line.status for line in before.lines} if before else {}

        def has_one(line: Line) -> bool:
            status = was.get(line.path, Status.QUEUED)
            if status is Status.QUEUED:
                return False
            if line.status is not Status.WAITING:
                return True
            return status in LIVE and not (afresh and status is Status.WAITING)

        return [line for line in self.lines if line.status in LIVE and not has_one(line)]

    def hold_back(self, lines: Sequence[Line]) -> None:
        """Leave some lines queued. They keep the stages that are at rest."""
        paths = {line.path for line in lines}
        for place, (line, visits) in enumerate(self._ends):
            if line.path in paths:
                kept = tuple(each for each in visits if each.is_at_rest)
                labels = tuple(each.label for each in kept)
                held = Line(status=Status.QUEUED, path=line.path, item=line.item, labels=labels)
                self._ends[place] = held, kept

    @property
    def due(self) -> list[Visit]:
        """The stages that have yet to be given their input."""
        return [each for each in self.visits.values() if each.seen is None]

    @property
    def stages(self) -> RowStages:
        """The row's summary."""
        results = {each.label: each.seen.result for each in self.visits.values() if each.seen}
        return RowStages(lines=tuple(self.lines), stages=results)

    @property
    def output(self) -> str:
        """Each stage's best draft by its label, as JSON."""
        outputs = {
            each.label: each.seen.output
            for each in self.visits.values()
            if each.seen and each.is_at_rest and each.seen.output is not None
        }
        return json.dumps(outputs, ensure_ascii=False)

    def change(self) -> Change:
        """What the row's run commits."""
        stages = self.stages
        line = stages.decisive
        to: Destination = Wait(Reason.STAGES, None)
        if line.status is Status.QUEUED:
            to = Queue()
        elif line.reason:
            to = Finish(line.status, line.reason) if line.status.final else Pause(line.reason)
        best = "" if self.output == "{}" else self.output
        return Change(
            to, stages=stages, unchecked=False, awake=False, best=best, error=stopped_at(line)
        )

    def _branches(self, depth: int, branch: _Branch) -> Iterator[_Branch]:
        nodes, lists = self._pipeline.nodes, self._pipeline.lists
        for node in nodes.values():
            if node.depth == depth and node.needs <= branch.values.keys():
                branch = self._after(node, branch)
        goes_deeper = False
        if depth < len(lists):
            source = lists[depth].list_source
            goes_deeper = source not in nodes or source in branch.values
        for node in self._waiting_for_others(branch):
            if node.depth == depth or (node.depth > depth and not goes_deeper):
                self.to_come.append((node, depth))
        if not goes_deeper:
            yield branch
            return
        try:
            items = self._items_at(depth + 1, branch)
        except InvalidInput as error:
            yield _failed(branch, lists[depth], str(error))
            return
        for path, item in items.items():
            inner = branch._replace(values={**branch.values, ITEM: item}, path=path)
            yield from self._branches(depth + 1, inner)

    def _waiting_for_others(self, branch: _Branch) -> Iterator[Node]:
        """The stages that will get their input if all those at work pass."""
        at_work = {each.stage for each in branch.stops if each.status is Status.WAITING}
        pending: set[str] = set()
        for node in self._pipeline.nodes.values():
            if node.name in at_work:
                pending.add(node.key)
            elif node.needs & pending and node.needs <= pending | branch.values.keys():
                pending.add(node.key)
                yield node

    def _items_at(self, depth: int, branch: _Branch) -> dict[str, Any]:
        """By their paths. An item goes by its content, so its place in the list is of no account."""
        listed = self._pipeline.items_of(depth, {**self._row.cells, **branch.values})
        items = {f"{branch.path}/{digest(canonical(item), 5)}": item for item in listed}
        lines = max(1, self._items) + len(items) - 1
        if lines > MOST_ITEMS:
            raise InvalidInput(f"It has {lines:,} items, and a row can have {MOST_ITEMS}.")
        self._items = lines
        return items

    def _after(self, node: Node, branch: _Branch) -> _Branch:
        row = self._row
        given = node.input_for(row.cells, branch.values)
        try:
            stored = encode(given.input, "Its input", self._max_bytes)
        except InvalidInput as error:
            return _failed(branch, node, str(error))
        if given.error:
            return _failed(branch, node, given.error)
        # A job of the user's may build a path from its input, so that must not come from a model.
        trusted = row.trusted and (node.is_built_in or not node.needs)
        input = NewInput(stored, fingerprint(stored), trusted, template=node.defaults.hash)
        id = stage_id(row.id, node.stage.job, node.name + branch.path)
        seen = row.seen.get(id)
        if seen and seen.fingerprint != input.fingerprint:
            seen = None
        branch = branch._replace(visits=(*branch.visits, Visit(node, branch.path, id, input, seen)))
        if seen and seen.result.status is Status.PASSED:
            return branch._replace(values={**branch.values, node.key: seen.output})
        stop = Line(status=Status.WAITING, stage=node.name)
        if seen and seen.result.status is not Status.WAITING:
            result = seen.result
            stop = Line(status=result.status, reason=result.reason, stage=node.name, why=seen.why)
        return branch._replace(stops=(*branch.stops, stop))


def _line_of(branch: _Branch) -> Line:
    known = [each.seen.result for each in branch.visits if each.seen]
    decided = any(each.reason is Reason.APPROVED for each in known)
    passed = Line(status=Status.PASSED, reason=Reason.APPROVED if decided else Reason.THRESHOLD)
    line = min([*branch.stops, passed], key=lambda each: PRECEDENCE.index(each.status))
    labels = tuple(each.label for each in branch.visits if each.seen)
    item = branch.values.get(ITEM)
    return line.model_copy(update={"path": branch.path, "item": item, "labels": labels})


def _failed(branch: _Branch, node: Node, why: str) -> _Branch:
    stop = Line(status=Status.FAILED, reason=Reason.INVALID_INPUT, stage=node.name, why=why)
    return branch._replace(stops=(*branch.stops, stop))
