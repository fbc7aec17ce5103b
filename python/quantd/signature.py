"""Gives a module the flat, named tensors that an ONNX graph takes and returns."""

import inspect
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from quantd.drift import call
from quantd.outputs import Label, is_cache, members

Keys = tuple[Any, ...]
Run = Callable[[Any, Any], Any]


def map_tensors(batch: Any, change: Callable[[Keys, Any], Any], keys: Keys = ()) -> Any:
    """Rebuilds a batch with each tensor or array changed. Other values stay as they are."""
    if isinstance(batch, Tensor | np.ndarray):
        return change(keys, batch)
    if isinstance(batch, Mapping):
        return {key: map_tensors(part, change, (*keys, key)) for key, part in batch.items()}
    if isinstance(batch, tuple | list):
        parts = [map_tensors(part, change, (*keys, at)) for at, part in enumerate(batch)]
        return getattr(type(batch), "_make", type(batch))(parts)
    return batch


def tensors_of(batch: Any) -> dict[Keys, Tensor]:
    """Copies a batch's tensors to the CPU, with floats of any width as float32."""
    found: dict[Keys, Tensor] = {}

    def add(keys: Keys, part: Any) -> None:
        tensor = part.detach() if isinstance(part, Tensor) else torch.from_numpy(part.copy())
        kind = torch.float32 if tensor.is_floating_point() else tensor.dtype
        found[keys] = tensor.to("cpu", kind, copy=True)

    map_tensors(batch, add)
    return found


def joined(inputs: Any) -> tuple[Any, dict[Keys, Tensor]]:
    """Takes a batch or an iterable of them. Returns the first, and the rows of all of them."""
    is_batch = isinstance(inputs, Tensor | np.ndarray | tuple | Mapping)
    batches = [inputs] if is_batch else list(inputs)
    parts = [tensors_of(batch) for batch in batches]
    if not parts or not parts[0]:
        raise ValueError("the inputs hold no tensors or arrays")
    shapes = [{keys: list(each.shape[1:]) for keys, each in part.items()} for part in parts]
    for part, shape in zip(parts, shapes, strict=True):
        counts = {len(each) if each.ndim else 0 for each in part.values()}
        if len(counts) != 1 or 0 in counts:
            raise ValueError(
                f"a batch has the shapes {[list(each.shape) for each in part.values()]}, but each "
                "tensor needs a row for each sample; rearrange or add the others in `run`"
            )
        if shape != shapes[0]:
            raise ValueError(
                f"the samples of one batch have the shapes {list(shapes[0].values())}, and those "
                f"of another {list(shape.values())}; pad them to one size"
            )
    return batches[0], {keys: torch.cat([part[keys] for part in parts]) for keys in parts[0]}


def distinct(name: str, taken: Collection[str]) -> str:
    while name in taken:
        name += "_"
    return name


def input_names(model: nn.Module, batch: Any, run: Run | None) -> list[str]:
    """Names each input by its key, or by the parameter of `forward` that it is passed as."""
    parameters = []
    if run is None and not isinstance(model, torch.jit.ScriptModule):
        listed = inspect.signature(model.forward).parameters.values()
        parameters = [each.name for each in listed if each.kind == each.POSITIONAL_OR_KEYWORD]
    names: list[str] = []
    for keys in tensors_of(batch):
        if not isinstance(batch, Mapping):
            position, *rest = keys if isinstance(batch, tuple) else (0, *keys)
            unnamed = f"input_{position}" if isinstance(batch, tuple) else "input"
            keys = (parameters[position] if position < len(parameters) else unnamed, *rest)
        names.append(distinct("_".join(map(str, keys)), names))
    return names


def output_tensors(output: Any, keys: Keys = ()) -> Iterator[tuple[str, Tensor]]:
    if isinstance(output, Tensor):
        is_named = keys and isinstance(keys[0], str)
        yield "_".join(map(str, keys if is_named else ("output", *keys))), output
    elif not isinstance(output, Label) and not is_cache(output):
        path = "output" + "".join(f"[{key!r}]" for key in keys)
        for key, part in members(output, path).items():
            yield from output_tensors(part, (*keys, key))


class Flat(nn.Module):
    """Calls a model with a batch like `batch`, whose tensors are the arguments in their order."""

    def __init__(self, model: nn.Module, batch: Any, run: Run | None) -> None:
        super().__init__()
        self.model = model
        self.names = input_names(model, batch, run)
        self.run = run or call
        self.rebuild = rebuilding(batch)

    def named_outputs(self, *tensors: Tensor) -> dict[str, Tensor]:
        outputs: dict[str, Tensor] = {}
        for name, tensor in output_tensors(self.run(self.model, self.rebuild(tensors))):
            outputs[distinct(name, [*self.names, *outputs])] = tensor
        if not outputs:
            raise ValueError("the model returns no tensors")
        return outputs

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.named_outputs(*tensors).values())


def rebuilding(batch: Any) -> Callable[[tuple[Tensor, ...]], Any]:
    """The batch stays in a closure, where an exporter does not take its tensors for weights."""

    def rebuild(tensors: tuple[Tensor, ...]) -> Any:
        remaining = iter(tensors)
        return map_tensors(batch, lambda _keys, _part: next(remaining))

    return rebuild
