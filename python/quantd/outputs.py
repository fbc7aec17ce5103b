"""Takes a model's output apart into the values that can be compared."""

import dataclasses
from collections.abc import Iterator, Mapping
from enum import Enum
from numbers import Number
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Distribution, Independent

Label = str | bytes | Enum | None
HINT = "pass `run`, and have it return the tensors to compare"


def parts_of(output: Any, path: str = "output") -> Iterator[tuple[str, Tensor | Label]]:
    """Yields each part with its path. Tensors are copied, since a later run may write to them."""
    if isinstance(output, Label):
        yield path, output
    elif isinstance(output, Tensor):
        tensor = output.detach().to_dense().to("cpu", copy=True)
        yield path, torch.view_as_real(tensor).flatten() if tensor.is_complex() else tensor
    elif isinstance(output, np.ndarray | np.generic | Number):
        array = np.array(output, order="C")
        if array.dtype.kind not in "biufc":
            raise TypeError(f"{path} holds {array.dtype} instead of numbers; {HINT}")
        yield from parts_of(torch.from_numpy(array), path)
    elif not is_cache(output):
        for key, part in members(output, path).items():
            yield from parts_of(part, f"{path}[{key!r}]")


def is_cache(output: object) -> bool:
    """Models of transformers return their cache of keys and values, which is not a prediction."""
    kinds = type(output).__mro__
    return any(
        kind.__module__.startswith("transformers") and kind.__name__.endswith("Cache")
        for kind in kinds
    )


def members(output: Any, path: str) -> Mapping[Any, Any]:
    if isinstance(output, Mapping):
        return output
    if isinstance(output, tuple | list):
        return dict(enumerate(output))
    if dataclasses.is_dataclass(output):
        return {field.name: getattr(output, field.name) for field in dataclasses.fields(output)}
    if isinstance(output, SimpleNamespace):
        return vars(output)
    if isinstance(output, Distribution) and (described := statistics(output)):
        return described
    raise TypeError(f"{path} is a {type(output).__name__}, which cannot be compared; {HINT}")


def statistics(distribution: Distribution) -> dict[str, Tensor]:
    """Returns a distribution's probabilities, or else its mean and deviation, or else nothing."""
    if isinstance(distribution, Independent):
        return statistics(distribution.base_dist)
    if (probabilities := getattr(distribution, "probs", None)) is not None:
        return {"probs": probabilities}
    try:
        # The deviations are flattened, so that they do not count towards top-1 agreement.
        moments = {"mean": distribution.mean, "stddev": distribution.stddev.flatten()}
    except NotImplementedError:
        return {}
    return moments if all(each.isfinite().any() for each in moments.values()) else {}
