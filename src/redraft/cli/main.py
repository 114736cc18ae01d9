"""The `redraft` command."""

from __future__ import annotations

import gc
import logging
import os
import signal
import sys

import click

from redraft.cli.commands import (
    batch,
    compare,
    doctor,
    graph,
    people,
    record,
    run,
    schedule,
    services,
    sessions,
    tenant,
    user,
)
from redraft.cli.help import Commands
from redraft.cli.output.terminal import say
from redraft.core.errors import Conflict, NotFound, RedraftError


@click.group(
    cls=Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100}
)
@click.version_option(package_name="redraft")
def cli() -> None:
    """Generate, score and retry until a draft meets your quality bar.

    \b
    To start:  redraft run products.csv --prompt 'Describe {name}.' --model NAME --sample 5

    Settings come from flags, then REDRAFT_* variables, then .env. Without REDRAFT_REDIS_URL,
    commands share an embedded Redis and a SQLite database in .redraft/.
    """


for _group in (
    run,
    compare,
    services,
    sessions,
    people,
    batch,
    tenant,
    schedule,
    graph,
    doctor,
    record,
    user,
):
    for _command in _group.COMMANDS:
        cli.add_command(_command)


def main() -> None:
    """The program's entry point."""
    logging.basicConfig(format="%(levelname)s: %(message)s")
    # A polite kill takes the same way out as Ctrl-C, so that no process is left behind.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) is not signal.SIG_IGN:  # nohup
            signal.signal(number, signal.default_int_handler)
    # Imports make objects that live for good, and no garbage. Collecting among them is a sixth of a start.
    # Queries end as cycles that hold their rows' ids, so a higher threshold would let a long submit grow.
    gc.set_threshold(10_000, 1, 1)
    code = execute(sys.argv[1:])
    gc.freeze()
    sys.exit(code)


def execute(arguments: list[str]) -> int:
    """Run one command. A user's mistake becomes one line and an exit code.

    Commands get this function as their context's `obj`, for a forked child to run another.
    """
    try:
        code = cli.main(arguments, prog_name="redraft", standalone_mode=False, obj=execute)
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        code = 2
    except click.ClickException as error:
        code = _complain(error.format_message(), 2)
    except (Conflict, NotFound, TimeoutError) as error:
        code = _complain(str(error), 1)
    except RedraftError as error:
        code = _complain(str(error), 2)
    except (click.Abort, KeyboardInterrupt):
        code = 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        code = 0
    return code or 0


def _complain(message: str, code: int) -> int:
    say(f"error: {message}", err=True)
    return code
