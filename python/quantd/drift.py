"""How far quantizing moves a model's outputs. The error of its weights does not tell that."""

import copy
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from quantd.files import Location
from quantd.modules import Model, load_into


@dataclass(frozen=True)
class Drift:
    """Over every number in the outputs for all inputs."""

    relative_error: float
    """The norm of the differences, over the norm of the original's outputs."""
    max_abs_error: float
    top1_agreement: float | None
    """The share of rows whose largest entry stays the same: a classifier's answers."""


def measure_drift(
    model: Model,
    result: Location,
    inputs: Iterable[Any],
    run: Callable[[Model, Any], Any] | None = None,
) -> Drift:
    """Runs the original model beside a copy that has the result's weights.

    Each input is a batch: a tensor, a tuple of arguments or a mapping of keyword arguments. `run`
    replaces the plain call, as in `lambda model, batch: model(batch).logits`.
    """
    models = copy.deepcopy(model).eval(), load_into(copy.deepcopy(model), result).eval()
    squared_error = squared_original = 0.0
    largest = torch.zeros(())
    agreeing = rows = numbers = 0
    for batch in inputs:
        with torch.no_grad():
            outputs = [list(tensors_in((run or call)(each, batch))) for each in models]
        for before, after in zip(*outputs, strict=True):
            # Masked logits are infinite on both sides.
            errors = torch.where(before == after, 0.0, after - before)
            numbers += errors.numel()
            squared_error += float(errors.square().sum())
            squared_original += float(before[before.isfinite()].square().sum())
            largest = torch.maximum(largest, errors.abs().max())
            if before.ndim > 1 and before.shape[-1] > 1:
                agrees = before.argmax(-1) == after.argmax(-1)
                agreeing, rows = agreeing + int(agrees.sum()), rows + agrees.numel()
    if not numbers:
        raise ValueError("there are no inputs, or the outputs hold no tensors")
    ratio = squared_error / squared_original if squared_original else squared_error and math.inf
    return Drift(math.sqrt(ratio), float(largest), agreeing / rows if rows else None)


def call(model: Callable[..., Any], batch: Any) -> Any:
    if isinstance(batch, Mapping):
        return model(**batch)
    return model(*batch) if isinstance(batch, tuple) else model(batch)


def tensors_in(output: Any) -> Iterator[Tensor]:
    if isinstance(output, Tensor | np.ndarray):
        tensor = torch.as_tensor(output).cpu().double()
        if tensor.numel():
            yield tensor
    elif isinstance(output, Mapping | tuple | list):
        for part in output.values() if isinstance(output, Mapping) else output:
            yield from tensors_in(part)
