"""Every family's compressed-tensors results in vLLM's loader."""

import pytest

from support.command_line import loading
from support.compressed_results import CASES, OPTIONS, SERVED_CASES, quantize
from support.models.families import family_folder
from support.vllm_scripts import run_in_vllm

# A variant's mix has its layers in int4 already, and its family's first model is tried in fp8.
USUAL_CASES = [
    (name, scheme) for name, scheme in CASES if "-" not in name or scheme not in ("int4", "fp8")
]
COMPRESSED = {"format": "compressed-tensors", "effort": "fast"}
DROPPED = [{"match": "model.norm.weight", "scheme": "drop"}]


def with_rule(pattern, scheme):
    rules = [{"match": pattern, "scheme": scheme}]
    return lambda server, name: server.run(family_folder(name), rules=rules, **COMPRESSED)


def within_a_budget(server, name):
    sizes = [quantize(server, name, it)["summary"]["output_bytes"] for it in ("int3", "int8")]
    options = COMPRESSED | {"scheme": "int3", "target_bytes": sum(sizes) // 2, "effort": "search"}
    job = server.run(family_folder(name), **options)
    assert len({tensor["scheme"] for tensor in server.report(job)["tensors"]} - {None}) > 1
    return job


def dequantized(server, name):
    return server.run(quantize(server, name, "int8")["output_checkpoint_id"], scheme="bf16")


JOBS = {
    "budget": within_a_budget,
    "dequantized": dequantized,
    "own_layout": lambda server, name: server.run(family_folder(name)),
    "dropped": lambda server, name: server.run(family_folder(name), scheme="f16", rules=DROPPED),
}
OTHER_CASES = [(name, "budget") for name in ("llama", "qwen3_moe", "granitemoehybrid")]
OTHER_CASES += [(name, "dequantized") for name in ("gpt_oss", "granitemoe")]
OTHER_CASES += [("llama", "own_layout"), ("llama", "dropped"), ("gpt_oss", "int3")]
for model, pattern in [
    ("gemma3", "*vision_tower*"),
    ("mamba2", "*lm_head*"),
    ("qwen3_next", "*in_proj_ba*"),
    ("qwen3_next-mtp", "mtp.*"),
]:
    for scheme in ("int4", "fp8"):
        JOBS[f"{pattern}={scheme}"] = with_rule(pattern, scheme)
        OTHER_CASES.append((model, f"{pattern}={scheme}"))


@pytest.fixture(scope="module")
def outcomes(request, server, tmp_path_factory):
    """Each chosen case's report and verdict. One process loads them all, as it starts slowly."""
    chosen = [item for item in request.session.items if item.module is request.module]
    cases = [(item.callspec.params["name"], item.callspec.params["kind"]) for item in chosen]
    jobs = [
        quantize(server, name, kind) if kind in OPTIONS else JOBS[kind](server, name)
        for name, kind in cases
    ]
    folders = [server.download(job, tmp_path_factory.mktemp("result")) for job in jobs]
    verdicts = run_in_vllm("vllm_loader.py", *folders)
    return dict(zip(cases, zip(map(server.report, jobs), verdicts, strict=True), strict=True))


@pytest.mark.parametrize(("name", "kind"), USUAL_CASES + SERVED_CASES)
def test_a_result_loads_whole_or_raises_as_its_report_says(outcomes, name, kind):
    report, verdict = outcomes[name, kind]
    if "vllm" in loading(report):
        assert verdict["whole"], verdict
        assert any("CompressedTensorsW" in method for method in verdict["methods"])
    else:
        assert verdict["error"], verdict


@pytest.mark.parametrize(("name", "kind"), OTHER_CASES)
def test_no_result_runs_with_a_weight_that_was_not_loaded(outcomes, name, kind):
    report, verdict = outcomes[name, kind]
    raises = verdict["error"] and "vllm" not in loading(report)
    assert verdict["whole"] or raises, verdict
    assert kind != "budget" or "vllm" in loading(report)
