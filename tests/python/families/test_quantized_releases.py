"""Releases in FP8 and MXFP4, as inputs."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from support.models import disk_layouts
from support.models.families import family_folder, load, logits

STACK = "model.layers.0.mlp.experts.gate_up_proj"


def write(folder, tensors, **quantization):
    config = {"model_type": "any", "quantization_config": {"quant_method": "fp8", **quantization}}
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors")
    return folder


def decoded(server, folder):
    job = server.run(folder, scheme="f32")
    return load_file(server.download(job, folder / "decoded") / "model.safetensors")


@pytest.mark.parametrize("name", ["gpt_oss-mxfp4", "qwen3_moe-fp8"])
def test_a_decoded_release_gives_the_logits_that_transformers_gets_from_it(server, tmp_path, name):
    plain = server.download(server.run(family_folder(name), scheme="f32"), tmp_path)
    expected = load_file(family_folder(name) / "logits")["logits"]
    torch.testing.assert_close(logits(load(plain)), expected, rtol=1e-4, atol=1e-4)


def test_mistrals_scales_are_applied_or_dropped(server, tmp_path):
    parts = disk_layouts.static_fp8(torch.randn(64, 96).bfloat16())
    found = decoded(server, write(tmp_path, {f"fc{end}": part for end, part in parts.items()}))
    expected = parts[".weight"].float() * parts[".weight_scale_inv"].float()
    torch.testing.assert_close(found, {"fc.weight": expected}, rtol=0, atol=0)


def fp8_stack(rows, columns):
    experts = [disk_layouts.block_fp8(n * torch.randn(rows, columns)) for n in (1, 2, 3)]
    return {
        STACK: torch.stack([expert[".weight"] for expert in experts]),
        f"{STACK}_scale_inv": torch.stack([expert[".weight_scale_inv"] for expert in experts]),
        f"{STACK}_activation_scale": torch.ones(3),
    }


def test_a_stack_of_fp8_experts_is_decoded_by_its_tiles(server, tmp_path):
    stored = fp8_stack(256, 192)
    scales = stored[f"{STACK}_scale_inv"].repeat_interleave(128, 1).repeat_interleave(128, 2)
    found = decoded(server, write(tmp_path, stored, weight_block_size=[128, 128]))
    expected = stored[STACK].float() * scales[..., :192]
    torch.testing.assert_close(found, {STACK: expected}, rtol=0, atol=0)


@pytest.mark.parametrize(
    "stored",
    [fp8_stack(192, 256), {f"{STACK}_blocks": torch.ones(2, 4, 2, 16, dtype=torch.uint8)}],
    ids=["tiles that do not divide an expert's rows", "blocks without scales"],
)
def test_a_stack_that_cannot_be_decoded_is_refused(server, tmp_path, stored):
    with pytest.raises(RuntimeError, match=f"already_quantized.*{STACK}|{STACK}.*already_q"):
        server.run(write(tmp_path, stored), scheme="int8")
