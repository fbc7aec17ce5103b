"""Plans for the configurations of released models, whose weights are only headers."""

import json
import subprocess
import time

import pytest

from support.compressed_results import REFUSED
from support.gguf_families import UNKNOWN
from support.harness import BINARY
from support.marks import slow_except
from support.models.released_models import RELEASED, released_folder

CALIBRATED = "--effort calibrated --calibration sampled"
PLANS = {
    "own": f"--scheme int4 {CALIBRATED}",
    "int4": f"--format compressed-tensors --scheme int4 {CALIBRATED}",
    "fp8": "--format compressed-tensors --scheme fp8",
    "nvfp4": f"--format compressed-tensors --scheme nvfp4 {CALIBRATED}",
    "gguf": "--scheme q4_k_m",
}


@pytest.mark.parametrize("kind", slow_except(PLANS, "int4", "gguf"))
@pytest.mark.parametrize("name", RELEASED)
def test_a_release_plans_with_no_blocker(name, kind):
    command = [BINARY, "plan", released_folder(name), "--json", *PLANS[kind].split()]
    start = time.perf_counter()
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    print(f"{name}, {kind}: planned in {time.perf_counter() - start:.1f} s")
    assert done.stdout, done.stderr
    plan = json.loads(done.stdout)
    if name in {"own": [], "gguf": UNKNOWN}.get(kind, REFUSED):
        assert [blocker["code"] for blocker in plan["blockers"]] == ["unsupported_architecture"]
        return
    assert plan["blockers"] == []
    assert "untested_architecture" not in [warning["code"] for warning in plan["warnings"]]
    # Most of a small Gemma 4 is embeddings, which compressed-tensors leaves in floats.
    assert plan["bits_per_weight"] < (13 if name == "gemma4" else 11 if kind == "fp8" else 8.5)
