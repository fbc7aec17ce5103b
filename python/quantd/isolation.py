"""Keeps the runs of a comparison from affecting each other, or the caller."""

import copy
import random
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode


class RandomState:
    """The present state of the global generators of Python, numpy, torch and a model's devices."""

    def __init__(self, model: nn.Module) -> None:
        tensors: list[Tensor] = [*model.parameters(), *model.buffers()]
        devices = {each.device for each in tensors if each.device.type not in ("cpu", "meta")}
        self._python = random.getstate()
        self._numpy = np.random.get_state(legacy=False)
        self._torch = torch.get_rng_state()
        self._devices = {each: getattr(torch, each.type).get_rng_state(each) for each in devices}

    def restore(self) -> None:
        random.setstate(self._python)
        np.random.set_state(self._numpy)
        torch.set_rng_state(self._torch)
        for device, state in self._devices.items():
            getattr(torch, device.type).set_rng_state(state, device)


def copy_of(batch: Any) -> Any:
    # `deepcopy` alone refuses a tensor with a gradient history, and copies a view's whole storage.
    clones = {id(tensor): tensor.detach().clone() for tensor in tensors_in(batch)}
    return copy.deepcopy(batch, clones)


class DetachingCopies(TorchFunctionMode):
    """Lets `deepcopy` take a tensor with a gradient history, which training leaves in a policy."""

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func is Tensor.__deepcopy__:
            tensor, copies = args
            return copies.setdefault(id(tensor), tensor.detach().to("cpu", copy=True))
        return func(*args, **(kwargs or {}))


def copy_for_inference(model: nn.Module) -> nn.Module:
    """Copies a model to the CPU in float32, without taking any more of its device's memory."""
    # `torch.compile` wraps a module in one whose `forward` still calls the original.
    model = getattr(model, "_orig_mod", model)
    copies = {
        id(weight): nn.Parameter(weight.detach().to("cpu", copy=True), requires_grad=False)
        for weight in model.parameters()
    }
    with DetachingCopies():
        copied = copy.deepcopy(model, copies)
    return copied.cpu().float().eval()


def tensors_in(batch: Any) -> Iterator[Tensor]:
    if isinstance(batch, Tensor):
        yield batch
    elif isinstance(batch, Mapping | tuple | list):
        for part in batch.values() if isinstance(batch, Mapping) else batch:
            yield from tensors_in(part)


@contextmanager
def forbidding_calls(model: nn.Module) -> Iterator[None]:
    """Makes any call of the model's layers raise.

    A closure is not copied with its model, so a copy could otherwise run the original's layers.
    """

    def refuse(layer: nn.Module, _: object) -> None:
        raise ValueError(
            f"the {type(layer).__name__} of the given model was called in place of its copy; "
            "`run` must call its own argument, and the model must not reach its layers by a closure"
        )

    with ExitStack() as hooks:
        for layer in model.modules():
            if not isinstance(layer, torch.jit.ScriptModule):
                hooks.enter_context(layer.register_forward_pre_hook(refuse))
        yield
