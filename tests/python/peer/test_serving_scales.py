"""The scales of activations against llm-compressor, and the KL against its simulation."""

import math
import shutil

import pytest
import torch
from compressed_tensors.quantization import QuantizationArgs, preset_name_to_scheme
from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import QuantizationModifier
from safetensors.torch import load_file
from tokenizers import Tokenizer
from transformers import (
    AttentionInterface,
    AutoModelForCausalLM,
    CompressedTensorsConfig,
    PreTrainedTokenizerFast,
)

from support.decoded import load
from support.harness import ROOT

MODELS = ROOT / "tests/fixtures/models"
LICENCE = " ".join((ROOT / "LICENSE").read_text().split())
CALIBRATION, EVALUATION, LENGTH = LICENCE[:1200], LICENCE[3000:7096], 64
CASES = {
    "FP8": {"scheme": "fp8", "activations": "static"},
    "NVFP4": {"scheme": "nvfp4", "activations": "dynamic"},
    "W8A16": {"scheme": "int8", "kv_cache": "fp8"},
}


def rows(text):
    """The 16 sequences that quantd takes from the start of a text."""
    tokens = Tokenizer.from_file(str(MODELS / "tokenizer.json")).encode(text).ids
    return torch.tensor(tokens[: 16 * LENGTH]).view(-1, LENGTH)


@pytest.fixture(
    params=[(family, preset) for family in ("llama", "qwen3") for preset in CASES], ids="-".join
)
def made(request, server, tmp_path):
    """The preset, the original's folder, the result's, and its job."""
    family, preset = request.param
    original = shutil.copytree(MODELS / family, tmp_path / "model")
    shutil.copy(MODELS / "tokenizer.json", original)
    texts = {
        "calibration": CALIBRATION,
        "evaluation_text": EVALUATION,
        "sequence_length": LENGTH,
        "calibration_tokens": 16 * LENGTH,
    }
    job = server.run(original, format="compressed-tensors", **texts, **CASES[preset])
    return preset, original, server.download(job, tmp_path / "result"), job


def test_the_scales_are_llm_compressors(made):
    preset, original, result, _ = made
    scheme, cache = preset_name_to_scheme(preset, ["Linear"]), None
    if scheme.input_activations:
        scheme.input_activations.observer = "static_minmax"
    else:
        cache = QuantizationArgs(
            num_bits=8, type="float", strategy="tensor", observer="static_minmax"
        )
    scheme.weights.group_size = scheme.weights.group_size and 16
    model, tokens = load(original), rows(CALIBRATION)
    oneshot(
        model=model,
        processor=PreTrainedTokenizerFast(tokenizer_file=str(original / "tokenizer.json")),
        dataset=Dataset.from_dict({"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}),
        recipe=QuantizationModifier(
            config_groups={"all": scheme}, ignore=["lm_head"], kv_cache_scheme=cache
        ),
        num_calibration_samples=len(tokens),
    )
    endings = (".input_scale", ".input_global_scale", ".k_scale", ".v_scale")
    ours, theirs = (
        {name: float(value) for name, value in tensors.items() if name.endswith(endings)}
        for tensors in (load_file(result / "model.safetensors"), model.state_dict())
    )
    assert len(ours) >= 4
    # NVFP4's scales leave room above the peak, which is a power of two.
    for name in (name for name in ours if name.endswith(".input_global_scale")):
        headroom = 2 ** round(math.log2(theirs[name] / ours[name]))
        assert 2 <= headroom <= 16384, name
        ours[name] *= headroom
    print("worst:", max(abs(ours[name] / theirs[name] - 1) for name in theirs))
    assert ours == pytest.approx(theirs, rel=0.01)


def in_fp8(values):
    return values.to(torch.float8_e4m3fn).to(values.dtype)


def attend_in_fp8(module, queries, keys, values, _mask, scaling, **_):
    """Beside an FP8 cache, vLLM rounds queries and softmax weights. compressed-tensors does not."""
    keys, values = (it.repeat_interleave(module.num_key_value_groups, 1) for it in (keys, values))
    scores = in_fp8(queries) @ keys.mT * scaling
    weights = (scores + torch.full_like(scores, -torch.inf).triu(1)).softmax(-1)
    step = weights.amax(-1, keepdim=True) / 256
    return (in_fp8(weights / step) * step @ values).transpose(1, 2).contiguous(), None


@torch.inference_mode()
def test_the_reported_divergence_is_that_of_compressed_tensors_simulation(made):
    preset, original, result, job = made
    tokens = rows(EVALUATION)
    assert job["model_quality"]["tokens"] == len(tokens) * (LENGTH - 1)
    # In BF16, the simulation would round the scales and the weights once more.
    decoding = {
        "dtype": torch.float32,
        "quantization_config": CompressedTensorsConfig(dequantize=True),
    }
    models = [load(original), AutoModelForCausalLM.from_pretrained(result, **decoding).float()]
    if preset == "W8A16":
        AttentionInterface.register("fp8", attend_in_fp8)
        models[1].set_attn_implementation("fp8")
    before, after = (model(tokens).logits[:, :-1].log_softmax(-1) for model in models)
    simulated = float((before.exp() * (before - after)).sum(-1).mean())
    print(f"{job['model_quality']['kl_divergence']:.6f} against {simulated:.6f}")
    assert job["model_quality"]["kl_divergence"] == pytest.approx(simulated, rel=0.1)
