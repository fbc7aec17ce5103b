"""Every family's compressed-tensors results in vLLM's loader.

QUANTD_TEST_VLLM_PYTHON names the interpreter of the environment that has vLLM.
"""

import json
import os
import subprocess
from pathlib import Path

import pytest

from support.compressed_results import CASES, SERVED_CASES, quantize, warnings

LOADER = Path(__file__).parents[1] / "support/vllm_loader.py"


@pytest.fixture(scope="module")
def outcomes(request, server, tmp_path_factory):
    """Each chosen case's warnings and verdict. One process loads them all, as it starts slowly."""
    chosen = [item for item in request.session.items if item.module is request.module]
    cases = [(item.callspec.params["name"], item.callspec.params["scheme"]) for item in chosen]
    parent = tmp_path_factory.mktemp("results")
    jobs = [quantize(server, *case) for case in cases]
    folders = [
        server.download(job, parent / "-".join(case)) for case, job in zip(cases, jobs, strict=True)
    ]
    by_folder = {}
    # Only Blackwell has kernels for 4-bit activations.
    for capability, is_w4a4 in (("90", False), ("100", True)):
        if some := [folder for folder in folders if folder.name.endswith("w4a4") == is_w4a4]:
            command = [os.environ["QUANTD_TEST_VLLM_PYTHON"], LOADER, "--capability", capability]
            lines = subprocess.run([*command, *some], stdout=subprocess.PIPE, text=True).stdout
            by_folder |= {line["folder"]: line for line in map(json.loads, lines.splitlines())}
    verdicts = [by_folder[str(folder)] for folder in folders]
    return dict(zip(cases, zip(map(warnings, jobs), verdicts, strict=True), strict=True))


@pytest.mark.parametrize(("name", "scheme"), CASES + SERVED_CASES)
def test_a_result_loads_whole_unless_the_job_warns(outcomes, name, scheme):
    codes, verdict = outcomes[name, scheme]
    is_warned_of = bool(codes & {"experts_need_transformers", "experts_do_not_load"})
    assert verdict["whole"] != is_warned_of, verdict
    assert is_warned_of or any("CompressedTensorsW" in method for method in verdict["methods"])
