"""How a job's time and a CPU server's memory grow with the bytes, the tensors and an adapter.

Usage: python -m benches.speed.scaling        (needs 20 GiB free on tmpfs)
"""

import json
import tempfile
from pathlib import Path
from statistics import median

import numpy as np

from support.harness import Server, serve, write_safetensors

DRAWS = np.random.default_rng(0).standard_normal(2**22).astype(np.float16)


def upload_dora(server: Server, folder: Path, shapes: list[list[int]], rank: int) -> str:
    folder.mkdir()
    tensors = {}
    for number, (rows, cols) in enumerate(shapes):
        parts = {"A.weight": [rank, cols], "B.weight": [rows, rank], "magnitude_vector": [rows]}
        for part, shape in parts.items():
            tensors[f"base_model.model.layers.{number}.lora_{part}"] = ("F16", shape, DRAWS)
    write_safetensors(folder / "adapter_model.safetensors", tensors)
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "use_dora": True}))
    return server.upload(folder)


def measure(label: str, shapes: list[list[int]], runs: int = 5, rank: int = 0) -> float:
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder, serve(data=Path(folder)) as server:
        tensors = {f"layers.{n}.weight": ("F16", shape, DRAWS) for n, shape in enumerate(shapes)}
        path = write_safetensors(Path(folder, "model.safetensors"), tensors)
        checkpoint, size = server.upload(path), path.stat().st_size
        path.unlink()
        options = {"scheme": "int4"}
        if rank:
            options["adapter_id"] = upload_dora(server, Path(folder, "adapter"), shapes, rank)
        taken = median(server.timed(checkpoint, **options) for _ in range(runs))
        print(f"{label}, {size / 1e9:.2f} GB: {taken:.2f} s, {server.peak_memory_mib():.0f} MiB")
        return taken


if __name__ == "__main__":
    small, large = (measure("100 tensors", [[rows, 4096]] * 100) for rows in (512, 5120))
    print(f"ten times the bytes: {large / small:.1f}x the time")
    for rows in (512, 5120):
        measure("100 tensors with a DoRA of rank 16", [[rows, 4096]] * 100, rank=16)
    few, many = (measure(f"{count} tensors", [[16, 128]] * count) for count in (20_000, 200_000))
    print(f"ten times the tensors: {many / few:.1f}x the time")
    measure("a tensor of over 2^31 weights and a row of 2^28", [[2**19 + 1, 4096], [1, 2**28]], 1)
