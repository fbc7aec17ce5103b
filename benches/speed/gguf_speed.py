"""GGUF mixes of a Llama-shaped model, file to file on tmpfs: quantd beside llama-quantize.

Usage: python -m benches.speed.gguf_speed cpu|cuda [LAYERS SCHEME...]    (by default 8 q4_k_m)

Both read the same BF16 GGUF and may use every core. quantd's worker is warm and its input is
stored, and its time includes the error statistics and the result's SHA-256. llama-quantize wants an
importance matrix for the codebook types, and gets one in which all columns count alike.
"""

import hashlib
import os
import struct
import sys
import tempfile
from pathlib import Path

from benches.common.random_llama import RandomLlama
from support.harness import BINARY, Server, run, seconds, serve


def write_even_importance(model: RandomLlama, path: Path) -> Path:
    """Writes llama.cpp's older form: a count, and each tensor's name, calls and values."""
    columns = dict.fromkeys(
        ["attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up"], model.hidden
    )
    columns["ffn_down"] = model.intermediate
    entries = []
    for layer in range(model.layers):
        for part, count in columns.items():
            name = f"blk.{layer}.{part}.weight".encode()
            entries.append(
                struct.pack(f"<i{len(name)}sii{count}f", len(name), name, 1, count, *[1] * count)
            )
    path.write_bytes(struct.pack("<i", len(entries)) + b"".join(entries))
    return path


def compare(server: Server, source: Path, scheme: str, flags: list[str | Path]) -> None:
    theirs, threads = source.with_name("theirs.gguf"), len(os.sched_getaffinity(0))
    peer = seconds(lambda: run("llama-quantize", *flags, source, theirs, scheme, str(threads)))
    result = theirs.read_bytes()
    hashing = seconds(lambda: hashlib.sha256(result))
    checkpoint = server.upload(source)
    server.timed(checkpoint, scheme=scheme)
    ours = server.timed(checkpoint, scheme=scheme)
    print(f"{scheme}: {source.stat().st_size / 1e9:.2f} GB in, {len(result) / 1e9:.2f} GB out")
    print(f"llama-quantize on {threads} threads: {peer:.2f} s")
    print(f"quantd: {ours:.2f} s, {peer / ours:.1f}x")
    print(f"SHA-256 alone: {hashing:.2f} s; quantd has {hashing / ours:.0%} of that rate")
    print(f"quantd's peak memory {server.peak_memory_mib():.0f} MiB", flush=True)


def main(device: str, model: RandomLlama, schemes: list[str], scratch: Path) -> None:
    source, importance = scratch / "bf16.gguf", write_even_importance(model, scratch / "imatrix")
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        written = model.write(Path(folder, "model"))
        run(BINARY, "quantize", written, "-o", source, "--scheme", "bf16", "--format", "gguf")
    with serve(device=device, data=scratch / "data") as server:
        for scheme in schemes:
            compare(
                server, source, scheme, ["--imatrix", importance] if scheme.startswith("iq") else []
            )


if __name__ == "__main__":
    layers, *chosen = sys.argv[2:] or ["8", "q4_k_m"]
    with tempfile.TemporaryDirectory(dir="/dev/shm") as memory:
        main(sys.argv[1], RandomLlama(layers=int(layers)), chosen, Path(memory))
