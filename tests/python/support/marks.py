"""Chooses which cases of a costly test run in CI's default steps."""

import pytest


def slow_except(names, *default):
    """Returns the names as parameters, of which only `.ci/run slow` runs those not in `default`."""
    slow = pytest.mark.slow
    return [pytest.param(name, marks=() if name in default else slow) for name in names]


def mostly_slow(names):
    """Only a dense model, a mixture of experts and two hybrids run by default."""
    return slow_except(names, "llama", "qwen3_moe", "granitemoehybrid", "qwen3_5")


def variants_slow(names):
    """Each family's first tiny model runs by default, and its variants do not."""
    return slow_except(names, *(name for name in names if "-" not in name))
