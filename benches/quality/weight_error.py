"""Squared weight error on SmolLM2: quantd beside llm-compressor, in the same layout.

Both results are decoded by transformers, so neither tool marks its own work.

Usage: python -m benches.quality.weight_error
"""

import tempfile
from pathlib import Path

import torch

from benches.common.peers import round_plainly
from support.decoded import load
from support.harness import SMOLLM2, model_folder, serve


def linear_weights(folder: Path) -> dict[str, torch.Tensor]:
    return {
        name: t for name, t in load(folder).state_dict().items() if name.endswith("proj.weight")
    }


def squared_error(original: dict[str, torch.Tensor], folder: Path) -> float:
    decoded = linear_weights(folder)
    noise = sum(float((t.double() - decoded[name]).square().sum()) for name, t in original.items())
    return noise / sum(float(tensor.double().square().sum()) for tensor in original.values())


def compare(scheme: str) -> tuple[float, float]:
    """quantd's and llm-compressor's squared error, each over the weights' sum of squares."""
    source = model_folder(SMOLLM2)
    with serve() as server, tempfile.TemporaryDirectory() as scratch:
        job = server.run(source, scheme=scheme, format="compressed-tensors")
        ours, theirs = server.download(job, Path(scratch, "ours")), Path(scratch, "theirs")
        round_plainly(source, theirs, scheme)
        original = linear_weights(source)
        return squared_error(original, ours), squared_error(original, theirs)


if __name__ == "__main__":
    for name in ("int4", "nvfp4"):
        quantd, peer = compare(name)
        print(
            f"{name}: quantd {quantd:.5f}, llm-compressor {peer:.5f}, {1 - quantd / peer:.1%} less"
        )
