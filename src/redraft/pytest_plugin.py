"""The `redraft` fixture. pytest loads this wherever redraft is installed, so it imports little."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from redraft.testing import Harness


@pytest.fixture
def redraft() -> Iterator[Harness]:
    """A `redraft.testing.Harness` with an empty store."""
    from redraft.testing import Harness

    with Harness() as harness:
        yield harness
