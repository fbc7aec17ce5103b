"""The rates, in bytes a second, that no job on this machine can pass."""

import hashlib
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from support.harness import seconds

BLOCK = os.urandom(4 << 20)
CORES = len(os.sched_getaffinity(0))


def side_by_side(work: Callable[[int], object], threads: int) -> float:
    """The seconds that `threads` calls take at once."""
    with ThreadPoolExecutor(threads) as pool:
        return seconds(lambda: list(pool.map(work, range(threads))))


def core_seconds(pid: int) -> NDArray[np.float64]:
    """Returns the user and the system time that a process has taken so far."""
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return np.array(fields[11:13], dtype=np.float64) / os.sysconf("SC_CLK_TCK")


def read(files: list[Path], share: int = 0, shares: int = 1) -> None:
    buffer = bytearray(len(BLOCK))
    for path in files:
        with path.open("rb", buffering=0) as file:
            for offset in range(share * len(buffer), path.stat().st_size, shares * len(buffer)):
                os.preadv(file.fileno(), [buffer], offset)


def write_synced(path: Path, size: int) -> None:
    with path.open("wb", buffering=0) as file:
        for done in range(0, size, len(BLOCK)):
            file.write(memoryview(BLOCK)[: size - done])
        os.fsync(file.fileno())


def reading(files: list[Path]) -> float:
    size = sum(path.stat().st_size for path in files)
    return size / side_by_side(lambda share: read(files, share, CORES), CORES)


def writing(folder: Path, size: int, files: int) -> float:
    taken = side_by_side(lambda file: write_synced(folder / f"{file}.bin", size // files), files)
    for file in range(files):
        (folder / f"{file}.bin").unlink()
    return size / taken


def hashing(files: int) -> float:
    def digest(_: int) -> None:
        state = hashlib.sha256()
        for _ in range(128):
            state.update(BLOCK)

    return files * 128 * len(BLOCK) / side_by_side(digest, files)


def host_link() -> float:
    import torch

    pinned = torch.zeros(1 << 30, dtype=torch.uint8).pin_memory()
    card = pinned.cuda()
    return len(pinned) / seconds(lambda: card.copy_(pinned))


def copying_seconds(files: list[Path], folder: Path, output_bytes: int) -> float:
    """Reads the files, and writes and syncs as many bytes as a job would."""
    return seconds(lambda: read(files)) + output_bytes / writing(folder, output_bytes, 1)
