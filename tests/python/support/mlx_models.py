"""What mlx-lm and mlx-vlm compute from a folder, and the tiny models that they can run."""

import json
import shutil
from pathlib import Path
from unittest import mock

import mlx.core as mx
import numpy as np
import pytest
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from support.harness import codes
from support.models import families
from support.models.families import TOKENS, family_folder
from support.models.family_table import FAMILIES, changed, longrope
from support.tested import TABLE, is_listed, language_types

# Importing it lowers the process's limit on open files for good, and other tests need more.
with mock.patch("resource.setrlimit"):
    import mlx_lm

import mlx_vlm
from mlx_vlm.models.cache import make_prompt_cache

# MLX's Mixtral has no `head_dim`, and it rounds the ends of YaRN's ramp. The others would end their
# context within the text.
AS_IN_MLX = {
    "mixtral": {"head_dim": 32},
    "mistral": {"sliding_window": None},
    "phi3": longrope(4096) | {"max_position_embeddings": 131_072},
    "gpt_oss": {"rope_scaling": FAMILIES["gpt_oss"].settings["rope_scaling"] | {"truncate": True}},
}
# mlx-lm wants an indexer in every layer, and normalizes Mamba's groups together.
REFUSED = {"glm_moe_dsa-shared": "indexer_types", "mamba2-groups": "n_groups"}
MODELS = [
    name for name in FAMILIES if is_listed("mlx", name) and name not in ["phi3-short", *REFUSED]
]


def tiny_model(name, scratch):
    model_type = name.partition("-")[0]
    if model_type not in AS_IN_MLX:
        return family_folder(name)
    return families.write(name, scratch / name, changed(FAMILIES[name], **AS_IN_MLX[model_type]))


def in_f32(name, folder):
    """A copy in which no sum of weights is rounded, which could send a token to another expert."""
    shutil.copytree(tiny_model(name, folder.parent), folder)
    tensors = load_file(folder / "model.safetensors")
    save_file({key: it.float() for key, it in tensors.items()}, folder / "model.safetensors")
    return folder


def logits(folder, tokens=TOKENS):
    """Runs in float32, where only the weights and the settings can make a difference."""
    model, _ = mlx_lm.utils.load_model(Path(folder))
    model.set_dtype(mx.float32)
    return np.array(model(mx.array(np.asarray(tokens))))


def vlm_logits(folder, tokens=TOKENS):
    """Calls mlx-vlm as LM Studio does, first on a prompt and then on one more token."""
    model = mlx_vlm.utils.load_model(Path(folder))
    model.set_dtype(mx.float32)
    ids = mx.array(np.asarray(tokens))
    prompt, last = ids[:, :-1], ids[:, -1:]
    inputs = model.get_input_embeddings(prompt, None).to_dict()
    inputs = {key: value for key, value in inputs.items() if value is not None}
    cache = make_prompt_cache(model.language_model)
    first = model.language_model(prompt, cache=cache, **inputs).logits
    return np.array(mx.concatenate([first, model.language_model(last, cache=cache).logits], axis=1))


def assert_mlx_vlm_raises(job, folder):
    assert "needs_mlx_lm" in codes(job["warnings"])
    with pytest.raises(AttributeError, match="'str' object has no attribute 'get'"):
        mlx_vlm.utils.load_model(folder)


def context(folder):
    config = json.loads((folder / "config.json").read_text())
    return config.get("text_config", config).get("max_position_embeddings")


def distance(found, expected):
    return float(np.linalg.norm(found - np.asarray(expected)) / np.linalg.norm(expected))


def quantization(folder):
    return json.loads((folder / "config.json").read_text()).get("quantization")


def assert_gives_our_logits(server, job, scratch, tokens=TOKENS):
    """mlx-lm's kernels on the codes, against its plain layers on what quantd decodes them to."""
    packed = server.download(job, scratch / "packed")
    # gpt-oss is the one family whose floats mlx-lm does not load in transformers' layout.
    is_gpt_oss = json.loads((packed / "config.json").read_text())["model_type"] == "gpt_oss"
    floats = {"scheme": "f32", "format": "mlx" if is_gpt_oss else "safetensors"}
    plain = server.download(server.run(job["output_checkpoint_id"], **floats), scratch / "plain")
    assert quantization(packed)
    assert not quantization(plain)
    found = logits(packed, tokens)
    assert distance(found, logits(plain, tokens)) < 1e-4
    return found


def assert_converts(server, name, scratch):
    source = tiny_model(name, scratch)
    expected = families.logits(families.load(source))
    floats = server.download(server.run(source, format="mlx", scheme="f32"), scratch / "floats")
    # transformers decodes a quantized release to BF16.
    is_release = "quantization_config" in FAMILIES[name].settings
    tolerance = 0.02 if is_release else 2e-4
    assert distance(logits(floats), expected) < tolerance
    job = server.run(source, runtime="mlx", scheme="int8")
    found = assert_gives_our_logits(server, job, scratch)
    assert distance(found, expected) < 0.2
    # This is what users call. It has transformers read the configuration too, for the tokenizer.
    tokenizers = [
        mlx_lm.load(str(scratch / "packed"), lazy=True)[1],
        AutoTokenizer.from_pretrained(source),
    ]
    if language_types(name).isdisjoint(TABLE["mlx_vlm"]["model_types"]):
        assert_mlx_vlm_raises(job, scratch / "packed")
    else:
        assert distance(vlm_logits(floats), expected) < tolerance
        assert distance(vlm_logits(scratch / "packed"), found) < 1e-4
        processor = mlx_vlm.load(str(scratch / "packed"), lazy=True)[1]
        tokenizers.append(getattr(processor, "tokenizer", processor))
    assert len({tuple(each.encode("Two cats, 3 dogs.")) for each in tokenizers}) == 1
