"""`format=mlx` in mlx-lm, and mlx-lm's own results in quantd."""

import re
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from support import mlx_models
from support.harness import SMOLLM2, codes, model_folder
from support.mlx_models import MODELS, assert_gives_our_logits, distance, logits, quantization
from support.models.families import family_folder

MODES = {
    f"int{bits}": {"group_size": 64, "bits": bits, "mode": "affine"} for bits in (2, 3, 4, 5, 6, 8)
}
MODES |= {
    "mxfp4": {"group_size": 32, "bits": 4, "mode": "mxfp4"},
    "mxfp8": {"group_size": 32, "bits": 8, "mode": "mxfp8"},
    "nvfp4": {"group_size": 16, "bits": 4, "mode": "nvfp4"},
}


@pytest.fixture(scope="module")
def smollm2(server):
    return server.upload(model_folder(SMOLLM2))


@pytest.mark.parametrize("scheme", MODES)
def test_smollm2_gives_our_logits_in_each_mode(server, smollm2, tmp_path, scheme):
    tokenizer = AutoTokenizer.from_pretrained(model_folder(SMOLLM2))
    job = server.run(smollm2, runtime="mlx", scheme=scheme, effort="fast")
    found = assert_gives_our_logits(server, job, tmp_path, [tokenizer.encode("One, two, three,")])
    assert quantization(tmp_path / "packed").items() >= MODES[scheme].items()
    assert "fallback" not in codes(job["warnings"])
    if MODES[scheme]["bits"] > 3:
        assert tokenizer.decode(found[0, -1].argmax()) == " four"


@pytest.mark.parametrize("name", [name for name in MODELS if "-" not in name])
def test_each_family_gives_the_logits_of_transformers(server, tmp_path, name):
    mlx_models.assert_converts(server, name, tmp_path)


def test_layers_take_their_own_modes(server, tmp_path):
    schemes = {"q_proj": "int3", "k_proj": "mxfp8", "v_proj": "keep", "up_proj": "nvfp4"}
    rules = [{"match": f"*.{name}.weight", "scheme": scheme} for name, scheme in schemes.items()]
    job = server.run(
        family_folder("qwen3_moe"), format="mlx", scheme="int5", group_size=32, rules=rules
    )
    assert_gives_our_logits(server, job, tmp_path)
    entries = quantization(tmp_path / "packed")
    assert entries["model.layers.0.mlp.switch_mlp.up_proj"] == MODES["nvfp4"]
    assert entries["model.layers.1.self_attn.q_proj"] == MODES["int3"] | {"group_size": 32}


def test_a_calibrated_budget_reports_the_divergence_that_mlx_computes(server, tmp_path):
    source, text = family_folder("qwen3_moe"), "The quick brown fox jumps over the lazy dog. " * 3
    options = {"calibration": "builtin", "calibration_tokens": 1024, "evaluation_text": text}
    job = server.run(source, runtime="mlx", effort="calibrated", target_bytes=650_000, **options)
    tokens = [AutoTokenizer.from_pretrained(source).encode(text)]
    floats = server.download(server.run(source, format="mlx", scheme="f32"), tmp_path / "floats")
    both = logits(floats, tokens), assert_gives_our_logits(server, job, tmp_path, tokens)
    before, after = (torch.from_numpy(each[0, :-1]).double().log_softmax(-1) for each in both)
    divergence = float((before.exp() * (before - after)).sum(-1).mean())
    assert job["model_quality"]["kl_divergence"] == pytest.approx(divergence, rel=0.01)
    assert 600_000 < job["summary"]["output_bytes"] <= 650_000
    assert len(quantization(tmp_path / "packed")) > 3


@pytest.mark.parametrize("scheme", ["int3", "int4", "nvfp4"])
def test_a_result_of_mlx_lm_is_decoded_and_has_more_error(server, tmp_path, scheme):
    source, theirs = family_folder("qwen3"), tmp_path / "theirs"
    mode = {f"q_{key}": value for key, value in MODES[scheme].items()}
    mlx_models.mlx_lm.convert(str(source), str(theirs), quantize=True, **mode)
    plain = server.download(server.run(theirs, scheme="f32"), tmp_path / "plain")
    assert distance(logits(plain), logits(theirs)) < 1e-4
    ours = server.run(source, format="mlx", scheme=scheme, rules=[{"match": "*", "scheme": scheme}])
    expected = logits(source)
    errors = [
        distance(logits(each), expected)
        for each in (server.download(ours, tmp_path / "ours"), theirs)
    ]
    assert np.argmin(errors) == 0


@pytest.mark.parametrize(("divisor", "by_rule"), [(16, False), (256, False), (256, True)])
def test_weights_too_small_for_nvfp4_take_int4(server, tmp_path, divisor, by_rule):
    source = shutil.copytree(family_folder("qwen3_moe"), tmp_path / "source")
    tensors = load_file(source / "model.safetensors")
    small = [name for name in tensors if re.search(r"layers\.0\..*(v_proj|up_proj)", name)]
    tensors |= {name: tensors[name] / divisor for name in small}
    # Any scale holds zeros, so these do not make a tensor small.
    tensors["model.layers.1.self_attn.v_proj.weight"][:96] = 0
    save_file(tensors, source / "model.safetensors")
    options = (
        {"rules": [{"match": "*_proj.*", "scheme": "nvfp4"}]} if by_rule else {"scheme": "nvfp4"}
    )
    job = server.run(source, format="mlx", **options)
    [warning] = [each for each in job["warnings"] if each["code"] == "fallback"]
    modules = ["model.layers.0.mlp.switch_mlp.up_proj", "model.layers.0.self_attn.v_proj"]
    assert warning["tensors"] == [f"{module}.weight" for module in modules]
    found = assert_gives_our_logits(server, job, tmp_path)
    assert distance(mlx_models.vlm_logits(tmp_path / "packed"), found) < 1e-4
    assert all(quantization(tmp_path / "packed")[module] == MODES["int4"] for module in modules)
    decoded = load_file(tmp_path / "plain/model.safetensors")
    assert all(distance(decoded[name].numpy(), tensors[name].float()) < 0.1 for name in small)
    with pytest.raises(RuntimeError, match="too small"):
        server.run(source, format="mlx", strict=True, **options)


def test_a_family_that_mlx_lacks_is_refused(server):
    with pytest.raises(RuntimeError, match="mlx-lm has no qwen4_exp"):
        server.run(family_folder("qwen4_exp"), format="mlx")
