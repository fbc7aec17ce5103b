"""Matches a result's tensors to a model's, and refuses what would not load correctly."""

import re
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor, nn

from quantd.packed import Packed

Stored = Mapping[str, Tensor | Packed]

WRAPPER = re.compile(r"(?<![^.])(_orig_mod|module|base_layer|original_module)\.")
PARAMETRIZED = re.compile(r"parametrizations\.(\w+)\..*")
REPARAMETRIZED = re.compile(r"_(g|v|u|orig|mask)$")


def aliases(own: Mapping[str, Tensor]) -> list[list[str]]:
    """Groups the names by tensor. A tied tensor has several."""
    names = defaultdict(list)
    for name, tensor in own.items():
        names[id(tensor)].append(name)
    return list(names.values())


def check_fit(model: nn.Module, own: Mapping[str, Tensor], stored: Stored, strict: bool) -> None:
    """Raises unless the stored tensors can be loaded into the model.

    Either name of a tied pair is enough. Old checkpoints may hold buffers that are no longer saved.
    """
    found = {id(tensor) for name, tensor in own.items() if name in stored}
    buffers = dict(model.named_buffers(remove_duplicate=False))
    shared = [name for name in own if name in stored]
    missing = [name for name in own if id(own[name]) not in found]
    extra = sorted(stored.keys() - own.keys() - buffers.keys())
    missing_stems = set(map(stem, missing))
    problems = {
        "have other shapes": [name for name in shared if own[name].shape != stored[name].shape],
        "are on the meta device": [name for name in shared if own[name].is_meta],
        "are not floats in the model": [
            name
            for name in shared
            if isinstance(stored[name], Packed) and not own[name].is_floating_point()
        ],
        "have another form in the model (wrapped, parametrized or already quantized)": [
            name for name in extra if stem(name) in missing_stems
        ],
        "differ in the result but cannot be untied in the model": [
            names[0] for names in aliases(own) if not can_untie(model, names, stored)
        ],
        "are not in the result but share memory with one that is": [
            name
            for names in overlapping(own)
            if any(id(own[name]) in found for name in names)
            for name in names
            if id(own[name]) not in found
        ],
    }
    if strict or not shared:
        problems["are not in the result"] = missing
        problems["are not in the model"] = extra
    listed = [
        f"{len(names)} {what}, such as {names[0]}" for what, names in problems.items() if names
    ]
    if listed:
        raise ValueError(f"the tensors do not fit the model: {'; '.join(listed)}")
    if missing:
        kept = f"{len(missing)} tensors are not in the result and keep their values"
        warnings.warn(f"{kept}, such as {missing[0]}", stacklevel=3)


def stem(name: str) -> str:
    """The name that a tensor has without wrappers, weight norm, pruning or parametrizations."""
    return REPARAMETRIZED.sub("", PARAMETRIZED.sub(r"\1", WRAPPER.sub("", name)))


def are_equal(names: list[str], stored: Stored) -> bool:
    """Whether the result stores the same values under each of these names that it has."""
    distinct = {id(stored[name]): stored[name] for name in names if name in stored}.values()
    if len(distinct) < 2:
        return True
    first, *others = (each.decode() if isinstance(each, Packed) else each for each in distinct)
    return all(torch.equal(first, other) for other in others)


def can_untie(model: nn.Module, names: list[str], stored: Stored) -> bool:
    """A tie that the result lacks can be undone if the result has one value for each slot."""
    if are_equal(names, stored):
        return True
    groups = names_by_slot(model, names).values()
    return all(stored.keys() & group and are_equal(group, stored) for group in groups)


def names_by_slot(model: nn.Module, names: list[str]) -> dict[tuple[nn.Module, str], list[str]]:
    """Groups names by slot: a layer and its attribute. A layer that is used twice has several."""
    groups = defaultdict(list)
    for name in names:
        path, _, attribute = name.rpartition(".")
        groups[model.get_submodule(path), attribute].append(name)
    return groups


def overlapping(own: Mapping[str, Tensor]) -> Iterator[list[str]]:
    """Groups of distinct tensors whose memory overlaps, as after `a.data = b.data`."""
    spans = defaultdict(list)
    for name, *_ in aliases(own):
        tensor = own[name]
        if not isinstance(tensor, Tensor) or tensor.layout != torch.strided:
            continue
        if tensor.numel() and not tensor.is_meta:
            axes = zip(tensor.shape, tensor.stride(), strict=True)
            length = (1 + sum((size - 1) * stride for size, stride in axes)) * tensor.itemsize
            spans[tensor.device].append((tensor.data_ptr(), tensor.data_ptr() + length, name))
    for on_device in spans.values():
        groups: list[list[str]] = []
        reached = 0
        for start, end, name in sorted(on_device):
            if start >= reached:
                groups.append([])
            groups[-1].append(name)
            reached = max(reached, end)
        yield from (group for group in groups if len(group) > 1)
