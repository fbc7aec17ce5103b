"""Reads the files of a result whose format is `safetensors`."""

import json
from pathlib import Path

from safetensors import safe_open
from torch import Tensor

from quantd.packed import Packed
from quantd.paths import Location

INDEX = "model.safetensors.index.json"


def weight_files(result: Path) -> list[Path]:
    if not result.is_dir():
        return [result]
    config = result / "config.json"
    if config.exists() and "quantization_config" in json.loads(config.read_bytes()):
        raise ValueError(f"{result} is in another format; run the job with runtime=pytorch")
    if not (result / INDEX).exists():
        return [result / "model.safetensors"]
    shards = json.loads((result / INDEX).read_bytes())["weight_map"].values()
    return [result / name for name in sorted(set(shards))]


def read_file(path: Path) -> dict[str, Tensor | Packed]:
    with safe_open(path, framework="pt") as file:
        metadata = file.metadata() or {}
        arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    if (version := metadata.get("quantd.version", "1")) != "1":
        raise ValueError(f"{path} has layout version {version}, and this package reads version 1")
    tensors: dict[str, Tensor | Packed] = {}
    for kind in json.loads(metadata.get("quantd.layouts", "[]")):
        parts = ["codes", "scales"]
        parts += ["zero_points"] if kind["layout"]["zero_point"] else []
        parts += ["global_scale"] if kind["layout"]["global"] != "none" else []
        for name in kind["tensors"]:
            tensors[name] = Packed(kind, {part: arrays.pop(f"{name}:{part}") for part in parts})
    ties = json.loads(metadata.get("quantd.ties", "{}"))
    return arrays | tensors | {name: tensors[first] for name, first in ties.items()}


def read(result: Location) -> dict[str, Tensor | Packed]:
    files = map(read_file, weight_files(Path(result)))
    return {name: tensor for tensors in files for name, tensor in tensors.items()}


def state_dict(result: Location) -> dict[str, Tensor]:
    """Reads every tensor of a result's folder or file, and decodes quantized ones to float32."""
    tensors = read(result).items()
    return {name: each.decode() if isinstance(each, Packed) else each for name, each in tensors}
