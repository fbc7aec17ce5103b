"""Squared weight error on SmolLM2: quantd beside llm-compressor, in the same layout.

Both results are decoded by transformers, so neither tool marks its own work.

Usage: python benches/weight_error.py
"""

import tempfile
from pathlib import Path

import torch
from compressed_tensors.quantization import preset_name_to_scheme
from llmcompressor import model_free_ptq
from transformers import AutoModelForCausalLM, CompressedTensorsConfig

from harness import SMOLLM2, model_folder, serve

# SmolLM2's rows of 576 take groups of 64, which is what quantd picks by itself.
PEERS = {"int4": ("W4A16", 64), "nvfp4": ("NVFP4A16", 16)}


def linear_weights(folder: Path, quantized: bool) -> dict[str, torch.Tensor]:
    settings = (
        {"quantization_config": CompressedTensorsConfig(run_compressed=False)} if quantized else {}
    )
    model = AutoModelForCausalLM.from_pretrained(folder, **settings)
    return {name: t for name, t in model.state_dict().items() if name.endswith("proj.weight")}


def squared_error(original: dict[str, torch.Tensor], folder: Path) -> float:
    decoded = linear_weights(folder, quantized=True)
    noise = sum(float((t.double() - decoded[name]).square().sum()) for name, t in original.items())
    return noise / sum(float(tensor.double().square().sum()) for tensor in original.values())


def compare(scheme: str) -> tuple[float, float]:
    """quantd's and llm-compressor's squared error, each over the weights' sum of squares."""
    source, (preset, group_size) = model_folder(SMOLLM2), PEERS[scheme]
    peer_scheme = preset_name_to_scheme(preset, ["Linear"])
    assert peer_scheme.weights is not None
    peer_scheme.weights.group_size = group_size
    with serve() as server, tempfile.TemporaryDirectory() as scratch:
        job = server.run(source, scheme=scheme, format="compressed-tensors")
        ours, theirs = server.download(job, Path(scratch, "ours")), Path(scratch, "theirs")
        ignore = ["lm_head", "model.embed_tokens"]
        model_free_ptq(source, theirs, scheme=peer_scheme, ignore=ignore, device="cpu")
        original = linear_weights(source, quantized=False)
        return squared_error(original, ours), squared_error(original, theirs)


if __name__ == "__main__":
    for name in PEERS:
        quantd, peer = compare(name)
        print(
            f"{name}: quantd {quantd:.5f}, llm-compressor {peer:.5f}, {1 - quantd / peer:.1%} less"
        )
