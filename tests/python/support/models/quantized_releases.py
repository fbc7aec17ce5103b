"""Tiny models in the layouts of quantized releases, each beside a copy in F32.

compressed-tensors makes and decodes all the codes. The other tools' layouts are renamings of its
own, which `inputs/real_exporters.py` holds against those tools.
"""

import functools
import json
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
from compressed_tensors.quantization.quant_scheme import preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import load_file, save_file

from support.models import families

LINEAR = r".*model.*\.layers\..*(_proj|_proj_with_mqa|in_proj_qkv|in_proj_z)\.weight"
EXPERTS = r".*\.experts\.\d+\..*\.weight"


def integers(bits, group, symmetric=True):
    strategy = {"strategy": "group", "group_size": group} if group else {"strategy": "channel"}
    return "pack-quantized", QuantizationArgs(num_bits=bits, symmetric=symmetric, **strategy)


def preset(name):
    return preset_name_to_scheme(name, ["Linear"]).weights


CODINGS = {
    "int4": integers(4, 32),
    "int4_wide": integers(4, 64),
    "int4_zero_points": integers(4, 32, symmetric=False),
    "int3": integers(3, 32),
    "int5": integers(5, 32),
    "int6_zero_points": integers(6, 32, symmetric=False),
    "int8": integers(8, None),
    "nvfp4": ("nvfp4-pack-quantized", preset("NVFP4A16")),
    "mxfp4": ("mxfp4-pack-quantized", preset("MXFP4A16")),
    "mxfp8": ("mxfp8-quantized", preset("MXFP8A16")),
    "fp8": ("float-quantized", preset("FP8")),
}


def compressor(coding):
    layout, arguments = CODINGS[coding]
    scheme = QuantizationScheme(targets=["Linear"], weights=arguments)
    return BaseCompressor.get_value_from_registry(layout), scheme


def compress(matrix, coding, peak):
    """The parts that compressed-tensors stores for a matrix. `peak` sets a global scale."""
    codec, scheme = compressor(coding)
    arguments = scheme.weights
    groups = matrix.unflatten(1, (-1, arguments.group_size or matrix.shape[1]))
    if arguments.strategy == "tensor":
        groups = matrix.reshape(1, -1)
    parts = {"weight": matrix}
    if coding == "nvfp4":
        parts["weight_global_scale"] = generate_gparam(-peak.float(), peak.float())
    parts["weight_scale"], parts["weight_zero_point"] = calculate_qparams(
        groups.amin(-1), groups.amax(-1), arguments, parts.get("weight_global_scale")
    )
    return codec.compress(parts, scheme)


def decompress(parts, coding):
    """Decodes in F32, where compressed-tensors would otherwise round the products to BF16."""
    codec, scheme = compressor(coding)
    scale = parts["weight_scale"]
    if coding == "nvfp4":
        rows, pairs = parts["weight_packed"].shape
        codes = unpack_fp4_from_uint8(parts["weight_packed"], rows, 2 * pairs).float()
        return codes * (scale.float() / parts["weight_global_scale"]).repeat_interleave(16, 1)
    widened = {"weight_scale": scale.float()} if scale.is_floating_point() else {}
    return codec.decompress(parts | widened, scheme)["weight"].float()


def as_compressed_tensors(parts):
    return parts


def as_kimi(parts):
    return parts | {key: it.int() for key, it in parts.items() if key == "weight_shape"}


def as_quark(parts):
    return {key.removesuffix("_packed"): part for key, part in parts.items()}


def as_modelopt(parts):
    parts = as_quark(parts) | {"input_scale": torch.tensor(0.01)}
    if "weight_global_scale" in parts:
        parts["weight_scale_2"] = 1 / parts.pop("weight_global_scale")[0]
    elif parts["weight_scale"].numel() == 1:
        parts["weight_scale"] = parts["weight_scale"].float()[0]
    return parts


def as_deepseek(parts):
    codes = parts["weight_packed"].view(torch.int8)
    return {"weight": codes, "scale": parts["weight_scale"].view(torch.float8_e8m0fnu)}


def as_minimax(parts):
    return {"weight": parts["weight"], "weight_scale_inv": parts["weight_scale"]}


def compressed_settings(coding):
    layout, arguments = CODINGS[coding]
    group = {"targets": ["Linear"], "weights": arguments.model_dump(mode="json")}
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": {"0": group}}


@dataclass(frozen=True)
class Style:
    """The first pattern that matches a tensor's name gives its coding."""

    codings: dict
    rename: object = as_compressed_tensors
    settings: dict | None = None
    # The settings are in "config", in "text_config" or in ModelOpt's "file".
    place: str = "config"
    # Whether the matrices that a server fuses have one global scale.
    shares_globals: bool = True


QUARK = {"quant_method": "quark", "global_quant_config": {"weight": {"dtype": "fp4"}}}
STYLES = {coding: Style({LINEAR: coding}) for coding in CODINGS} | {
    "kimi_k25": Style({EXPERTS: "int4"}, as_kimi),
    "nested": Style({LINEAR: "int4"}, as_kimi, place="text_config"),
    "kimi_k3": Style({EXPERTS: "mxfp4"}),
    "modelopt": Style({LINEAR: "nvfp4"}, as_modelopt, {"quant_algo": "NVFP4"}, "file"),
    "modelopt_unshared": Style(
        {LINEAR: "nvfp4"}, as_modelopt, {"quant_algo": "NVFP4"}, "file", shares_globals=False
    ),
    "modelopt_mixed": Style(
        {EXPERTS: "nvfp4", r".*\.o_proj\.weight": "mxfp8", LINEAR: "fp8"},
        as_modelopt,
        {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION"},
    ),
    "deepseek_v4": Style({EXPERTS: "mxfp4"}, as_deepseek, {"quant_method": "fp8"}),
    "quark": Style({LINEAR: "mxfp4"}, as_quark, QUARK),
    "minimax_m3": Style(
        {LINEAR: "mxfp8"}, as_minimax, {"quant_method": "mxfp8", "weight_block_size": [1, 32]}
    ),
}


@dataclass(frozen=True)
class Release:
    folder: Path
    # This folder has the same model in F32.
    floats: Path
    # These are the names of the quantized matrices.
    quantized: list


def describe(folder, style):
    config = json.loads((folder / "config.json").read_text())
    settings = style.settings or compressed_settings(next(iter(style.codings.values())))
    if style.place == "file":
        described = {"producer": {"name": "modelopt"}, "quantization": settings}
        (folder / "hf_quant_config.json").write_text(json.dumps(described))
    else:
        config.get(style.place, config)["quantization_config"] = settings
    (folder / "config.json").write_text(json.dumps(config))


def write(source, folder, style):
    original = load_file(source / "model.safetensors")
    peak = max(it.abs().max() for name, it in original.items() if re.fullmatch(LINEAR, name))
    stored, floats, quantized = {}, {}, []
    for name, tensor in original.items():
        matching = (it for pattern, it in style.codings.items() if re.fullmatch(pattern, name))
        if (coding := next(matching, None)) is None:
            stored[name] = floats[name] = tensor
            continue
        parts = compress(tensor, coding, peak if style.shares_globals else tensor.abs().max())
        floats[name] = decompress(parts, coding)
        quantized.append(name)
        module = name.removesuffix("weight")
        stored |= {module + key: it.contiguous() for key, it in style.rename(parts).items()}
    result = Release(folder / "release", folder / "floats", quantized)
    for place, tensors in [(result.folder, stored), (result.floats, floats)]:
        shutil.copytree(source, place, ignore=shutil.ignore_patterns("logits", "*.safetensors"))
        save_file(tensors, place / "model.safetensors", {"format": "pt"})
    describe(result.folder, style)
    return result


def inkling_stack(name, stack):
    """Returns the stored tensors, with a global scale for each expert, and their values."""
    experts = [compress(matrix, "nvfp4", matrix.abs().max()) for matrix in stack]
    parts = {key: torch.stack([expert[key] for expert in experts]) for key in experts[0]}
    stored = {
        name: parts["weight_packed"],
        f"{name}_scale": parts["weight_scale"],
        f"{name}_amax": 2688 / parts["weight_global_scale"][:, 0],
        f"{name}_outer_scale_denominator": torch.tensor([2688.0]),
    }
    return stored, torch.stack([decompress(expert, "nvfp4") for expert in experts])


def inkling_release(folder):
    source = families.family_folder("inkling2")
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("logits"))
    tensors = load_file(folder / "model.safetensors")
    stacks = [name for name in tensors if name.endswith(("w13_weight", "w2_weight"))]
    for name in stacks:
        tensors |= inkling_stack(name, tensors[name])[0]
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    group = {"tensors": stacks, "weight_transform": "nvfp4_nearest", "weight_block_shape": [1, 16]}
    group["weight_scale_format"] = "amax_denominator"
    (folder / "hf_quant_config.json").write_text(
        json.dumps({"model": {"parameter_groups": [group]}})
    )
    return folder


@functools.cache
def release(family, style):
    """Writes the release once. Copy it before changing it."""
    folder = Path(families.SCRATCH.name, f"{family}.{style}")
    return write(families.family_folder(family), folder, STYLES[style])
