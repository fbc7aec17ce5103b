"""Whole jobs, file to file, beside llm-compressor's `model_free_ptq` and the machine's limits.

Usage: python -m benches.speed.jobs cpu|cuda [FOLDER...] [--no-peer] [--options JSON]...

It works in each folder in turn: by default on tmpfs, and then on the disk of the current one. With
`/dev/shm --no-peer` it takes the least time. Each `--options` is a variant to time in place of the
usual ones. The CPU takes SmolLM2, and a GPU 7 GB in 4 shards. Both tools are warm and find their
input in the page cache. quantd's is stored already, and its time includes the error statistics, the
SHA-256 of each file and the syncs, none of which the peer makes. Each time is the median of three.
"""

import argparse
import json
import os
import shutil
import tempfile
import time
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
    "cpu": [{"effort": "fast"}, {"effort": "search"}],
    "cuda": [{"effort": "search"}],
}
RUNS = 3
TMPFS = Path("/dev/shm")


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


def time_job(server: Server, checkpoint: str, options: dict[str, object]) -> list[float]:
    """Returns the seconds in all and in the engine, and the server's user and system seconds."""
    before = limits.core_seconds(server.pid)
    start = time.perf_counter()
    job = server.run(checkpoint, **options)
    taken = time.perf_counter() - start
    used = limits.core_seconds(server.pid) - before
    in_engine = sum(stage["seconds"] for stage in server.report(job)["stages"])
    server.delete(job)
    return [taken, in_engine, *used]


def measure(device: str, folder: Path, variants: list[dict[str, object]], has_peer: bool) -> None:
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
    theirs: dict[str, float] = {}
    if has_peer:
        with ProcessPoolExecutor(1, get_context("spawn")) as process:
            theirs, their_memory = process.submit(time_peer, model, device).result()
        print(f"the peer's peak memory: {their_memory:.0f} MiB")
    os.sync()
    with serve(device=device, data=folder / "data") as server:
        rate = weights[0].stat().st_size / median(
            time_upload(server, weights[0]) for _ in range(RUNS)
        )
        print(f"upload: {rate / 1e9:.2f} GB/s, {rate / upload_limit:.0%} of its limit")
        checkpoint = server.upload(model)
        for variant, scheme in product(variants, SCHEMES):
            options = {"scheme": scheme, "format": "compressed-tensors", **variant}
            warm = server.run(checkpoint, **options)
            server.delete(warm)
            runs = [time_job(server, checkpoint, options) for _ in range(RUNS)]
            ours, in_engine, user, system = map(median, zip(*runs, strict=True))
            sizes = [file["bytes"] for file in warm["files"]]
            facts = [
                f"{ours:.3f} s, {in_engine:.3f} in the engine",
                f"{user:.2f} + {system:.2f} core-seconds (user + system)",
                f"{len(sizes)} files",
                f"{max(sizes) / limits.hashing(1) / ours:.0%} of hashing the largest",
            ]
            if has_peer:
                facts.append(f"{theirs[scheme] / ours:.1f}x the peer's {theirs[scheme]:.2f} s")
            if not folder.is_relative_to(TMPFS):
                copies = (limits.copying_seconds(weights, folder, sum(sizes)) for _ in range(RUNS))
                facts.append(f"{median(copies) / ours:.0%} of the speed of a synced copy")
            print(f"{scheme} {variant}:", "; ".join(facts), flush=True)
        print(f"peak memory: {server.peak_memory_mib():.0f} MiB")


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("device", choices=VARIANTS)
    parser.add_argument("folders", nargs="*", default=[TMPFS, "."])
    parser.add_argument("--no-peer", action="store_true")
    parser.add_argument("--options", type=json.loads, action="append")
    arguments = parser.parse_args()
    variants = arguments.options or VARIANTS[arguments.device]
    for place in arguments.folders:
        with tempfile.TemporaryDirectory(dir=place) as scratch:
            measure(arguments.device, Path(scratch).resolve(), variants, not arguments.no_peer)


if __name__ == "__main__":
    main()
