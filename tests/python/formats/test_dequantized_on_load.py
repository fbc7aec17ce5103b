"""transformers has one scheme for all dense layers if it dequantizes them as it loads."""

import json

import pytest
from transformers import AutoModelForCausalLM, CompressedTensorsConfig

from support.command_line import (
    RefusedError,
    distance,
    loaded,
    loading,
    output,
    quantize,
    saved,
    warnings,
)
from support.models.encoders import add_modules, save_encoder

INT4 = ["--format", "compressed-tensors", "--scheme", "int4"]
ZERO_POINTS = ["--symmetric", "false"]


def with_rule(scheme, layers="*.0.mlp.*"):
    return [*INT4, "--rule", f"{layers}.weight={scheme}"]


@pytest.mark.parametrize("scheme", ["int3", "int6", "int8", "fp8"])
@pytest.mark.parametrize("cause", ["zero points", "sentence-transformers"])
def test_a_mix_that_has_to_be_dequantized_is_left_to_vllm(tmp_path, cause, scheme):
    folder, flags = tmp_path / "model", with_rule(scheme)
    saved(folder)
    if cause == "zero points":
        flags += ZERO_POINTS
    else:
        add_modules(folder, "lasttoken", 128)
    report = quantize(folder, tmp_path / "out", *flags)
    assert "transformers" not in loading(report)
    assert cause in warnings(report)["needs_vllm"]
    with pytest.raises(ValueError, match="only in one scheme"):
        AutoModelForCausalLM.from_pretrained(tmp_path / "out")


def test_such_a_mix_is_refused_where_vllm_is_no_way_out(tmp_path):
    folder = save_encoder(tmp_path / "model", "bert", pooling="mean")
    with pytest.raises(RefusedError, match="only in one scheme"):
        quantize(folder, tmp_path / "out", *with_rule("int8", "*.0.output.dense"))


def test_experts_may_have_a_scheme_of_their_own(tmp_path):
    saved(tmp_path / "model", "qwen3_moe")
    flags = ["--runtime", "transformers", "--scheme", "int8", *ZERO_POINTS]
    quantize(tmp_path / "model", tmp_path / "out", *flags)
    settings = json.loads((tmp_path / "out/config.json").read_text())["quantization_config"]
    assert settings["dequantize"]
    assert len(settings["config_groups"]) == 2
    quantize(tmp_path / "out", tmp_path / "floats", "--scheme", "bf16")
    ours, decoded = (loaded(AutoModelForCausalLM, tmp_path / it) for it in ("out", "floats"))
    assert distance(output(ours), output(decoded)) < 0.03


@pytest.mark.parametrize("scheme", ["int2", "int3", "int5", "int6", "int8", "fp8"])
def test_a_mix_raises_an_error_if_the_user_passes_dequantize(tmp_path, scheme):
    saved(tmp_path / "model")
    quantize(tmp_path / "model", tmp_path / "out", *with_rule(scheme))
    asked = CompressedTensorsConfig(dequantize=True)
    with pytest.raises(RuntimeError):
        AutoModelForCausalLM.from_pretrained(tmp_path / "out", quantization_config=asked)
