"""Reads a TOML file of schedules."""

import tomllib
from pathlib import Path

from redraft.errors import InvalidInput
from redraft.session.schedule import Schedule, parse_schedule


def read_schedules(path: Path) -> list[Schedule]:
    """The file's schedules. Each table is one, named by its heading."""
    try:
        tables = tomllib.loads(path.read_text("utf-8-sig"))
    except (OSError, ValueError) as error:
        raise InvalidInput(
            f"Cannot read {path}: {getattr(error, 'strerror', None) or error}."
        ) from None
    for name, fields in tables.items():
        if not isinstance(fields, dict):
            raise InvalidInput(f"{path}: '{name}' must be under a heading, such as [nightly].")
    return [
        parse_schedule(
            fields | {"name": name, "from_file": True}, f"The schedule [{name}] in {path}"
        )
        for name, fields in tables.items()
    ]
