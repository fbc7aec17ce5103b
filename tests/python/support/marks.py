"""Chooses which cases of a costly test run in CI's default steps."""

import pytest


def slow_except(names, *default):
    """Returns the names as parameters, of which only `.ci/run slow` runs those not in `default`."""
    slow = pytest.mark.slow
    return [pytest.param(name, marks=() if name in default else slow) for name in names]
