"""Holds an ONNX export against the module that it came from."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from itertools import pairwise
from pathlib import Path

import onnxruntime
import torch
from torch import Tensor

from quantd.drift import ErrorSums

Tensors = Mapping[str, Tensor]
Axes = Mapping[str, Mapping[int, str]]

# An exporter can silently fix the batch's size, or a branch that the data chose. So the check takes
# every sample, and begins with two more sizes of batch, neither of them the exporter's.
FIRST_ENDS = (1, 4)
BATCH_SIZE = 16
# Two runtimes sum in different orders, which also turns a few near ties the other way.
MAX_RELATIVE_ERROR = 1e-3
MAX_CHANGED_INTEGERS = 0.01


def trial_batches(samples: Tensors, axes: Axes) -> Iterator[Tensors]:
    count = len(next(iter(samples.values())))
    starts = [0, *FIRST_ENDS, *range(FIRST_ENDS[-1] + BATCH_SIZE, count, BATCH_SIZE)]
    for start, end in pairwise([*(start for start in starts if start < count), count]):
        yield {name: tensor[start:end] for name, tensor in samples.items()}
    if axes:
        yield {name: halved(tensor[:1], axes.get(name, {})) for name, tensor in samples.items()}


def halved(tensor: Tensor, axes: Mapping[int, str]) -> Tensor:
    for axis in axes:
        tensor = tensor.narrow(axis, 0, (tensor.shape[axis] + 1) // 2)
    return tensor.clone()


def check_export(
    path: Path, samples: Tensors, axes: Axes, expected: Callable[[Tensors], Tensors]
) -> list[str]:
    """Raises unless the export gives the expected outputs. Returns the inputs that it takes."""
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    used = [each.name for each in session.get_inputs()]
    errors: dict[str, ErrorSums] = defaultdict(lambda: ErrorSums("the export"))
    changed_integers: Counter[str] = Counter()
    for batch in trial_batches(samples, axes):
        outputs = expected({name: tensor.clone() for name, tensor in batch.items()})
        arrays = session.run(list(outputs), {name: batch[name].numpy() for name in used})
        for (name, original), array in zip(outputs.items(), arrays, strict=True):
            exported = torch.from_numpy(array)
            errors[name].add({name: original}, {name: exported})
            if not original.is_floating_point():
                changed_integers[name] += int((original != exported).sum())
    for name, sums in errors.items():
        if changed := changed_integers[name]:
            if changed > MAX_CHANGED_INTEGERS * sums.numbers:
                raise ValueError(f"{name} differs from the model's in {changed} of {sums.numbers}")
        elif sums.squared_error and (error := sums.drift().relative_error) > MAX_RELATIVE_ERROR:
            raise ValueError(f"{name} differs from the model's by a relative error of {error:.3g}")
    return used
