"""One quantized tensor in quantd's own layout, version 1."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

E2M1_MAGNITUDES = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0]
FLOAT8_TYPES = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}
SCALE_TYPES = {
    "f32": torch.float32,
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "ue4m3": torch.float8_e4m3fn,
    "ue8m0": torch.uint8,
}


def unpack(lines: Tensor, bits: int, count: int) -> Tensor:
    """Code k of a line takes the bits from k * bits of a little-endian stream."""
    if bits == 8:
        return lines[..., :count]
    starts = torch.arange(count, device=lines.device) * bits
    low = lines[..., starts // 8].short()
    high = lines[..., (starts + bits - 1) // 8].short()
    return (((high << 8 | low) >> (starts % 8).short()) & ((1 << bits) - 1)).to(torch.uint8)


def code_values(codes: Tensor, value: str) -> Tensor:
    if value in FLOAT8_TYPES:
        return codes.contiguous().view(FLOAT8_TYPES[value]).float()
    if value == "e2m1":
        table = E2M1_MAGNITUDES + [-magnitude for magnitude in E2M1_MAGNITUDES]
        return torch.tensor(table, device=codes.device)[(codes & 15).int()]
    unused = 8 - int(value[1])
    return ((codes << unused).view(torch.int8) >> unused).float()


class Packed(nn.Module):
    """A quantized tensor. It holds bytes, which a change of the model's dtype leaves alone."""

    codes: Tensor
    scales: Tensor
    zero_points: Tensor | None
    global_scale: Tensor | None

    def __init__(self, kind: Mapping[str, Any], arrays: Mapping[str, Tensor]) -> None:
        """`kind` is an entry of the file's `quantd.layouts`."""
        super().__init__()
        self.shape = torch.Size(kind["shape"])
        self.layout = kind["layout"]
        for part in ("codes", "scales", "zero_points", "global_scale"):
            array = arrays.get(part)
            self.register_buffer(part, None if array is None else array.view(torch.uint8))

    def forward(self, like: Tensor) -> Tensor:
        """Acts as a parametrization: returns the weight in the dtype of the empty `like`."""
        return self.decode().to(like.dtype)

    def decode(self) -> Tensor:
        """Returns the whole tensor in float32."""
        return self._decode(slice(None), self.layout["shape"]).reshape(self.shape)

    def rows(self, indices: Tensor) -> Tensor:
        """Returns rows of a matrix. Only those are decoded if each row has its own scales."""
        layout = self.layout
        if layout["block"][0] > 1 or layout["packing"]["axis"] or layout["shape"] != [*self.shape]:
            return nn.functional.embedding(indices, self.decode())
        if indices.numel() and int(indices.min()) < 0:
            raise IndexError("an embedding has no negative rows")
        shape = [indices.numel(), self.shape[1]]
        return self._decode(indices.flatten(), shape).reshape(*indices.shape, self.shape[1])

    def _decode(self, rows: Tensor | slice, shape: list[int]) -> Tensor:
        layout = self.layout
        packed_axis = -1 - layout["packing"]["axis"]

        def for_each_weight(per_block: Tensor) -> Tensor:
            values = per_block.transpose(packed_axis, -1)
            for axis, extent in enumerate(layout["block"]):
                if 1 < extent < shape[axis]:
                    values = values.repeat_interleave(extent, axis).narrow(axis, 0, shape[axis])
            return values

        codes = unpack(self.codes[rows], layout["packing"]["bits"], shape[packed_axis])
        values = code_values(codes, layout["value"]).transpose(packed_axis, -1)
        if self.zero_points is not None:
            values -= for_each_weight(self.zero_points[rows].view(torch.int8))
        steps = self.scales[rows].view(SCALE_TYPES[layout["scale"]]).float()
        if layout["scale"] == "ue8m0":
            steps = torch.exp2(steps - 127)
        if self.global_scale is not None:
            steps = steps * self.global_scale.view(torch.float32)
        return values * for_each_weight(steps)

    def extra_repr(self) -> str:
        return f"{self.layout['value']}, {self.shape.numel()} weights"
