"""What is said to load does, over a seeded sample of families, schemes, rules and prefixes.

QUANTD_TEST_SEED and QUANTD_TEST_CASES choose another sample.
"""

import os
import random
import shutil
from itertools import islice
from statistics import median

import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer

from support import llama_cpp
from support.command_line import RefusedError, edit_json, loading, quantize
from support.gguf_families import UNKNOWN
from support.models.families import assert_gives_our_logits, family_folder
from support.models.family_table import FAMILIES
from support.ollama import BUILT_IN, serve_ollama, version_in
from support.tested import TABLE
from support.vllm_scripts import run_in_vllm

SEED = int(os.environ.get("QUANTD_TEST_SEED", "0"))
COUNT = int(os.environ.get("QUANTD_TEST_CASES", "40"))
SCHEMES = [
    "int8",
    "int8 --activations dynamic",
    "int4",
    "int4 --symmetric false",
    "int2",
    "fp8",
    "fp8 --activations none",
    "fp8_block",
    "nvfp4",
    "mxfp4",
    "mxfp8",
]
RULES = [
    None,
    "*layers.0.*=int8",
    "*layers.0.*=keep",
    "*layers.1.*=fp8",
    "*mlp*=int8",
    "*lm_head*=int8",
    "*=int4",
]
PREFIXES = {
    "": lambda name: name,
    "compiled": lambda name: f"_orig_mod.{name}",
    "bare": lambda name: name.removeprefix("model."),
}
MIXES = ["q8_0", "q4_k_m", "q4_0", "iq4_xs", "q3_k_m", "iq3_m", "f16", "bf16"]
# Each is shorter than the tiny models' sliding windows, which are one token wider in Ollama.
TEXTS = ["q7", "7,1;4.9!2", "the sea is near", "x", "an old hotel", "(5+5)%3", "it rains"]


def sample(*choices):
    draw = random.Random(SEED)
    return list(dict.fromkeys(tuple(map(draw.choice, choices)) for _ in range(COUNT)))


KNOWN_FAULTS = [
    ("gemma3", "int4", "*layers.0.*=int8", ""),
    ("nemotron_h", "int4", "*layers.0.*=int8", ""),
    ("qwen3", "int4", "*mlp*=int8", "bare"),
    ("llama", "fp8_block", "*lm_head*=fp8_block", ""),
    ("qwen3_moe", "fp8_block --activations none", None, ""),
    ("mamba2", "int8", None, ""),
    ("minimax_m2", "fp8_block", "*layers.1.*=fp8", ""),
    ("mistral3", "int4", "*=int4", ""),
    ("qwen4_exp", "fp8_block", "*layers.1.*=fp8", ""),
    ("granitemoehybrid-verbatim", "fp8_block", "*layers.1.*=fp8", "compiled"),
    ("phi3-verbatim", "fp8_block", "*layers.1.*=fp8", "compiled"),
]
CASES = KNOWN_FAULTS + sample(list(FAMILIES), SCHEMES, RULES, ["", "", "compiled", "bare"])


def renamed(name, prefix, folder):
    shutil.copytree(family_folder(name), folder)
    (folder / "model.safetensors.index.json").unlink(missing_ok=True)
    tensors = {}
    for file in list(folder.glob("*.safetensors")):
        tensors |= load_file(file)
        file.unlink()
    # Only a model of one part has a base model that is saved so.
    is_one_part = (
        "model.norm.weight" in tensors and "vision" not in (folder / "config.json").read_text()
    )
    change = PREFIXES[prefix if prefix != "bare" or is_one_part else ""]
    save_file(
        {change(key): tensor for key, tensor in tensors.items()}, folder / "model.safetensors"
    )
    return folder


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """The folder of each case that is not refused, and the runtimes that are said to load it."""
    made = {}
    for case in CASES:
        name, scheme, rule, prefix = case
        home = tmp_path_factory.mktemp(name)
        flags = ["--format", "compressed-tensors", "--effort", "fast", "--scheme", *scheme.split()]
        flags += ["--rule", rule] if rule else []
        try:
            report = quantize(renamed(name, prefix, home / "input"), home / "packed", *flags)
        except RefusedError:
            continue
        made[case] = home / "packed", loading(report)
    assert len(made) > len(CASES) / 2
    return made


def said_to_load(results, runtime):
    chosen = {case: folder for case, (folder, loads) in results.items() if runtime in loads}
    assert len(chosen) > len(results) / 2
    return chosen


def test_transformers_gives_our_logits(results):
    failures = {}
    for case, packed in said_to_load(results, "transformers").items():
        quantize(packed, packed.with_name("plain"), "--scheme", "bf16")
        try:
            assert_gives_our_logits(packed, packed.with_name("plain"))
        except Exception as error:
            failures[case] = repr(error)[:200]
    assert not failures, "\n".join(map(str, failures.items()))


def test_vllm_loads_every_weight(results):
    chosen = said_to_load(results, "vllm")
    verdicts = zip(chosen, run_in_vllm("vllm_loader.py", *chosen.values()), strict=True)
    failures = [f"{case}: {verdict}"[:500] for case, verdict in verdicts if not verdict["whole"]]
    assert not failures, "\n".join(failures)


@pytest.fixture(scope="module")
def ollama():
    with serve_ollama() as running:
        yield running


def first_of_each_type():
    draw = random.Random(SEED)
    names = [name for name in FAMILIES if "-" not in name or name.endswith(("-latent", "-moe"))]
    names += ["glm4_moe-mtp", "qwen3_5-mtp", "qwen3_5_moe-mtp"]
    return [(name, draw.choice(MIXES)) for name in names if name not in UNKNOWN]


@pytest.mark.parametrize(("name", "mix"), first_of_each_type())
def test_ollama_predicts_as_llama_cpp_does_or_fails_as_it_is_said_to(ollama, tmp_path, name, mix):
    model = family_folder(name)
    if name.startswith(tuple(BUILT_IN)):
        model = shutil.copytree(model, tmp_path / "model")
        edit_json(model / "tokenizer_config.json", chat_template=None)
    report = quantize(model, tmp_path / "out", "--format", "gguf", "--scheme", mix)
    ollama.create("tried", tmp_path / "out")
    assert ("ollama" in loading(report)) == ("llama.cpp" in loading(report))
    if version_in(report) != TABLE["versions"]["ollama"]:
        # Ollama takes a draft layer for an ordinary one that lacks some matrices.
        error = "layer 4 missing attn_qkv" if name.endswith("-mtp") else "load"
        with pytest.raises(RuntimeError, match=error):
            ollama.likeliest("tried", TEXTS[0])
        return
    tokenizer = Tokenizer.from_file(str(family_folder(name) / "tokenizer.json"))

    def distance(text, found):
        # Ollama begins every text of this family with the BOS token, as its releases do.
        tokens = [1] * name.startswith("gemma4") + tokenizer.encode(text).ids
        logits = torch.from_numpy(llama_cpp.logits(tmp_path / "out/model.gguf", [tokens]))
        expected = logits[0, -1].log_softmax(-1).topk(len(found)).values
        return float((torch.tensor(found) - expected).abs().mean())

    answers = ((text, ollama.likeliest("tried", text)) for text in TEXTS[1:] + TEXTS[:1])
    three = islice((answer for answer in answers if answer[1]), 3)
    # Both round activations to 8 bits, not quite alike, so a token may reach another expert.
    assert median(distance(*answer) for answer in three) < 0.03
