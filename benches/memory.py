"""A CPU server's peak resident memory on an 8 GiB checkpoint with two extreme tensors.

Usage: python benches/memory.py        (needs 22 GiB of free disk)
"""

import json
import math
import struct
import tempfile
import time
from pathlib import Path

import numpy as np

from harness import serve

TENSORS = {
    "over_2_31_elements": ("F16", [2**19 + 2**10, 4096]),
    "one_row": ("F32", [1, 2**28]),
    "filler": ("F32", [3 * 2**16, 4096]),
}
NUMPY_TYPES = {"F16": np.float16, "F32": np.float32}


def write_checkpoint(path: Path) -> None:
    header: dict[str, object] = {}
    sizes: dict[str, int] = {}
    for name, (dtype, shape) in TENSORS.items():
        start = sum(sizes.values())
        sizes[name] = math.prod(shape) * np.dtype(NUMPY_TYPES[dtype]).itemsize
        header[name] = {
            "dtype": dtype,
            "shape": shape,
            "data_offsets": [start, start + sizes[name]],
        }
    text = json.dumps(header).encode()
    draws = np.random.default_rng(0).standard_normal(2**22)
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for name, (dtype, _) in TENSORS.items():
            run = draws.astype(NUMPY_TYPES[dtype]).tobytes()
            file.writelines(run for _ in range(sizes[name] // len(run)))


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, serve() as server:
        path = Path(folder, "model.safetensors")
        write_checkpoint(path)
        checkpoint, size = server.upload(path), path.stat().st_size
        path.unlink()
        print(f"upload of {size / 2**30:.2f} GiB: peak {server.peak_memory_mib():.0f} MiB")
        for scheme in ("int8", "int4", "ternary"):
            start = time.monotonic()
            job = server.run(checkpoint, scheme=scheme)
            seconds, summary = time.monotonic() - start, job["summary"]
            print(
                f"{scheme}: {summary['quantized_count']} tensors at {summary['sqnr_db']:.2f} dB in "
                f"{seconds:.0f} s; peak so far {server.peak_memory_mib():.0f} MiB"
            )
            server.delete(job)


if __name__ == "__main__":
    main()
