"""Reads the TOML files that users write."""

import tomllib
from pathlib import Path
from typing import Any

from redraft.errors import InvalidInput
from redraft.session.schedule import Schedule, parse_schedule


def read_toml(path: Path) -> dict[str, Any]:
    """A TOML file's tables and keys. Raises `InvalidInput`, which names the file and the cause."""
    try:
        return tomllib.loads(path.read_text("utf-8-sig"))
    except UnicodeError:
        raise InvalidInput(f"Cannot read {path}: a TOML file must be saved as UTF-8.") from None
    except OSError as error:
        raise InvalidInput(f"Cannot read {path}: {error.strerror}.") from None
    except ValueError as error:
        raise InvalidInput(
            f'Cannot read {path}: {error}. A line is name = "text", in straight quotes.'
        ) from None


def read_schedules(path: Path) -> list[Schedule]:
    """The file's schedules. Each table is one, named by its heading."""
    tables = read_toml(path)
    for name, fields in tables.items():
        if not isinstance(fields, dict):
            raise InvalidInput(f"{path}: '{name}' must be under a heading, such as [nightly].")
    return [
        parse_schedule(
            fields | {"name": name, "from_file": True}, f"The schedule [{name}] in {path}"
        )
        for name, fields in tables.items()
    ]
