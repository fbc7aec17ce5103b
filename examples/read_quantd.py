"""Reads a quantd result into plain PyTorch tensors. docs/formats.md describes the layout.

Usage: python read_quantd.py model.safetensors
"""

import json
import sys
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

E2M1_MAGNITUDES = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0]


def code_values(value: str) -> torch.Tensor:
    """The number that each code of a value type stands for."""
    if value == "e2m1":
        return torch.tensor(E2M1_MAGNITUDES + [-magnitude for magnitude in E2M1_MAGNITUDES])
    if value in ("e4m3", "e5m2"):
        float8 = torch.float8_e4m3fn if value == "e4m3" else torch.float8_e5m2
        return torch.arange(256, dtype=torch.uint8).view(float8).float()
    half = 2 ** (int(value[1]) - 1)
    return torch.arange(-half, half).roll(half).float()


def decode(name: str, layout: dict[str, Any], arrays: dict[str, torch.Tensor]) -> torch.Tensor:
    """Takes one tensor's arrays out of `arrays`, and returns its F32 values."""
    shape, bits = layout["shape"], layout["packing"]["bits"]
    packed_axis = -1 - layout["packing"]["axis"]

    def for_each_weight(per_block: torch.Tensor) -> torch.Tensor:
        values = per_block.transpose(packed_axis, -1)
        for axis, extent in enumerate(layout["block"]):
            values = values.index_select(axis, torch.arange(shape[axis]) // extent)
        return values

    table = code_values(layout["value"])
    packed = arrays.pop(f"{name}:codes").view(torch.uint8)
    fields = (packed.unsqueeze(-1) >> torch.arange(0, 8, bits, dtype=torch.uint8)).flatten(-2)
    codes = fields[..., : shape[packed_axis]].transpose(packed_axis, -1).int() % len(table)
    values = table[codes]
    if layout["zero_point"]:
        values -= for_each_weight(arrays.pop(f"{name}:zero_points"))

    steps = arrays.pop(f"{name}:scales").float()
    if layout["scale"] == "ue8m0":
        steps = torch.exp2(steps.double() - 127).float()
    if layout["global"] == "multiply":
        steps = steps * arrays.pop(f"{name}:global_scale")
    return values * for_each_weight(steps)


def load(path: str | Path) -> dict[str, torch.Tensor]:
    """Every tensor of one file under its original name. Quantized ones come back as F32."""
    with safe_open(path, framework="pt") as file:
        metadata = file.metadata() or {}
        tensors = {name: file.get_tensor(name) for name in file.offset_keys()}
    if metadata.get("quantd.version", "1") != "1":
        raise ValueError(f"{path} has layout version {metadata['quantd.version']}, not 1")
    for group in json.loads(metadata.get("quantd.layouts", "[]")):
        for name in group["tensors"]:
            tensors[name] = decode(name, group["layout"], tensors).reshape(group["shape"])
    ties = json.loads(metadata.get("quantd.ties", "{}"))
    return tensors | {name: tensors[first] for name, first in ties.items()}


if __name__ == "__main__":
    for tensor_name, tensor in sorted(load(sys.argv[1]).items()):
        print(tensor_name, tuple(tensor.shape), tensor.dtype)
