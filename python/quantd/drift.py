"""How far quantizing moves a model's outputs. The error of its weights does not tell that."""

import copy
import math
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from quantd.isolation import RandomState, copy_of, forbidding_calls
from quantd.modules import Model, load_into
from quantd.outputs import HINT, Label, parts_of
from quantd.paths import Location

Parts = Mapping[str, Tensor | Label]

# Some GPU kernels sum in no fixed order, so two runs of the original may differ by this relative
# error, or by this share of the drift.
ROUNDING_NOISE = 1e-6
NOISE_SHARE = 0.05


@dataclass(frozen=True)
class Drift:
    """How far a result's outputs are from the original's, over all inputs."""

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
    replaces the plain call, as in `lambda model, batch: model(batch).logits`. Each run gets its
    own copy of the batch and the same random state.
    """
    original = copy.deepcopy(model).eval()
    # The control shows whether the original agrees with itself. It needs no weights of its own.
    control = copy.deepcopy(original, {id(weight): weight for weight in original.parameters()})
    quantized = load_into(copy.deepcopy(model), result).eval()
    noise = ErrorSums("a second run of the original")
    errors = ErrorSums("the result")

    def outputs(each: Model, batch: Any, state: RandomState) -> Parts:
        state.restore()
        with torch.no_grad(), forbidding_calls(model):
            return dict(parts_of((run or call)(each, copy_of(batch))))

    with ExitStack() as stack:
        stack.callback(RandomState(model).restore)
        for batch in inputs:
            state = RandomState(model)
            before = outputs(original, batch, state)
            noise.add(before, outputs(control, batch, state))
            errors.add(before, outputs(quantized, batch, state))
    drift = errors.drift()
    noise_floor = noise.drift().relative_error
    if math.isinf(noise_floor) or noise_floor > max(
        ROUNDING_NOISE, NOISE_SHARE * drift.relative_error
    ):
        raise ValueError(
            f"the original does not agree with itself: two runs differ by {noise_floor:.3g}; "
            "seed its own generators in `run`, or turn its sampling off"
        )
    return drift


def call(model: Callable[..., Any], batch: Any) -> Any:
    if isinstance(batch, Mapping):
        return model(**batch)
    return model(*batch) if isinstance(batch, tuple) else model(batch)


@dataclass
class ErrorSums:
    """Adds up the differences between the original's outputs and those of `other`."""

    other: str
    squared_error: float = 0.0
    squared_original: float = 0.0
    largest: float = 0.0
    numbers: int = 0
    rows: int = 0
    agreeing: int = 0

    def add(self, before: Parts, after: Parts) -> None:
        if unpaired := before.keys() ^ after.keys():
            raise ValueError(f"only one of the original and {self.other} has {min(unpaired)}")
        for path, first in before.items():
            second = after[path]
            if describe_part(first) != describe_part(second):
                raise ValueError(
                    f"{path} is {describe_part(first)} in the original "
                    f"and {describe_part(second)} in {self.other}; {HINT}"
                )
            if isinstance(first, Tensor) and isinstance(second, Tensor) and first.numel():
                self._add_numbers(first, second)

    def _add_numbers(self, first: Tensor, second: Tensor) -> None:
        before = first.double()
        after = second.double()
        same = (before == after) | (before.isnan() & after.isnan())
        # A mask is infinite, NaN or the type's lowest number, and would swamp the original's norm.
        masked = ~before.isfinite()
        if first.is_floating_point():
            masked |= before == torch.finfo(first.dtype).min
        errors = torch.where(same, 0.0, after - before).abs().nan_to_num(math.inf, math.inf)
        self.numbers += int((~masked).sum())
        self.squared_error += float(errors.square().sum())
        self.squared_original += float(before[~masked].square().sum())
        self.largest = max(self.largest, float(errors.max()))
        if first.is_floating_point() and before.ndim > 1 and before.shape[-1] > 1:
            counted = ~masked.all(-1)
            agrees = (top_index(before) == top_index(after)) & errors.isfinite().all(-1)
            self.rows += int(counted.sum())
            self.agreeing += int((agrees & counted).sum())

    def drift(self) -> Drift:
        if not self.numbers:
            raise ValueError("there are no inputs, or the outputs hold no finite numbers")
        if self.squared_original:
            ratio = self.squared_error / self.squared_original
        else:
            ratio = math.inf if self.squared_error else 0.0
        agreement = self.agreeing / self.rows if self.rows else None
        return Drift(math.sqrt(ratio), self.largest, agreement)


def describe_part(part: Tensor | Label) -> str:
    return f"of shape {list(part.shape)}" if isinstance(part, Tensor) else repr(part)


def top_index(rows: Tensor) -> Tensor:
    """`argmax` alone would take NaN for the largest entry."""
    return rows.masked_fill(rows.isnan(), -math.inf).argmax(-1)
