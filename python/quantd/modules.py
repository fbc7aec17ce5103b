"""Puts a result's weights into a model, and keeps those of its large layers quantized."""

import copy
from functools import partial
from typing import TypeVar

from torch import Tensor, nn
from torch.nn.utils import parametrize

from quantd.files import read
from quantd.fit import Stored, aliases, are_equal, check_fit, names_by_slot, overlapping
from quantd.packed import Packed
from quantd.paths import Location

Model = TypeVar("Model", bound=nn.Module)

LAYERS = (
    nn.Linear,
    nn.Embedding,
    nn.Conv1d,
    nn.Conv2d,
    nn.Conv3d,
    nn.ConvTranspose1d,
    nn.ConvTranspose2d,
    nn.ConvTranspose3d,
)


def load_into(model: Model, result: Location, *, strict: bool = True) -> Model:
    """Changes the model and returns it, for inference.

    The weights of Linear, convolution and embedding layers stay quantized, and each is decoded
    while its layer runs. Other tensors are decoded now. Tied tensors that differ in the result are
    untied. If `strict`, the result and the model must have the same tensors. A model that does not
    fit is left as it was.
    """
    stored = read(result)
    check_fit(model, model.state_dict(keep_vars=True), stored, strict)
    untie(model, stored)
    own = model.state_dict(keep_vars=True)
    plain = {}
    for names in aliases(own):
        found = next((name for name in names if name in stored), None)
        if found is None:
            continue
        source = stored[found]
        layers = {layer_of(model, name, own[name]) for name in names}
        if isinstance(source, Packed) and None not in layers:
            keep_packed([layer for layer in layers if layer is not None], own[found], source)
        else:
            plain[found] = source.decode() if isinstance(source, Packed) else source
    if skipped := model.load_state_dict(plain, strict=False).unexpected_keys:
        raise ValueError(f"the model saves {skipped[0]} but does not load it; it is partly loaded")
    return model


def untie(model: nn.Module, stored: Stored) -> None:
    """Gives tensors their own memory wherever loading one would overwrite another."""
    own = model.state_dict(keep_vars=True)
    for names in overlapping(own):
        if stored.keys() & names:
            for name in names:
                own[name].data = own[name].data.clone()
    for names in aliases(own):
        if not are_equal(names, stored):
            for layer, attribute in list(names_by_slot(model, names))[1:]:
                setattr(layer, attribute, copy.deepcopy(own[names[0]]))


def layer_of(model: nn.Module, name: str, tensor: Tensor) -> nn.Module | None:
    """The layer that has this weight, if it can keep it quantized."""
    path, _, last = name.rpartition(".")
    if last != "weight":
        return None
    layer = model.get_submodule(path)
    # A parametrized layer shares its class with its copies, which would all be changed.
    if not isinstance(layer, LAYERS) or parametrize.is_parametrized(layer):
        return None
    renormalizes = isinstance(layer, nn.Embedding) and layer.max_norm is not None
    return layer if layer.weight is tensor and not renormalizes else None


def keep_packed(layers: list[nn.Module], weight: Tensor, packed: Packed) -> None:
    # The weight is emptied in place, since an optimizer may still hold it.
    weight.requires_grad_(False).data = weight.new_empty(0)
    weight.grad = None
    packed.to(weight.device)
    for layer in layers:
        is_plain_table = type(layer).forward is nn.Embedding.forward
        parametrize.register_parametrization(layer, "weight", packed, unsafe=True)
        if is_plain_table:
            layer.forward = partial(look_up, packed, weight)


def look_up(packed: Packed, like: Tensor, input: Tensor) -> Tensor:
    return packed.rows(input).to(like.dtype)


def weight_bytes(model: nn.Module) -> int:
    """The memory that a model's parameters and buffers take."""
    tensors: list[Tensor] = [*model.parameters(), *model.buffers()]
    return sum(tensor.nbytes for tensor in tensors)
