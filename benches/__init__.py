"""Benchmarks. Run one from the repository's root, as in `python -m benches.speed.jobs cpu`."""

import sys
from pathlib import Path

# The benchmarks drive quantd with the tests' helpers, which are the package `support`.
sys.path.append(str(Path(__file__).parents[1] / "tests/python"))
