"""Marks for the variants of a test that only `make test-all` has time for."""

import pytest


def thorough(*values, id=None, marks=()):
    """Return a `pytest.param` that `make test` leaves out."""
    others = marks if isinstance(marks, list | tuple) else [marks]
    return pytest.param(*values, id=id, marks=[pytest.mark.thorough, *others])


def thorough_except(values, *quick):
    """Return all of the values as parameters, of which `make test` runs only those named."""
    assert set(quick) <= set(values), f"{quick} are not all among {values}"
    return [value if value in quick else thorough(value) for value in values]
