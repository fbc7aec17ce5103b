"""Plans avoid what vLLM was seen to compute wrongly, or to round a second time."""

import json

import pytest
from safetensors.torch import load_file

from support.command_line import RefusedError, quantize, saved, warnings

VLLM = ["--runtime", "vllm"]


def with_experts(folder, hidden, inner):
    saved(folder, "qwen3_moe", hidden_size=hidden, moe_intermediate_size=inner, head_dim=128)
    return folder


def group_sizes(folder):
    config = json.loads((folder / "config.json").read_text())["quantization_config"]
    groups = config["config_groups"].values()
    return {group["weights"].get("group_size") for group in groups} - {None}


@pytest.mark.parametrize("scheme", ["int4", "int8"])
@pytest.mark.parametrize(
    ("hidden", "inner", "gpus", "group"),
    [(128, 256, 1, 64), (256, 128, 1, 64), (256, 512, 4, 64), (256, 512, 2, 128), (256, 64, 1, 32)],
)
def test_experts_get_a_group_that_marlin_reads(tmp_path, scheme, hidden, inner, gpus, group):
    model = with_experts(tmp_path / "model", hidden, inner)
    quantize(model, tmp_path / "out", *VLLM, "--scheme", scheme, "--tensor-parallel", str(gpus))
    assert group_sizes(tmp_path / "out") == {group}


@pytest.mark.parametrize("scheme", ["int4", "int8"])
def test_a_group_that_marlin_would_misread_is_refused(tmp_path, scheme):
    model = with_experts(tmp_path / "model", 256, 128)
    flags = ["--format", "compressed-tensors", "--scheme", scheme, "--group-size", "128"]
    with pytest.raises(RefusedError, match="use a smaller `group_size`"):
        quantize(model, tmp_path / "out", *flags)


def test_a_split_that_leaves_each_gpu_one_group_is_not_offered(tmp_path):
    report = quantize(with_experts(tmp_path / "model", 256, 512), tmp_path / "out", *VLLM)
    assert report["summary"]["tensor_parallel_sizes"] == [1, 2]


@pytest.mark.parametrize(
    ("flags", "has_zero_points"),
    [
        ("--runtime vllm --scheme int8", False),
        ("--format compressed-tensors --scheme int8 --group-size 64", False),
        ("--runtime vllm --scheme int4", True),
        ("--runtime transformers --scheme int8", True),
    ],
)
def test_int8_gets_no_zero_points_that_vllm_would_round(tmp_path, flags, has_zero_points):
    saved(tmp_path / "model")
    report = quantize(tmp_path / "model", tmp_path / "out", "--symmetric=false", *flags.split())
    names = load_file(tmp_path / "out/model.safetensors")
    assert any(name.endswith("zero_point") for name in names) == has_zero_points
    assert ("int8_symmetric" in warnings(report)) != has_zero_points


def test_strict_refuses_to_leave_zero_points_out(tmp_path):
    saved(tmp_path / "model")
    with pytest.raises(RefusedError, match="leave out `symmetric` or `strict`"):
        quantize(tmp_path / "model", tmp_path / "out", *VLLM, "--symmetric=false", "--strict")
