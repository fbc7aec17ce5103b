"""Q4_K_M of a 4 GB Llama-shaped model, file to file on tmpfs: quantd beside llama-quantize.

Usage: python benches/gguf_speed.py cpu|cuda

Both read the same BF16 GGUF and may use every core. quantd's worker is warm and its input is
stored, and its time includes the error statistics and the result's SHA-256.
"""

import hashlib
import os
import sys
import tempfile
from pathlib import Path

from harness import BINARY, run, seconds, serve
from random_llama import RandomLlama


def main(device: str, scratch: Path) -> None:
    source, theirs, threads = (
        scratch / "bf16.gguf",
        scratch / "theirs.gguf",
        len(os.sched_getaffinity(0)),
    )
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        model = RandomLlama(layers=8).write(Path(folder, "model"))
        run(BINARY, "quantize", model, "-o", source, "--scheme", "bf16", "--format", "gguf")
    peer = seconds(lambda: run("llama-quantize", source, theirs, "q4_k_m", str(threads)))
    result = theirs.read_bytes()
    hashing = seconds(lambda: hashlib.sha256(result))
    with serve(device=device, data=scratch / "data") as server:
        checkpoint = server.upload(source)
        server.timed(checkpoint, scheme="q4_k_m")
        ours = server.timed(checkpoint, scheme="q4_k_m")
        print(f"{source.stat().st_size / 1e9:.2f} GB in, {len(result) / 1e9:.2f} GB out")
        print(f"llama-quantize on {threads} threads: {peer:.2f} s")
        print(f"quantd on {device}: {ours:.2f} s, {peer / ours:.1f}x")
        print(f"SHA-256 alone: {hashing:.2f} s; quantd has {hashing / ours:.0%} of that rate")
        print(f"quantd's peak memory {server.peak_memory_mib():.0f} MiB")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir="/dev/shm") as memory:
        main(sys.argv[1], Path(memory))
