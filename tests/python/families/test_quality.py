"""Calibration and evaluation of every family, against transformers and against plain search."""

import math

import pytest
import torch
from tokenizers import Tokenizer

from support.harness import ROOT
from support.marks import slow_except
from support.models.families import family_folder, load
from support.models.family_table import FAMILIES
from support.models.sink_models import SINKS, sink_folder
from support.models.trained_models import TRAINED, trained_folder

TEXT = (ROOT / "LICENSE").read_text()[:3000]
# Far longer than the tiny models' sliding windows.
LENGTH = 64
# The other variants differ only in how they are stored or spelled.
VARIANTS = ("k_eq_v", "moe", "stacked", "latent")
NAMES = [name for name in FAMILIES if "-" not in name or name.endswith(VARIANTS)]

# Between them, these have most kinds of block.
BY_DEFAULT = ["llama", "gemma4", "gpt_oss", "qwen3_moe", "qwen3_5", "qwen4_exp"]
BY_DEFAULT += ["granitemoehybrid", "deepseek_v3", "glm5_next", "inkling2_loop"]


@torch.inference_mode()
def measured_by_transformers(quality, original, result):
    tokenizer = Tokenizer.from_file(str(original / "tokenizer.json"))
    start = tokenizer.encode("").ids[:1]
    tokens = tokenizer.encode(TEXT, add_special_tokens=False).ids
    length = quality["sequence_length"]
    room = length - len(start)
    count = quality["tokens"] // (length - 1)
    rows = torch.tensor([start + tokens[row * room :][:room] for row in range(count)])
    before, after = (
        load(folder)(input_ids=rows, use_cache=False).logits[:, :-1].log_softmax(-1)
        for folder in (original, result)
    )
    return {
        "kl_divergence": (before.exp() * (before - after)).sum(-1).mean(),
        "top1_agreement": (before.argmax(-1) == after.argmax(-1)).float().mean(),
        "original_perplexity": (-before.gather(-1, rows[:, 1:, None]).mean()).exp(),
        "quantized_perplexity": (-after.gather(-1, rows[:, 1:, None]).mean()).exp(),
    }


def divergence(job):
    return job["model_quality"]["kl_divergence"]


@pytest.mark.parametrize("name", slow_except(NAMES, *BY_DEFAULT))
def test_calibration_beats_search_and_transformers_agrees_with_the_report(server, tmp_path, name):
    folder = family_folder(name)
    checkpoint = server.upload(folder)
    options = {"scheme": "int4", "evaluation_text": TEXT, "sequence_length": LENGTH}
    searched = server.run(checkpoint, effort="search", **options)
    calibrated = server.run(checkpoint, effort="calibrated", calibration_tokens=2048, **options)
    print(f"{name}: {divergence(calibrated) / divergence(searched):.2f} of search's divergence")
    assert divergence(calibrated) < divergence(searched)

    decoded = server.run(calibrated["output_checkpoint_id"], scheme="f32")
    quality = calibrated["model_quality"]
    expected = measured_by_transformers(quality, folder, server.download(decoded, tmp_path))
    for key, figure in expected.items():
        assert quality[key] == pytest.approx(float(figure), rel=0.01), key


@pytest.mark.parametrize("effort", ["calibrated", "best"])
@pytest.mark.parametrize(
    "name", slow_except(SINKS, "qwen3", "mixtral", "granitemoe", "deepseek_v3", "qwen3_next")
)
def test_a_few_tokens_with_huge_activations_do_not_derail_calibration(server, name, effort):
    job = server.run(sink_folder(name), scheme="int4", effort=effort, calibration_tokens=4096)
    report = server.report(job)
    assert report["effort"] == effort
    assert divergence(job) < 0.9 * job["model_quality"]["plain_kl_divergence"]
    assert max(tensor["relative_error"] or 0 for tensor in report["tensors"]) < 0.5


@pytest.mark.slow
@pytest.mark.parametrize("name", TRAINED)
def test_calibration_gains_much_on_a_trained_model(server, name):
    checkpoint = server.upload(trained_folder(name))
    options = {"scheme": "int4", "format": "compressed-tensors", "evaluate": True}
    searched = server.run(checkpoint, effort="search", **options)
    calibrated = server.run(checkpoint, effort="calibrated", **options)
    print(f"{name}: {divergence(calibrated) / divergence(searched):.2f} of search's divergence")
    assert divergence(calibrated) <= 0.7 * divergence(searched)
    best = server.run(checkpoint, effort="best", calibration_tokens=16384, **options)
    print(f"{name}: best has {divergence(best) / divergence(calibrated):.2f} of that")
    # With experts, a few tokens that are routed otherwise make up much of so small a divergence.
    errors = (job["model_quality"]["kl_divergence_standard_error"] for job in (best, calibrated))
    noise = math.hypot(*errors) if name.endswith("moe") else 0
    assert divergence(best) <= 1.05 * divergence(calibrated) + 2 * noise
