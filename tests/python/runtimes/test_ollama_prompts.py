"""In a real Ollama, a Modelfile's prompts are those of the model's own template."""

import os
import time
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from support.command_line import quantize, saved, warnings
from support.harness import SMOLLM2, model_folder
from support.ollama import TOOLS, serve_ollama

# Released templates, each with what Ollama is to offer for it.
TEMPLATES = {
    "Qwen-Qwen2.5-7B-Instruct": {"tools"},
    "Qwen-Qwen3-0.6B": {"tools", "thinking"},
    "Qwen-QwQ-32B": {"tools", "thinking"},
    "Qwen3.5-4B": {"tools", "thinking"},
    "GLM-4.7-Flash": {"tools", "thinking"},
    "meta-llama-Llama-3.1-8B-Instruct": {"tools"},
    "meta-llama-Llama-3.2-3B-Instruct": {"tools"},
    "ibm-granite-granite-4.0": {"tools"},
    "mistralai-Ministral-3-14B-Reasoning-2512": {"tools", "thinking"},
    "unsloth-mistral-Devstral-Small-2507": {"tools"},
    "google-gemma-2-2b-it": set(),
    "microsoft-Phi-3.5-mini-instruct": set(),
    "HuggingFaceTB-SmolLM3-3B": {"thinking"},
    "deepseek-ai-DeepSeek-V3.1": {"thinking"},
}
# These write tools in ways of their own, which the job has to warn of.
WITHOUT_TOOLS = {
    "google-gemma-4-31B-it": set(),
    "mistralai-Mistral-Nemo-Instruct-2407": set(),
    "Mistral-Small-3.2-24B-Instruct-2506": set(),
    "openai-gpt-oss-120b": set(),
    "MiniMax-M2": {"thinking"},
}


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def call(name, city):
    return {"type": "function", "function": {"name": name, "arguments": {"city": city, "days": 3}}}


SYSTEM, HELLO = say("system", "Be brief."), say("user", "Hello")
LOOP = [
    say("assistant", "", tool_calls=[call("weather", "A<b"), call("tides", "Oslo")]),
    *(say("tool", result) for result in ("wet", "low")),
    say("assistant", "It is wet."),
    say("user", "And the time?"),
    say("assistant", "One moment.", thinking="Ask the clock.", tool_calls=[call("clock", "Rome")]),
    say("tool", "nine"),
]
ONE_CALL = [say("assistant", "", tool_calls=[call("tides", "A<b")]), say("tool", "low")]
# What each needs of the model, its messages, and the rest of its request.
CHATS = [
    (set(), [say("user", " Ça va? \n")], {}),
    (set(), [SYSTEM, *[HELLO, say("assistant", "Hi.")] * 3, say("user", "Bye")], {}),
    (set(), [HELLO, say("assistant", "Once upon")], {}),
    ({"thinking"}, [HELLO], {"think": False}),
    ({"thinking"}, [HELLO, say("assistant", "Hi.", thinking="A greeting."), HELLO], {}),
    ({"tools"}, [HELLO], TOOLS),
    ({"tools"}, [HELLO, *ONE_CALL], TOOLS),
    ({"tools"}, [SYSTEM, HELLO, *LOOP], TOOLS),
]


@pytest.fixture(scope="module")
def ollama():
    with serve_ollama() as running:
        yield running


def own_prompt(tokenizer, messages, thinks, request):
    """Ollama has a model think unless it is told otherwise, and has one form for dates."""
    renamed = {"thinking": "reasoning_content"}
    goes_on = messages[-1]["role"] == "assistant"
    return tokenizer.apply_chat_template(
        [{renamed.get(key, key): part for key, part in message.items()} for message in messages],
        tools=request.get("tools"),
        tokenize=False,
        add_generation_prompt=not goes_on,
        continue_final_message=goes_on,
        strftime_now=lambda _: time.strftime("%Y-%m-%d"),
        **{"enable_thinking": request.get("think", True)} if thinks else {},
    )


@pytest.mark.parametrize("name", TEMPLATES | WITHOUT_TOOLS)
def test_prompts_equal_those_of_a_released_template(ollama, tmp_path, name):
    source = Path(os.environ["QUANTD_TEST_LLAMA_SOURCE"], f"models/templates/{name}.jinja")
    saved(tmp_path / "input", max_position_embeddings=16384)
    (tmp_path / "input/chat_template.jinja").write_text(source.read_text())
    report = quantize(tmp_path / "input", tmp_path / "out", "--runtime", "ollama")
    is_warned_of = "tool calls" in warnings(report).get("ollama_template_differs", "")
    assert is_warned_of == (name in WITHOUT_TOOLS)
    ollama.create("tried", tmp_path / "out")
    offered = set(ollama.call("show", model="tried")["capabilities"]) - {"completion"}
    assert offered == (TEMPLATES | WITHOUT_TOOLS)[name]
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "input")
    for needed, messages, request in CHATS:
        # The templates of Gemma 2 and Llama 3 refuse a system message and several calls.
        is_refused = ("gemma-2" in name and SYSTEM in messages) or (
            "Llama" in name and LOOP[0] in messages
        )
        if needed <= offered and not is_refused:
            expected = own_prompt(tokenizer, messages, "thinking" in offered, request)
            assert ollama.prompt("tried", messages, **request) == expected


def test_smollm2_chats_with_its_default_system_prompt(ollama, tmp_path):
    folder, asked = model_folder(SMOLLM2), [say("user", "What is the capital of France?")]
    report = quantize(folder, tmp_path / "out", "--runtime", "ollama", "--scheme", "q8_0")
    assert not any("ollama" in code for code in warnings(report))
    ollama.create("smol", tmp_path / "out")
    expected = own_prompt(AutoTokenizer.from_pretrained(folder), asked, False, {})
    assert "named SmolLM" in expected
    assert ollama.prompt("smol", asked) == expected
    options = {"temperature": 0, "num_thread": 1}
    answer = ollama.call("chat", model="smol", messages=asked, stream=False, options=options)
    assert "Paris" in answer["message"]["content"]
    assert answer["done_reason"] == "stop"
