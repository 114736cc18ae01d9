"""Other releases of redraft, installed apart, for the tests of upgrades and mixed fleets."""

import io
import os
import re
import shutil
import subprocess
import sys
import tarfile

import pytest

from redraft.session.formats import FORMAT
from tests.support.basics import ROOT

FORMAT_1 = "79ec630"
"""The commit of the release that stored format 1."""


def install(commit, folder):
    """Installs a release from this repository's history. Gives the folder to put on the path."""
    archive = subprocess.run(["git", "archive", commit], cwd=ROOT, capture_output=True)
    if archive.returncode:
        give_up = pytest.fail if os.environ.get("CI") else pytest.skip
        give_up(f"This checkout lacks commit {commit}. Run: git fetch --unshallow")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder / "source", filter="data")
    pip = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-index"]
    subprocess.run(
        [*pip, "--no-build-isolation", "--target", folder / "site", folder / "source"], check=True
    )
    return folder / "site"


def make_next(folder):
    """This release with a new policy field, check and reason, added as docs/storage.md says."""
    package = shutil.copytree(ROOT / "src/redraft", folder / "redraft")
    new = FORMAT + 1
    for file, pattern, replacement in [
        ("formats", r"(?m)^FORMAT = \d+", f"FORMAT = {new}"),
        (
            "policy",
            r"(?m)^(?=    threshold:)",
            f"    novel: Annotated[bool, Since({new})] = False\n",
        ),
        (
            "checks",
            r"(?m)^(?=    contains:)",
            f"    novel: Annotated[int, Since({new})] | None = None\n",
        ),
        ("status", r"(?m)^(?=    THRESHOLD =)", '    NOVEL = "novel"\n'),
        ("status", r"\Z", f"REASON_FORMATS[Reason.NOVEL] = {new}\n"),
    ]:
        path = package / "session" / f"{file}.py"
        text, count = re.subn(pattern, replacement, path.read_text())
        assert count == 1, f"{pattern} no longer fits {file}.py"
        path.write_text(text)
    return folder
