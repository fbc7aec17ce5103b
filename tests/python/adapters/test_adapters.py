"""Merged adapters against PEFT's own merge."""

import shutil

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2Config, GPT2LMHeadModel

from support.command_line import RefusedError, distance, edit_json, loaded, output, quantize, saved
from support.models.tiny_tokenizer import write_tokenizer
from support.trained_adapters import assert_merged, trained

PATTERNS = {"rank_pattern": {"q_proj": 2, r"1\.mlp\..*": 12}, "alpha_pattern": {r"0\..*v_proj": 3}}
# The base's family and settings, and the adapter's.
KINDS = {
    "lora": ("llama", {}, {}),
    "rslora": ("llama", {}, {"use_rslora": True}),
    "patterns": ("llama", {}, PATTERNS | {"use_rslora": True}),
    "dora": ("llama", {}, {"use_dora": True}),
    "biases": ("qwen2", {}, {"bias": "all"}),
    "lora_bias": ("qwen2", {}, {"lora_bias": True, "target_modules": ["q_proj"]}),
    "saved": ("llama", {}, {"modules_to_save": ["lm_head", "post_attention_layernorm"]}),
    "embedding": ("llama", {}, {"target_modules": ["embed_tokens", "lm_head"]}),
    "embedding_dora": ("llama", {}, {"target_modules": ["embed_tokens"], "use_dora": True}),
    "tied": ("qwen3", {"tie_word_embeddings": True}, {}),
    "conv1d": ("gpt2", {}, {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True}),
    "conv1d_unmarked": ("gpt2", {}, {"target_modules": ["c_proj"]}),
    "conv1d_dora": (
        "gpt2",
        {},
        {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True, "use_dora": True},
    ),
}


def base(folder, family, **settings):
    if family != "gpt2":
        return saved(folder, family, **settings)
    config = GPT2Config(vocab_size=320, n_embd=64, n_layer=2, n_head=2, n_positions=32)
    model = GPT2LMHeadModel(config).bfloat16()
    model.save_pretrained(folder)
    return model


@pytest.mark.parametrize("kind", KINDS)
def test_merged_weights_are_pefts(tmp_path, kind):
    family, settings, adapter = KINDS[kind]
    tuned = trained(base(tmp_path / "base", family, **settings), **adapter)
    tuned.save_pretrained(tmp_path / "adapter")
    if kind == "conv1d_unmarked":
        edit_json(tmp_path / "adapter/adapter_config.json", fan_in_fan_out=False)
    for stray in ("adapter_model_epoch1", "value_head"):
        save_file({"fc.weight": torch.ones(2, 2)}, tmp_path / f"adapter/{stray}.safetensors")
    flags = ["--scheme", "bf16", "--adapter", tmp_path / "adapter"]
    assert "is merged" in quantize(tmp_path / "base", tmp_path / "out", *flags)["adapter"]
    assert_merged(tmp_path / "out", tuned)


@pytest.mark.parametrize("way", ["beside", "beside_as_bin", "state_dict", "alone"])
def test_an_adapter_is_merged_however_it_comes(tmp_path, way):
    folder = tmp_path / "base"
    tuned = trained(saved(folder), use_dora=True, modules_to_save=["lm_head"])
    if way == "alone":
        tuned.peft_config["default"].base_model_name_or_path = str(folder)
        folder = tmp_path / "adapter"
    tuned.save_pretrained(folder, safe_serialization=way != "beside_as_bin")
    if way == "state_dict":
        (folder / "adapter_model.safetensors").unlink()
        save_file(tuned.state_dict(), folder / "model.safetensors")
    quantize(folder, tmp_path / "out", "--scheme", "bf16")
    assert_merged(tmp_path / "out", tuned)
    quantize(folder, tmp_path / "packed", "--runtime", "transformers")
    assert distance(output(loaded(AutoModelForCausalLM, tmp_path / "packed")), output(tuned)) < 0.08


@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.parametrize("saved_whole", [[], ["embed_tokens", "lm_head"]], ids=str)
def test_added_tokens_come_with_their_embeddings_and_tokenizer(tmp_path, is_tied, saved_whole):
    model = saved(tmp_path / "base", tie_word_embeddings=is_tied)
    model.resize_token_embeddings(352, mean_resizing=False)
    tuned = trained(model, modules_to_save=saved_whole or None)
    tuned.save_pretrained(tmp_path / "adapter", save_embedding_layers=True)
    write_tokenizer(tmp_path / "adapter", 352, "llama")
    (tmp_path / "base/special_tokens_map.json").write_text('{"eos_token": "<|endoftext|>"}')
    for scheme in ("bf16", "q8_0"):
        flags = ["--scheme", scheme, "--adapter", tmp_path / "adapter"]
        quantize(tmp_path / "base", tmp_path / scheme, *flags)
    assert_merged(tmp_path / "bf16", tuned)
    ours, theirs = (tmp_path / name / "tokenizer.json" for name in ("bf16", "adapter"))
    assert ours.read_text() == theirs.read_text()
    assert AutoTokenizer.from_pretrained(tmp_path / "bf16").eos_token == "<|im_end|>"


@pytest.mark.parametrize(
    ("settings", "stays_tied"),
    [
        ({"target_modules": ["embed_tokens"]}, False),
        ({"target_modules": ["lm_head"]}, False),
        ({"modules_to_save": ["embed_tokens"]}, False),
        ({"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}, True),
        ({"target_modules": ["embed_tokens"], "ensure_weight_tying": True}, True),
    ],
    ids=str,
)
@pytest.mark.parametrize("stored_as", ["model.embed_tokens", "lm_head"])
def test_a_tied_model_computes_what_was_trained(tmp_path, settings, stays_tied, stored_as):
    tuned = trained(saved(tmp_path / "base", tie_word_embeddings=True), **settings)
    weights = load_file(tmp_path / "base/model.safetensors")
    weights[f"{stored_as}.weight"] = weights.pop("model.embed_tokens.weight")
    save_file(weights, tmp_path / "base/model.safetensors")
    tuned.save_pretrained(tmp_path / "adapter")
    flags = ["--scheme", "f32", "--adapter", tmp_path / "adapter"]
    quantize(tmp_path / "base", tmp_path / "out", *flags)
    merged = loaded(AutoModelForCausalLM, tmp_path / "out", dtype=torch.float32)
    assert merged.config.tie_word_embeddings == stays_tied
    assert distance(output(merged), output(tuned)) < 0.02


def test_an_adapter_finds_a_base_that_was_saved_without_its_prefix(tmp_path):
    model = saved(tmp_path / "base", tie_word_embeddings=True)
    weights = load_file(tmp_path / "base/model.safetensors")
    bare = {name.removeprefix("model."): weight for name, weight in weights.items()}
    save_file(bare, tmp_path / "base/model.safetensors")
    tuned = trained(model)
    tuned.save_pretrained(tmp_path / "base")
    quantize(tmp_path / "base", tmp_path / "out", "--scheme", "bf16")
    assert_merged(tmp_path / "out", tuned)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (peft.IA3Config(target_modules=["v_proj"], feedforward_modules=[]), "IA3"),
        (peft.LoHaConfig(target_modules=["v_proj"]), "LOHA"),
        (peft.PromptTuningConfig(num_virtual_tokens=4, task_type="CAUSAL_LM"), "no tool.*PROMPT"),
        (peft.LoraConfig(target_modules=["v_proj"], init_lora_weights="pissa"), "pissa"),
        (peft.LoraConfig(target_modules=["v_proj"], layer_replication=[(0, 2)]), "no tool can"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_kinds_are_refused_by_name(tmp_path, config, cause):
    model = saved(tmp_path / "base").float()
    peft.get_peft_model(model, config).save_pretrained(tmp_path / "base")
    with pytest.raises(RefusedError, match=cause):
        quantize(tmp_path / "base", tmp_path / "out")


def test_the_state_dict_of_another_kind_is_refused_too(tmp_path):
    config = peft.IA3Config(target_modules=["v_proj"], feedforward_modules=[])
    weights = peft.get_peft_model(saved(tmp_path / "base"), config).state_dict()
    save_file(weights, tmp_path / "base/model.safetensors")
    config.save_pretrained(tmp_path / "base")
    with pytest.raises(RefusedError, match="IA3"):
        quantize(tmp_path / "base", tmp_path / "out")


def test_a_resized_embedding_without_its_head_is_refused(tmp_path):
    model = saved(tmp_path / "base")
    model.resize_token_embeddings(352, mean_resizing=False)
    tuned = trained(model, modules_to_save=["embed_tokens"])
    tuned.save_pretrained(tmp_path / "base", save_embedding_layers=False)
    with pytest.raises(RefusedError, match="352 embeddings and 320 rows in `lm_head"):
        quantize(tmp_path / "base", tmp_path / "out")


def test_what_cannot_be_merged_right_is_refused(tmp_path):
    tuned = trained(saved(tmp_path / "base"))
    tuned.save_pretrained(tmp_path / "adapter")
    for settings, cause in [
        ({"intermediate_size": 128}, "do not fit `model.layers.0.mlp.down_proj.weight`"),
        ({"num_hidden_layers": 1}, "the base has no `model.layers.1"),
    ]:
        saved(tmp_path / "other", **settings)
        with pytest.raises(RefusedError, match=cause):
            quantize(tmp_path / "other", tmp_path / "out", "--adapter", tmp_path / "adapter")
    save_file(tuned.state_dict(), tmp_path / "base/model.safetensors")
    with pytest.raises(RefusedError, match=r"not merged yet.*adapter_config\.json"):
        quantize(tmp_path / "base", tmp_path / "out")
    shutil.copy(tmp_path / "adapter/adapter_config.json", tmp_path / "base")
    edit_json(tmp_path / "base/adapter_config.json", use_dora=True)
    with pytest.raises(RefusedError, match="magnitudes"):
        quantize(tmp_path / "base", tmp_path / "out")


def test_the_command_line_sends_an_adapter_to_a_server(server, tmp_path):
    tuned = trained(saved(tmp_path / "base"))
    tuned.save_pretrained(tmp_path / "adapter")
    flags = ["--scheme", "bf16", "--adapter", tmp_path / "adapter", "--server", server.url]
    assert quantize(tmp_path / "base", tmp_path / "out", *flags)["job_id"]
    assert_merged(tmp_path / "out", tuned)
