"""The jobs that run a model, for every family, with compressed-tensors as the format."""

import json

import pytest

from support.compressed_results import MODELS, SERVED, quantize
from support.harness import ROOT, form
from support.marks import mostly_slow
from support.models.families import family_folder, write
from support.models.family_table import FAMILIES, changed
from support.serving.cases import QUERY_SCALING

OPTIONS = {
    "format": "compressed-tensors",
    "evaluation_text": (ROOT / "LICENSE").read_text()[:300],
    "sequence_length": 32,
}


@pytest.mark.parametrize("name", mostly_slow(MODELS))
def test_a_calibrated_budget_lies_between_its_two_schemes(server, name):
    checkpoint = server.upload(family_folder(name))
    jobs = [server.run(checkpoint, scheme=s, effort="fast", **OPTIONS) for s in ("int4", "int8")]
    budget = sum(job["summary"]["output_bytes"] for job in jobs) // 2
    calibration = {"effort": "calibrated", "calibration": "builtin", "calibration_tokens": 256}
    fitted = server.run(checkpoint, scheme="int4", target_bytes=budget, **calibration, **OPTIONS)
    assert fitted["summary"]["output_bytes"] <= budget
    assert "not_calibrated" not in [warning["code"] for warning in fitted["warnings"]]
    narrow, wide, between = (job["model_quality"]["kl_divergence"] for job in (*jobs, fitted))
    # A weight that is read from the wrong place would give all three the same divergence.
    assert wide < narrow / 4
    assert wide < between < narrow


@pytest.mark.parametrize(
    ("name", "scheme"),
    [
        ("deepseek_v3", "static"),
        ("mamba2", "static"),
        ("lfm2", "static"),
        ("lfm2_moe", "static"),
        ("qwen4_exp", "static"),
        ("granitemoehybrid", "w4a4"),
    ],
)
def test_scales_that_no_server_would_load_are_refused(server, name, scheme):
    checkpoint = server.upload(family_folder(name))
    options = SERVED[scheme] | {"format": "compressed-tensors", "checkpoint_id": checkpoint}
    (blocker,) = server.call("/plans", *form(options))["blockers"]
    assert ("`kv_cache`" if scheme == "static" else "activations=none") in blocker["message"]


@pytest.mark.parametrize("name", ["ministral3", "mistral3-ministral3"])
def test_ministrals_scaling_of_queries_is_stated_as_vllm_reads_it(server, tmp_path, name):
    result = server.download(quantize(server, name, "int4"), tmp_path)
    config = json.loads((result / "config.json").read_text())
    assert config.get("text_config", config).items() >= QUERY_SCALING.items()


def test_qwen4s_default_gate_is_stated_as_vllm_reads_it(server, tmp_path):
    family = changed(FAMILIES["qwen4_moe"], output_gate_type=None)
    source = write("qwen4_moe", tmp_path / "source", family)
    job = server.run(source, format="compressed-tensors", scheme="fp8", effort="fast")
    config = json.loads((server.download(job, tmp_path / "result") / "config.json").read_text())
    assert config["text_config"]["output_gate_type"] == "silu"
