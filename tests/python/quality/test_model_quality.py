"""Evaluation against transformers, and calibrated results in the real loaders."""

import shutil
from pathlib import Path

import pytest
import torch
from tokenizers import Tokenizer

from support.decoded import load
from support.harness import ROOT, SMOLLM2, model_folder, run

MODELS = ROOT / "tests/fixtures/models"
TEXT = (ROOT / "LICENSE").read_text()


@pytest.fixture
def tiny(request, tmp_path):
    folder = Path(shutil.copytree(MODELS / request.param, tmp_path / "model"))
    (folder / "logits").unlink()
    shutil.copy(MODELS / "tokenizer.json", folder)
    return folder


@torch.inference_mode()
def assert_agrees(quality, original, result, text):
    tokens = Tokenizer.from_file(str(original / "tokenizer.json")).encode(text).ids
    length = quality["sequence_length"]
    rows = torch.tensor(tokens[: quality["tokens"] // (length - 1) * length]).view(-1, length)
    before, after = (
        load(model)(rows).logits[:, :-1].log_softmax(-1) for model in (original, result)
    )
    expected = {
        "kl_divergence": (before.exp() * (before - after)).sum(-1).mean(),
        "top1_agreement": (before.argmax(-1) == after.argmax(-1)).float().mean(),
        "original_perplexity": (-before.gather(-1, rows[:, 1:, None]).mean()).exp(),
        "quantized_perplexity": (-after.gather(-1, rows[:, 1:, None]).mean()).exp(),
    }
    for name, figure in expected.items():
        print(f"{name}: {quality[name]:.5f} against {figure:.5f}")
        assert quality[name] == pytest.approx(float(figure), rel=0.05), name


@pytest.mark.parametrize(
    ("tiny", "options"),
    [
        ("llama", {"scheme": "int4", "symmetric": False}),
        ("mistral", {"scheme": "nvfp4"}),
        ("qwen2", {"scheme": "mxfp4"}),
        ("qwen3", {"scheme": "int4", "target_bytes": 48_000}),
    ],
    indirect=["tiny"],
)
def test_calibrated_results_load_and_have_the_reported_quality(server, tmp_path, tiny, options):
    job = server.run(
        tiny, format="compressed-tensors", effort="calibrated", evaluation_text=TEXT, **options
    )
    assert_agrees(job["model_quality"], tiny, server.download(job, tmp_path / "result"), TEXT)


def test_smollm2_has_the_reported_quality(server, tmp_path):
    source, text = model_folder(SMOLLM2), TEXT[:2000]
    job = server.run(source, scheme="int4", format="compressed-tensors", evaluation_text=text)
    assert_agrees(job["model_quality"], source, server.download(job, tmp_path), text)
    server.delete(job)


@pytest.mark.parametrize("tiny", ["mistral"], indirect=True)
def test_a_calibrated_gguf_with_a_budget_runs_in_llama_cpp(server, tmp_path, tiny):
    text = tmp_path / "text"
    text.write_text(TEXT[:1000])

    def perplexity(name, **options):
        result = server.download(server.run(tiny, format="gguf", **options), tmp_path / name)
        command = ["llama-perplexity", "-m", result / "model.gguf", "-f", text, "-c", "32"]
        # It sometimes exits before its logging thread has printed the last line.
        outputs = (run(*command) for _ in range(10))
        whole = next(output for output in outputs if "PPL = " in output)
        return float(whole.split("PPL = ")[1].split()[0])

    fitted = perplexity("fitted", effort="calibrated", target_bytes=40_000)
    assert fitted == pytest.approx(perplexity("floats", scheme="f32"), rel=0.05)
