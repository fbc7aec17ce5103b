"""What staying in PyTorch costs: MiniLM after `load_into` beside its floats, on one thread.

Usage: python -m benches.onnx.load_into
"""

import copy
import tempfile
import time
from pathlib import Path

import torch
from transformers import AutoModel

import quantd
from support.harness import BINARY, MINILM, model_folder, run

ROUNDS = 50


@torch.no_grad()
def main(result: Path) -> None:
    torch.set_num_threads(1)
    source = model_folder(MINILM)
    run(BINARY, "quantize", source / "model.safetensors", "--runtime", "pytorch", "-o", result)
    floats = AutoModel.from_pretrained(source)
    models = {"floats": floats, "int8": quantd.load_into(copy.deepcopy(floats), result)}
    tokens = torch.arange(2000, 2032)[None]
    times: dict[str, list[float]] = {name: [] for name in models}
    for _ in range(ROUNDS):
        for name, model in models.items():
            start = time.thread_time()
            model(tokens)
            times[name].append(time.thread_time() - start)
    for name, taken in times.items():
        print(f"{name}: {1000 * min(taken):.1f} ms for 32 tokens")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch, "int8"))
