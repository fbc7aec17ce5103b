"""Adapters where trainers leave them, with the files that they leave beside them."""

import json
import shutil

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from support.command_line import RefusedError, edit_json, loaded, quantize, saved, warnings
from support.trained_adapters import assert_computes, merged, trained


@pytest.fixture
def tuned(tmp_path):
    model = trained(saved(tmp_path / "base"))
    model.save_pretrained(tmp_path / "adapter")
    return model


@pytest.fixture
def holding(tmp_path, tuned):
    """A folder whose weights have the adapter merged in."""
    folder = shutil.copytree(tmp_path / "base", tmp_path / "holding")
    merged(folder, tmp_path / "once", tmp_path / "adapter", "bf16")
    shutil.copy(tmp_path / "once/model.safetensors", folder)
    return folder


@pytest.mark.parametrize("subfolder", ["lora_adapter", "runs of mine/final"])
def test_the_one_adapter_in_a_subfolder_is_merged_with_its_files(
    server, tmp_path, tuned, subfolder
):
    shutil.copytree(tmp_path / "adapter", tmp_path / "base" / subfolder)
    (tmp_path / "base" / subfolder / "chat_template.jinja").write_text("{{ messages }}")
    for name, flags in {"here": [], "there": ["--server", server.url]}.items():
        quantize(tmp_path / "base", tmp_path / name, "--scheme", "f32", *flags)
        assert_computes(tmp_path / name, tuned)
        assert AutoTokenizer.from_pretrained(tmp_path / name).chat_template == "{{ messages }}"


@pytest.mark.parametrize("subfolders", [["first", "second"], ["checkpoint-500"]], ids=str)
def test_adapters_that_may_or_may_not_be_meant_are_refused(tmp_path, tuned, subfolders):
    for name in subfolders:
        shutil.copytree(tmp_path / "adapter", tmp_path / "base" / name)
    with pytest.raises(RefusedError, match=f"`{subfolders[0]}/`.*`--adapter`"):
        merged(tmp_path / "base", tmp_path / "out")
    merged(tmp_path / "base", tmp_path / "out", tmp_path / "base" / subfolders[0])
    assert_computes(tmp_path / "out", tuned)


@pytest.mark.parametrize("places", [["."], ["lora"], ["checkpoint-90", "checkpoint-100"]], ids=str)
def test_weights_that_hold_their_adapter_do_not_get_it_twice(tmp_path, tuned, holding, places):
    for place in places:
        shutil.copytree(tmp_path / "adapter", holding / place, dirs_exist_ok=True)
    report = merged(holding, tmp_path / "out")
    assert "hold the adapter already" in warnings(report)["adapter_left_out"]
    assert not report.get("adapter")
    assert not (tmp_path / "out/adapter_config.json").exists()
    assert_computes(tmp_path / "out", tuned)


def test_weights_above_a_checkpoint_that_cannot_be_merged_are_refused_until_it_is_gone(
    tmp_path, tuned, holding
):
    shutil.copytree(tmp_path / "adapter", holding / "checkpoint-90")
    edit_json(holding / "checkpoint-90/adapter_config.json", init_lora_weights="pissa")
    with pytest.raises(RefusedError, match=r"pissa.*merge_and_unload.*send them without"):
        merged(holding, tmp_path / "out")
    shutil.rmtree(holding / "checkpoint-90")
    merged(holding, tmp_path / "out")
    assert_computes(tmp_path / "out", tuned)


def test_an_adapter_that_is_sent_with_such_weights_is_refused(tmp_path, holding):
    with pytest.raises(RefusedError, match="applied twice"):
        merged(holding, tmp_path / "out", tmp_path / "adapter")


def test_torchtunes_folder_is_taken_as_merged_where_the_weights_cannot_tell(
    server, tmp_path, tuned
):
    edit_json(tmp_path / "adapter/adapter_config.json", lora_alpha=0.05)
    folder = shutil.copytree(tmp_path / "adapter", tmp_path / "base", dirs_exist_ok=True)
    report = merged(folder, tmp_path / "plain")
    assert report["adapter"]
    assert "send them without it" in warnings(report)["adapter_may_apply_twice"]
    (folder / "original_repo_id.json").write_text('{"repo_id": "org/base"}')
    with pytest.raises(RefusedError, match=r"`--adapter`.*send them without it"):
        merged(folder, tmp_path / "refused")
    torch.save(peft.get_peft_model_state_dict(tuned), folder / "adapter_model.pt")
    for name, flags in {"here": [], "there": ["--server", server.url]}.items():
        report = quantize(folder, tmp_path / name, "--scheme", "f32", *flags)
        assert "`--adapter`" in warnings(report)["adapter_left_out"]


@pytest.mark.parametrize("has_config", [False, True])
@pytest.mark.parametrize("file", ["non_lora_trainables.bin", "trainable_params.bin", "mine.pt"])
def test_weights_that_were_trained_apart_are_merged_too(tmp_path, tuned, has_config, file):
    with torch.no_grad():
        norm = tuned.get_base_model().model.norm.weight.mul_(2)
    torch.save({"base_model.model.model.norm.weight": norm}, tmp_path / "adapter" / file)
    torch.save({"step": 3}, tmp_path / "adapter/training_args.bin")
    if has_config:
        shutil.copy(tmp_path / "base/config.json", tmp_path / "adapter")
    merged(tmp_path / "base", tmp_path / "out", tmp_path / "adapter")
    assert_computes(tmp_path / "out", tuned)
    torch.save({"model.mm_projector.weight": torch.ones(4, 4)}, tmp_path / "adapter" / file)
    with pytest.raises(RefusedError, match=f"{file}.*mm_projector.*which the base model lacks"):
        merged(tmp_path / "base", tmp_path / "refused", tmp_path / "adapter")


def test_the_settings_that_it_was_trained_with_replace_the_bases(tmp_path, tuned):
    GenerationConfig(eos_token_id=[2, 7]).save_pretrained(tmp_path / "adapter")
    rope = {"rope_type": "linear", "factor": 4.0, "rope_theta": 5e5}
    shutil.copy(tmp_path / "base/config.json", tmp_path / "adapter")
    edit_json(tmp_path / "adapter/config.json", rope_parameters=rope, pad_token_id=5)
    (tmp_path / "adapter/tokenizer_config.json").write_text('{"eos_token": "<|endoftext|>"}')
    merged(tmp_path / "base", tmp_path / "out", tmp_path / "adapter")
    model = loaded(AutoModelForCausalLM, tmp_path / "out")
    assert (model.config.rope_parameters, model.config.pad_token_id) == (rope, 5)
    assert model.generation_config.eos_token_id == [2, 7]
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "out")
    assert tokenizer.eos_token == "<|endoftext|>"
    assert "<|im_start|>" in tokenizer.chat_template


@pytest.mark.parametrize("cause", ["untrained", "untrained_dora", "alpha"])
def test_a_merge_that_changes_nothing_is_an_error(tmp_path, cause):
    tuned = trained(saved(tmp_path / "base"), use_dora=cause == "untrained_dora", moves=0.0)
    tuned.save_pretrained(tmp_path / "adapter")
    if cause == "alpha":
        trained(saved(tmp_path / "base")).save_pretrained(tmp_path / "adapter")
        edit_json(tmp_path / "adapter/adapter_config.json", lora_alpha=0)
    with pytest.raises(RefusedError, match="changes no weight"):
        merged(tmp_path / "base", tmp_path / "out", tmp_path / "adapter")


def test_an_embedding_that_changed_for_one_token_is_a_change(tmp_path):
    tuned = trained(saved(tmp_path / "base"), target_modules=["embed_tokens"])
    with torch.no_grad():
        factor = tuned.get_base_model().model.embed_tokens.lora_embedding_A["default"]
        factor[:, torch.arange(320) != 156] = 0
    tuned.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    merged(tmp_path / "base", tmp_path / "out", tmp_path / "adapter")
    assert_computes(tmp_path / "out", tuned)


def test_signs_of_another_base_are_warned_of_or_refused(tmp_path, tuned):
    def warning(base, named="org/Tiny-1B"):
        edit_json(tmp_path / "adapter/adapter_config.json", base_model_name_or_path=named)
        shutil.rmtree(tmp_path / "out", ignore_errors=True)
        report = merged(tmp_path / base, tmp_path / "out", tmp_path / "adapter")
        return warnings(report).get("adapter_of_another_base", "")

    for name in ("tiny-1b", "Tiny-1B-Instruct"):
        saved(tmp_path / name)
    saved(tmp_path / "deeper", num_hidden_layers=3)
    assert not warning("base") + warning("tiny-1b") + warning("tiny-1b", "unsloth/tiny-1b-bnb-4bit")
    assert "it names `org/Tiny-1B`" in warning("Tiny-1B-Instruct")
    cached = "/home/me/.cache/huggingface/hub/models--org--Tiny-1B/snapshots/12fd25"
    assert warning("Tiny-1B-Instruct", cached).endswith(
        "`org/Tiny-1B`, and this is `Tiny-1B-Instruct`"
    )
    with pytest.raises(RefusedError, match="nothing from layer 2 on"):
        warning("deeper")


@pytest.mark.parametrize("named", ["base", "models/base", "./base"])
def test_a_base_that_is_a_local_folder_is_found(server, tmp_path, tuned, named):
    shutil.copytree(tmp_path / "base", tmp_path / "models/base")
    edit_json(tmp_path / "adapter/adapter_config.json", base_model_name_or_path=named)
    for name, flags in {"here": [], "there": ["--server", server.url]}.items():
        quantize(tmp_path / "adapter", tmp_path / name, "--scheme", "f32", *flags)
        assert_computes(tmp_path / name, tuned)


def test_a_qlora_that_names_its_4_bit_base_gets_one_message_with_a_way_that_works(tmp_path, tuned):
    packed = shutil.copytree(tmp_path / "base", tmp_path / "base-bnb-4bit")
    tensors = load_file(packed / "model.safetensors")
    for name in [name for name in tensors if "_proj" in name]:
        tensors[name] = torch.zeros(tensors[name].numel() // 2, 1, dtype=torch.uint8)
        tensors[f"{name}.quant_map"] = torch.ones(16)
    save_file(tensors, packed / "model.safetensors")
    edit_json(packed / "config.json", quantization_config={"quant_method": "bitsandbytes"})
    edit_json(tmp_path / "adapter/adapter_config.json", base_model_name_or_path=str(packed))
    with pytest.raises(RefusedError, match=r"16-bit model.*`--adapter`") as refusal:
        quantize(tmp_path / "adapter", tmp_path / "out", "--scheme", "q8_0")
    assert "Also" not in str(refusal.value)
    merged(tmp_path / "base", tmp_path / "out", tmp_path / "adapter")
    assert_computes(tmp_path / "out", tuned)
    assert "quantization_config" not in json.loads((tmp_path / "out/config.json").read_text())


def test_a_named_adapter_takes_the_files_above_its_folder(tmp_path):
    config = peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False)
    tuned = peft.get_peft_model(saved(tmp_path / "base").float(), config, "sft").eval()
    tuned.save_pretrained(tmp_path / "run")
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "base", chat_template="{{ messages }}")
    tokenizer.save_pretrained(tmp_path / "run")
    merged(tmp_path / "base", tmp_path / "out", tmp_path / "run")
    assert_computes(tmp_path / "out", tuned)
    assert AutoTokenizer.from_pretrained(tmp_path / "out").chat_template == "{{ messages }}"


def test_a_value_head_and_a_trainers_state_are_no_part_of_the_model(tmp_path, tuned):
    torch.save({"v_head.summary.bias": torch.ones(1)}, tmp_path / "adapter/pytorch_model.bin")
    torch.save({"seed": torch.ones(2, 2)}, tmp_path / "adapter/recipe_state.pt")
    edit_json(tmp_path / "adapter/adapter_config.json", base_model_name_or_path="base")
    merged(tmp_path / "adapter", tmp_path / "out")
    assert_computes(tmp_path / "out", tuned)


def test_a_window_that_it_was_trained_with_is_kept(tmp_path):
    saved(tmp_path / "base", "qwen3")
    window = {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 0}
    tuned = trained(saved(tmp_path / "adapter", "qwen3", **window))
    (tmp_path / "adapter/model.safetensors").unlink()
    tuned.save_pretrained(tmp_path / "adapter")
    merged(tmp_path / "base", tmp_path / "out", tmp_path / "adapter")
    assert_computes(tmp_path / "out", tuned)


@pytest.mark.parametrize("way", ["saved", "tokens"])
def test_a_pair_that_the_trainer_untied_stays_so_if_one_row_differs(tmp_path, way):
    model = saved(tmp_path / "base", tie_word_embeddings=True)
    model.config.tie_word_embeddings = False
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
    tuned = trained(model, trainable_token_indices=[156] if way == "tokens" else None)
    if way == "saved":
        tuned.get_input_embeddings().weight.data[156] *= -4
    else:
        tuned.config.save_pretrained(tmp_path / "adapter")
    tuned.save_pretrained(tmp_path / "adapter", save_embedding_layers=way == "saved")
    merged(tmp_path / "base", tmp_path / "out", tmp_path / "adapter")
    found = assert_computes(tmp_path / "out", tuned)
    assert torch.equal(found.lm_head.weight, model.lm_head.weight.float())


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda it: it.new_zeros(0), "are empty, as when ZeRO-3"),
        (lambda it: it.to(torch.int8), "I8 and I8; save them in"),
        (lambda it: it * torch.nan, "training has diverged"),
    ],
    ids=["empty", "integers", "nan"],
)
def test_factors_that_were_saved_badly_are_refused_by_their_cause(tmp_path, tuned, damage, cause):
    path = tmp_path / "adapter/adapter_model.safetensors"
    save_file(
        {key: damage(it) if "down_" in key else it for key, it in load_file(path).items()}, path
    )
    with pytest.raises(RefusedError, match=cause):
        merged(tmp_path / "base", tmp_path / "out", tmp_path / "adapter")


def test_an_added_token_without_a_row_is_refused(tmp_path, tuned):
    (tmp_path / "adapter/added_tokens.json").write_text('{"<new>": 320}')
    with pytest.raises(RefusedError, match="no row for token 320"):
        merged(tmp_path / "base", tmp_path / "out", tmp_path / "adapter")
