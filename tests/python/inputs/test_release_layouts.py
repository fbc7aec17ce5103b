"""Each tool's layout of a quantized release is decoded, or refused by its cause."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from support.command_line import RefusedError, edit_json, quantize, warnings
from support.harness import file_fields, form
from support.models.quantized_releases import STYLES, compress, decompress, inkling_stack, release


def family_for(style):
    return "mistral3" if style == "nested" else "qwen3_moe"


def decoded(folder, output):
    quantize(folder, output, "--scheme", "f32")
    return load_file(output / "model.safetensors")


@pytest.mark.parametrize("style", STYLES)
def test_a_release_decodes_as_in_compressed_tensors_and_leaves_no_trace(tmp_path, style):
    source = release(family_for(style), style)
    expected = load_file(source.floats / "model.safetensors")
    # ModelOpt's global scale is a rounded reciprocal of the one that made the codes.
    tolerance = 3e-7 if "modelopt" in style else 0
    torch.testing.assert_close(
        decoded(source.folder, tmp_path / "out"), expected, rtol=tolerance, atol=0
    )
    assert source.quantized
    assert "quantization_config" not in (tmp_path / "out/config.json").read_text()
    assert not (tmp_path / "out/hf_quant_config.json").exists()


def test_a_stack_has_a_global_scale_for_each_expert(tmp_path):
    sizes = torch.tensor([1, 20, 0.1]).view(3, 1, 1)
    stored, values = inkling_stack("w2_weight", sizes * torch.randn(3, 8, 64))
    save_file(stored, tmp_path / "model.safetensors")
    found = decoded(tmp_path / "model.safetensors", tmp_path / "out")
    torch.testing.assert_close(found, {"w2_weight": values}, rtol=5e-7, atol=0)


@pytest.mark.parametrize("ending", ["_blocks", ".blocks"])
def test_mxfp4_in_blocks_is_decoded_under_any_name(tmp_path, ending):
    parts = compress(torch.randn(6, 64).bfloat16(), "mxfp4", None)
    stored = {
        f"mlp1_weight{ending}": parts["weight_packed"].view(2, 3, 2, 16),
        f"mlp1_weight{ending[0]}scales": parts["weight_scale"].view(2, 3, 2),
    }
    save_file(stored, tmp_path / "model.safetensors")
    found = decoded(tmp_path / "model.safetensors", tmp_path / "out")
    assert torch.equal(found["mlp1_weight"], decompress(parts, "mxfp4").view(2, 3, 64))


def without(ending):
    def change(folder):
        tensors = load_file(folder / "model.safetensors")
        del tensors[f"model.layers.0.self_attn.o_proj.{ending}"]
        save_file(tensors, folder / "model.safetensors")

    return change


def with_input_scales(folder):
    tensors = load_file(folder / "model.safetensors")
    tensors["model.layers.0.self_attn.o_proj.pre_quant_scale"] = torch.ones(128)
    save_file(tensors, folder / "model.safetensors")


def with_awq_layer(folder):
    layers = {"model.layers.0.mlp": {"quant_algo": "W4A16_AWQ"}}
    settings = {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    edit_json(folder / "hf_quant_config.json", quantization=settings)


def with_quark(**settings):
    settings = STYLES["quark"].settings | settings
    return lambda folder: edit_json(folder / "config.json", quantization_config=settings)


@pytest.mark.parametrize(
    ("style", "change", "cause"),
    [
        ("modelopt", without("weight_scale_2"), "cannot be decoded.*o_proj"),
        ("modelopt", without("weight_scale"), "o_proj"),
        ("modelopt", with_input_scales, "AWQ"),
        ("modelopt", with_awq_layer, "ModelOpt's W4A16_AWQ"),
        ("int4", without("weight_scale"), "o_proj.weight_packed"),
        ("quark", without("weight_scale"), "codes with no scales.*o_proj"),
        ("quark", with_quark(algo_config=[{"name": "rotation", "r4": True}]), "rotations"),
        ("quark", with_quark(layer_quant_config={"*": {"weight": {"dtype": "int4"}}}), "int4"),
    ],
)
def test_codes_that_would_be_misread_are_refused(tmp_path, style, change, cause):
    change(shutil.copytree(release("qwen3_moe", style).folder, tmp_path / "in"))
    with pytest.raises(RefusedError, match=f"already quantized.*{cause}"):
        quantize(tmp_path / "in", tmp_path / "out", "--scheme", "f32")


def test_modelopts_file_beside_floats_stays_out_of_the_result(tmp_path):
    source = release("qwen3_moe", "modelopt")
    shutil.copytree(source.floats, tmp_path / "in")
    shutil.copy(source.folder / "hf_quant_config.json", tmp_path / "in")
    report = quantize(tmp_path / "in", tmp_path / "out", "--runtime", "vllm")
    assert "hf_quant_config.json" in warnings(report)["ignored_files"]
    assert not (tmp_path / "out/hf_quant_config.json").exists()


@pytest.mark.parametrize(
    ("style", "runtime"),
    [("kimi_k25", "llama.cpp"), ("int8", "vllm"), ("modelopt", "vllm"), ("modelopt", "llama.cpp")],
)
def test_headers_give_the_plan_that_the_job_follows(server, tmp_path, style, runtime):
    source = release("qwen3_moe", style).folder
    headers = shutil.copytree(source, tmp_path / "headers")
    weights = (source / "model.safetensors").read_bytes()
    header = weights[: 8 + int.from_bytes(weights[:8], "little")]
    (headers / "model.safetensors").write_bytes(header)
    options = {"runtime": runtime, "effort": "fast"}
    lengths = {"lengths": json.dumps({"model.safetensors": len(weights)})}
    plan = server.call("/plans", *file_fields(headers), *form(options | lengths))
    report = server.report(server.run(source, **options))
    assert plan["output_bytes"] == report["summary"]["output_bytes"]
    assert [it["reason"] for it in plan["tensors"]] == [it["reason"] for it in report["tensors"]]
