"""Draft layers in GGUF. `test_gguf.py` holds their tensors against the converter's."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from support import ggml
from support.command_line import loading, quantize, warnings
from support.gguf_files import keys
from support.llama_server import llama_server
from support.models import families
from support.models.families import family_folder
from support.models.trained_draft import (
    folder_with_draft,
    load_draft,
    matrices_of,
    states_of,
    take_matrices,
)

F32 = ["--format", "gguf", "--scheme", "f32"]
CALIBRATED = ["--effort", "calibrated", "--calibration", "builtin", "--calibration-tokens", "512"]
LEFT_OUT = "draft_layers_left_out"


def draft_tensors(folder):
    path = folder / "model.gguf"
    start = f"blk.{keys(path)['block_count'][1] - 1}."
    return {
        name: it.data.tobytes() for name, it in ggml.read(path).items() if name.startswith(start)
    }


def assert_has_no_draft(result, name, tmp_path):
    """The file is that of the same model without a draft."""
    quantize(family_folder(name), tmp_path / "plain", *F32)
    ours, plain = (folder / "model.gguf" for folder in (result, tmp_path / "plain"))
    assert (keys(ours), ggml.read(ours).keys()) == (keys(plain), ggml.read(plain).keys())


@pytest.mark.parametrize("name", ["qwen3_5", "nemotron_h"])
def test_a_rule_leaves_the_whole_draft_out(tmp_path, name):
    report = quantize(family_folder(f"{name}-mtp"), tmp_path / "out", *F32, "--rule=*.nextn.*=drop")
    assert "a rule drops" in warnings(report)[LEFT_OUT]
    assert "llama.cpp" in loading(report)
    assert_has_no_draft(tmp_path / "out", name, tmp_path)


def test_a_draft_that_the_tested_build_refuses_is_kept_only_if_no_runtime_is_named(tmp_path):
    model = family_folder("qwen3_next-mtp")
    kept = quantize(model, tmp_path / "kept", *F32)
    assert LEFT_OUT not in warnings(kept)
    assert not {"llama.cpp", "ollama"} & loading(kept)
    named = quantize(model, tmp_path / "named", *F32, "--runtime", "llama.cpp")
    assert "without `runtime`" in warnings(named)[LEFT_OUT]
    assert_has_no_draft(tmp_path / "named", "qwen3_next", tmp_path)


@pytest.mark.parametrize(
    ("name", "tensor", "cause"),
    [
        ("mtp.fc.weight", None, "needs `mtp.fc.weight`"),
        ("mtp.norm.weight", torch.ones(5), "`mtp.norm.weight` is F32 [5]"),
        ("mtp.layers.1.input_layernorm.weight", torch.ones(128), "no place for `mtp.layers.1."),
    ],
)
def test_a_draft_that_is_not_whole_does_not_stop_the_job(tmp_path, name, tensor, cause):
    path = shutil.copytree(family_folder("qwen3_5-mtp"), tmp_path / "model") / "model.safetensors"
    tensors = load_file(path) | {name: tensor}
    save_file({name: it for name, it in tensors.items() if it is not None}, path)
    assert cause in warnings(quantize(path.parent, tmp_path / "out", *F32))[LEFT_OUT]
    assert_has_no_draft(tmp_path / "out", "qwen3_5", tmp_path)


@pytest.mark.parametrize("name", ["qwen3_5_moe-mtp", "glm4_moe-mtp", "nemotron_h-mtp"])
def test_every_matrix_of_a_draft_is_calibrated_from_a_folder_and_from_a_file(tmp_path, name):
    quantize(family_folder(name), tmp_path / "floats", *F32)
    quantize(family_folder(name), tmp_path / "plain", "--scheme", "q4_0")
    plain, tensors = draft_tensors(tmp_path / "plain"), ggml.read(tmp_path / "plain/model.gguf")
    matrices = {it for it in plain if tensors[it].tensor_type.name == "Q4_0" and "embed" not in it}
    assert len(matrices) > 8
    for number, source in enumerate([family_folder(name), tmp_path / "floats/model.gguf"]):
        quantize(source, tmp_path / str(number), "--scheme", "q4_0", *CALIBRATED)
        found = draft_tensors(tmp_path / str(number))
        # A file's draft is run with the main model's head, so its own copy is only searched.
        heads = {it for it in matrices if source.is_file() and "shared_head" in it}
        assert {it for it in matrices if found[it] == plain[it]} == heads


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """The delta net and the embedding stay exact, so that the test need not read them back."""
    folder, _ = folder_with_draft()
    output = tmp_path_factory.mktemp("drafts")
    exact = [f"--rule={name}=f32" for name in ("token_embd.*", "blk.0.attn_*", "blk.0.ssm_*")]
    for effort in ("search", "calibrated"):
        quantize(folder, output / effort, "--scheme", "q4_0", "--effort", effort, *exact)
    return output


@pytest.mark.slow
def test_a_calibrated_draft_agrees_with_the_original_more_often(results):
    folder, tokens = folder_with_draft()
    model, quantized = families.load(folder), families.load(folder)
    draft = load_draft(folder, model.config)
    expected = draft(model, tokens, states_of(model, tokens)).argmax(-1)
    for number, layer in enumerate(quantized.model.layers):
        take_matrices(results / "calibrated/model.gguf", matrices_of(layer, number))
    states, misses = states_of(quantized, tokens), {}
    modules = matrices_of(draft.layers[0], 2) | {"blk.2.nextn.eh_proj": draft.fc}
    for effort in ("search", "calibrated"):
        take_matrices(results / effort / "model.gguf", modules)
        misses[effort] = float((draft(model, tokens, states).argmax(-1) != expected).float().mean())
    print(f"of {expected.numel()} tokens, the drafts differ at these shares: {misses}")
    assert misses["calibrated"] < 0.8 * misses["search"]


@pytest.mark.slow
def test_llama_cpp_accepts_many_of_the_drafted_tokens(results):
    flags = ["--spec-type", "draft-mtp", "--spec-draft-n-max", "1"]
    request = {"n_predict": 48, "temperature": 0, "cache_prompt": False}
    with llama_server(results / "calibrated", *flags) as call:
        prompts = ["The license", "A job has", "This page lists the", "Set the scheme to"]
        answers = [call("completion", prompt=prompt, **request)["timings"] for prompt in prompts]
    accepted, drafted = (sum(it[key] for it in answers) for key in ("draft_n_accepted", "draft_n"))
    print(f"{accepted} of {drafted} drafted tokens were accepted")
    assert accepted > 0.5 * drafted > 20
