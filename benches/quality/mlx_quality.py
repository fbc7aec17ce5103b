"""The KL divergence of SmolLM2 in MLX's 4 bits, beside that of `mlx_lm.convert` at the same size.

Usage: python -m benches.quality.mlx_quality WIKITEXT_FOLDER [cpu|cuda [EFFORT...]]

MLX decodes each result, and transformers does the measuring.
"""

import sys
import tempfile
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np
import torch
from mlx_lm import convert
from transformers import AutoModelForCausalLM

from benches.common.judge import Judge, describe, texts
from support.harness import SMOLLM2, model_folder, serve


def measure(judge: Judge, source: Path, result: Path) -> str:
    arrays: Any = mx.load(str(result / "model.safetensors"))
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    for name, parameter in model.named_parameters():
        module = name.removesuffix(".weight")
        if f"{module}.scales" in arrays:
            scales = arrays[f"{module}.scales"].astype(mx.float32)
            biases = arrays[f"{module}.biases"].astype(mx.float32)
            values = mx.dequantize(arrays[name], scales, biases, group_size=64, bits=4)
            parameter.data = torch.from_numpy(np.array(values))
    megabytes = sum(array.nbytes for array in arrays.values()) / 1e6
    return f"{megabytes:.2f} MB, {describe(judge(model))}"


if __name__ == "__main__":
    original = model_folder(SMOLLM2)
    judging = Judge(original, texts(Path(sys.argv[1])))
    with (
        tempfile.TemporaryDirectory() as home,
        serve(device=(sys.argv[2:] or ["cpu"])[0]) as server,
    ):
        convert(str(original), f"{home}/theirs", quantize=True)
        print("mlx_lm.convert:", measure(judging, original, Path(home, "theirs")), flush=True)
        for effort in sys.argv[3:] or ["search", "calibrated"]:
            job = server.run(original, runtime="mlx", effort=effort)
            ours = server.download(job, Path(home, effort))
            print(f"{effort}:", measure(judging, original, ours), flush=True)
