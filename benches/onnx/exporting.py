"""Writes a model's folder: `model.onnx`, `samples.npz` for the job, and `unseen.npz`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch


def save_inputs(folder: Path, arrays: Mapping[str, Any], samples: int) -> None:
    """The first `samples` rows go to the quantizers, and the others judge their results."""
    for file, rows in (("samples", slice(samples)), ("unseen", slice(samples, None))):
        np.savez(folder / file, **{name: array[rows] for name, array in arrays.items()})


def export(
    model: torch.nn.Module, folder: Path, arrays: Mapping[str, Any], output: str, *, dynamo: bool
) -> None:
    """Exports as users do: the batch is dynamic, and so is the length of a row of tokens."""
    axes = {
        name: {0: "batch", 1: "tokens"} if array.dtype == np.int64 else {0: "batch"}
        for name, array in arrays.items()
    }
    settings: dict[str, Any] = (
        {"dynamic_shapes": tuple(axes.values())}
        if dynamo
        else {"dynamic_axes": axes | {output: next(iter(axes.values()))}, "opset_version": 17}
    )
    torch.onnx.export(
        model.eval(),
        tuple(torch.from_numpy(array[:2]) for array in arrays.values()),
        folder / "model.onnx",
        input_names=list(arrays),
        output_names=[output],
        dynamo=dynamo,
        verbose=False,
        **settings,
    )
