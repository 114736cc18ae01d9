"""Mermaid diagrams of a worker's graph and of a job's flow."""

from __future__ import annotations

from typing import Any

from redraft.jobs.job import Job
from redraft.worker.graph import build_graph

_COLOURS = {
    "pre": "#dbeafe",
    "init": "#e9d5ff",
    "in": "#bbf7d0",
    "observe": "#fde68a",
    "post": "#fecaca",
    "job": "#e5e7eb",
}


def graph_diagram() -> str:
    """The graph of a run."""
    return build_graph().render(direction="TB")


def flow_diagram(job: Job[Any, Any]) -> str:
    """A job's steps, and which waits for which.

    An arrow is drawn only where no longer path already implies it.
    """
    flow = job.flow
    waits = {step.name: set(step.sees) for step in flow.steps.values()}
    labels: dict[str, tuple[str, str]] = {
        step.name: (step.phase, step.name) for step in flow.steps.values()
    }
    opening = {step.name for step in flow.phase("pre", "init")}
    if "planner" in job.planning:
        waits["@plan"], labels["@plan"] = opening, ("job", "plan")
        for step in flow.phase("in", "observe"):
            waits[step.name].add("@plan")
    earlier = waits.keys() - {step.name for step in flow.phase("post")}
    for name, label in (("@generate", job.name), ("@score", "score and decide")):
        waits[name], labels[name] = set(earlier), ("job", label)
        earlier.add(name)
    for step in flow.phase("post"):
        waits[step.name] |= earlier
    ids = {name: f"n{number}" for number, name in enumerate(waits)}
    lines = ["flowchart TD"]
    for name, (phase, label) in labels.items():
        badge = "" if phase == "job" else f"[{phase.upper()}] "
        lines.append(f'  {ids[name]}["{badge}{label}"]:::{phase}_phase')
    for name, before in waits.items():
        implied = {other for each in before for other in waits[each]}
        lines += [f"  {ids[other]} --> {ids[name]}" for other in waits if other in before - implied]
    used = {phase for phase, _ in labels.values()}
    lines += [
        f"  classDef {p}_phase fill:{fill},color:#111" for p, fill in _COLOURS.items() if p in used
    ]
    return "\n".join(lines)
