"""Adapters from other trainers than today's PEFT, and on other models than plain decoders."""

import json

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from support import mlx_models
from support.command_line import RefusedError, distance, edit_json, loaded, output, quantize, saved
from support.mlx_models import in_f32, mlx_lm, mx
from support.models import families
from support.trained_adapters import assert_computes, merged, trained

STACKS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
STEM = "base_model.model."


def error_of(result, model):
    return distance(families.logits(families.load(result)), families.logits(model))


def save_factors(folder, factors, **settings):
    folder.mkdir()
    tensors = {f"{STEM}{name}.weight": it.contiguous() for name, it in factors.items()}
    save_file(tensors, folder / "adapter_model.safetensors")
    usual = {"peft_type": "LORA", "r": 2, "lora_alpha": 2}
    (folder / "adapter_config.json").write_text(json.dumps(usual | settings))


@pytest.mark.parametrize("kind", ["lora", "dora"])
@pytest.mark.parametrize("name", ["qwen3", "qwen3_moe", "mixtral", "gpt_oss", "granitemoe"])
def test_an_adapter_of_mlx_lms_gives_what_mlx_lm_runs(tmp_path, name, kind):
    from mlx.utils import tree_flatten
    from mlx_lm.tuner.utils import linear_to_lora_layers

    base = in_f32(name, tmp_path / "base")
    quantize(base, tmp_path / "mlx", "--format", "mlx", "--scheme", "f32")
    model, _ = mlx_lm.utils.load_model(tmp_path / "mlx")
    model.freeze()
    parameters = {"rank": 4, "scale": 3.0, "dropout": 0.0}
    if kind == "dora" or name == "qwen3":
        parameters["keys"] = ["self_attn.q_proj", "self_attn.o_proj", "model.embed_tokens"]
    linear_to_lora_layers(model, 2, parameters, use_dora=kind == "dora")
    mx.random.seed(0)
    moved = tree_flatten(model.trainable_parameters())
    moved = {key: it + 0.02 * mx.random.normal(it.shape) for key, it in moved}
    model.load_weights(list(moved.items()), strict=False)
    (tmp_path / "adapter").mkdir()
    mx.save_safetensors(str(tmp_path / "adapter/adapters.safetensors"), moved)
    mx.save_safetensors(str(tmp_path / "adapter/0000100_adapters.safetensors"), moved)
    settings = {
        "fine_tune_type": kind,
        "model": str(tmp_path / "mlx"),
        "lora_parameters": parameters,
    }
    (tmp_path / "adapter/adapter_config.json").write_text(json.dumps(settings))
    expected = model(mx.array(families.TOKENS.numpy()))
    assert mlx_models.distance(mlx_models.logits(tmp_path / "mlx"), expected) > 0.01
    merged(tmp_path / "adapter", tmp_path / "on_its_own_base")
    merged(base, tmp_path / "on_the_original", tmp_path / "adapter")
    for result in tmp_path.glob("on_*"):
        found = families.logits(families.load(result)).numpy()
        assert mlx_models.distance(found, expected) < 1e-3

    edit_json(tmp_path / "adapter/adapter_config.json", fine_tune_type="full")
    with pytest.raises(RefusedError, match=r"mlx_lm\.fuse"):
        merged(tmp_path / "adapter", tmp_path / "refused")


@pytest.mark.parametrize("form", ["tinker", "one_module_each"])
@pytest.mark.parametrize("name", ["qwen3_moe", "qwen3_moe-stacked", "qwen3_vl_moe", "gpt_oss"])
def test_factors_for_each_projection_reach_experts_in_any_layout(tmp_path, name, form):
    model, factors = families.load(in_f32(name, tmp_path / "base")), {}
    module = next(key for key, _ in model.named_modules() if key.endswith("1.mlp.experts"))
    experts = model.get_submodule(module)
    if name == "gpt_oss":
        pair, down = experts.gate_up_proj.data.mT, experts.down_proj.data.mT
        gate, up = pair[:, 0::2], pair[:, 1::2]
    else:
        (gate, up), down = experts.gate_up_proj.data.chunk(2, dim=1), experts.down_proj.data
    for short, long, stack in [("w1", "gate", gate), ("w3", "up", up), ("w2", "down", down)]:
        # Tinker's experts share the factor on the side of the residual stream.
        count, outputs, inputs = stack.shape
        a = 0.1 * torch.randn(count if short == "w2" else 1, 2, inputs)
        b = 0.1 * torch.randn(1 if short == "w2" else count, outputs, 2)
        stack += b @ a
        for half, factor in {"A": a, "B": b}.items():
            if form == "tinker":
                factors[f"model.layers.1.mlp.experts.{short}.lora_{half}"] = factor
            else:
                each = enumerate(factor.expand(count, -1, -1).clone())
                factors |= {f"{module}.{at}.{long}_proj.lora_{half}": it for at, it in each}
    if form == "tinker":
        a, b = 0.1 * torch.randn(2, 128), 0.1 * torch.randn(384, 2)
        model.lm_head.weight.data += b @ a
        factors |= {"model.unembed_tokens.lora_A": a, "model.unembed_tokens.lora_B": b}
    save_factors(tmp_path / "adapter", factors)
    merged(tmp_path / "base", tmp_path / "out", tmp_path / "adapter")
    assert error_of(tmp_path / "base", model) > 0.01
    assert error_of(tmp_path / "out", model) < 1e-3


def test_tinkers_projections_reach_the_rows_of_a_fused_one(tmp_path):
    model, factors = families.load(in_f32("qwen3_5_text", tmp_path / "base")), {}
    fused = model.model.layers[0].linear_attn.in_proj_qkv.weight.data
    for part, rows in zip("qkv", fused.split([128, 128, 384]), strict=True):
        a, b = 0.1 * torch.randn(2, 128), 0.1 * torch.randn(len(rows), 2)
        rows += b @ a
        module = f"model.layers.0.linear_attn.in_proj_{part}"
        factors |= {f"{module}.lora_A": a, f"{module}.lora_B": b}
    save_factors(tmp_path / "adapter", factors)
    merged(tmp_path / "base", tmp_path / "out", tmp_path / "adapter")
    assert error_of(tmp_path / "out", model) < 1e-3


def test_the_factors_of_an_earlier_peft_are_told_by_their_shapes(tmp_path):
    base = in_f32("qwen3_moe", tmp_path / "base")
    tuned = trained(families.load(base), target_modules=[], target_parameters=STACKS)
    tuned.save_pretrained(tmp_path / "adapter")
    tensors = load_file(tmp_path / "adapter/adapter_model.safetensors")
    for name in [name for name in tensors if "lora_A" in name]:
        other = name.replace("lora_A", "lora_B")
        a, b = tensors[name].unflatten(0, (4, -1)), tensors[other].unflatten(1, (-1, 4))
        tensors[name] = b.permute(2, 1, 0).flatten(0, 1).contiguous()
        tensors[other] = a.permute(2, 1, 0).flatten(1).contiguous()
    save_file(tensors, tmp_path / "adapter/adapter_model.safetensors")
    edit_json(tmp_path / "adapter/adapter_config.json", peft_version="0.18.0")
    merged(base, tmp_path / "out", tmp_path / "adapter")
    assert error_of(tmp_path / "out", tuned) < 1e-3


@pytest.mark.parametrize("name", ["gpt_oss-mxfp4", "qwen3_moe-fp8"])
def test_the_experts_of_a_quantized_release_keep_their_update(tmp_path, name):
    base = families.family_folder(name)
    merged(base, tmp_path / "floats")
    stacks = [f"1.{stack}" for stack in STACKS]
    tuned = trained(families.load(tmp_path / "floats"), target_modules=[], target_parameters=stacks)
    tuned.save_pretrained(tmp_path / "adapter")
    merged(base, tmp_path / "out", tmp_path / "adapter")
    assert error_of(tmp_path / "out", tuned) < 0.1 * error_of(tmp_path / "floats", tuned)
    report = merged(base, tmp_path / "gguf", tmp_path / "adapter", "q8_0")
    schemes = {it["name"]: it["scheme"] for it in report["tensors"]}
    assert schemes["blk.1.ffn_up_exps.weight"] == "q8_0"
    assert schemes["blk.0.ffn_up_exps.weight"] == ("mxfp4" if "mxfp4" in name else "q8_0")


@pytest.mark.parametrize("task", ["CAUSAL_LM", None])
@pytest.mark.parametrize(
    ("kind", "sizes", "embedding"),
    [
        ("bloom", {"n_layer": 2, "n_head": 2, "hidden_size": 64}, "word_embeddings"),
        ("falcon", {"num_hidden_layers": 2, "num_attention_heads": 2}, "word_embeddings"),
        ("gpt2", {"n_layer": 2, "n_head": 2, "n_embd": 64}, "wte"),
        ("opt", {"num_hidden_layers": 2, "num_attention_heads": 2, "ffn_dim": 64}, "embed_tokens"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_tie_is_found_whatever_the_names(tmp_path, kind, sizes, embedding, task):
    config = transformers.AutoConfig.for_model(kind, vocab_size=320, **{"hidden_size": 64} | sizes)
    model = transformers.AutoModelForCausalLM.from_config(config)
    model.save_pretrained(tmp_path / "base")
    tuned = trained(model, target_modules=[embedding], task_type=task)
    tuned.save_pretrained(tmp_path / "adapter")
    merged(tmp_path / "base", tmp_path / "out", tmp_path / "adapter")
    assert not assert_computes(tmp_path / "out", tuned).config.tie_word_embeddings


def test_fan_in_fan_out_means_nothing_for_a_square_linear_layer(tmp_path):
    tuned = trained(saved(tmp_path / "base", head_dim=32), target_modules=["q_proj", "o_proj"])
    tuned.save_pretrained(tmp_path / "adapter")
    edit_json(tmp_path / "adapter/adapter_config.json", fan_in_fan_out=True)
    merged(tmp_path / "base", tmp_path / "out", tmp_path / "adapter")
    assert_computes(tmp_path / "out", tuned)


def test_tokens_that_were_trained_by_themselves_replace_their_rows(tmp_path):
    model = saved(tmp_path / "base", tie_word_embeddings=True).float()
    tuned = peft.get_peft_model(model, peft.TrainableTokensConfig(token_indices=[26, 13, 156]))
    with torch.no_grad():
        model.model.embed_tokens.trainable_tokens_delta["default"].normal_(std=0.1)
    tuned.save_pretrained(tmp_path / "adapter")
    merged(tmp_path / "base", tmp_path / "out", tmp_path / "adapter")
    assert assert_computes(tmp_path / "out", tuned.eval()).config.tie_word_embeddings


@pytest.mark.parametrize("kind", ["bert", "roberta", "distilbert", "modernbert"])
def test_a_classifier_joins_an_encoder_that_was_saved_for_masked_words(tmp_path, kind):
    sizes = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(kind, vocab_size=320, pad_token_id=1, **sizes)
    pretraining = transformers.AutoModelForMaskedLM
    pretraining = transformers.AutoModelForPreTraining if kind == "bert" else pretraining
    pretraining.from_config(config).save_pretrained(tmp_path / "base")
    classifying = transformers.AutoModelForSequenceClassification
    model = classifying.from_pretrained(tmp_path / "base", num_labels=3)
    tuned = trained(model, target_modules="all-linear", task_type="SEQ_CLS")
    tuned.save_pretrained(tmp_path / "adapter")
    merged(tmp_path / "base", tmp_path / "out", tmp_path / "adapter")
    found = assert_computes(tmp_path / "out", tuned, classifying)
    assert found.config.architectures == [type(model).__name__]


def test_a_vit_takes_todays_names_and_a_classifier_of_another_size(tmp_path):
    sizes = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 32}
    classifying = transformers.AutoModelForImageClassification
    config = transformers.ViTConfig(num_labels=10, intermediate_size=128, **sizes)
    classifying.from_config(config).save_pretrained(tmp_path / "base")
    model = classifying.from_pretrained(
        tmp_path / "base", num_labels=3, ignore_mismatched_sizes=True
    )
    settings = {"target_modules": "all-linear", "modules_to_save": ["classifier"]}
    tuned = trained(model, task_type=None, **settings)
    tuned.save_pretrained(tmp_path / "adapter")
    merged(tmp_path / "base", tmp_path / "out", tmp_path / "adapter")
    pixels = torch.randn(2, 3, 32, 32)
    with torch.no_grad():
        found = loaded(classifying, tmp_path / "out")(pixels).logits
        assert distance(found, tuned(pixels).logits) < 1e-4


def test_an_encoder_and_decoder_takes_a_lora_but_is_not_untied(tmp_path):
    sizes = {"d_model": 64, "d_ff": 64, "num_layers": 1, "num_heads": 2, "d_kv": 32}
    config = transformers.T5Config(vocab_size=320, decoder_start_token_id=0, **sizes)
    model = transformers.T5ForConditionalGeneration(config)
    model.save_pretrained(tmp_path / "base")
    for name, targets in {"plain": ["q", "v"], "head": ["lm_head"]}.items():
        tuned = trained(model, target_modules=targets, task_type="SEQ_2_SEQ_LM")
        tuned.save_pretrained(tmp_path / name)
        if name == "plain":
            merged(tmp_path / "base", tmp_path / "out", tmp_path / name)
            tokens = {"input_ids": families.TOKENS % 320, "labels": families.TOKENS % 320}
            with torch.no_grad():
                found = loaded(type(model), tmp_path / "out")(**tokens).logits
                assert distance(found, tuned(**tokens).logits) < 1e-4
    with pytest.raises(RefusedError, match="ties them in a way"):
        merged(tmp_path / "base", tmp_path / "refused", tmp_path / "head")


def test_a_merged_classifier_is_quantized_for_transformers(tmp_path):
    saved(tmp_path / "base")
    classifying = transformers.AutoModelForTokenClassification
    tuned = trained(classifying.from_pretrained(tmp_path / "base"), task_type="TOKEN_CLS")
    tuned.save_pretrained(tmp_path / "adapter")
    flags = ["--runtime", "transformers", "--adapter", tmp_path / "adapter"]
    quantize(tmp_path / "base", tmp_path / "out", *flags)
    assert distance(output(loaded(classifying, tmp_path / "out")), output(tuned)) < 0.1


@pytest.mark.parametrize("saves_head", [True, False])
def test_a_classifier_from_add_adapter_needs_its_head(tmp_path, saves_head):
    saved(tmp_path / "base")
    classifying = transformers.AutoModelForSequenceClassification
    model = classifying.from_pretrained(tmp_path / "base", num_labels=3, dtype=torch.float32)
    settings = {"modules_to_save": ["score"]} if saves_head else {"task_type": "SEQ_CLS"}
    model.add_adapter(
        peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False, **settings)
    )
    model.save_pretrained(tmp_path / "adapter")
    if saves_head:
        merged(tmp_path / "base", tmp_path / "out", tmp_path / "adapter")
        assert_computes(tmp_path / "out", model.eval(), classifying)
    else:
        with pytest.raises(RefusedError, match="whose head is neither in it"):
            merged(tmp_path / "base", tmp_path / "out", tmp_path / "adapter")


def test_a_classifier_whose_pooler_was_never_saved_is_refused(tmp_path):
    config = transformers.BertConfig(hidden_size=64, num_hidden_layers=1, num_attention_heads=2)
    transformers.BertForMaskedLM(config).save_pretrained(tmp_path / "base")
    model = transformers.BertForSequenceClassification.from_pretrained(tmp_path / "base")
    trained(model, target_modules=["query"], task_type="SEQ_CLS").save_pretrained(tmp_path / "a")
    with pytest.raises(RefusedError, match="`pooler` is neither in it"):
        merged(tmp_path / "base", tmp_path / "out", tmp_path / "a")


def test_an_adapter_of_one_tower_finds_it_in_the_whole_clip(tmp_path):
    sizes = {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.CLIPConfig(text_config=sizes, vision_config=sizes | {"image_size": 32})
    transformers.CLIPModel(config).save_pretrained(tmp_path / "base")
    tower = transformers.CLIPVisionModel
    tuned = trained(tower.from_pretrained(tmp_path / "base"), task_type=None)
    tuned.save_pretrained(tmp_path / "adapter")
    merged(tmp_path / "base", tmp_path / "out", tmp_path / "adapter")
    pixels = torch.randn(2, 3, 32, 32)
    with torch.no_grad():
        assert distance(loaded(tower, tmp_path / "out")(pixels)[0], tuned(pixels)[0]) < 1e-4
