"""compressed-tensors results in the real loader."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer, FineGrainedFP8Config

from support.harness import SMOLLM2, model_folder
from support.models.families import default_model

SCHEMES = {
    "int8": {"scheme": "int8"},
    "int8_grouped_asymmetric": {
        "scheme": "int8",
        "group_size": 64,
        "symmetric": False,
        "runtime": "transformers",
    },
    "w8a8": {"scheme": "int8", "activations": "dynamic"},
    "int4": {"scheme": "int4"},
    "int4_signed": {"scheme": "int4", "signed_scales": True},
    "int4_asymmetric": {"scheme": "int4", "symmetric": False},
    "int2": {"scheme": "int2"},
    "int3": {"scheme": "int3"},
    "int5_asymmetric": {"scheme": "int5", "symmetric": False},
    "int6": {"scheme": "int6"},
    "fp8": {"scheme": "fp8"},
    "fp8_weights": {"scheme": "fp8", "activations": "none"},
    "fp8_block": {"scheme": "fp8_block"},
    "nvfp4": {"scheme": "nvfp4"},
    "mxfp4": {"scheme": "mxfp4"},
    "mxfp8": {"scheme": "mxfp8"},
    "mxfp8_dynamic": {"scheme": "mxfp8", "activations": "dynamic"},
    "mixed": {
        "scheme": "int4",
        "rules": [
            {"match": "*.0.self_attn.[qkv]_proj.weight", "scheme": "int8"},
            {"match": "*.1.self_attn.[qkv]_proj.weight", "scheme": "keep"},
            {"match": "*.0.self_attn.o_proj.weight", "scheme": "nvfp4"},
        ],
    },
}
# The norm of the difference of the logits, over the norm of the logits. Where the loader also
# rounds activations to 8 bits, which a dequantized copy does not, that noise comes on top.
WEIGHTS_ONLY_TOLERANCE = 0.03
ACTIVATIONS_TOLERANCE = 0.2


def logits(folder, tokens):
    model, loading = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(loading[key] for key in ("missing_keys", "unexpected_keys", "mismatched_keys"))
    with torch.no_grad():
        return model(tokens).logits.float()


def distance(ours, theirs):
    return float((ours - theirs).norm() / theirs.norm())


def codes(job):
    return [warning["code"] for warning in job["warnings"]]


def assert_loads(server, job, tmp_path, tokens):
    plain = server.run(job["output_checkpoint_id"], scheme="bf16")
    packed = server.download(job, tmp_path / "packed")
    groups = json.loads((packed / "config.json").read_text())["quantization_config"][
        "config_groups"
    ]
    dynamic = any("input_activations" in group for group in groups.values())
    expected = logits(server.download(plain, tmp_path / "plain"), tokens)
    found = distance(logits(packed, tokens), expected)
    print(f"logits differ by {found:.4f}")
    assert found <= (ACTIVATIONS_TOLERANCE if dynamic else WEIGHTS_ONLY_TOLERANCE)
    for finished in (plain, job):
        server.delete(finished)
    for folder in ("packed", "plain"):
        shutil.rmtree(tmp_path / folder)


@pytest.fixture(scope="module")
def smollm2(server):
    folder = model_folder(SMOLLM2)
    text = "The capital of France is Paris, and the river that runs through it is called the"
    return server.upload(folder), AutoTokenizer.from_pretrained(folder)(text, return_tensors="pt")


@pytest.mark.parametrize("scheme", SCHEMES)
def test_smollm2_loads(server, smollm2, tmp_path, scheme):
    checkpoint, prompt = smollm2
    job = server.run(checkpoint, format="compressed-tensors", **SCHEMES[scheme])
    assert job["summary"]["quantized_count"] == (207 if scheme == "mixed" else 210)
    assert "tokenizer.json" in [file["path"] for file in job["files"]]
    assert_loads(server, job, tmp_path, prompt.input_ids)


# These meet every scheme here, and the tests in `families` give every family the usual ones.
SAMPLE = ["llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text", "qwen3_moe"]
TOKENS = torch.arange(24).mul(13).unsqueeze(0)


@pytest.mark.parametrize("shard_size", ["1GB", "150KB"])
@pytest.mark.parametrize("family", SAMPLE)
def test_each_family_loads_in_every_scheme_that_has_no_warning(
    server, tmp_path, family, shard_size
):
    default_model(family).save_pretrained(tmp_path / "input", max_shard_size=shard_size)
    checkpoint, loaded = server.upload(tmp_path / "input"), []
    for name, options in SCHEMES.items():
        job = server.run(checkpoint, format="compressed-tensors", **options)
        assert "untested_architecture" not in codes(job)
        if "experts_need_vllm" not in codes(job):
            print(name)
            assert_loads(server, job, tmp_path, TOKENS)
            loaded.append(name)
    assert len(loaded) == (11 if family == "qwen3_moe" else len(SCHEMES))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("scheme", ["int4", "fp8", "nvfp4", "mxfp4"])
def test_other_float_types_and_a_quantized_head_load(server, tmp_path, dtype, scheme):
    default_model("llama", dtype).save_pretrained(tmp_path / "input")
    rules = [{"match": "*", "scheme": scheme}]
    job = server.run(tmp_path / "input", format="compressed-tensors", scheme=scheme, rules=rules)
    assert job["summary"]["quantized_count"] == 15
    assert_loads(server, job, tmp_path, TOKENS)


def test_fused_experts_are_split_as_loaders_read_them(server, tmp_path):
    model, jobs = default_model("qwen3_moe"), []
    for original_format in (True, False):
        folder = tmp_path / str(original_format)
        model.save_pretrained(folder, save_original_format=original_format)
        job = server.run(folder, format="compressed-tensors", scheme="int4")
        jobs.append(load_file(server.download(job, tmp_path / job["id"]) / "model.safetensors"))
    assert any(name.endswith("gate_up_proj") for name in load_file(folder / "model.safetensors"))
    torch.testing.assert_close(jobs[0], jobs[1], rtol=0, atol=0)


def test_a_tied_pytorch_checkpoint_loads_with_one_copy(server, tmp_path):
    model = default_model("llama", tie_word_embeddings=True)
    model.config.save_pretrained(tmp_path / "input")
    torch.save(model.state_dict(), tmp_path / "input/pytorch_model.bin")
    job = server.run(tmp_path / "input", format="compressed-tensors", scheme="int8")
    head = next(t for t in server.report(job)["tensors"] if t["name"] == "lm_head.weight")
    assert (head["action"], head["reason"]) == ("dropped", "tied_head")
    assert_loads(server, job, tmp_path, TOKENS)


def test_a_vision_tower_is_kept_and_the_folder_loads(server, tmp_path):
    from transformers import CLIPVisionConfig, LlavaConfig, LlavaForConditionalGeneration

    vision = CLIPVisionConfig(
        hidden_size=64, intermediate_size=64, num_hidden_layers=2, num_attention_heads=2
    )
    config = LlavaConfig(vision_config=vision, text_config=default_model("llama").config)
    LlavaForConditionalGeneration(config).bfloat16().save_pretrained(tmp_path / "input")
    job = server.run(tmp_path / "input", format="compressed-tensors", scheme="int4")
    assert job["summary"]["quantized_count"] == 14
    assert codes(job) == ["untested_architecture", "not_evaluated"]
    folder = server.download(job, tmp_path / "out")
    _, loading = LlavaForConditionalGeneration.from_pretrained(
        folder, transformers_weights=None, output_loading_info=True
    )
    assert not any(loading.values())


def test_an_fp8_release_is_decoded_with_its_scales_and_quantized_again(server, tmp_path):
    from safetensors.torch import save_file

    model = default_model("llama", intermediate_size=192)
    model.config.quantization_config = FineGrainedFP8Config().to_dict()
    model.config.save_pretrained(tmp_path / "input")
    stored, expected = dict(model.state_dict()), {}
    for name in [name for name in stored if "proj" in name]:
        rows, cols = stored[name].shape
        scales = torch.rand(-(-rows // 128), -(-cols // 128)) / 1000 + 0.001
        spread = scales.repeat_interleave(128, 0).repeat_interleave(128, 1)[:rows, :cols]
        stored[name] = (stored[name] / spread).clamp(-448, 448).to(torch.float8_e4m3fn)
        stored[f"{name}_scale_inv"], expected[name] = scales, stored[name].float() * spread
    save_file(stored, tmp_path / "input/model.safetensors")

    plain = server.download(server.run(tmp_path / "input", scheme="f32"), tmp_path / "f32")
    decoded = load_file(plain / "model.safetensors")
    assert decoded.keys() == model.state_dict().keys()
    torch.testing.assert_close({name: decoded[name] for name in expected}, expected, rtol=0, atol=0)
    job = server.run(tmp_path / "input", format="compressed-tensors", scheme="int8")
    assert (
        distance(logits(server.download(job, tmp_path / "int8"), TOKENS), logits(plain, TOKENS))
        < 0.05
    )
