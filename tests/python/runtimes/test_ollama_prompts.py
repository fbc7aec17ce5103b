"""Ollama's prompts are those of the model's own template, or else it gives an error.

The real Ollama is one from before 0.30. Later ones are stood for by the llama-server that they run.
"""

import time

import pytest
from jinja2 import TemplateError
from transformers import AutoTokenizer

from support.command_line import RefusedError, edit_json, quantize, saved, warnings
from support.harness import SMOLLM2, model_folder
from support.later_ollama import as_later_ollama_asks, offered_by, takes_own_template
from support.llama_server import llama_server
from support.models.families import family_folder
from support.ollama import (
    BUILT_IN,
    TOOLS,
    released_template,
    serve_ollama,
    version_in,
    with_template,
)


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def calling(*cities):
    functions = ({"name": "tides", "arguments": {"city": city, "days": 3}} for city in cities)
    calls = [{"id": "call00001", "type": "function", "function": it} for it in functions]
    results = [say("tool", f"low in {city}", tool_call_id="call00001") for city in cities]
    return [say("assistant", "", tool_calls=calls), *results]


SYSTEM, HELLO, HI = say("system", "Be brief."), say("user", "Hello"), say("assistant", "Hi.")
# Each chat has its messages and the rest of its request.
CHATS = {
    "question": ([say("user", "\n Ça va? \n")], {}),
    "long": ([HELLO, say("assistant", "\n Hi. \n"), HELLO, HI, say("user", "Bye")], {}),
    "system": ([say("system", "\n Be brief. \n"), *[HELLO, HI] * 3, HELLO], {}),
    "no thinking": ([HELLO], {"think": False}),
    "later system": ([HELLO, HI, SYSTEM, HELLO], {}),
    "prefill": ([HELLO, say("assistant", "Once upon")], {}),
    "thought": ([HELLO, say("assistant", "Hi.", thinking="A greeting.\n"), HELLO], {}),
    "tagged thought": ([HELLO, say("assistant", "<think>\nSo.\n</think>\n\nHi."), HELLO], {}),
    "tools": ([HELLO], TOOLS),
    "call": ([HELLO, *calling("A<b")], TOOLS),
    "calls": ([SYSTEM, HELLO, *calling("Oslo", "Århus"), HI, HELLO, *calling("Rome")], TOOLS),
    "calls without tools": ([HELLO, *calling("Oslo")], {}),
}
PLAIN = {"question", "long", "system", "no thinking"}
# A later Ollama takes these itself. Each has the chats that an earlier one has to take as well.
OWN = {
    "Qwen-Qwen2.5-7B-Instruct": PLAIN | {"later system", "prefill", "tagged thought"},
    "Qwen-Qwen3-0.6B": PLAIN | {"prefill", "thought"},
    "Qwen-QwQ-32B": PLAIN | {"prefill", "thought"},
    "Qwen3.5-4B": PLAIN | {"prefill", "thought"},
    "Qwen3-Coder": PLAIN | {"prefill"},
    "GLM-4.7-Flash": PLAIN | {"prefill", "thought"},
    "meta-llama-Llama-3.1-8B-Instruct": PLAIN | {"prefill"},
    "ibm-granite-granite-4.0": PLAIN | {"prefill"},
    "mistralai-Ministral-3-14B-Reasoning-2512": PLAIN | {"prefill"},
    "mistralai-Mistral-Nemo-Instruct-2407": PLAIN,
    "unsloth-mistral-Devstral-Small-2507": PLAIN | {"prefill"},
    "HuggingFaceTB-SmolLM3-3B": PLAIN | {"prefill"},
    "deepseek-ai-DeepSeek-V3.1": PLAIN | {"prefill"},
    "MiniMax-M2": PLAIN | {"prefill"},
    "Bielik-11B-v3.0-Instruct": PLAIN | {"prefill", "thought"},
    "Reka-Edge": PLAIN | {"prefill"},
    "LFM2.5-VL": PLAIN | {"prefill"},
    "openai-gpt-oss-120b": set(),
}
# Every Ollama needs a Go template for these.
LEARNED = {
    "google-gemma-2-2b-it": PLAIN - {"system"} | {"prefill", "thought", "tagged thought"},
    "microsoft-Phi-3.5-mini-instruct": PLAIN | {"later system", "prefill", "tagged thought"},
}
TURN = "<{{ message.role }}>{{ message.content }}</end>"


@pytest.fixture(scope="module")
def ollama():
    with serve_ollama() as running:
        yield running


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    saved(folder, max_position_embeddings=16384)
    return folder


def own_prompt(tokenizer, messages, request, **more):
    """Returns None if the template refuses the chat."""
    goes_on = messages[-1]["role"] == "assistant"
    try:
        return tokenizer.apply_chat_template(
            [
                it | {"reasoning_content": it["thinking"]} if "thinking" in it else it
                for it in messages
            ],
            tools=request.get("tools"),
            tokenize=False,
            add_generation_prompt=not goes_on,
            continue_final_message=goes_on,
            **more,
            **{"enable_thinking": request["think"]} if "think" in request else {},
        )
    except TemplateError:
        return None


def chats_taken(ollama, folder, chats=CHATS):
    """Fails if the model `tried` gives any chat another prompt than the folder's template does."""
    tokenizer, taken = AutoTokenizer.from_pretrained(folder), set()
    thinks = "thinking" in ollama.call("show", model="tried")["capabilities"]
    for name, (messages, request) in chats.items():
        try:
            found = ollama.prompt("tried", messages, **request)
        except RuntimeError as error:
            refusals = ("needs Ollama 0.30", "cannot write the prompt", "does not support tools")
            if not any(refusal in str(error) for refusal in refusals):
                raise
            continue
        # Ollama has a model think unless it is told otherwise.
        asked = {"think": True} | request if thinks else request
        assert found == own_prompt(tokenizer, messages, asked), name
        taken.add(name)
    return taken


def create(ollama, model, template, folder, *flags):
    with_template(model, folder / "input", template)
    report = quantize(folder / "input", folder / "out", *flags or ("--runtime", "ollama"))
    ollama.create("tried", folder / "out")
    return report


@pytest.mark.parametrize("name", OWN | LEARNED)
def test_a_released_template_gives_its_prompts_or_an_error(ollama, model, tmp_path, name):
    template, needed = released_template(name), (OWN | LEARNED)[name]
    report = create(ollama, model, template, tmp_path)
    assert not any("ollama" in code for code in warnings(report))
    assert version_in(report) == ("0.24" if needed else "0.30")
    assert takes_own_template(template, ollama.call("show", model="tried")) == (name in OWN)
    taken = chats_taken(ollama, tmp_path / "input")
    assert taken >= needed if needed else not taken


@pytest.mark.parametrize("name", OWN)
def test_llama_server_gives_a_later_ollama_the_templates_prompts(model, tmp_path, name):
    template = released_template(name)
    tokenizer = AutoTokenizer.from_pretrained(with_template(model, tmp_path / "input", template))
    quantize(tmp_path / "input", tmp_path / "out", "--runtime", "ollama")
    thinking = {"think": True} if "thinking" in offered_by(template) else {}
    # llama-server gives Llama 3's templates the date, which otherwise have a fixed one.
    today = {"date_string": time.strftime("%d %b %Y")}
    with llama_server(tmp_path / "out") as call:
        for chat in [*sorted(PLAIN), "tools", "call", "calls"]:
            messages, request = CHATS[chat][0], thinking | CHATS[chat][1]
            if expected := own_prompt(tokenizer, messages, request, **today):
                found = call("apply-template", **as_later_ollama_asks(messages, request))
                assert found["prompt"] == expected, chat


def looping(body):
    return f"{{% for message in messages %}}{body}{{% endfor %}}<assistant>"


@pytest.mark.parametrize(
    ("body", "refused", "warned_of"),
    [
        (TURN.replace("content", "content.rstrip()"), set(), None),
        (TURN.replace("content", "content.strip('\\n')"), set(), None),
        (TURN.replace("content", "content | trim if loop.first else message.content"), set(), None),
        (
            f"{{% if message.role != 'system' %}}{TURN}{{% endif %}}",
            {"system", "later system"},
            "a system message, or a later system message",
        ),
        (
            f"{{% if message.role != 'system' or loop.first %}}{TURN}{{% endif %}}",
            {"later system"},
            "a later system message",
        ),
        (
            f"{{{{ message.thinking if loop.revindex == 2 }}}}{TURN}",
            {"thought"},
            "earlier thinking",
        ),
    ],
)
def test_a_go_template_refuses_what_it_cannot_follow(
    ollama, model, tmp_path, body, refused, warned_of
):
    warning = warnings(create(ollama, model, looping(body), tmp_path)).get("ollama_refuses_chats")
    assert (warning and warning.partition("a chat with ")[2]) == warned_of
    chats = {name: chat for name, chat in CHATS.items() if "call" not in name and name != "tools"}
    assert chats_taken(ollama, tmp_path / "input") == chats.keys() - refused


def test_a_template_that_go_cannot_follow_needs_a_later_ollama_or_is_refused(
    ollama, model, tmp_path
):
    numbered = looping("{{ loop.index }}" + TURN)
    assert version_in(create(ollama, model, numbered + "{{ tools }}", tmp_path / "own")) == "0.30"
    assert not chats_taken(ollama, tmp_path / "own/input")
    with pytest.raises(RefusedError, match="none gives the prompts"):
        create(ollama, model, numbered, tmp_path / "refused")
    assert version_in(create(ollama, model, numbered, tmp_path, "--scheme", "q8_0")) is None
    assert not chats_taken(ollama, tmp_path / "input")


def test_a_chat_that_ollama_cuts_short_begins_as_the_template_demands(ollama, model, tmp_path):
    create(ollama, model, released_template("google-gemma-2-2b-it"), tmp_path)
    messages = [say("user", "x " * 3000), HI, HELLO, HI, HELLO]
    expected = own_prompt(AutoTokenizer.from_pretrained(tmp_path / "input"), messages[2:], {})
    assert ollama.prompt("tried", messages, options={"num_ctx": 2048}) == expected


def test_a_model_without_a_template_gets_the_bare_prompt(ollama, tmp_path):
    saved(tmp_path / "input")
    edit_json(tmp_path / "input/tokenizer_config.json", chat_template=None)
    quantize(tmp_path / "input", tmp_path / "out", "--runtime", "ollama")
    assert 'TEMPLATE """' in (tmp_path / "out/Modelfile").read_text()
    ollama.create("tried", tmp_path / "out")
    assert ollama.prompt("tried", [HELLO]) == "Hello"


@pytest.mark.parametrize(
    ("family", "left_out"),
    [("gemma4", ""), ("gemma4", "<|channel>thought\\n<channel|>"), ("nemotron_h", "")],
)
def test_the_built_in_renderer_is_the_one_that_fits(ollama, tmp_path, family, left_out):
    template = released_template(BUILT_IN[family])
    assert left_out in template
    report = create(ollama, family_folder(family), template.replace(left_out, ""), tmp_path)
    assert version_in(report) == {"gemma4": "0.24", "nemotron_h": "0.33"}[family]
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "input")
    for messages, request in [
        CHATS["no thinking"],
        ([SYSTEM, HELLO, HI, HELLO], {}),
        CHATS["tools"],
        CHATS["call"],
    ]:
        expected = own_prompt(tokenizer, messages, {"think": True} | request)
        found = ollama.prompt("tried", messages, truncate=False, **request)
        if version_in(report) == "0.33":
            # These blank lines are why the plan names a later version.
            assert found.startswith("\n\n\n")
            found = found[3:].replace("<|im_end|>\n\n", "<|im_end|>\n")
        assert found.replace("<bos>", tokenizer.bos_token) == expected


def test_nemotron_3_5_is_told_from_3_by_how_its_thoughts_end(ollama, tmp_path):
    template = released_template(BUILT_IN["nemotron_h"])
    later = template.replace('"\\n</think>\\n"', '"</think>"')
    assert later != template
    create(ollama, family_folder("nemotron_h"), later, tmp_path)
    with pytest.raises(RuntimeError, match=r"unknown renderer.*nemotron-3\.5-nano"):
        ollama.prompt("tried", [HELLO])


def test_the_first_template_of_gemma_4_has_a_renderer_too(ollama, tmp_path):
    template = released_template(BUILT_IN["gemma4"])
    first = template.replace("<|think|>\\n", "<|think|>")
    assert first != template
    create(ollama, family_folder("gemma4"), first, tmp_path)
    assert "RENDERER gemma4-large" in ollama.call("show", model="tried")["modelfile"]


@pytest.mark.parametrize(
    ("family", "name"),
    [("nemotron_h-dense", "NVIDIA-Nemotron-Nano-v2"), ("gemma4", "Qwen-Qwen3-0.6B")],
)
def test_a_template_that_no_built_in_renderer_fits_is_refused(ollama, tmp_path, family, name):
    model, template = family_folder(family), released_template(name)
    with pytest.raises(RefusedError, match="forces prompts of its own"):
        create(ollama, model, template, tmp_path / "refused")
    create(ollama, model, template, tmp_path, "--scheme", "q8_0")
    with pytest.raises(RuntimeError, match="none-fits-this-chat-template"):
        ollama.prompt("tried", [HELLO])


def test_smollm2_chats_with_its_default_system_prompt(ollama, tmp_path):
    folder, asked = model_folder(SMOLLM2), [say("user", "What is the capital of France?")]
    report = quantize(folder, tmp_path / "out", "--runtime", "ollama", "--scheme", "q8_0")
    assert not any("ollama" in code for code in warnings(report))
    ollama.create("smol", tmp_path / "out")
    expected = own_prompt(AutoTokenizer.from_pretrained(folder), asked, {})
    assert "named SmolLM" in expected
    assert ollama.prompt("smol", asked) == expected
    options = {"temperature": 0, "num_thread": 1}
    answer = ollama.call("chat", model="smol", messages=asked, stream=False, options=options)
    assert "Paris" in answer["message"]["content"]
    assert answer["done_reason"] == "stop"
