"""Releases that the tools themselves export, held against those tools' own decoding.

CI does not run this, since it needs packages that it does not install:

    pip install --no-deps --target TOOLS nvidia-modelopt==0.49.0 amd-quark==0.13 omegaconf \\
        antlr4-python3-runtime==4.9.3 pulp nvidia-ml-py ninja onnxslim colorama
    PATH=$PATH:TOOLS/bin PYTHONPATH=TOOLS pytest tests/python/inputs/real_exporters.py
"""

import copy
import shutil

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from support import decoded
from support.command_line import quantize
from support.models import families

SOURCE = "llama"


def original():
    return AutoModelForCausalLM.from_pretrained(families.family_folder(SOURCE))


def our_values(release, folder):
    quantize(release, folder / "plain", "--scheme", "f32")
    assert not (folder / "plain/hf_quant_config.json").exists()
    families.load(folder / "plain")
    return load_file(folder / "plain/model.safetensors")


def count_carried(release, folder, *flags):
    report = quantize(release, folder / "result", *flags)
    carried = [it for it in report["tensors"] if it["reason"] == "carried_over"]
    assert all(it["relative_error"] < 1e-3 for it in carried)
    return len(carried)


def modelopt_values(stored, module, shape):
    from modelopt.torch.quantization import qtensor

    codes, scale = stored[f"{module}.weight"], stored[f"{module}.weight_scale"]
    if f"{module}.weight_scale_2" in stored:
        scales = {"scale": scale, "double_scale": stored[f"{module}.weight_scale_2"]}
        tensor = qtensor.NVFP4QTensor(shape, torch.float32, codes)
        return tensor.dequantize(**scales, block_sizes={-1: 16})
    if codes.dtype == torch.uint8:
        tensor = qtensor.MXFP4QTensor(shape, torch.float32, codes)
        return tensor.dequantize(scale=scale.reshape(-1, 1), block_sizes={-1: 32})
    if scale.dtype == torch.uint8:
        return qtensor.MXFP8QTensor(shape, torch.float32, codes).dequantize(scale=scale)
    tensor = qtensor.FP8QTensor(shape, torch.float32, codes)
    if scale.ndim == 4:
        return tensor.dequantize(scale=scale[:, 0, :, 0], block_sizes={-1: 128, -2: 128})
    return tensor.dequantize(scale=scale.reshape(-1, 1))


@pytest.mark.parametrize(
    ("recipe", "flags"),
    [
        ("NVFP4_DEFAULT_CFG", []),
        ("FP8_DEFAULT_CFG", ["--scheme", "fp8"]),
        ("FP8_PER_CHANNEL_PER_TOKEN_CFG", ["--scheme", "fp8"]),
        ("FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG", ["--scheme", "fp8_block", "--activations", "none"]),
        ("MXFP8_DEFAULT_CFG", ["--scheme", "mxfp8"]),
        ("MXFP4_DEFAULT_CFG", []),
    ],
)
def test_modelopt(tmp_path, monkeypatch, recipe, flags):
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint

    # The exporter runs the model to find fused layers, and its simulated rounding needs a GPU.
    monkeypatch.setattr(mtq.nn.TensorQuantizer, "_fake_quantize", lambda _, inputs: inputs)
    settings = copy.deepcopy(getattr(mtq, recipe))
    model = mtq.quantize(original(), settings, lambda model: model(families.TOKENS))
    export_hf_checkpoint(model, export_dir=tmp_path / "release")
    stored = load_file(tmp_path / "release/model.safetensors")
    found, weights = our_values(tmp_path / "release", tmp_path), original().state_dict()
    modules = [name.removesuffix(".weight_scale") for name in stored if name.endswith("t_scale")]
    modules = [module for module in modules if module.endswith("_proj")]
    assert len(modules) == 14
    for module in modules:
        values, weight = found[f"{module}.weight"], weights[f"{module}.weight"].float()
        expected = modelopt_values(stored, module, values.shape)
        torch.testing.assert_close(values, expected, rtol=0, atol=0)
        assert (values - weight).norm() < 0.15 * weight.norm()
    assert count_carried(tmp_path / "release", tmp_path, "--runtime", "vllm", *flags) == 14


@pytest.mark.parametrize("scheme", ["W4A16", "W4A16_ASYM", "NVFP4A16", "MXFP4A16", "W8A16"])
def test_llm_compressor(tmp_path, scheme):
    from llmcompressor import model_free_ptq

    source = shutil.copytree(families.family_folder(SOURCE), tmp_path / "source")
    ignored = ["lm_head", "model.embed_tokens"]
    model_free_ptq(source, tmp_path / "release", scheme=scheme, ignore=ignored, device="cpu")
    expected = decoded.load(tmp_path / "release").state_dict()
    # transformers rounds the decoded weights to BF16.
    torch.testing.assert_close(
        our_values(tmp_path / "release", tmp_path), expected, rtol=2**-7, atol=0, check_dtype=False
    )
    assert count_carried(tmp_path / "release", tmp_path, "--runtime", "vllm") == 14


def test_quark(tmp_path):
    from quark.torch import LLMTemplate, ModelQuantizer, export_safetensors

    settings = LLMTemplate.get("llama").get_config("mxfp4")
    model = ModelQuantizer(settings).quantize_model(original(), [families.TOKENS])
    layers = {name: it for name, it in model.named_modules() if name.endswith("_proj")}
    expected = {f"{name}.weight": it.get_quant_weight(it.weight) for name, it in layers.items()}
    export_safetensors(model, tmp_path / "release")
    found = our_values(tmp_path / "release", tmp_path)
    assert len(expected) == 14
    assert all(torch.equal(found[name], values.float()) for name, values in expected.items())
    assert count_carried(tmp_path / "release", tmp_path, "--runtime", "mlx") == 14
