"""Writes the table of a batch's options in docs/reference.md, from their model."""

import re
from pathlib import Path

from redraft.batches.options import BatchOptions, StandingOptions, Terms

PAGE = Path(__file__).parents[1] / "docs/reference.md"
HEADER = "| Option | Default | Meaning | Also for |\n|---|---|---|---|\n"


def updated(page: str) -> str:
    """The page with the table as the model has it now."""
    table = HEADER
    for name, field in BatchOptions.model_fields.items():
        uses = {
            "schedules": StandingOptions.model_fields,
            "`resume` and `reprocess`": Terms.model_fields,
        }
        also = ", ".join(use for use, fields in uses.items() if name in fields)
        default = "none" if field.default is None else f"`{field.default}`"
        table += f"| `{name}` | {default} | {field.description} | {also} |\n"
    return re.sub(re.escape(HEADER) + r"(\|.*\n)*", lambda found: table, page)


if __name__ == "__main__":
    PAGE.write_text(updated(PAGE.read_text()))
