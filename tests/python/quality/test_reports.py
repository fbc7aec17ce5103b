"""Reports against numpy, on results as the example reader decodes them."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import quantd
from support.harness import GPT2, MINILM, SMOLLM2, model_folder


def sums(original, decoded):
    x, y = (tensor.double().numpy().ravel() for tensor in (original, decoded))
    error = np.abs(x - y)
    return np.array([x.size, error.sum(), error @ error, x @ x, y @ y, x @ y]), error.max()


def error_figures(totals, max_error):
    count, absolute, noise, signal, output, product = totals
    return {
        "mean_abs_error": absolute / count,
        "max_abs_error": max_error,
        "rmse": np.sqrt(noise / count),
        "relative_error": np.sqrt(noise / signal),
        "sqnr_db": 10 * np.log10(signal / noise) if noise else None,
        "cosine": product / np.sqrt(signal * output),
    }


def size_figures(before, after, weights):
    return {
        "original_bytes": before,
        "output_bytes": after,
        "saved_bytes": before - after,
        "compression_ratio": before / after,
        "reduction_percent": 100 * (1 - after / before),
        "bits_per_weight": 8 * after / weights,
    }


def assert_agrees(reported, expected):
    for key, value in expected.items():
        assert reported[key] == (value and pytest.approx(value, rel=1e-3, abs=0)), key


@pytest.mark.parametrize("scheme", ["int8", "int4", "ternary"])
@pytest.mark.parametrize("model", [MINILM, GPT2, SMOLLM2])
def test_the_report_on_a_real_model_agrees_with_numpy(server, tmp_path, model, scheme):
    source = model_folder(model) / "model.safetensors"
    job = server.run(source, scheme=scheme)
    result = server.download(job, tmp_path) / "model.safetensors"
    report, original, decoded = server.report(job), load_file(source), quantd.state_dict(result)
    stored = load_file(result)
    server.delete(job)
    assert decoded.keys() == original.keys() == {tensor["name"] for tensor in report["tensors"]}

    inexact = []
    for reported in report["tensors"]:
        name = reported["name"]
        before, after = original[name], decoded[name]
        if reported["action"] == "kept":
            assert before.dtype == after.dtype
            assert torch.equal(before, after)
            continue
        totals, max_error = sums(before, after)
        inexact += [(totals, max_error)] if max_error else []
        scales = stored[f"{name}:scales"]
        size = stored[f"{name}:codes"].nbytes + scales.nbytes
        signs = {"zero": after == 0, "positive": after > 0, "negative": after < 0}
        spread = {key: getattr(scales.abs().double(), key)() for key in ("min", "mean", "max")}
        assert_agrees(reported, error_figures(totals, max_error))
        assert_agrees(reported, size_figures(before.nbytes, size, before.numel()))
        assert_agrees(reported, {f"{k}_ratio": int(v.sum()) / v.numel() for k, v in signs.items()})
        assert_agrees(reported, {f"scale_{key}": float(value) for key, value in spread.items()})

    summary, weights = report["summary"], sum(tensor.numel() for tensor in original.values())
    totals, max_errors = zip(*inexact, strict=True)
    assert_agrees(summary, error_figures(sum(totals), max(max_errors)))
    assert_agrees(summary, size_figures(source.stat().st_size, result.stat().st_size, weights))
    if scheme == "int8" and model != SMOLLM2:
        assert summary["reduction_percent"] >= 74
    assert ("high_error" in [warning["code"] for warning in job["warnings"]]) == (
        scheme == "ternary"
    )
    result.unlink()


PRESETS = ["int2", "fp8", "fp8_block", "nvfp4", "mxfp4", "mxfp8"]
CUSTOM = [
    {"value": "q4s", "block": [2, 3, 4], "scale_type": "f16", "packed_axis": 2},
    {"value": "e5m2", "block": "row", "store": "packed_native", "packed_axis": 1},
    {"value": "q2f", "store": "native", "scale_type": "ue8m0"},
]


@pytest.mark.parametrize(
    "options",
    [{"scheme": scheme} for scheme in PRESETS]
    + [{"scheme": "int4", "symmetric": False}]
    + [{"scheme": "custom", "custom": custom} for custom in CUSTOM],
    ids=str,
)
def test_the_example_reader_decodes_as_the_service_does(server, tmp_path, options):
    torch.manual_seed(0)
    save_file({"w": torch.randn(130, 9, 20)}, tmp_path / "input")
    job = server.run(tmp_path / "input", **options)
    plain = server.run(job["output_checkpoint_id"], scheme="f32")
    assert job["summary"]["quantized_count"] == 1
    ours = quantd.state_dict(server.download(job, tmp_path / "job") / "model.safetensors")
    theirs = load_file(server.download(plain, tmp_path / "plain") / "model.safetensors")
    assert torch.equal(ours["w"], theirs["w"])
