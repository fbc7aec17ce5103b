"""What Ollama, or the llama-server that a later one runs, makes of a model's answer."""

import json
import re

import pytest
import torch
from transformers import AutoTokenizer

from support.command_line import edit_json, quantize, saved
from support.later_ollama import as_later_ollama_asks
from support.llama_server import llama_server
from support.ollama import TOOLS, released_template, serve_ollama

HARMONY = ["<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|return|>", "<|call|>"]
GREETING = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def ollama():
    with serve_ollama() as running:
        yield running


def save_reciter(folder, family, template, pieces, special, **settings):
    """A model that answers anything with these tokens. Each one's embedding calls up the next."""
    model = saved(folder, family, vocab_size=352, **settings)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(special, special_tokens=True)
    tokenizer.add_tokens([piece for piece in pieces if piece not in special])
    tokenizer.eos_token, tokenizer.chat_template = pieces[-1], template
    tokenizer.save_pretrained(folder)
    ids, unit = tokenizer.convert_tokens_to_ids(pieces), torch.eye(128)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            weight *= not any(part in name for part in ("o_proj", "down_proj", "lm_head"))
        model.model.embed_tokens.weight[:] = unit[0]
        model.model.embed_tokens.weight[ids] = unit[1 : len(ids) + 1].bfloat16()
        model.lm_head.weight[ids] = 4 * unit[: len(ids)].bfloat16()
    model.config.eos_token_id = model.generation_config.eos_token_id = ids[-1]
    model.save_pretrained(folder)


def answer(folder, **request):
    """Returns what an Ollama that runs llama-server makes of the reciter's answer."""
    quantize(folder / "model", folder / "out", "--runtime", "ollama", "--scheme", "q8_0")
    with llama_server(folder / "out", "-c", "8192") as call:
        request = as_later_ollama_asks(GREETING, request) | {"max_tokens": 20}
        return call("v1/chat/completions", **request)["choices"][0]["message"]


def test_gpt_oss_goes_on_from_its_thinking_to_its_answer(tmp_path):
    pieces = ["<|channel|>analysis<|message|>They greet me.", "<|end|>"]
    pieces += ["<|start|>assistant<|channel|>final<|message|>Good morning.", "<|return|>"]
    sizes = {"num_local_experts": 4, "num_experts_per_tok": 2, "max_position_embeddings": 131072}
    template = released_template("openai-gpt-oss-120b")
    save_reciter(tmp_path / "model", "gpt_oss", template, pieces, HARMONY, **sizes)
    said = answer(tmp_path, think=True)
    assert (said["reasoning_content"], said["content"]) == ("They greet me.", "Good morning.")
    stops = re.findall('PARAMETER stop "(.*)"', (tmp_path / "out/Modelfile").read_text())
    assert "<|return|>" in stops
    assert "<|end|>" not in stops


def test_a_call_in_xml_is_parsed(tmp_path):
    call = "<function=tides>\n<parameter=city>\nBrest\n</parameter>\n</function>"
    pieces = [f"<tool_call>\n{call}\n</tool_call>", "<|im_end|>"]
    template, room = released_template("Qwen3.5-4B"), {"max_position_embeddings": 8192}
    save_reciter(tmp_path / "model", "qwen3", template, pieces, ["<|im_end|>"], **room)
    [made] = answer(tmp_path, think=False, **TOOLS)["tool_calls"]
    assert made["function"]["name"] == "tides"
    assert json.loads(made["function"]["arguments"]) == {"city": "Brest"}


def test_an_earlier_ollama_tells_thinking_from_the_answer(ollama, tmp_path):
    pieces = ["<think>They greet me.</think>Good morning.", "<|im_end|>"]
    template = released_template("Qwen-Qwen3-0.6B")
    save_reciter(tmp_path / "model", "qwen3", template, pieces, ["<|im_end|>"])
    quantize(tmp_path / "model", tmp_path / "out", "--runtime", "ollama", "--scheme", "q8_0")
    ollama.create("reciter", tmp_path / "out")
    request = {"messages": GREETING, "stream": False, "options": {"num_predict": 20}}
    said = ollama.call("chat", model="reciter", **request)["message"]
    assert (said["thinking"], said["content"]) == ("They greet me.", "Good morning.")


def test_the_advised_sampling_reaches_a_model_that_is_published(ollama, tmp_path, monkeypatch):
    saved(tmp_path / "model", "qwen3")
    advised = {"do_sample": True, "temperature": 0.15, "top_k": 20}
    edit_json(tmp_path / "model/generation_config.json", **advised)
    monkeypatch.setenv("OLLAMA_HOST", ollama.environment["OLLAMA_HOST"])
    quantize(tmp_path / "model", "ollama://advised", "--runtime", "ollama", "--scheme", "q8_0")
    found = dict(map(str.split, ollama.call("show", model="advised")["parameters"].splitlines()))
    assert found == {"temperature": "0.15", "top_k": "20", "stop": '"<|im_end|>"'}
