"""ONNX Runtime's quantizers, each in the settings that a careful user would try."""

import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
from onnxruntime import quantization
from onnxruntime.quantization import CalibrationMethod, QuantType
from onnxruntime.quantization import matmul_nbits_quantizer as nbits

from benches.onnx.measure import Arrays, batches

GROUP = 32
# A peer takes the model's folder, and the path to write.
Peer = Callable[[Path, Path], None]

logging.disable(logging.WARNING)

# Without VNNI, the products of signed 8-bit weights saturate. Seven bits or unsigned ones do not.
WEIGHTS: dict[str, dict[str, Any]] = {
    "signed": {"weight_type": QuantType.QInt8},
    "7 bits": {"weight_type": QuantType.QInt8, "reduce_range": True},
    "unsigned": {"weight_type": QuantType.QUInt8},
}
CALIBRATORS: dict[str, tuple[Any, dict[str, float]]] = {
    "min-max": (CalibrationMethod.MinMax, {}),
    "entropy": (CalibrationMethod.Entropy, {}),
    "percentile 99.999": (CalibrationMethod.Percentile, {"CalibPercentile": 99.999}),
    "percentile 99.99": (CalibrationMethod.Percentile, {"CalibPercentile": 99.99}),
}


class Reader:
    """Gives the samples to a calibrator in strides, so that it does not keep every activation."""

    def __init__(self, folder: Path) -> None:
        self.batches = batches(folder / "samples.npz", 8)
        self.set_range(0, len(self))

    def __len__(self) -> int:
        return len(self.batches)

    def set_range(self, start_index: int, end_index: int) -> None:
        self.remaining = iter(self.batches[start_index:end_index])

    def get_next(self) -> Arrays | None:
        return next(self.remaining, None)


def dynamic(folder: Path, path: Path, **settings: Any) -> None:
    """Convolutions stay in floats, since ConvInteger is slower than they are."""
    quantization.quantize_dynamic(
        folder / "model.onnx", path, ["MatMul", "Gather"], per_channel=True, **settings
    )


def static(calibrator: str, weights: str, folder: Path, path: Path) -> None:
    method, options = CALIBRATORS[calibrator]
    preprocessed = path.with_name("preprocessed.onnx")
    quantization.quant_pre_process(folder / "model.onnx", preprocessed)
    quantization.quantize_static(
        preprocessed,
        path,
        Reader(folder),
        quant_format=quantization.QuantFormat.QDQ,
        per_channel=True,
        activation_type=QuantType.QUInt8,
        calibrate_method=method,
        calibration_cache_path=folder / "peers" / f"{calibrator}.ranges.json",
        extra_options={"CalibStridedMinMax": 1, **options},
        **WEIGHTS[weights],
    )
    preprocessed.unlink()


def four_bits(folder: Path, path: Path, config: Any = None, external: bool = False) -> None:
    """All methods have zero points. Without a configuration, this is plain rounding."""
    quantizer = nbits.MatMulNBitsQuantizer(
        str(folder / "model.onnx"), block_size=GROUP, accuracy_level=4, algo_config=config
    )
    quantizer.process()
    quantizer.model.save_model_to_file(str(path), external)


def gptq(folder: Path, path: Path, damping: float = 0.01) -> None:
    """Its scales see the corrections of finished blocks only, so a block is one group here.

    `actorder` and `mse` stay off: the result is rounded once more, to each group's own range in
    the stored order, which is not the grid that those two chose.
    """
    samples = batches(folder / "samples.npz", 32)
    config = nbits.GPTQWeightOnlyQuantConfig(samples, percdamp=damping, block_size=GROUP)
    four_bits(folder, path, config)


def repaired_gptq(folder: Path, path: Path, damping: float) -> None:
    """ONNX Runtime 1.32 takes GPTQ's corrections from under the diagonal of an upper triangle.

    They are all zero, so no setting makes it more than plain rounding. Transposing the Cholesky
    factor gives it the corrections that the method means.
    """
    cholesky = np.linalg.cholesky
    with mock.patch.object(np.linalg, "cholesky", lambda matrix: cholesky(matrix).T):
        gptq(folder, path, damping)


DYNAMIC: dict[str, Peer] = {
    f"dynamic, {name}": partial(dynamic, **settings) for name, settings in WEIGHTS.items()
}
STATIC: dict[str, Peer] = {
    f"static, {calibrator}, {weights}": partial(static, calibrator, weights)
    for calibrator in CALIBRATORS
    for weights in WEIGHTS
}
FOUR_BITS: dict[str, Peer] = {
    "plain rounding": four_bits,
    "HQQ": partial(four_bits, config=nbits.HQQWeightOnlyQuantConfig(GROUP)),
    "k-quant": partial(four_bits, config=nbits.KQuantWeightOnlyQuantConfig()),
    "GPTQ": gptq,
    "GPTQ repaired, damping 0.01": partial(repaired_gptq, damping=0.01),
    "GPTQ repaired, damping 0.1": partial(repaired_gptq, damping=0.1),
}


def peers_of(model: str, scheme: str) -> dict[str, Peer]:
    if scheme == "int8":
        return STATIC if model == "resnet18" else DYNAMIC
    return FOUR_BITS if model == "minilm" else {}
