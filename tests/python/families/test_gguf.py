"""Each family's GGUF against transformers' logits, and llama.cpp's converter and quantizer."""

import json
import re
import shutil

import gguf
import numpy as np
import pytest
from safetensors.numpy import load_file

from support import ggml, llama_cpp
from support.gguf_families import (
    COMPARED,
    CONVERTED,
    REFUSED,
    TEXT,
    UNKNOWN,
    VARIANTS,
    family_folder,
)
from support.gguf_files import convert, keys, run
from support.harness import file_fields, form
from support.marks import mostly_slow, slow_except
from support.models import families
from support.models.family_table import FULL, SLIDING
from support.tested import is_listed, runs_draft

RUN = [name for name in CONVERTED if is_listed("llama.cpp", name) and runs_draft(name)]
RUN += list(VARIANTS)
# The keys in which we differ from the converter, each for a family that llama.cpp is run on.
OTHER_KEYS = {
    # Joining by merges needs no scores.
    "gemma4": "scores",
    # The converter goes by these tokens' names, and we by `eos_token_id`.
    "glm": "(eot|eom|unknown)_token_id",
    # Build 9222 fails on the converter's value.
    "mamba2": "head_count",
    # Our context ends at the sliding window, which llama.cpp lacks.
    "mistral": "context_length",
    # This family's language model is Mistral, whose architecture we always write as `llama`.
    "mistral3": "general.architecture",
    # llama.cpp does not read these, or assumes the same.
    "granitemoehybrid": "freq_base",
    "nemotron_h": "rope.dimension_count",
    "olmo3": "yarn_attn_factor|freq_base_swa|sliding_window_pattern",
    "smollm3": "rope_pattern",
}
# The other variants differ only in how they are stored or spelled.
QUANTIZED = [name for name in CONVERTED if "-" not in name] + ["gemma4-moe", "nemotron_h-latent"]

# A tolerance is a share of the logits' standard deviation. ggml looks GELU up in a table of F16
# values, and leaves the slowest of Qwen3-VL's frequencies unrotated.
TOLERANCES = {"gemma": 2e-2, "qwen3_vl": 2e-3, "": 1e-4}
# What llama.cpp computes instead, as a change to the configuration, and the plan's warning of it.
APPROXIMATED = {
    "mistral": ({"sliding_window": None}, "context_shortened"),
    "gpt_oss": ({"truncate": True}, "computed_differently"),
    "gpt_oss-mxfp4": ({"truncate": True}, "computed_differently"),
    "qwen2_5_vl": ({"rms_norm_eps": 0.0}, None),
}
EVALUATED = {"format": "gguf", "evaluation_text": TEXT, "sequence_length": 64}
# The embedding is not calibrated, and its error would drown the others' in so small a model.
SEARCHED = EVALUATED | {"rules": [{"match": "token_embd.*", "scheme": "q8_0"}]}
CALIBRATED = SEARCHED | {"effort": "calibrated", "calibration_tokens": 2048}


def with_settings(source, folder, settings):
    """A copy of a model, in which each of the settings is replaced wherever it stands."""
    shutil.copytree(source, folder)
    found = set()

    def replaced(part):
        found.update(part)
        return part | {key: value for key, value in settings.items() if key in part}

    config = json.loads((folder / "config.json").read_text(), object_hook=replaced)
    assert found >= settings.keys()
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def expected_logits(name, tmp_path):
    if name not in APPROXIMATED:
        return load_file(family_folder(name) / "logits")["logits"]
    model = families.load(
        with_settings(family_folder(name), tmp_path / "changed", APPROXIMATED[name][0])
    )
    return families.logits(model).numpy()


@pytest.mark.parametrize("name", RUN)
def test_llama_cpp_computes_transformers_logits(f32, tmp_path, name):
    path, warnings = f32(name)
    expected = expected_logits(name, tmp_path)
    tolerance = next(value for start, value in TOLERANCES.items() if name.startswith(start))
    found = llama_cpp.logits(path, families.TOKENS)
    np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance * expected.std())
    announced = warnings & {"context_shortened", "computed_differently"}
    assert announced == {APPROXIMATED.get(name, ({}, None))[1]} - {None}


@pytest.mark.parametrize("name", COMPARED)
def test_tensors_and_keys_are_the_converters(f32, references, name):
    ours, theirs = f32(name)[0], references[name]
    our_keys = keys(ours)
    others = [pattern for start, pattern in OTHER_KEYS.items() if name.startswith(start)]
    for key, value in keys(theirs).items():
        if not any(re.search(f"({pattern})$", key) for pattern in others):
            assert our_keys.get(key) == value, key
    our_tensors, their_tensors = ggml.read(ours), ggml.read(theirs)
    assert our_tensors.keys() == their_tensors.keys()
    for tensor, expected in their_tensors.items():
        found = our_tensors[tensor].data
        np.testing.assert_allclose(found, expected.data, rtol=1e-5, err_msg=tensor, strict=True)


@pytest.mark.parametrize("name", [*(name for name in QUANTIZED if name in RUN), "nemotron_h-deep"])
def test_q4_k_m_has_llama_quantizes_types_and_runs(server, f32, tmp_path, name):
    ours = convert(server, family_folder(name), tmp_path, scheme="q4_k_m")
    theirs = tmp_path / "theirs.gguf"
    run("llama-quantize", f32(name)[0], theirs, "q4_k_m", "1")
    types = [{n: t.tensor_type.name for n, t in ggml.read(path).items()} for path in (ours, theirs)]
    # llama-quantize does not spare the small matrices that steer a delta net.
    kept = {name: "BF16" for name in types[1] if re.search(r"\.ssm_(alpha|beta|ba)\.", name)}
    assert types[0] == types[1] | kept
    expected = load_file(family_folder(name) / "logits")["logits"]
    errors = [(llama_cpp.logits(path, families.TOKENS) - expected).std() for path in (ours, theirs)]
    assert errors[0] < 1.5 * errors[1]


def divergence(job):
    return job["model_quality"]["kl_divergence"]


@pytest.mark.parametrize("name", mostly_slow(QUANTIZED))
def test_calibration_works_and_evaluation_reads_the_file_back(server, name):
    checkpoint = server.upload(family_folder(name))
    exact = server.run(checkpoint, scheme="f32", **EVALUATED)
    searched = server.run(checkpoint, scheme="q4_0", **SEARCHED)
    calibrated = server.run(checkpoint, scheme="q4_0", **CALIBRATED)
    print(f"{name}: {divergence(calibrated) / divergence(searched):.2f} of search's divergence")
    assert divergence(exact) < 1e-6
    assert divergence(calibrated) < divergence(searched)


@pytest.mark.parametrize("name", slow_except(QUANTIZED, "llama", "qwen3_moe", "granitemoehybrid"))
def test_a_larger_budget_lowers_the_divergence(server, name):
    checkpoint = server.upload(family_folder(name))
    budget = server.run(checkpoint, scheme="q4_0", **SEARCHED)["summary"]["output_bytes"] * 6 // 5
    calibrated = server.run(checkpoint, scheme="q4_0", **CALIBRATED)
    roomy = server.run(checkpoint, target_bytes=budget, **CALIBRATED)
    assert divergence(roomy) < divergence(calibrated)
    assert roomy["summary"]["output_bytes"] <= budget


@pytest.mark.parametrize("scheme", ["mxfp4_moe", "q8_0"])
def test_gpt_osss_mxfp4_experts_are_carried_over_exactly(server, tmp_path, scheme):
    def experts(**options):
        job = server.run(family_folder("gpt_oss-mxfp4"), format="gguf", **options)
        tensors = ggml.read(server.download(job, tmp_path / job["id"]) / "model.gguf")
        return {name: tensor for name, tensor in tensors.items() if name.endswith("_exps.weight")}

    expected, found = experts(scheme="f32"), experts(scheme=scheme)
    assert {tensor.tensor_type.name for tensor in found.values()} == {"MXFP4"}
    for name, tensor in found.items():
        values = gguf.dequantize(tensor.data, tensor.tensor_type)
        np.testing.assert_array_equal(values, expected[name].data)


def test_qwen4s_hash_constants_do_not_stop_a_plan_from_headers(server, f32, tmp_path):
    source = shutil.copytree(family_folder("qwen4_exp"), tmp_path / "input")
    weights = (source / "model.safetensors").read_bytes()
    (source / "model.safetensors").write_bytes(weights[: 8 + int.from_bytes(weights[:8], "little")])
    options = {"format": "gguf", "scheme": "f32", "lengths": {"model.safetensors": len(weights)}}
    plan = server.call("/plans", *file_fields(source), *form(options))
    assert plan["blockers"] == []
    assert plan["output_bytes"] == f32("qwen4_exp")[0].stat().st_size


def test_towers_and_drafts_that_llama_cpp_lacks_are_left_out_with_a_warning(f32):
    left_out = {"tower_left_out", "draft_layers_left_out"}
    assert left_out & f32("qwen3_5-mtp")[1] == {"tower_left_out"}
    assert "draft_layers_left_out" in f32("deepseek_v3-mtp")[1]
    assert not left_out & f32("qwen3_5_text")[1]


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        *((name, key, None) for name, key in REFUSED.items()),
        ("deepseek_v3", "mscale", 0.5),
        ("deepseek_v3", "rope_interleave", False),
        ("gemma4", "hidden_activation", "silu"),
        ("gpt_oss", "layer_types", [FULL, SLIDING]),
        ("gpt_oss", "swiglu_limit", 5.0),
        ("granitemoehybrid", "time_step_limit", [0.0, 0.1]),
        ("lfm2_moe", "routed_scaling_factor", 2.0),
        ("minimax_m3_vl", "swiglu_limit", 5.0),
        ("ministral3", "mscale", 0.5),
        ("muse_glimmer", "post_norm_eps", 1e-5),
        ("olmo3", "attention_factor", 1.5),
        ("qwen3_moe", "norm_topk_prob", False),
        ("qwen3_vl", "mrope_section", [28, 2, 2]),
        ("qwen4_exp", "output_gate_type", "silu"),
        ("smollm3", "no_rope_layers", [1, 0, 1, 0]),
    ],
)
def test_a_setting_that_llama_cpp_would_ignore_is_refused(server, tmp_path, name, key, value):
    settings = {} if value is None else {key: value}
    source = with_settings(family_folder(name), tmp_path / "input", settings)
    with pytest.raises(RuntimeError, match=f"llama.cpp would ignore this model's `{key}`"):
        server.run(source, scheme="q8_0")


@pytest.mark.parametrize("name", UNKNOWN)
def test_a_family_that_llama_cpp_lacks_is_refused_and_not_offered(server, name):
    with pytest.raises(RuntimeError, match=f"llama.cpp has no {name}_text model"):
        server.run(family_folder(name), scheme="q8_0")
    [family] = [it for it in server.call("/families")["items"] if name in it["model_types"]]
    assert "gguf" not in family["supports"]


def test_suppressed_tokens_are_listed_as_by_the_converter(server, tmp_path):
    source = shutil.copytree(family_folder("gemma4_unified"), tmp_path / "input")
    (source / "generation_config.json").write_text(json.dumps({"suppress_tokens": [7, 5]}))
    llama_cpp.convert([source], tmp_path)
    ours = convert(server, source, tmp_path / "ours", scheme="f32")
    key = "tokenizer.ggml.suppress_tokens"
    assert keys(ours)[key] == keys(tmp_path / "input.gguf")[key]
