import pytest


def long(*cases):
    """Further cases of a slow test, which are left to `make chaos`. A tuple is several arguments."""
    cases = [case if isinstance(case, tuple) else (case,) for case in cases]
    return [pytest.param(*case, marks=pytest.mark.long) for case in cases]
