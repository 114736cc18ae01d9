"""`redraft graph`: Mermaid diagrams."""

from __future__ import annotations

import click

from redraft.cli import loading, options
from redraft.cli.output.terminal import say


@click.command()
@click.argument("job", required=False)
@options.app
def graph(job: str | None) -> None:
    """Print Mermaid of a worker's graph, or of JOB's flow."""
    from redraft.worker.diagram import flow_diagram, graph_diagram

    say(flow_diagram(loading.job_named(loading.load_app(), job)) if job else graph_diagram())


COMMANDS = [graph]
