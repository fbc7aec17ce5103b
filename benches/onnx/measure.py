"""Errors, scores and times in ONNX Runtime, with one thread and one sample to a run."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

from benches.onnx.scores import TRIALS

Arrays = Mapping[str, Any]

TIMING_SECONDS = 2
MIN_ROUNDS = 5


def session_of(path: Path) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def batches(path: Path, size: int) -> list[Arrays]:
    arrays = dict(np.load(path))
    starts = range(0, len(next(iter(arrays.values()))), size)
    return [{name: rows[at : at + size] for name, rows in arrays.items()} for at in starts]


def observe(folder: Path, path: Path) -> dict[str, Any]:
    """Returns the last output on the unseen inputs, and for a trained model its trials.

    Only the DQN has two outputs, and its action follows from the last.
    """
    session = session_of(path)
    rows = [session.run(None, row)[-1] for row in batches(folder / "unseen.npz", 1)]
    trials = {"trials": TRIALS[folder.name](session)} if folder.name in TRIALS else {}
    return {"output": np.concatenate(rows), **trials}


def observe_floats(folder: Path) -> Arrays:
    cache = folder / "floats.npz"
    if not cache.exists():
        np.savez(cache, **observe(folder, folder / "model.onnx"))
    return dict(np.load(cache))


@dataclass
class Quality:
    error: float
    agreement: float
    score: float | None = None
    score_loss: float | None = None
    """The share of the float model's score that was lost."""
    standard_error: float | None = None
    """The standard error of `score_loss`, from the differences between paired trials."""


def compare(floats: Arrays, result: Arrays) -> Quality:
    before = floats["output"].astype(np.float64)
    error = np.linalg.norm(result["output"] - before) / np.linalg.norm(before)
    agreement = np.mean(result["output"].argmax(-1) == before.argmax(-1))
    quality = Quality(float(error), float(agreement))
    if "trials" in floats:
        losses = (floats["trials"] - result["trials"]) / abs(floats["trials"].mean())
        quality.score = float(result["trials"].mean())
        quality.score_loss = float(losses.mean())
        quality.standard_error = float(losses.std() / np.sqrt(len(losses)))
    return quality


def milliseconds(folder: Path, paths: Sequence[Path]) -> list[float]:
    """Returns each model's least processor time. They take turns, so that all meet the same load.

    A turn has two runs, since the first finds another model's weights in the processor's caches.
    """
    sessions = [session_of(path) for path in paths]
    row = batches(folder / "unseen.npz", 1)[0]
    times: list[list[float]] = [[] for _ in paths]
    end = time.thread_time() + TIMING_SECONDS
    while len(times[0]) < 2 * MIN_ROUNDS or time.thread_time() < end:
        for session, taken in zip(sessions, times, strict=True):
            for _ in range(2):
                start = time.thread_time()
                session.run(None, row)
                taken.append(time.thread_time() - start)
    return [1000 * min(taken) for taken in times]


def megabytes(path: Path) -> float:
    return sum(file.stat().st_size for file in path.parent.glob(f"{path.name}*")) / 1e6
