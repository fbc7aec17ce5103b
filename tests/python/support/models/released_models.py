"""Folders that have a released model's configuration and the headers of its weights.

Usage: PYTHONPATH=tests/python python -m support.models.released_models FOLDER [NAME ...]

The weights are holes in sparse files, which read as zeros: enough for a plan, and for no job.
"""

import copy
import functools
import json
import shutil
import struct
import sys
from pathlib import Path

import torch

from support.harness import ROOT
from support.models import families
from support.models.family_table import FAMILIES, Family
from support.models.tiny_tokenizer import write_tokenizer

CONFIGURATIONS = ROOT / "tests/fixtures/released"
RELEASED = sorted(path.stem for path in CONFIGURATIONS.glob("*.json"))
# These settings have one entry for each layer.
LAYER_LISTS = ["layer_types", "layers_block_type", "hybrid_override_pattern", "layer_rope_theta"]
LAYER_LISTS += ["mlp_layer_types", "indexer_types", "moe_layer_freq"]
SHARD_BYTES = 20 * 10**9
DTYPES = {
    torch.bfloat16: "BF16",
    torch.float32: "F32",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.int64: "I64",
    torch.uint8: "U8",
}


def release(settings):
    model_type = settings["model_type"]
    text = settings.get("text_config", settings)
    drafts = text.get("num_nextn_predict_layers") or text.get("mtp_num_hidden_layers")
    return Family(
        settings,
        experts=FAMILIES[model_type].experts,
        draft=bool(drafts) or model_type == "qwen3_next",
        unused_kv=bool(text.get("num_kv_shared_layers")),
    )


def shard_headers(tensors):
    """Each shard's header, and the number of bytes after it."""
    header = {}
    size = 0
    for name, tensor in sorted(tensors.items()):
        if header and size + tensor.nbytes > SHARD_BYTES:
            yield header, size
            header = {}
            size = 0
        header[name] = {
            "dtype": DTYPES[tensor.dtype],
            "shape": list(tensor.shape),
            "data_offsets": [size, size + tensor.nbytes],
        }
        size += tensor.nbytes
    yield header, size


def write_sparse(path, header, size):
    text = json.dumps({"__metadata__": {"format": "pt"}} | header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        file.truncate(file.tell() + size)


def write_shards(folder, tensors):
    shards = list(shard_headers(tensors))
    if len(shards) == 1:
        write_sparse(folder / "model.safetensors", *shards[0])
        return
    index = {"metadata": {"total_size": sum(size for _, size in shards)}, "weight_map": {}}
    for number, (header, size) in enumerate(shards, 1):
        name = f"model-{number:05}-of-{len(shards):05}.safetensors"
        write_sparse(folder / name, header, size)
        index["weight_map"] |= dict.fromkeys(header, name)
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def settings_of(name):
    return json.loads((CONFIGURATIONS / f"{name}.json").read_text())


def first_layers(settings):
    """Returns the settings of the shortest start of the model that has each kind of its layers."""
    settings = copy.deepcopy(settings)
    text = settings.get("text_config", settings)
    lists = [key for key in LAYER_LISTS if isinstance(text.get(key), list | str)]
    firsts = [text[key].index(kind) for key in lists for kind in set(text[key])]
    firsts += [text.get("first_k_dense_replace", 0), text.get("num_dense_layers", 0)]
    firsts += [text.get("full_attention_interval", 1) - 1, *text.get("ple_layer_ids", [])]
    if text.get("num_kv_shared_layers"):
        text["num_kv_shared_layers"] = 1
        firsts.append(max(firsts) + 1)
    depth = max(firsts) + 1
    text |= {key: text[key][:depth] for key in lists} | {"num_hidden_layers": depth}
    if sparse := text.get("sparse_attention_config"):
        sparse |= {key: value[:depth] for key, value in sparse.items() if isinstance(value, list)}
    return settings


def write_headers(settings, folder):
    """Returns the size of the vocabulary."""
    with torch.device("meta"):
        model = families.build(settings["model_type"], settings, torch.bfloat16)
        tensors = families.release_tensors(model, release(settings))
    write_shards(folder, tensors)
    language = model.config.get_text_config()
    return getattr(language, "unpadded_vocab_size", language.vocab_size)


def write(name, folder):
    folder.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(CONFIGURATIONS / f"{name}.json", folder / "config.json")
    settings = settings_of(name)
    write_tokenizer(folder, write_headers(settings, folder), settings["model_type"])
    return folder


def write_shallow(settings, folder, has_tokenizer=False):
    """Writes a release's first layers at their full widths."""
    folder.mkdir(parents=True)
    settings = first_layers(settings)
    (folder / "config.json").write_text(json.dumps(settings))
    vocabulary = write_headers(settings, folder)
    if has_tokenizer:
        write_tokenizer(folder, vocabulary, settings["model_type"])
    return folder


@functools.cache
def released_folder(name):
    """The release's folder, written once for each process. A copy may fill its holes."""
    return write(name, Path(families.SCRATCH.name, f"{name}-released"))


if __name__ == "__main__":
    for chosen in sys.argv[2:] or RELEASED:
        write(chosen, Path(sys.argv[1], chosen))
