"""Which edits to a notebook's cells count as a change to a job."""

import pytest

from redraft.jobs.code_hashes import cell_hash

CELL = """
import functools
TONE, calls, log, text = "dry", 0, [], "unused"

@functools.cache
def opening(): return "Write"

class Product:
    def prompt(self): return "of this"
    @property
    def size(self): return "small"

def job(product: Product, style="plain"):
    global calls
    calls += 1
    log.append(product.text)
    return [f"{opening()} {TONE} {each}" for each in (product.prompt(), product.size, style)]
"""


def hash_of(cell):
    exec(cell, notebook := {"__name__": "__main__"})
    return cell_hash(notebook["job"])


@pytest.mark.parametrize("word", ["dry", "Write", "of this", "small", "plain", "{TONE} "])
def test_an_edit_to_what_it_reads_counts(word):
    assert hash_of(CELL.replace(word, "other")) != hash_of(CELL)


@pytest.mark.parametrize("more", ["calls = 7", "log.append(1)", "text = 'scratch'", "# A remark."])
def test_what_running_it_changes_does_not(more):
    assert hash_of(f"\n\n{CELL}{more}") == hash_of(CELL) != ""
