"""Earlier releases of redraft, installed apart, for the tests of upgrades."""

import io
import os
import subprocess
import sys
import tarfile

import pytest

from tests.support.basics import ROOT

COMMITS = {"1.0": "79ec630", "1.1": "4c95ac3"}
"""The releases that stored formats 1 and 2."""


def checkout(commit, folder):
    """Writes a release's files from this repository's history. Gives their folder."""
    archive = subprocess.run(["git", "archive", commit], cwd=ROOT, capture_output=True)
    if archive.returncode:
        give_up = pytest.fail if os.environ.get("CI") else pytest.skip
        give_up(f"This checkout lacks commit {commit}. Run: git fetch --unshallow")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder / "source", filter="data")
    return folder / "source"


def install(commit, folder):
    """Installs a release. Gives the folder to put on the path."""
    source = checkout(commit, folder)
    pip = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-index"]
    subprocess.run([*pip, "--no-build-isolation", "--target", folder / "site", source], check=True)
    return folder / "site"
