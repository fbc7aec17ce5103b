"""Whole jobs, file to file, beside llm-compressor's `model_free_ptq` and the machine's limits.

Usage: python -m benches.speed.jobs cpu|cuda [FOLDER...]

It works in each folder in turn: by default on tmpfs, and then on the disk of the current one. The
CPU takes SmolLM2, and a GPU 7 GB in 4 shards. Both tools are warm and find their input in the page
cache. quantd's is stored already, and its time includes the error statistics, the SHA-256 of each
file and the syncs, none of which the peer makes. Each time is the median of three.
"""

import os
import shutil
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from multiprocessing import get_context
from pathlib import Path
from statistics import median

from benches.common import limits
from benches.common.random_llama import RandomLlama
from support.harness import SMOLLM2, Server, memory_mib, model_folder, seconds, serve

SCHEMES = ["int8", "int4", "fp8", "nvfp4"]
VARIANTS: dict[str, list[dict[str, object]]] = {
    "cpu": [{"effort": "fast"}, {}],
    "cuda": [{}, {"max_shard_bytes": 2**28}],
}
RUNS = 3


def time_peer(model: Path, device: str) -> tuple[dict[str, float], float]:
    """Returns the peer's seconds for each scheme and its peak memory, from a process of its own."""
    from benches.common.peers import SMOLLM2_GROUP, round_plainly

    def once(scheme: str) -> float:
        with tempfile.TemporaryDirectory(dir=model.parent) as output:
            group = SMOLLM2_GROUP if device == "cpu" else 128
            return seconds(lambda: round_plainly(model, Path(output), scheme, group, device))

    once(SCHEMES[0])
    times = {scheme: median(once(scheme) for _ in range(RUNS)) for scheme in SCHEMES}
    return times, memory_mib(os.getpid(), "VmHWM")


def show_limits(weights: list[Path], folder: Path, device: str) -> float:
    """Returns the rate that bounds an upload."""
    files, size = len(weights), sum(path.stat().st_size for path in weights)
    rates = {
        "read": limits.reading(weights),
        "synced write": median(limits.writing(folder, size // files, 1) for _ in range(RUNS)),
        "SHA-256": limits.hashing(1),
    }
    if files > 1:
        rates[f"{files} synced writes"] = limits.writing(folder, size // 2, files)
        rates[f"{files} SHA-256s"] = limits.hashing(files)
    if device == "cuda":
        rates["host link"] = limits.host_link()
    print("limits in GB/s:", ", ".join(f"{name} {rate / 1e9:.2f}" for name, rate in rates.items()))
    return min(rates["synced write"], rates["SHA-256"])


def time_upload(server: Server, file: Path) -> float:
    route = f"/checkpoints/{server.call('/checkpoints', '-X', 'POST')['id']}"
    taken = seconds(lambda: server.curl(f"{route}/files/{file.name}", "-T", str(file)))
    server.curl(route, "-X", "DELETE")
    return taken


def measure(device: str, folder: Path) -> None:
    model = folder / "model"
    if device == "cpu":
        shutil.copytree(model_folder(SMOLLM2), model)
    else:
        RandomLlama(layers=15, shards=4).write(model)
    weights = sorted(model.glob("*.safetensors"))
    size = sum(path.stat().st_size for path in weights)
    print(
        f"\n{folder.parent}: {size / 1e9:.2f} GB on {device} and {limits.CORES} cores", flush=True
    )
    os.sync()
    upload_limit = show_limits(weights, folder, device)
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        theirs, their_memory = process.submit(time_peer, model, device).result()
    os.sync()
    with serve(device=device, data=folder / "data") as server:
        rate = weights[0].stat().st_size / median(
            time_upload(server, weights[0]) for _ in range(RUNS)
        )
        print(f"upload: {rate / 1e9:.2f} GB/s, {rate / upload_limit:.0%} of its limit")
        checkpoint = server.upload(model)
        for variant, scheme in product(VARIANTS[device], SCHEMES):
            options = {"scheme": scheme, "format": "compressed-tensors", **variant}
            warm = server.run(checkpoint, **options)
            server.delete(warm)
            ours = median(server.timed(checkpoint, **options) for _ in range(RUNS))
            sizes = [file["bytes"] for file in warm["files"]]
            copy = median(limits.copying_seconds(weights, folder, sum(sizes)) for _ in range(RUNS))
            hashing = max(sizes) / limits.hashing(1)
            print(
                f"{scheme} {variant}: {ours:.3f} s against {theirs[scheme]:.2f} s, "
                f"{theirs[scheme] / ours:.1f}x; {copy / ours:.0%} of the speed of a synced copy, "
                f"{hashing / ours:.0%} of hashing its largest file",
                flush=True,
            )
        print(f"peak memory: {server.peak_memory_mib():.0f} MiB against {their_memory:.0f} MiB")


if __name__ == "__main__":
    for place in sys.argv[2:] or ["/dev/shm", "."]:
        with tempfile.TemporaryDirectory(dir=place) as scratch:
            measure(sys.argv[1], Path(scratch).resolve())
