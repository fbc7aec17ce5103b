"""Tiny random models of each family, with transformers' logits for them.

Usage: PYTHONPATH=tests/python python -m support.models.families FOLDER [NAME ...]

Each FOLDER/NAME holds a model, and a safetensors file `logits` with `tokens` and their `logits`.
"""

import copy
import functools
import json
import os
import sys
import tempfile
from pathlib import Path

import torch
from compressed_tensors.quantization import disable_quantization
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from support.models import disk_layouts
from support.models.family_table import DENSE, FAMILIES, VOCABULARY, without
from support.models.tiny_tokenizer import write_tokenizer

TOKENS = torch.randint(VOCABULARY, (2, 40), generator=torch.Generator().manual_seed(0))
# Hashed n-grams start afresh after the end of a text.
TOKENS[1, 25] = 2
# The norm of the difference of the logits, over the norm of the logits. Both sides round the
# decoded weights to BF16, but not always the same way.
TOLERANCE = 0.02
SHAPE = [
    "hidden_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
]
# vLLM builds this model only if its folder has the image processor's settings.
KIMI_PROCESSOR = dict(
    patch_size=14,
    merge_kernel_size=2,
    temporal_merge_kernel_size=4,
    in_patch_limit=64,
    in_patch_limit_each_frame=64,
    in_patch_limit_video=None,
    patch_limit_on_one_side=8,
    fixed_output_tokens=None,
    image_mean=[0.5] * 3,
    image_std=[0.5] * 3,
)
SCRATCH = tempfile.TemporaryDirectory(prefix="quantd-families-")


def model_class(config):
    return AutoModelForImageTextToText if "vision_config" in config else AutoModelForCausalLM


def build(model_type, settings, dtype=torch.float32):
    """The model as transformers initializes it."""
    settings = copy.deepcopy(without(settings, "quantization_config", "model_type"))
    config = AutoConfig.for_model(model_type, **settings)
    model = model_class(config).from_config(config, dtype=dtype)
    config.architectures = [type(model).__name__]
    return model


def default_model(model_type, dtype=torch.bfloat16, **settings):
    """A model with the table's layers and heads, and otherwise transformers' defaults.

    It is for tests of files and options, in which the quirks of a family would get in the way.
    """
    sizes = {key: DENSE[key] for key in SHAPE}
    sizes |= {"vocab_size": 320, "intermediate_size": 256, "initializer_range": 0.04}
    if model_type == "qwen3_moe":
        # With every expert chosen, a small error cannot send a token to another one.
        sizes |= {"num_experts": 3, "num_experts_per_tok": 3, "moe_intermediate_size": 128}
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **sizes | settings))
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if "k_proj" in name or "v_proj" in name:
                weight *= 0.3 if "k_proj" in name else 2
    return model.to(dtype)


def drawn(model_type, name, initial):
    """Values under which leaving the tensor out, or misreading it, changes the logits."""
    noise = torch.randn_like(initial)
    if name.endswith(("A_log", "dt_bias")):
        # At the initial rates of decay, a delta net forgets its state within one token.
        return 0.7 * noise - 1
    if name.endswith("sinks"):
        return 1.5 + noise
    if name.endswith("q_norm.weight") and model_type.startswith(("gemma4", "muse_glimmer")):
        # These do not divide scores by the root of the head size, and would attend to one token.
        return 0.2 + 0.04 * noise
    if name.endswith("_input.query"):
        # These weigh the blocks of attention residuals, which would otherwise count alike.
        return noise
    if name.endswith(("static_weight", "position_bias.proj")):
        return 0.4 * noise
    if initial.ndim < 2 or name.endswith(("bias", "norm.scale")):
        return initial + 0.2 * noise.clamp(-2.5, 2.5)
    if "conv" in name and initial.ndim == 3:
        return 0.4 * noise
    if "embed" in name and "proj" not in name:
        # Uneven channels give calibration something to find.
        return 0.05 * noise * (0.7 * torch.randn(initial.shape[-1])).exp().clamp(max=4)
    if model_type == "gpt_oss" and ".experts." in name:
        # Large enough to reach the activation's limit.
        return (0.3 if "gate_up" in name else 0.005) * noise
    if model_type == "minimax_m3_vl" and "language_model" in name and ".mlp." in name:
        # The products are large enough to reach the activation's limit, and are scaled back.
        noise *= 5 if "gate_up" in name else 0.05 if "down" in name else 1
    return 0.8 * noise / initial.shape[-1] ** 0.5


def disturb(model):
    for name, tensor in model.state_dict().items():
        tied = name == "lm_head.weight" and disk_layouts.is_tied(model)
        if tensor.is_floating_point() and not tied:
            tensor.copy_(drawn(model.config.model_type, name, tensor))


def release_tensors(model, family):
    tensors = disk_layouts.stored_tensors(model, family.experts)
    text = model.config.get_text_config()
    if family.draft:
        tensors |= disk_layouts.draft_tensors(text, tensors)
    if family.unused_kv:
        tensors |= disk_layouts.unused_kv_tensors(text, tensors)
    if quantization := family.settings.get("quantization_config"):
        tensors = disk_layouts.quantized_tensors(tensors, quantization)
    return tensors


def config_json(config, family):
    for part in (config, *(getattr(config, key) for key in config.sub_configs)):
        if part is not None:
            part.dtype = torch.bfloat16
    saved = json.loads(config.to_json_string())
    if family.verbatim:
        saved = {key: saved[key] for key in ("architectures", "model_type", "dtype")}
        return json.dumps(saved | family.settings, indent=2)
    if quantization := family.settings.get("quantization_config"):
        saved["quantization_config"] = quantization
    return json.dumps(saved, indent=2)


def save(model, family, folder):
    folder.mkdir(parents=True, exist_ok=True)
    tensors = release_tensors(model, family)
    tensors = {name: tensor.contiguous().clone() for name, tensor in tensors.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(config_json(model.config, family))
    write_tokenizer(folder, VOCABULARY, model.config.model_type)
    if model.config.model_type == "kimi_k25":
        processor = json.dumps({"media_proc_cfg": KIMI_PROCESSOR})
        (folder / "preprocessor_config.json").write_text(processor)
    expected = {"tokens": TOKENS.int(), "logits": logits(load(folder))}
    save_file(expected, folder / "logits")
    return folder


def write(name, folder, family=None):
    model_type, family = name.partition("-")[0], family or FAMILIES[name]
    torch.manual_seed(0)
    model = build(model_type, family.settings)
    # Seeded again, so that the values do not depend on how much transformers draws.
    torch.manual_seed(1)
    disturb(model)
    return save(model, family, folder)


def ignore_draft_keys(found, config):
    """transformers knows a numbered draft layer only by its number in the releases."""
    draft = f"model.layers.{config.get_text_config().num_hidden_layers}."
    # A base model's names lack the first part.
    found["unexpected_keys"] = [it for it in found["unexpected_keys"] if draft not in f"model.{it}"]


def load(folder):
    """The model in float32 with eager attention. Every weight that it has comes from the folder."""
    model, found = model_class(AutoConfig.from_pretrained(folder)).from_pretrained(
        folder,
        dtype=torch.float32,
        attn_implementation="eager",
        experts_implementation="eager",
        output_loading_info=True,
    )
    ignore_draft_keys(found, model.config)
    assert not any(found.values()), found
    return model.float().eval()


def logits(model, tokens=TOKENS):
    with torch.no_grad():
        return model(input_ids=torch.as_tensor(tokens).long(), use_cache=False).logits.contiguous()


def loaded_logits(folder):
    """Runs in float32 and with plain activations, where only the weights can make a difference."""
    config = AutoConfig.from_pretrained(folder)
    model, found = model_class(config).from_pretrained(
        folder,
        attn_implementation="eager",
        experts_implementation="eager",
        output_loading_info=True,
    )
    ignore_draft_keys(found, config)
    # The first pass, which is as a user would run it, also decodes the weights.
    assert logits(model, [[5, 6]]).isfinite().all()
    model.apply(disable_quantization)
    return logits(torch.nn.Module.float(model)), found


def assert_gives_our_logits(packed, plain):
    found, loading = loaded_logits(packed)
    assert not any(loading.values()), loading
    expected = logits(load(plain))
    distance = float((found - expected).norm() / expected.norm())
    print(f"logits differ by {distance:.5f}")
    assert distance <= TOLERANCE


@functools.cache
def family_folder(name):
    """Finds the model in QUANTD_TEST_FAMILIES, or writes it once. Copy it before changing it."""
    if written := os.environ.get("QUANTD_TEST_FAMILIES"):
        return Path(written, name)
    return write(name, Path(SCRATCH.name, name))


@functools.cache
def family_model(name):
    return load(family_folder(name))


if __name__ == "__main__":
    for chosen in sys.argv[2:] or FAMILIES:
        write(chosen, Path(sys.argv[1], chosen))
