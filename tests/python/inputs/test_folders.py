"""Folders as people really save them mean what transformers makes of them."""

import json
import shutil

import pytest
import torch
from gguf import GGUFReader
from safetensors.torch import load_file, save_file, save_model
from sentencepiece.sentencepiece_model_pb2 import ModelProto
from tokenizers import Tokenizer
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoTokenizer

from support import llama_cpp
from support.command_line import (
    TOKENS,
    RefusedError,
    distance,
    edit_json,
    loaded,
    loading,
    output,
    quantize,
    saved,
    warnings,
)
from support.models.families import default_model, family_folder
from support.models.tiny_tokenizer import write_tokenizer

WEIGHTS = "model.safetensors"
POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 9\n"
SOUND = 0.08


def rename(folder, change):
    tensors = load_file(folder / WEIGHTS)
    save_file({change(name): tensor for name, tensor in tensors.items()}, folder / WEIGHTS)


def other_weights():
    return default_model("qwen3", initializer_range=0.1, tie_word_embeddings=True)


def old_shards(folder, _):
    other_weights().save_pretrained(folder / "old", max_shard_size="200KB")
    for file in (folder / "old").glob("model*"):
        file.rename(folder / file.name)
    shutil.rmtree(folder / "old")


def stale_index(folder, model):
    old_shards(folder, model)
    for shard in folder.glob("model-*"):
        shard.unlink()


def variants(folder, _):
    other_weights().save_pretrained(folder / "half", variant="fp16", max_shard_size="200KB")
    for file in (folder / "half").glob("model*"):
        file.rename(folder / file.name)
    shutil.rmtree(folder / "half")


def named_by_config(folder, _):
    (folder / WEIGHTS).rename(folder / "tuned.safetensors")
    save_model(other_weights(), folder / WEIGHTS)
    edit_json(folder / "config.json", transformers_weights="tuned.safetensors")


def trainers_leavings(folder, _):
    other_weights().save_pretrained(folder / "checkpoint-500")
    for name in ("original/params.json", "trainer_state.json", "runs/a/events.out.tfevents.1"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("{}")
    for name in ("original/consolidated.00.pth", "optimizer.pt", "best.pth.tar"):
        torch.save(other_weights().state_dict(), folder / name)
    (folder / "adapter_config.json").write_text('{"peft_type": "LORA"}')


def into(folder, inner):
    files = list(folder.iterdir())
    (folder / inner).mkdir(parents=True)
    return [file.rename(folder / inner / file.name) for file in files]


def only_a_checkpoint(folder, _):
    into(folder, "checkpoint-20")
    (folder / "train.log").write_text("loss 0.1")


def hub_cache(folder, _):
    files = into(folder, "snapshots/b2")
    other_weights().save_pretrained(folder / "snapshots/a1")
    for name in ("blobs", "refs"):
        (folder / name).mkdir()
    (folder / "refs/main").write_text("b2")
    for number, file in enumerate(files):
        file.symlink_to(file.rename(folder / f"blobs/{number}"))


def tie_as_head(folder, _):
    rename(folder, lambda name: name.replace("model.embed_tokens", "lm_head"))


def leftover_config(folder, _):
    edit_json(folder / "config.json", quantization_config={"quant_method": "bitsandbytes"})


def wrapped(change):
    return lambda folder, _: rename(folder, change)


AS_SAVED = {
    "old_shards": old_shards,
    "stale_index": stale_index,
    "variants": variants,
    "named_by_config": named_by_config,
    "trainers_leavings": trainers_leavings,
    "only_a_checkpoint": only_a_checkpoint,
    "hub_cache": hub_cache,
    "tie_as_head": tie_as_head,
    "leftover_config": leftover_config,
    "pointer": lambda folder, _: (folder / "chart.png").write_text(POINTER),
    "compiled": wrapped(lambda name: f"_orig_mod.{name}"),
    "ddp_compiled": wrapped(lambda name: f"module._orig_mod.{name}"),
    "lightning": wrapped(lambda name: f"_forward_module.model.{name}"),
    "checkpointed": wrapped(lambda name: name.replace(".mlp", "._checkpoint_wrapped_module.mlp")),
}
RUNTIMES = {"transformers": [], "llama.cpp": ["--scheme", "q8_0"]}


def digests(report):
    return {file["path"]: file["sha256"] for file in report["files"]}


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    """A folder, its model, and its result's files for each runtime, which compute the same."""
    home = tmp_path_factory.mktemp("clean")
    model = saved(home / "input", "qwen3", tie_word_embeddings=True)
    files = {
        runtime: digests(quantize(home / "input", home / runtime, "--runtime", runtime, *flags))
        for runtime, flags in RUNTIMES.items()
    }
    packed = loaded(AutoModelForCausalLM, home / "transformers")
    assert distance(output(packed), output(model)) < SOUND
    assert distance(llama_cpp.logits(home / "llama.cpp/model.gguf", TOKENS), output(model)) < SOUND
    return home / "input", model, files


@pytest.fixture
def folder(clean, tmp_path):
    return shutil.copytree(clean[0], tmp_path / "input")


@pytest.mark.parametrize("case", AS_SAVED)
def test_a_folder_as_it_was_saved_gives_the_result_of_a_clean_one(clean, folder, tmp_path, case):
    _, model, expected = clean
    AS_SAVED[case](folder, model)
    for runtime, flags in RUNTIMES.items():
        report = quantize(folder, tmp_path / runtime, "--runtime", runtime, *flags)
        assert digests(report) == expected[runtime]
        assert report["warnings"] or case == "tie_as_head"


def test_a_diffusers_component_leaves_out_its_variant(tmp_path):
    (tmp_path / "input").mkdir()
    for variant, dtype in {"": torch.float32, ".fp16": torch.float16}.items():
        path = tmp_path / f"input/diffusion_pytorch_model{variant}.safetensors"
        save_file({"conv.weight": torch.randn(32, 32, 3, 3).to(dtype)}, path)
    report = quantize(tmp_path / "input", tmp_path / "out")
    assert report["tensors"][0]["dtype"] == "F32"
    assert ".fp16." in warnings(report)["ignored_files"]


@pytest.mark.parametrize("saved_with_head", [False, True])
@pytest.mark.parametrize("rule", ["*mlp*=int8", "*layers.0.*=keep"])
def test_patterns_match_with_and_without_the_base_models_prefix(
    clean, folder, tmp_path, saved_with_head, rule
):
    if not saved_with_head:
        rename(folder, lambda name: name.removeprefix("model."))
    flags = ["--runtime", "transformers", "--scheme", "int4", "--rule", rule]
    report = quantize(folder, tmp_path / "packed", *flags)
    assert ("vllm" in loading(report)) == saved_with_head
    quantize(tmp_path / "packed", tmp_path / "plain", "--scheme", "bf16")
    for model_class in (AutoModelForCausalLM, AutoModel):
        packed, plain = (loaded(model_class, tmp_path / name) for name in ("packed", "plain"))
        assert distance(output(packed), output(plain)) < 0.02
    converted = quantize(folder, tmp_path / "gguf", "--scheme", "q8_0")
    assert digests(converted) == clean[2]["llama.cpp"]


def test_the_older_key_for_rope_wins_as_in_transformers(folder, tmp_path):
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8192}
    edit_json(folder / "config.json", rope_theta=1e4, rope_scaling=yarn)
    quantize(folder, tmp_path / "out", "--format", "gguf", "--scheme", "f32")
    expected = output(loaded(AutoModelForCausalLM, folder, dtype=torch.float32))
    assert distance(llama_cpp.logits(tmp_path / "out/model.gguf", TOKENS), expected) < 1e-3


def test_draft_layers_can_be_dropped_and_a_second_head_is_pointed_out(clean, folder, tmp_path):
    tensors = load_file(folder / WEIGHTS)
    tensors["mtp.fc.weight"] = torch.zeros(128, 256)
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    save_file(tensors, folder / WEIGHTS)
    report = quantize(folder, tmp_path / "both", "--scheme", "q8_0", "--rule", "mtp.*=drop")
    assert "output.weight=drop" in warnings(report)["tied_head_stored"]
    flags = ["--runtime", "llama.cpp", "--scheme", "q8_0", "--rule", "output.weight=drop"]
    assert digests(quantize(folder, tmp_path / "one", *flags)) == clean[2]["llama.cpp"]
    tensors["lm_head.weight"][-1] *= 2
    save_file(tensors, folder / WEIGHTS)
    with pytest.raises(RefusedError, match=r"a rule drops `output\.weight`"):
        quantize(folder, tmp_path / "trained", *flags)


@pytest.mark.parametrize("row", [0, 150, 319])
def test_a_head_that_differs_from_the_embedding_in_any_row_cannot_be_dropped(tmp_path, row):
    folder = tmp_path / "input"
    saved(folder, hidden_size=2048, tie_word_embeddings=True)
    tensors = load_file(folder / WEIGHTS)
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    tensors["lm_head.weight"][row] += 0.01
    save_file(tensors, folder / WEIGHTS)
    with pytest.raises(RefusedError, match=r"a rule drops `output\.weight`"):
        quantize(folder, tmp_path / "out", "--scheme", "q8_0", "--rule", "output.weight=drop")


@pytest.mark.parametrize("tensor", ["output.weight", "blk.0.attn_q.bias", "output_norm.weight"])
def test_a_gguf_may_not_lose_a_tensor_that_llama_cpp_would_run_without(tmp_path, tensor):
    saved(tmp_path / "input", "qwen2", head_dim=32, tie_word_embeddings=False)
    quantize(tmp_path / "input", tmp_path / "floats", "--format", "gguf", "--scheme", "f32")
    flags = ["--scheme", "q8_0", "--rule", f"{tensor}=drop"]
    for source in ("input", "floats"):
        with pytest.raises(RefusedError, match=f"a rule drops `{tensor}`"):
            quantize(tmp_path / source, tmp_path / "out", *flags)


@pytest.mark.parametrize("flags", [[], ["--runtime", "vllm"], ["--scheme", "q8_0"]], ids=str)
@pytest.mark.parametrize(
    ("name", "value"),
    [("norm", "nan"), ("norm", "inf"), ("embed_tokens", "nan"), ("layers.0.mlp.up_proj", "inf")],
)
def test_one_value_that_is_not_finite_fails_the_job(folder, tmp_path, flags, name, value):
    tensors = load_file(folder / WEIGHTS)
    tensors[f"model.{name}.weight"].view(-1)[3] = float(value)
    save_file(tensors, folder / WEIGHTS)
    with pytest.raises(RefusedError, match="has 1 values that are NaN or infinite"):
        quantize(folder, tmp_path / "out", *flags)


@pytest.mark.parametrize("rule", ["*=keep", "backbone.layers.0.mixer.A_log=keep"])
def test_no_rule_keeps_nan_in_what_a_known_model_computes_with(tmp_path, rule):
    folder = shutil.copytree(family_folder("mamba2"), tmp_path / "input")
    tensors = load_file(folder / WEIGHTS)
    tensors["backbone.layers.0.mixer.A_log"][0] = torch.nan
    save_file(tensors, folder / WEIGHTS)
    with pytest.raises(RefusedError, match=r"A_log` has 1 values .* repair the checkpoint\s*$"):
        quantize(folder, tmp_path / "out", "--rule", rule)


def test_any_other_buffer_keeps_nan_only_by_its_whole_name(tmp_path):
    unset = torch.tensor([torch.nan, -0.0, 1.0])
    save_file({"fc.weight": torch.ones(8, 64), "cls_token": unset}, tmp_path / WEIGHTS)
    for flags in [], ["--scheme", "f16"], ["--rule", "cls_*=keep"], ["--rule", "cls_token=f16"]:
        with pytest.raises(RefusedError, match=r"`cls_token` has 1 values .* its whole name"):
            quantize(tmp_path / WEIGHTS, tmp_path / "out", *flags)
    report = quantize(tmp_path / WEIGHTS, tmp_path / "out", "--rule", "cls_token=keep")
    assert "`cls_token`" in warnings(report)["nan_kept"]
    kept = load_file(tmp_path / "out" / WEIGHTS)["cls_token"]
    assert kept.numpy().tobytes() == unset.numpy().tobytes()


@pytest.mark.parametrize(
    "flags",
    [
        "--scheme int4 --effort calibrated --calibration-tokens 256",
        "--scheme int4 --effort best --calibration-tokens 256",
        "--scheme q4_0 --effort calibrated --calibration sampled --calibration-tokens 256",
        "--format gguf --target-bytes 300000 --effort calibrated --calibration-tokens 256",
        "--runtime vllm --scheme fp8 --kv-cache fp8 --calibration-tokens 256",
        "--evaluate",
    ],
)
@pytest.mark.parametrize("norm", ["input_layernorm", "post_attention_layernorm"])
def test_nan_that_finite_weights_compute_is_traced_to_its_layer(folder, tmp_path, flags, norm):
    tensors = load_file(folder / WEIGHTS)
    tensors[f"model.layers.1.{norm}.weight"][:] = 3e38
    save_file(tensors, folder / WEIGHTS)
    with pytest.raises(RefusedError, match=r"NaN or infinity .*layers\.1\."):
        quantize(folder, tmp_path / "out", *flags.split(), "--sequence-length", "32")


def test_a_mask_may_hold_infinities(folder, tmp_path):
    masks = {"attn.masked_bias": torch.tensor(-torch.inf), "limits": torch.full([4], torch.inf)}
    save_file(load_file(folder / WEIGHTS) | masks, folder / WEIGHTS)
    quantize(folder, tmp_path / "out")
    assert load_file(tmp_path / "out" / WEIGHTS)["limits"].isinf().all()


@pytest.mark.parametrize("runtime", ["llama.cpp", "vllm", "mlx", None])
@pytest.mark.parametrize(("tokens", "embeddings"), [(320, 4096), (400, 320)])
def test_another_models_tokenizer_is_refused(tmp_path, runtime, tokens, embeddings):
    saved(tmp_path / "input", vocab_size=embeddings)
    write_tokenizer(tmp_path / "input", tokens, "llama")
    with pytest.raises(RefusedError, match="embeddings"):
        quantize(tmp_path / "input", tmp_path / "out", *(["--runtime", runtime] if runtime else []))


def test_tokens_that_only_the_settings_add_count_as_the_tokenizers(tmp_path):
    saved(tmp_path / "input", vocab_size=1024)
    added = {str(at): {"content": f"<sound_{at}>"} for at in range(320, 1024)}
    edit_json(tmp_path / "input/tokenizer_config.json", added_tokens_decoder=added)
    quantize(tmp_path / "input", tmp_path / "out", "--runtime", "transformers")
    assert AutoTokenizer.from_pretrained(tmp_path / "out")("<sound_1023>").input_ids == [1023]


@pytest.mark.parametrize("kind", ["Qwen2Tokenizer", "GPT2Tokenizer"])
def test_a_vocabulary_with_merges_serves_as_its_class_has_it(folder, tmp_path, kind):
    Tokenizer.from_file(str(folder / "tokenizer.json")).model.save(str(folder))
    (folder / "tokenizer.json").unlink()
    edit_json(folder / "tokenizer_config.json", tokenizer_class=kind)
    whole = shutil.copytree(folder, tmp_path / "whole")
    AutoTokenizer.from_pretrained(folder, tokenizer_type=kind[:-9].lower()).save_pretrained(whole)
    flags = ["--scheme", "q8_0", "--evaluate", "--sequence-length", "16"]
    ours, theirs = (quantize(given, f"{given}-out", *flags) for given in (folder, whole))
    first, second = (GGUFReader(f"{given}-out/model.gguf") for given in (folder, whole))
    for key in ("pre", "tokens", "token_type", "merges", "eos_token_id"):
        key = f"tokenizer.ggml.{key}"
        assert first.get_field(key).contents() == second.get_field(key).contents(), key
    assert ours["model_quality"] == theirs["model_quality"]


def test_an_embedding_models_pooling_is_written_and_a_dense_layer_refused(folder, tmp_path):
    from sentence_transformers import SentenceTransformer, models

    modules = [models.Transformer(str(folder)), models.Pooling(128, pooling_mode="lasttoken")]
    SentenceTransformer(modules=modules).save(str(tmp_path / "pooled"))
    quantize(tmp_path / "pooled", tmp_path / "out", "--scheme", "q8_0")
    assert GGUFReader(tmp_path / "out/model.gguf").get_field("qwen3.pooling_type").contents() == 3
    SentenceTransformer(modules=[*modules, models.Dense(128, 8)]).save(str(tmp_path / "dense"))
    with pytest.raises(RefusedError, match="a Dense module in `2_Dense`"):
        quantize(tmp_path / "dense", tmp_path / "refused", "--scheme", "q8_0")


def test_quantds_own_layout_never_runs_with_random_weights(clean, folder, tmp_path):
    report = quantize(folder, tmp_path / "own")
    assert loading(report) == {"candle", "pytorch"}
    with pytest.raises(ValueError, match="quantd's own layout"):
        AutoModelForCausalLM.from_pretrained(tmp_path / "own")
    AutoConfig.from_pretrained(tmp_path / "own").save_pretrained(tmp_path / "again")
    original = (folder / "config.json").read_bytes()
    assert json.loads((tmp_path / "again/config.json").read_text()) == json.loads(original)
    report = quantize(tmp_path / "own", tmp_path / "plain", "--scheme", "bf16")
    assert {"transformers", "vllm"} < loading(report)
    assert (tmp_path / "plain/config.json").read_bytes() == original
    plain = loaded(AutoModelForCausalLM, tmp_path / "plain")
    assert distance(output(plain), output(clean[1])) < SOUND


@pytest.mark.parametrize(
    ("address", "credential"),
    [("s3://bucket/model", "AWS_ACCESS_KEY_ID"), ("hf://org/model", "HF_TOKEN")],
)
def test_an_address_without_credentials_does_not_become_a_folder(
    folder, tmp_path, monkeypatch, address, credential
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv(credential, raising=False)
    with pytest.raises(RefusedError, match=f"needs {credential}"):
        quantize(folder, address)
    assert [path.name for path in tmp_path.iterdir()] == ["input"]


def test_a_sentencepiece_model_that_is_cut_between_two_pieces_is_refused(folder, tmp_path):
    pieces = [{"piece": f"p{number}", "score": -number} for number in range(300)]
    (folder / "tokenizer.model").write_bytes(ModelProto(pieces=pieces).SerializeToString())
    (folder / "tokenizer.json").unlink()
    with pytest.raises(RefusedError, match="not a whole SentencePiece model"):
        quantize(folder, tmp_path / "out", "--scheme", "q8_0")


def test_stacked_experts_that_stay_in_floats_are_warned_of(tmp_path):
    saved(tmp_path / "input", "granitemoe", num_local_experts=2, head_dim=32)
    edit_json(tmp_path / "input/config.json", model_type="unknown_moe")
    report = quantize(tmp_path / "input", tmp_path / "out", "--format", "compressed-tensors")
    assert "experts_kept" in warnings(report)


@pytest.mark.parametrize("config", [{"depth": 1}, {"model_type": "own", "auto_map": {}}], ids=str)
def test_a_model_with_code_of_its_own_keeps_its_names(tmp_path, config):
    names = ["model.model.0.lora_A", "model.model.0.lora_B", "model.model.0.weight"]
    (tmp_path / "input").mkdir()
    (tmp_path / "input/config.json").write_text(json.dumps(config))
    save_file({name: torch.ones(4, 64) for name in names}, tmp_path / "input" / WEIGHTS)
    report = quantize(tmp_path / "input", tmp_path / "out")
    assert [tensor["name"] for tensor in report["tensors"]] == names


def test_what_belongs_to_the_model_above_its_weights_is_carried_over(folder, tmp_path):
    into(folder, "model")
    for file in folder.glob("model/tokenizer*"):
        file.rename(folder / file.name)
    assert "tokenizer.json" in digests(quantize(folder, tmp_path / "out"))
