"""Puts a result's weights into a model, and keeps those of its large layers quantized."""

from collections import defaultdict
from functools import partial
from typing import TypeVar

from torch import Tensor, nn
from torch.nn.utils import parametrize

from quantd.files import Location, read
from quantd.packed import Packed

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
    while its layer runs. Other tensors are decoded now. If `strict`, the result and the model must
    have the same tensors. A model that does not fit is left as it was.
    """
    stored = read(result)
    own = model.state_dict(keep_vars=True)
    aliases = defaultdict(list)
    for name, tensor in own.items():
        aliases[id(tensor)].append(name)
    check_fit(model, own, stored, strict)
    plain = {}
    for names in aliases.values():
        found = next((name for name in names if name in stored), None)
        if found is None:
            continue
        source = stored[found]
        layers = {layer_of(model, name) for name in names}
        if isinstance(source, Packed) and None not in layers:
            keep_packed([layer for layer in layers if layer is not None], own[found], source)
        else:
            plain[found] = source.decode() if isinstance(source, Packed) else source
    model.load_state_dict(plain, strict=False)
    return model


def check_fit(
    model: nn.Module, own: dict[str, Tensor], stored: dict[str, Tensor | Packed], strict: bool
) -> None:
    """Either name of a tied pair serves. Old checkpoints hold buffers that are not saved now."""
    found = {id(tensor) for name, tensor in own.items() if name in stored}
    buffers = dict(model.named_buffers(remove_duplicate=False))
    shared = [name for name in own if name in stored]
    problems = {
        "have other shapes": [name for name in shared if own[name].shape != stored[name].shape],
        "are on the meta device": [name for name in shared if own[name].is_meta],
    }
    if strict or not shared:
        problems["are not in the result"] = [name for name in own if id(own[name]) not in found]
        problems["are not in the model"] = sorted(stored.keys() - own.keys() - buffers.keys())
    listed = [
        f"{len(names)} {what}, such as {names[0]}" for what, names in problems.items() if names
    ]
    if listed:
        raise ValueError(f"the tensors do not fit the model: {'; '.join(listed)}")


def layer_of(model: nn.Module, name: str) -> nn.Module | None:
    """The layer that has this weight, if it can keep it quantized."""
    path, _, last = name.rpartition(".")
    layer = model.get_submodule(path)
    renormalizes = isinstance(layer, nn.Embedding) and layer.max_norm is not None
    return layer if last == "weight" and isinstance(layer, LAYERS) and not renormalizes else None


def keep_packed(layers: list[nn.Module], weight: Tensor, packed: Packed) -> None:
    # Emptied in place, since an optimizer may still hold it.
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
