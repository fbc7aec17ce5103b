"""Projectors and split files in a real Ollama, and in a stand-in for one from 0.30 on."""

import base64
import io

import numpy as np
import pytest
from PIL import Image

from support import llama_cpp
from support.command_line import RefusedError, quantize
from support.later_ollama import as_later_ollama_asks, serve_later_ollama
from support.llama_server import llama_server
from support.models.families import family_folder
from support.models.seeing import write_seeing
from support.ollama import BUILT_IN, released_template, serve_ollama, version_in

FLAGS = ("--runtime", "ollama", "--scheme", "f16")
SPLIT = ("--max-shard-bytes", str(1 << 20))


@pytest.fixture(scope="module")
def ollama():
    with serve_ollama() as running:
        yield running


@pytest.fixture
def later(tmp_path, monkeypatch):
    with serve_later_ollama(tmp_path / "ollama") as running:
        monkeypatch.setenv("OLLAMA_HOST", running.url)
        yield running


def showing(seed):
    pixels, png = np.random.default_rng(seed).integers(0, 256, (8, 8, 3), np.uint8), io.BytesIO()
    Image.fromarray(pixels).resize((112, 112)).save(png, "PNG")
    images = [base64.b64encode(png.getvalue()).decode()]
    return [{"role": "user", "content": "what", "images": images}]


def assert_sees(logprobs_after):
    first, again, other = (
        np.array([it["logprob"] for step in logprobs_after(showing(seed)) for it in step])[:5]
        for seed in (0, 0, 1)
    )
    assert np.abs(first - again).max() * 10 < np.abs(first - other).max()


@pytest.mark.parametrize("name", ["gemma3", "mistral3", "mistral3-ministral3", "qwen2_5_vl"])
def test_a_published_model_sees_images(ollama, tmp_path, monkeypatch, name):
    monkeypatch.setenv("OLLAMA_HOST", ollama.environment["OLLAMA_HOST"])
    report = quantize(write_seeing(name, tmp_path / "model"), f"ollama://{name}", *FLAGS)
    assert version_in(report) == "0.24"

    def logprobs_after(messages):
        options = {"num_predict": 8, "temperature": 0, "num_ctx": 2048, "num_thread": 1}
        request = {"stream": False, "logprobs": True, "top_logprobs": 5, "options": options}
        steps = ollama.call("chat", model=name, messages=messages, **request)["logprobs"]
        return [step["top_logprobs"] for step in steps]

    assert_sees(logprobs_after)


@pytest.mark.parametrize("name", ["gemma4", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"])
def test_other_towers_need_a_later_ollama(ollama, later, tmp_path, name):
    model = write_seeing(name, tmp_path / "model")
    if name in BUILT_IN:
        (model / "chat_template.jinja").write_text(released_template(BUILT_IN[name]))
    assert version_in(quantize(model, tmp_path / "out", *FLAGS)) == "0.30"
    ollama.create("tried", tmp_path / "out")
    with pytest.raises(RuntimeError, match=r"unable to load|unexpectedly stopped"):
        ollama.likeliest("tried", "the sea")

    quantize(model, "ollama://seeing", *FLAGS)
    folder = later.home / "seeing"
    with llama_server(folder, "--mmproj", folder / "mmproj.gguf", "-c", "2048") as call:

        def logprobs_after(messages):
            # The server refuses to parse a random model's bytes, which are seldom UTF-8, and it
            # aborts if a recurrent model's whole prompt is in its cache.
            request = {"max_tokens": 1, "grammar": 'root ::= "a"', "logprobs": True}
            request |= {"cache_prompt": False}
            answer = call("v1/chat/completions", **as_later_ollama_asks(messages, {}), **request)
            return [step["top_logprobs"] for step in answer["choices"][0]["logprobs"]["content"]]

        assert_sees(logprobs_after)


def test_without_its_tower_a_model_suits_an_earlier_ollama(ollama, tmp_path):
    model = write_seeing("qwen3_5", tmp_path / "model")
    assert version_in(quantize(model, tmp_path / "out", *FLAGS, "--rule", "v.*=drop")) == "0.24"
    ollama.create("tried", tmp_path / "out")
    request = {"prompt": "the sea", "stream": False, "options": {"num_predict": 1}}
    assert ollama.call("generate", model="tried", **request)["prompt_eval_count"] > 0


def test_a_gguf_inputs_projector_reaches_ollama(ollama, tmp_path):
    quantize(write_seeing("gemma3", tmp_path / "model"), tmp_path / "first", *FLAGS)
    (tmp_path / "first/mmproj.gguf").rename(tmp_path / "first/mmproj F16.gguf")
    quantize(tmp_path / "first", tmp_path / "out", *FLAGS)
    ollama.create("tried", tmp_path / "out")
    assert "vision" in ollama.call("show", model="tried")["capabilities"]


def test_a_later_ollama_joins_the_parts_and_an_earlier_one_fails(ollama, later, tmp_path):
    model, tokens = family_folder("qwen3_moe"), [list(range(3, 20))]
    assert version_in(quantize(model, "ollama://parts", *FLAGS, *SPLIT)) == "0.30"
    assert len(later.creations[0]["files"]) > 2
    quantize(model, tmp_path / "whole", *FLAGS)
    folders = (later.home / "parts", tmp_path / "whole")
    assert np.array_equal(*(llama_cpp.logits(it / "model.gguf", tokens) for it in folders))

    quantize(model, tmp_path / "parts", *FLAGS, *SPLIT)
    ollama.create("tried", tmp_path / "parts")
    with pytest.raises(RuntimeError, match="load"):
        ollama.likeliest("tried", "the sea")


def test_nothing_is_published_to_an_ollama_that_is_too_old(ollama, later, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    model = family_folder("qwen3_moe")
    for name, version in enumerate(["0.30.0-rc3", "0.100.1", "1.0.0", "0.0.0"]):
        later.version = version
        quantize(model, f"ollama://new{name}", *FLAGS, *SPLIT)
    assert len(later.creations) == 4
    monkeypatch.setenv("OLLAMA_HOST", ollama.environment["OLLAMA_HOST"])
    with pytest.raises(RefusedError, match=r"needs Ollama 0\.30\.0 or later.* has 0\.24"):
        quantize(model, "ollama://old", *FLAGS, *SPLIT)
    with pytest.raises(RuntimeError, match="not found"):
        ollama.call("show", model="old")


def test_a_result_is_known_again_though_ollama_has_rewritten_it(later, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    model = family_folder("qwen3_moe")
    for _ in range(2):
        quantize(model, "ollama://bot", *FLAGS, *SPLIT)
    [created] = later.creations
    [weights, _] = later.modelfiles["bot"].split("\n", 1)
    assert not any(digest[7:] in weights for digest in created["files"].values())
    other = (*FLAGS[:3], "bf16", *SPLIT)
    with pytest.raises(RefusedError, match="another model"):
        quantize(model, "ollama://bot", *other)
    quantize(model, "ollama://bot", *other, "--overwrite")
    assert len(later.creations) == 2
