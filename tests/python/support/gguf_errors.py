"""The squared error of quantd's GGUF types and of llama.cpp's, on real weights."""

import re
from pathlib import Path

import gguf
import numpy as np
from safetensors.torch import load_file

from support import ggml
from support.harness import BINARY, PLAIN, SMOLLM2, model_folder, run


def real_weights() -> ggml.Floats:
    """The matrices of three layers, in rows of whole blocks."""
    tensors = load_file(model_folder(SMOLLM2) / "model.safetensors")
    chosen = [t for name, t in tensors.items() if re.search(r"\.(0|14|29)\..*proj", name)]
    return np.concatenate([tensor.float().numpy().reshape(-1, 256) for tensor in chosen])


def squared_errors(weights: ggml.Floats, name: str, scratch: Path) -> tuple[float, float]:
    """quantd's and llama.cpp's, each over the weights' sum of squares."""
    source, result = ggml.write_floats(scratch / "in.gguf", {"w.weight": weights}), scratch / name
    run(BINARY, "quantize", source, "-o", result, "--scheme", name, *PLAIN, "--rule", f"*={name}")

    def error(blocks: ggml.Bytes) -> float:
        decoded = gguf.dequantize(blocks, ggml.type_named(name))
        return float(np.square(decoded - weights, dtype="f8").sum() / np.square(weights).sum())

    return error(ggml.read(result / "model.gguf")["w.weight"].data), error(
        ggml.quantize(weights, name)
    )
