"""`Job`: a generator with its types, its scorers, its steps and its policy."""

from __future__ import annotations

import logging
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from operator import is_
from typing import TYPE_CHECKING, Any, Generic, TypedDict, TypeVar, Unpack, cast, overload

from pydantic import TypeAdapter, ValidationError

from redraft.checks.draft_schema import DraftSchema, closed
from redraft.checks.scorer import ReadyMade, Scorer, Scoring, code_ids
from redraft.checks.spec import BUILT_IN_FIELDS, CheckSpec
from redraft.core.errors import InvalidInput, explain
from redraft.core.fleet import DEFAULT_QUEUE
from redraft.core.ids import digest
from redraft.core.images import with_bytes
from redraft.core.interruptions import Fail
from redraft.core.job_spec import Description, JobSpec
from redraft.core.policy import Policy
from redraft.core.post_steps import PostEvent
from redraft.core.result import Result
from redraft.core.validation import check_name
from redraft.jobs.code_hashes import (
    cell_hash,
    cell_run,
    function_hash,
    is_ours,
    keywords_in,
    redefines,
)
from redraft.jobs.flow import CompletionRule, Flow, Phase
from redraft.jobs.functions import UserFunction, adapter, plain, plain_with_images, typed
from redraft.jobs.inputs import check_fields, fields_not_text, fields_read, fit, ignored_fields
from redraft.jobs.source_hashes import source_hash
from redraft.llm.request import Role

if TYPE_CHECKING:
    from redraft.core.settings import Settings

InputT = TypeVar("InputT")
DraftT = TypeVar("DraftT")

log = logging.getLogger("redraft.job")
Function = TypeVar("Function", bound=Callable[..., Any])


class StepOptions(TypedDict, total=False):
    """The keyword arguments of `Job.step`."""

    phase: Phase
    after: Iterable[str]
    name: str | None
    once: bool
    optional: bool
    role: Role | None
    tries: int | None
    on: PostEvent | Iterable[PostEvent] | None


class Job(Generic[InputT, DraftT]):
    """A generator with its scorers, checks, steps and policy. `@app.job` makes one."""

    def __init__(
        self,
        generator: Callable[..., Any],
        *,
        name: str | None = None,
        policy: Policy | None = None,
        version: str | int = 1,
        queue: str = DEFAULT_QUEUE,
    ) -> None:
        self.generator = UserFunction(generator, "job", ("input", "ctx"))
        self.name = check_name(name or self.generator.name, "job name")
        self.policy = Policy.model_validate(policy or {})
        self.version = str(version)
        self.queue = check_name(queue, "queue name")
        self.flow = Flow()
        self.planning: dict[str, UserFunction] = {}
        self.completion_rule: CompletionRule | None = None
        self._scorers: list[Scorer | ReadyMade | Callable[[Any], ReadyMade]] = []
        self._cell_runs: list[int | None] = []
        self._writing_code = [source_hash(generator)]
        self._specs: dict[tuple[object, ...], JobSpec] = {}
        self._latest_scoring = Scoring([])
        self.__doc__ = generator.__doc__

    def __repr__(self) -> str:
        return f"<Job {self.name}>"

    @overload
    def scorer(
        self, fn: Function, /, *, name: str | None = None, weight: float = 1, gate: bool = False
    ) -> Function: ...
    @overload
    def scorer(
        self, /, *, name: str | None = None, weight: float = 1, gate: bool = False
    ) -> Callable[[Function], Function]: ...
    def scorer(
        self, fn: Any = None, /, *, name: str | None = None, weight: float = 1, gate: bool = False
    ) -> Any:
        """Add a function of `(input, draft, ctx)` that gives a `Score`, a float or a bool.

        A `gate` must give 1 or True. Gates run first, and one that fails skips the other scorers.
        """
        if not 0 < weight < math.inf:
            raise InvalidInput(f"A scorer's weight must be above 0, not {weight}.")

        def add(fn: Function) -> Function:
            function = UserFunction(fn, "scorer", ("input", "draft", "ctx"))
            self._add_scoring(
                Scorer(
                    name or function.name,
                    function,
                    weight,
                    gate,
                    rule=getattr(fn, "rule", ""),
                    judge_model=getattr(fn, "judge_model", None),
                    code=source_hash(fn),
                )
            )
            return fn

        return add if fn is None else add(fn)

    def check(self, checks: ReadyMade | Callable[[InputT], ReadyMade], /) -> None:
        """Add `Checks`: fixed ones, or a function that makes them from the input."""
        self._add_scoring(checks)

    def _add_scoring(self, entry: Scorer | ReadyMade | Callable[[Any], ReadyMade]) -> None:
        run, kind = cell_run(), _kind_of(entry)
        for place, (old, added_in) in enumerate(zip(self._scorers, self._cell_runs, strict=True)):
            is_run_again = run and added_in not in (run, None) and _kind_of(old) == kind
            if is_run_again or _replaces(entry, old):
                if is_run_again and (not isinstance(entry, Scorer) or entry.rule or "<" in kind):
                    log.warning("This replaces the job's earlier %s.", kind)
                self._scorers[place], self._cell_runs[place] = entry, run
                break
        else:
            self._scorers.append(entry)
            self._cell_runs.append(run)
        self._specs.clear()

    @overload
    def step(self, fn: Function, /, **options: Unpack[StepOptions]) -> Function: ...
    @overload
    def step(self, /, **options: Unpack[StepOptions]) -> Callable[[Function], Function]: ...
    def step(
        self,
        fn: Any = None,
        /,
        *,
        phase: Phase = "in",
        after: Iterable[str] = (),
        name: str | None = None,
        once: bool = False,
        optional: bool = False,
        role: Role | None = None,
        tries: int | None = None,
        on: PostEvent | Iterable[PostEvent] | None = None,
    ) -> Any:
        """Add a checkpointed function of `(input, ctx)` to a phase, `after` the named steps.

        An observation can run only `once`, be `optional`, or take the "user" `role`. An init step
        can take the "system" role. A post step is tried for three days, or at most `tries` times.
        It runs `on` each "result", and if asked also on a pause for "review" and on an "undo".
        """

        def add(fn: Function) -> Function:
            function = UserFunction(fn, "step", ("input", "ctx"))
            waits = [after] if isinstance(after, str) else after
            named = check_name(name or function.name, "step name")
            self.flow.add(
                named,
                function,
                phase,
                waits,
                once=once,
                optional=optional,
                role=role,
                tries=tries,
                on=[on] if isinstance(on, str) else on,
            )
            if phase != "post":
                self._note_writing_code(fn)
            return fn

        return add if fn is None else add(fn)

    def planner(self, fn: Function, /) -> Function:
        """Set a function of `(input, ctx)` that gives step texts, or named workflows of them."""
        return self._plans_with("planner", fn, ("input", "ctx"))

    def inspector(self, fn: Function, /) -> Function:
        """Set a function of `(input, ctx)` that runs before the planner and fills `ctx.findings`."""
        return self._plans_with("inspector", fn, ("input", "ctx"))

    def progress(self, fn: Function, /) -> Function:
        """Set a function of `(input, steps, ctx)` that says which steps are already done.

        It gives their texts or positions, or a dict from those to the reason.
        """
        return self._plans_with("progress", fn, ("input", "steps", "ctx"))

    def effect(self, fn: Function, /) -> Function:
        """Set a function of `(input, draft, ctx)` that acts on each step that passes or is approved.

        It runs before the plan goes on, and again if the progress check finds that its work is gone.
        """
        return self._plans_with("effect", fn, ("input", "draft", "ctx"))

    def completion(self, fn: Function, /) -> Function:
        """Set a pure function of the attempts so far that says "pass", "retry", "stop" or "review".

        It takes the place of the policy's bar and plateau, unless it gives None. `max_attempts` and
        the budgets still hold, and a draft that failed a gate never passes.
        """
        if self.completion_rule and not redefines(fn, self.completion_rule.fn):
            raise InvalidInput(f"The job '{self.name}' already has its completion rule.")
        self.completion_rule = CompletionRule(fn)
        self._specs.clear()
        return fn

    def _plans_with(self, role: str, fn: Function, names: tuple[str, ...]) -> Function:
        if role in self.planning and not redefines(fn, self.planning[role].fn):
            raise InvalidInput(f"The job '{self.name}' already has its {role} function.")
        self.planning[role] = UserFunction(fn, role, names)
        self._note_writing_code(fn)
        return fn

    def _note_writing_code(self, fn: Callable[..., Any]) -> None:
        """It is hashed now, since a deploy may replace its file while this process runs the old code."""
        self._writing_code.append(source_hash(fn))
        self._specs.clear()

    # The rest is for the run and the client.

    @cached_property
    def input_type(self) -> TypeAdapter[InputT]:
        """The type of the job's input."""
        return adapter(self.generator.input_type)

    @cached_property
    def _return_schema(self) -> dict[str, Any]:
        try:
            return closed(self.generator.returns.json_schema())
        except Exception:  # a type with no JSON Schema allows any edit
            return {}

    @cached_property
    def _input_schema(self) -> dict[str, Any]:
        try:
            return self.input_type.json_schema()
        except Exception:  # its source has to tell
            return {}

    def text_as_draft(self, text: Any) -> Any:
        """The text of a reply that was not usable, if the job's drafts are text. Else None."""
        try:
            return plain(self.generator.returns, text) if text else None
        except ValidationError:
            return None

    def plain_input(self, input: InputT) -> Any:
        """The input, validated, as JSON values. Raises `InvalidInput`."""
        try:
            return plain_with_images(self.input_type, input)
        except ValidationError as error:
            raise self._invalid_input(error) from None

    def typed_input(self, stored: Any, *, row: bool) -> InputT:
        """A stored input in the job's own type. A `row`'s cells are fitted to the fields first."""
        try:
            value: InputT = typed(self.input_type, fit(stored, self.input_type) if row else stored)
        except ValidationError as error:
            raise self._invalid_input(error) from None
        return cast(InputT, with_bytes(value)) if "data:image/" in repr(stored) else value

    def typed_draft(self, stored: Any) -> Any:
        """A stored draft in the job's own type. One from before the type changed stays as it is."""
        try:
            return None if stored is None else typed(self.generator.returns, stored)
        except ValidationError:
            return stored

    def typed_result(self, result: Result) -> Result[DraftT]:
        """The result with its output in the job's own type."""
        if result.plan:
            output = [self.typed_draft(each) for each in result.output or ()]
        else:
            output = self.typed_draft(result.output)
        return result.model_copy(update={"output": output})

    def _invalid_input(self, error: ValidationError) -> InvalidInput:
        return InvalidInput(f"The input does not fit the job '{self.name}': {explain(error)}.")

    @property
    def posts(self) -> int:
        """For the scripts: 0 with no post step, 1 if those run only on results, and else 2."""
        steps = self.flow.phase("post")
        if not steps:
            return 0
        return 1 if all(step.on == ("result",) for step in steps) else 2

    def note_edits(self) -> None:
        """Make a change to a notebook's cells count as one of the version, or of a scorer's rule.

        Nobody raises a version between two runs of a cell. A job with a version of its own keeps that.
        """
        steps = [step.function for step in self.flow.steps.values() if step.phase != "post"]
        cells = [cell_hash(each.fn) for each in (self.generator, *steps, *self.planning.values())]
        if any(cells) and re.fullmatch(r"1(\+[0-9a-f]{8})?", self.version):
            self.version = f"1+{digest(f'{cells}{self._return_schema}', 4)}"
        for place, each in enumerate(self._scorers):
            if isinstance(each, Scorer) and isinstance(each.function, UserFunction):
                self._scorers[place] = replace(each, cell=cell_hash(each.function.fn))
        self._specs = {}

    def spec(self, settings: Settings) -> JobSpec:
        """What, besides its input, decides a session's result under these settings."""
        key = (self.version, self.policy, settings.model, settings.judge_model)
        if key not in self._specs:
            makers = [entry for entry in self._scorers if callable(entry)]
            fixed = self._fixed_scoring()
            scorers = fixed.scorers
            rules = [(each.name, each.rule + each.cell, each.weight, each.gate) for each in scorers]
            code: list[Callable[..., Any]] = [*makers]
            if self.completion_rule:
                code.append(self.completion_rule.fn)
            written = "".join(self._writing_code)
            self._specs[key] = JobSpec(
                version=self.version,
                policy=self.policy,
                model=settings.model,
                judge_model=settings.judge_model,
                checks=digest(repr([rules, fixed.tidying_id, *map(function_hash, code)]), 6),
                scorer_code=code_ids(scorers),
                generator_code=digest(written, 6) if written else None,
                gates=tuple(each.name for each in scorers if each.gate and "#" not in each.name),
                **self._fields_seen(makers),
            )
        return self._specs[key]

    def _fields_seen(self, makers: list[Any]) -> dict[str, Any]:
        try:
            annotation, reads = self.generator.input_type, fields_read(self.input_type)
        except Exception:  # a type that cannot be built fails its own sessions, and not the worker
            return {}
        if self.is_built_in and self.name in BUILT_IN_FIELDS:
            return dict(BUILT_IN_FIELDS[self.name])
        return {
            "reads": reads,
            "check_fields": check_fields(annotation, makers),
            "not_text": fields_not_text(self.input_type),
            "input_type": digest(f"{reads}{self._input_schema}{source_hash(annotation)}", 6),
        }

    def draft_schema(self, *input: InputT) -> DraftSchema:
        """Its draft's type and its checks as data: those for `input`, or those that all inputs share."""
        scoring: Sequence[Any] = self.scoring_for(*input).entries if input else self._scorers
        checks = [
            CheckSpec(**{name: getattr(each, name) for name in CheckSpec.model_fields})
            for each in scoring
            if isinstance(each, CheckSpec)
        ]
        return DraftSchema(returns=self._return_schema, checks=tuple(checks))

    @property
    def makes_checks(self) -> bool:
        """Whether a function of the user's makes its checks, so that only running that shows them."""
        return any(callable(entry) and not is_ours(entry) for entry in self._scorers)

    @property
    def has_a_judge(self) -> bool:
        """Whether a ready-made judge that names no model of its own scores every draft."""
        return any(each.judge_model == "" for each in self._fixed_scoring().scorers)

    @property
    def is_built_in(self) -> bool:
        """Whether its generator is redraft's own."""
        return is_ours(self.generator.fn)

    def _fixed_scoring(self) -> Scoring:
        return Scoring([entry for entry in self._scorers if not callable(entry)])

    def scoring_for(self, input: InputT) -> Scoring:
        """The job's scorers and checks for this input, in the order in which they were added."""
        entries = [entry(input) if callable(entry) else entry for entry in self._scorers]
        latest = self._latest_scoring
        if len(entries) == len(latest.entries) and all(map(is_, entries, latest.entries)):
            return latest
        scoring = Scoring(entries)
        named = [name for each in scoring.checks for name in each.fields]
        if named and (unknown := ignored_fields(self.generator.returns, named)):
            raise Fail(
                f"The job '{self.name}' checks the field '{unknown[0]}', which its draft does not have."
            )
        self._latest_scoring = scoring
        return scoring


def _kind_of(entry: Any) -> str:
    """What a scorer or a check has in common with itself after an edit, in words."""
    if isinstance(entry, Scorer):
        return f"scorer '{entry.name}'"
    name = getattr(entry, "__name__", "")
    if name not in ("", "<lambda>"):
        return f"check '{name}'"
    names = keywords_in(entry) if name else getattr(entry, "model_fields_set", ())
    return f"check of {', '.join(sorted(CheckSpec.model_fields.keys() & {*names}))}"


def _replaces(new: Any, old: Any) -> bool:
    """Whether a notebook's cell has made one of a job's scorers again."""
    if not (isinstance(new, Scorer) and isinstance(old, Scorer) and new.name == old.name):
        return False
    return redefines(*(getattr(each.function, "fn", None) for each in (new, old)))


def described(jobs: Mapping[str, Job[Any, Any]], settings: Settings) -> dict[str, Description]:
    """What a worker tells the fleet of each job."""
    return {
        name: Description(
            job.spec(settings),
            job.posts,
            "" if job.is_built_in else job.draft_schema().model_dump_json(exclude_defaults=True),
        )
        for name, job in jobs.items()
    }


def queues_of(jobs: Iterable[Job[Any, Any]]) -> list[str]:
    """The queues that a worker serves unless it is told which."""
    return sorted({DEFAULT_QUEUE, *(job.queue for job in jobs)})
