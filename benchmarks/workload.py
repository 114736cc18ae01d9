"""The workload, and the small protocol by which speed.py drives each contender.

A contender is a module with a `submit(sessions, sleep)`. It runs as its own process, takes one
JSON order for each line of input, and answers with one line.
"""

import json
import os
import random
import sys
import time

ATTEMPTS = 3
URL = os.environ.get("BENCH_URL", "")


def draft(attempt):
    return f"{attempt:04}" + "x" * 1020


def score(attempt, passes_at=ATTEMPTS):
    return 0.9 if attempt == passes_at else 0.1


def poll(finished):
    while not finished():
        time.sleep(0.05)


def serve(**orders):
    """An order gives a function that checks every final state. The check is not measured."""
    for line in sys.stdin:
        name, *arguments = json.loads(line)
        began = time.perf_counter()
        check = orders[name](*arguments)
        print(json.dumps(time.perf_counter() - began), flush=True)
        sys.stdin.readline()
        print(json.dumps(check()), flush=True)


def round_trips(count, one):
    """Gives a check that yields the median time of `one()`, with the fleet idle between calls."""
    times = []
    for _ in range(count):
        time.sleep(0.01)
        began = time.perf_counter()
        one()
        times.append(time.perf_counter() - began)
    return lambda: sorted(times)[count // 2]


def is_planted(n):
    """Whether a row's first text is that of the row `n // 2`, with one other word."""
    return n % 100 == 1 and n > 1


def listing(n, attempt):
    """Forty words, of which every row shares the first fifteen."""
    is_copy = is_planted(n) and attempt == 1
    chance = random.Random(f"{n // 2 if is_copy else n} {attempt}")
    words = [f"word{int(chance.paretovariate(0.3))}" for _ in range(25)]
    if is_copy:
        words[10] = "other"
    return " ".join([*(f"usual{each}" for each in range(15)), *words])
