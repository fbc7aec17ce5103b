"""Q4_K_M of a 4 GB Llama-shaped model, file to file on tmpfs: quantd beside llama-quantize.

Usage: python benches/gguf_speed.py cpu|cuda

Both read the same BF16 GGUF and may use every core. quantd's worker is warm and its input is
stored, and its time includes the error statistics and the result's SHA-256.
"""

import hashlib
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from harness import BINARY, serve

HIDDEN, INTERMEDIATE, KEYS, VOCABULARY, LAYERS = 4096, 14336, 1024, 32000, 8
LAYER = {
    "input_layernorm": [HIDDEN],
    "post_attention_layernorm": [HIDDEN],
    "self_attn.q_proj": [HIDDEN, HIDDEN],
    "self_attn.k_proj": [KEYS, HIDDEN],
    "self_attn.v_proj": [KEYS, HIDDEN],
    "self_attn.o_proj": [HIDDEN, HIDDEN],
    "mlp.gate_proj": [INTERMEDIATE, HIDDEN],
    "mlp.up_proj": [INTERMEDIATE, HIDDEN],
    "mlp.down_proj": [HIDDEN, INTERMEDIATE],
}


def write_model(folder: Path) -> None:
    shapes = {f"model.layers.{n}.{name}": LAYER[name] for n in range(LAYERS) for name in LAYER}
    shapes |= {name: [VOCABULARY, HIDDEN] for name in ("model.embed_tokens", "lm_head")}
    shapes["model.norm"] = [HIDDEN]
    draws = np.random.default_rng(0).standard_normal(VOCABULARY * HIDDEN, dtype=np.float32) * 0.02
    halves, header, end = (draws.view(np.uint32) >> 16).astype(np.uint16), {}, 0
    for name, shape in shapes.items():
        start, end = end, end + 2 * math.prod(shape)
        header[f"{name}.weight"] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.writelines(halves[: math.prod(shape)].data for shape in shapes.values())
    config = {
        "model_type": "llama",
        "hidden_size": HIDDEN,
        "intermediate_size": INTERMEDIATE,
        "num_hidden_layers": LAYERS,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "vocab_size": VOCABULARY,
        "max_position_embeddings": 4096,
    }
    bpe = {"vocab": {"a": 0, "aa": 1}, "merges": ["a a"]}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer.json").write_text(
        json.dumps({"pre_tokenizer": {"type": "ByteLevel"}, "model": bpe})
    )


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def run(*command: str | Path) -> None:
    subprocess.run(command, check=True, capture_output=True)


def main(device: str, scratch: Path) -> None:
    source, theirs, threads = (
        scratch / "bf16.gguf",
        scratch / "theirs.gguf",
        len(os.sched_getaffinity(0)),
    )
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        write_model(Path(folder))
        run(BINARY, "quantize", folder, "-o", source, "--scheme", "bf16", "--format", "gguf")
    peer = seconds(lambda: run("llama-quantize", source, theirs, "q4_k_m", str(threads)))
    result = theirs.read_bytes()
    hashing = seconds(lambda: hashlib.sha256(result))
    with serve(device=device, data=scratch / "data") as server:
        checkpoint = server.upload(source)
        server.delete(server.run(checkpoint, scheme="q4_k_m"))
        ours = seconds(lambda: server.run(checkpoint, scheme="q4_k_m"))
        print(f"{source.stat().st_size / 1e9:.2f} GB in, {len(result) / 1e9:.2f} GB out")
        print(f"llama-quantize on {threads} threads: {peer:.2f} s")
        print(f"quantd on {device}: {ours:.2f} s, {peer / ours:.1f}x")
        print(f"SHA-256 alone: {hashing:.2f} s; quantd has {hashing / ours:.0%} of that rate")
        print(f"quantd's peak memory {server.peak_memory_mib():.0f} MiB")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir="/dev/shm") as memory:
        main(sys.argv[1], Path(memory))
