"""Within a GGUF file's context, llama.cpp computes what transformers does."""

import urllib.error

import pytest
import torch

from support import llama_cpp
from support.command_line import distance, quantize, saved, warnings
from support.gguf_files import keys
from support.llama_server import llama_server
from support.models import families

FLOATS = ["--format", "gguf", "--scheme", "f32"]
WINDOW = 24
TOKENS = torch.arange(3, 103).unsqueeze(0)
SETTINGS = {
    "mistral": {},
    "mixtral": {"num_local_experts": 4},
    "ministral3": {},
    "phi3": {"head_dim": 32, "pad_token_id": 0, "eos_token_id": 2},
}


@pytest.mark.parametrize("family", SETTINGS)
def test_the_context_ends_where_a_missing_window_would_show(tmp_path, family):
    saved(tmp_path / "model", family, sliding_window=WINDOW, **SETTINGS[family])
    report = quantize(tmp_path / "model", tmp_path / "out", *FLOATS)
    assert f"{WINDOW} tokens" in warnings(report)["context_shortened"]
    assert keys(tmp_path / "out/model.gguf")["context_length"][1] == WINDOW
    found = llama_cpp.logits(tmp_path / "out/model.gguf", TOKENS)
    expected = families.logits(families.load(tmp_path / "model"), TOKENS)
    assert distance(found[:, :WINDOW], expected[:, :WINDOW]) < 1e-4
    assert distance(found[:, WINDOW], expected[:, WINDOW]) > 1e-2


def test_the_server_keeps_to_that_context_even_if_asked_for_more(tmp_path):
    saved(tmp_path / "model", "mistral", sliding_window=WINDOW)
    quantize(tmp_path / "model", tmp_path / "out", *FLOATS)
    with llama_server(tmp_path / "out") as call:
        answer = call("completion", prompt=[5] * 10, n_predict=100, logit_bias=[[300, 100]])
        assert answer["tokens_predicted"] == WINDOW - 10
        with pytest.raises(urllib.error.HTTPError, match="400"):
            call("completion", prompt=[5] * (WINDOW + 1), n_predict=1)


def test_a_window_as_long_as_the_context_changes_nothing(tmp_path):
    saved(tmp_path / "model", "mistral", sliding_window=512, max_position_embeddings=256)
    report = quantize(tmp_path / "model", tmp_path / "out", *FLOATS)
    assert "context_shortened" not in warnings(report)
    assert keys(tmp_path / "out/model.gguf")["context_length"][1] == 256


def test_in_a_long_context_longrope_takes_a_short_text_for_the_start_of_a_long_one(tmp_path):
    # This model's original context is 32 tokens, and the runtime's is longer.
    folder = families.family_folder("phi3")
    quantize(folder, tmp_path / "out", *FLOATS)
    found = llama_cpp.logits(tmp_path / "out/model.gguf", TOKENS[:, :20])
    assert distance(found, families.logits(families.load(folder), TOKENS)[:, :20]) < 1e-4
