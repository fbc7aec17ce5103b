"""Folders that other tools wrote, and the ways in which people name a model."""

import base64
import json
import shutil
import subprocess

import huggingface_hub
import pytest
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer

from support import mlx_models
from support.command_line import (
    RefusedError,
    distance,
    edit_json,
    loaded,
    loading,
    quantize,
    saved,
    warnings,
)
from support.gguf_files import TEXT, save_tiny, tokenize
from support.harness import BINARY
from support.hub_stand_in import TOKEN, serve_hub
from support.mlx_models import mlx_lm
from support.models import families
from support.trained_adapters import trained

TEKKEN_SPLITTER = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|"
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|"
    r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def rewritten(name, folder, new_name, metadata=None):
    """A family's model, with each tensor under its `new_name`, or left out for None."""
    shutil.copytree(families.family_folder(name), folder)
    tensors = load_file(folder / "model.safetensors")
    renamed = {new_name(key): tensor for key, tensor in tensors.items() if new_name(key)}
    save_file(renamed, folder / "model.safetensors", metadata or {"format": "pt"})
    return folder


@pytest.mark.parametrize("recipe", [None, "int8", "mixed_4_6"])
def test_mlx_lms_experts_load_in_transformers_as_mlx_lm_computes_them(tmp_path, recipe):
    source = shutil.copytree(families.family_folder("qwen3_moe-verbatim"), tmp_path / "original")
    defaults = {"decoder_sparse_step": 1, "mlp_only_layers": [], "tie_word_embeddings": False}
    edit_json(source / "config.json", **defaults)
    options = {None: {}, "int8": {"q_bits": 8}, "mixed_4_6": {"quant_predicate": recipe}}[recipe]
    mlx_lm.convert(str(source), str(tmp_path / "mlx"), quantize=bool(recipe), **options)
    quantize(tmp_path / "mlx", tmp_path / "out", "--runtime", "transformers", "--scheme", "f32")
    found = families.logits(families.load(tmp_path / "out")).numpy()
    assert mlx_models.distance(found, mlx_models.logits(tmp_path / "mlx")) < 1e-3
    if recipe is None:
        for name in ("original", "mlx"):
            quantize(tmp_path / name, tmp_path / f"{name}.gguf", "--scheme", "q8_0")
        assert (tmp_path / "mlx.gguf").read_bytes() == (tmp_path / "original.gguf").read_bytes()
        command = [BINARY, "compare", tmp_path / "mlx", tmp_path / "out", "--evaluate", "--json"]
        [row] = json.loads(subprocess.check_output(command))["rows"]
        assert (row["max_abs_error"], row["model_quality"]["kl_divergence"]) == (0, 0)


def test_a_layout_of_mlxs_that_cannot_be_undone_is_refused_by_that_name(tmp_path):
    rewritten("gemma3", tmp_path / "towers", lambda key: key, {"format": "mlx"})
    edit_json(tmp_path / "towers/config.json", model_type="gemma3n")
    rewritten("qwen3_moe", tmp_path / "odd", lambda key: key + "s", {"format": "mlx"})
    rewritten("llama", tmp_path / "extra", lambda key: key, {"format": "mlx"})
    tensors = load_file(tmp_path / "extra/model.safetensors")
    tensors["score.weight"] = tensors["lm_head.weight"][:2].clone()
    save_file(tensors, tmp_path / "extra/model.safetensors", {"format": "mlx"})
    for name in ("towers", "odd", "extra"):
        for flags in (["--runtime", "transformers"], ["--format", "gguf", "--scheme", "q8_0"]):
            with pytest.raises(RefusedError, match="in MLX's layout"):
                quantize(tmp_path / name, tmp_path / "out", *flags)


@pytest.mark.parametrize("name", ["gemma3", "qwen3_5", "mistral3", "gemma4"])
def test_a_model_without_its_tower_loads_and_runs_on_text(tmp_path, name):
    is_kept = ("language_model", "lm_head")
    rewritten(name, tmp_path / "model", lambda key: any(it in key for it in is_kept) and key)
    report = quantize(tmp_path / "model", tmp_path / "out", "--runtime", "transformers")
    assert "text alone" in warnings(report)["tower_missing"]
    found = families.logits(AutoModelForImageTextToText.from_pretrained(tmp_path / "out"))
    assert distance(found.float(), families.logits(families.family_model(name))) < 0.2


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        (
            "qwen3_5",
            {
                "language_model.": "language_model." * 3,
                "model.visual": "model.language_model.visual",
            },
        ),
        ("gemma4", {"language_model.": "language_model." * 2}),
        ("llama", {"model.": "model.model."}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_repeated_prefix_is_taken_off(tmp_path, name, changes):
    def new_name(key):
        for old, new in changes.items():
            key = key.replace(old, new, 1)
        return key

    report = quantize(
        rewritten(name, tmp_path / "in", new_name), tmp_path / "out", "--scheme", "bf16"
    )
    assert "wrappers_removed" in warnings(report)
    expected = families.logits(families.family_model(name))
    assert distance(families.logits(families.load(tmp_path / "out")), expected) == 0


@pytest.mark.parametrize("name", ["qwen3_5", "llama", "gpt_oss"])
@pytest.mark.parametrize("scheme", ["int8", "bf16"])
def test_a_known_family_with_a_wrong_tensor_is_refused_by_that_tensor(tmp_path, name, scheme):
    rewritten(name, tmp_path / "model", lambda key: key.replace("1.input_layer", "1.first_"))
    cause = r"needs `\S+1.input_layernorm.weight`, and has no place for `\S+1.first_norm"
    with pytest.raises(RefusedError, match=cause) as refusal:
        quantize(
            tmp_path / "model", tmp_path / "out", "--runtime", "transformers", "--scheme", scheme
        )
    assert "been tried" not in str(refusal.value)


def test_tekken_json_alone_tokenizes_as_in_transformers(tmp_path):
    folder = tmp_path / "model"
    saved(folder, "mistral", sliding_window=None, bos_token_id=1)
    for file in folder.glob("tokenizer*"):
        file.unlink()
    words = ["He", "ll", "llo", "Hello", "et", "ur", "ret", "urn", " w", "ö", "ми", "м", "и"]
    pieces = [bytes([byte]) for byte in range(256)] + [word.encode() for word in words]
    special = ["<unk>", "<s>", "</s>", "[INST]"]
    sizes = {"default_vocab_size": 320, "default_num_special_tokens": 320 - len(pieces)}
    spelled = [base64.b64encode(piece).decode() for piece in [*pieces, b"unused"]]
    tekken = {
        "config": {"pattern": TEKKEN_SPLITTER, "version": "v7", "num_vocab_tokens": 270} | sizes,
        "vocab": [
            {"rank": at, "token_bytes": it, "token_str": None} for at, it in enumerate(spelled)
        ],
        "special_tokens": [
            {"rank": at, "token_str": it, "is_control": True} for at, it in enumerate(special)
        ],
    }
    (folder / "tekken.json").write_text(json.dumps(tekken))
    assert quantize(folder, tmp_path / "out.gguf", "--scheme", "q8_0", "--evaluate")[
        "model_quality"
    ]
    expected = AutoTokenizer.from_pretrained(folder)(TEXT, add_special_tokens=False).input_ids
    assert tokenize(tmp_path / "out.gguf", TEXT, tmp_path) == [1, *expected]


def test_an_adapters_tokenizer_replaces_the_bases_sentencepiece_model(tmp_path):
    base = save_tiny(tmp_path / "base", "mistral", True, {"sliding_window": None})
    (base / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')
    trained(AutoModelForCausalLM.from_pretrained(base)).save_pretrained(tmp_path / "adapter")
    AutoTokenizer.from_pretrained(base).save_pretrained(tmp_path / "adapter")
    (tmp_path / "adapter/tokenizer.model").unlink(missing_ok=True)
    definition = json.loads((tmp_path / "adapter/tokenizer.json").read_text())
    ids = definition["model"]["vocab"]
    ids["e"], ids["t"] = ids["t"], ids["e"]
    (tmp_path / "adapter/tokenizer.json").write_text(json.dumps(definition))
    quantize(base, tmp_path / "out", "--scheme", "q8_0", "--adapter", tmp_path / "adapter")
    expected = AutoTokenizer.from_pretrained(tmp_path / "adapter")(TEXT).input_ids
    assert expected != AutoTokenizer.from_pretrained(base)(TEXT).input_ids
    assert tokenize(tmp_path / "out/model.gguf", TEXT, tmp_path) == expected


@pytest.mark.parametrize("is_tied", [True, False])
def test_an_index_may_list_a_head_that_is_tied(tmp_path, is_tied):
    saved(tmp_path / "whole", tie_word_embeddings=True).save_pretrained(
        tmp_path / "model", max_shard_size="300KB"
    )
    index = tmp_path / "model/model.safetensors.index.json"
    shards = json.loads(index.read_text())["weight_map"]
    edit_json(index, weight_map=shards | {"lm_head.weight": shards["model.norm.weight"]})
    edit_json(tmp_path / "model/config.json", tie_word_embeddings=is_tied)
    if is_tied:
        quantize(tmp_path / "model", tmp_path / "out", "--runtime", "transformers")
        loaded(AutoModelForCausalLM, tmp_path / "out")
    else:
        with pytest.raises(RefusedError, match="no shard holds"):
            quantize(tmp_path / "model", tmp_path / "out")


def test_a_dangling_link_matters_only_where_a_loader_would_follow_it(tmp_path):
    saved(tmp_path / "model")
    for link in ("wandb/latest-run", "last"):
        (tmp_path / "model" / link).parent.mkdir(exist_ok=True)
        (tmp_path / "model" / link).symlink_to("elsewhere")
    ignored = warnings(quantize(tmp_path / "model", tmp_path / "out"))["ignored_files"]
    assert "`last`, `wandb/latest-run`" in ignored
    for link in ("adapter_model.safetensors", "chat_template.jinja"):
        (tmp_path / "model" / link).symlink_to("elsewhere")
        with pytest.raises(RefusedError, match=link):
            quantize(tmp_path / "model", tmp_path / "refused")
        (tmp_path / "model" / link).unlink()


def test_a_name_that_ends_in_gguf_and_a_size_with_a_unit_are_understood(tmp_path):
    saved(tmp_path / "model")
    flags = ["--target-bytes", "0.3MB", "--max-bytes", "1 MiB"]
    report = quantize(tmp_path / "model", tmp_path / "small.gguf", *flags)
    assert "llama.cpp" in loading(report)
    assert 270_000 < (tmp_path / "small.gguf").stat().st_size <= 300_000
    assert [it["limit"] for it in report["checks"] if it["name"] == "max_bytes"] == [1 << 20]


def test_an_agents_job_is_named_after_its_zip(server, tmp_path):
    from stable_baselines3 import PPO

    PPO("MlpPolicy", "CartPole-v1", n_steps=64).learn(64).save(tmp_path / "cartpole")
    assert server.run(tmp_path / "cartpole.zip")["name"] == "cartpole.zip"


def test_a_model_on_the_hub_goes_by_its_id_or_its_page_and_is_read_from_the_cache(
    tmp_path, monkeypatch
):
    def digest(name):
        shutil.rmtree(tmp_path / "out", ignore_errors=True)
        return quantize(name, tmp_path / "out")["files"][0]["sha256"]

    saved(tmp_path / "model")
    expected = digest(tmp_path / "model")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_XET", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
    with serve_hub() as hub:
        variables = {"HF_ENDPOINT": hub.url, "HF_TOKEN": TOKEN, "HF_HUB_CACHE": tmp_path / "cache"}
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))
        hub.add_commit("org/tiny", {it.name: it.read_bytes() for it in tmp_path.glob("model/*")})
        client = huggingface_hub.HfApi(endpoint=hub.url, token=TOKEN)
        client.snapshot_download("org/tiny", cache_dir=tmp_path / "cache")
        hub.resolve = None
        assert digest("org/tiny") == digest("https://huggingface.co/org/tiny/tree/main") == expected
        monkeypatch.setenv("HF_HUB_OFFLINE", "1")
        hub.info = None
        assert digest("hf://org/tiny") == expected
        with pytest.raises(RefusedError, match="cache does not have hf://org/other"):
            digest("org/other")
