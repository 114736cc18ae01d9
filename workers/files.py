"""Where the jobs here read and write. An input names a file, but never chooses the folder."""

import os
from pathlib import Path
from typing import Annotated

from pydantic import Field

Name = Annotated[str, Field(pattern=r"^[\w][\w.-]*$", max_length=100)]
LIBRARY = Path(__file__).parent / "library"


def output(*parts: str) -> Path:
    return Path(os.environ.get("WORKERS_OUT", "out"), *parts)


def write(path: Path, text: str) -> None:
    """Whole or not at all, so that a crash cannot leave a file that looks finished."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.part")
    partial.write_text(text, "utf-8")
    partial.replace(path)
