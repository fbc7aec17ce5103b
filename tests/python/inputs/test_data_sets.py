"""Data sets in each format and of each kind give the evaluation of the text that they stand for."""

import csv
import json
import os
import shutil
import subprocess

import pandas
import pyarrow
import pyarrow.parquet
import pytest
from transformers import AutoTokenizer

from support.command_line import RefusedError, quantize, saved, warnings
from support.harness import BINARY

NOTES = [f'note {number}, "the tide",\nturns at {number * 7} in the north' for number in range(12)]
TOOL = {"name": "tide", "description": "Times", "parameters": {"type": "object"}}
CALL = {"name": "tide", "arguments": {"port": "Brest", "days": 2}}
# Like Qwen's, it skips in silence a content that is no string and a role that it does not know.
TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}"
    "{% for m in messages if m.role in ['system', 'user', 'assistant', 'tool'] %}"
    "<|im_start|>{{ m.role }}\n{{ m.content if m.content is string }}"
    "{% for call in m.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}<|im_end|>\n"
    "{% endfor %}"
)


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def exchange(note):
    return {"messages": [say("user", "go on"), say("assistant", note)]}


def with_tools(note):
    calling = say("assistant", "", tool_calls=[{"type": "function", "function": CALL}])
    turns = [say("system", "be brief"), say("user", "when"), calling, say("tool", note)]
    return {"messages": turns, "tools": [{"type": "function", "function": TOOL}]}


def sharegpt(note):
    turns = {"human": "when", "function_call": json.dumps(CALL), "observation": note}
    turns = [{"from": role, "value": text} for role, text in turns.items()]
    return {"conversations": turns, "system": "be brief", "tools": json.dumps([TOOL])}


def openai_log(note):
    record = with_tools(note)
    function = CALL | {"arguments": json.dumps(CALL["arguments"])}
    record["messages"][2] = say("assistant", None, tool_calls=[{"id": "c1", "function": function}])
    return record


def anthropic_log(note):
    use = {"type": "tool_use", "id": "c1", "name": "tide", "input": CALL["arguments"]}
    result = {"type": "tool_result", "tool_use_id": "c1", "content": note}
    turns = [say("user", "when"), say("assistant", [use]), say("user", [result])]
    return with_tools(note) | {"system": "be brief", "messages": turns}


def in_parts(note):
    parts = [
        [{"type": "text", "text": it} for it in (text[:3], text[3:])] for text in ("go on", note)
    ]
    return {"messages": [say("user", parts[0]), say("assistant", parts[1])]}


def with_history(note):
    return {
        "messages": [
            say("user", "a"),
            say("assistant", "b"),
            say("user", "go\non"),
            say("assistant", note),
        ]
    }


# Each kind's name in a report, a record of it, and the plain chat or the text that that stands for.
KINDS = {
    "string": ("string", str, str),
    "text": ("text", lambda note: {"id": 1, "Text": note, "score": 0.5}, str),
    "chat": ("chat", exchange, exchange),
    "bare_turns": ("chat", lambda note: exchange(note)["messages"], exchange),
    "parts": ("chat", in_parts, exchange),
    "openai": ("chat", openai_log, with_tools),
    "anthropic": ("chat", anthropic_log, with_tools),
    "sharegpt": ("sharegpt", sharegpt, with_tools),
    "alpaca": ("alpaca", lambda it: {"instruction": "go on", "input": "", "output": it}, exchange),
    "history": (
        "alpaca",
        lambda it: {"instruction": "go", "input": "on", "output": it, "history": [["a", "b"]]},
        with_history,
    ),
    "completion": ("prompt", lambda it: {"prompt": "go on", "completion": it}, exchange),
    "squad": (
        "prompt",
        lambda it: {"question": "go", "context": "on", "answers": {"text": [it, "or this"]}},
        lambda it: {"messages": with_history(it)["messages"][2:]},
    ),
    "article": (
        "prompt",
        lambda it: {"examples": ["a"], "article": "on", "question": "go", "generation": it},
        lambda it: {"messages": with_history(it)["messages"][2:]},
    ),
    "turns_apart": (
        "prompt",
        lambda it: {"prompt": [say("user", "go on")], "completion": [say("assistant", it)]},
        exchange,
    ),
    "preference": (
        "prompt",
        lambda it: {"prompt": "go on", "chosen": exchange(it)["messages"], "rejected": "no"},
        exchange,
    ),
}
# Rows of a table are objects, and Arrow has no column for a content of two types.
NO_ROWS = {
    "squad": ["csv"],
    "string": ["csv", "parquet"],
    "bare_turns": ["csv", "parquet"],
    "anthropic": ["parquet"],
}


def write(path, records):
    if path.suffix == ".json":
        path.write_text(json.dumps(records, indent=1))
    elif path.suffix == ".jsonl":
        path.write_text("".join(json.dumps(record) + "\n" for record in records))
    elif path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), path, row_group_size=5000)
    else:
        cells = [
            {key: it if isinstance(it, str) else json.dumps(it) for key, it in row.items()}
            for row in records
        ]
        pandas.DataFrame(cells).to_csv(path)
    return path


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    saved(folder, "qwen3")
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


@pytest.fixture
def evaluate(model, tmp_path_factory):
    def report(path, *flags, model=model):
        result = tmp_path_factory.mktemp("result")
        return quantize(model, result, "--evaluation-text", path, "--sequence-length", "64", *flags)

    return report


def figures(report):
    return [report["model_quality"][key] for key in ("tokens", "original_perplexity")]


def as_prose(model, path, meanings):
    """By transformers' own rendering of the template."""
    render = AutoTokenizer.from_pretrained(model).apply_chat_template

    def text(it):
        return (
            f"{it}\n\n"
            if isinstance(it, str)
            else render(it["messages"], it.get("tools"), tokenize=False)
        )

    # The tokenizer's first token stands before every text anyway, and JSON would make it a record.
    path.write_text("".join(map(text, meanings)).removeprefix("<|im_start|>"))
    return path


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_in_each_format_is_read_as_what_it_stands_for(model, evaluate, tmp_path, kind):
    name, record, meaning = KINDS[kind]
    if meaning is with_tools:
        plain = write(tmp_path / "plain.jsonl", [{"text": it} for it in NOTES])
        expected = figures(evaluate(write(plain, list(map(meaning, NOTES)))))
    else:
        expected = figures(evaluate(as_prose(model, tmp_path / "plain.txt", map(meaning, NOTES))))
    for extension in {"json", "jsonl", "csv", "parquet"} - set(NO_ROWS.get(kind, [])):
        report = evaluate(write(tmp_path / f"data.{extension}", list(map(record, NOTES))))
        assert figures(report) == expected, extension
        used = {"format": extension, "kinds": [name], "records": len(NOTES)}
        assert report["model_quality"]["data_set"] == used
        assert "turns_left_out" not in warnings(report)


def test_tools_and_their_calls_are_rendered_as_by_transformers(model, evaluate, tmp_path):
    meanings = ["first", *map(with_tools, NOTES)]
    records = write(tmp_path / "data.jsonl", meanings)
    assert figures(evaluate(records)) == figures(
        evaluate(as_prose(model, tmp_path / "text", meanings))
    )


def test_what_the_template_leaves_out_is_counted(evaluate, tmp_path):
    picture = {"type": "image_url", "image_url": {"url": "tide.png"}}
    records = [{"messages": [say("developer", "a"), say("user", [picture, it])]} for it in NOTES]
    message = warnings(evaluate(write(tmp_path / "data.jsonl", records)))["turns_left_out"]
    assert "`developer` turns: 12, parts that are no text: 12" in message


def test_a_template_that_wants_parts_gets_them_and_a_model_without_one_gets_text(
    evaluate, tmp_path
):
    saved(tmp_path / "model", "qwen3")
    template = "{% for m in messages %}{{ m.content | map(attribute='text') | join }}\n{% endfor %}"
    (tmp_path / "model/chat_template.jinja").write_text(template)
    records = write(tmp_path / "data.json", [{"question": "go on", "answer": it} for it in NOTES])
    assert "turns_left_out" not in warnings(evaluate(records, model=tmp_path / "model"))
    (tmp_path / "model/chat_template.jinja").unlink()
    (tmp_path / "model/tokenizer_config.json").write_text("{}")
    (tmp_path / "text").write_text("".join(f"go on\n{it}\n\n" for it in NOTES))
    found, expected = (
        evaluate(it, model=tmp_path / "model") for it in (records, tmp_path / "text")
    )
    assert figures(found) == figures(expected)


@pytest.mark.parametrize("way", ["semicolons", "tabs_in_utf_16", "title", "wrapped"])
def test_a_data_set_as_other_programs_save_it_is_the_same(model, evaluate, tmp_path, way):
    path = tmp_path / "data"
    with path.open("w", newline="", encoding="utf-16" if "16" in way else "utf-8-sig") as file:
        if way == "wrapped":
            json.dump({"version": "1", "data": [{"text": note} for note in NOTES]}, file)
        else:
            table = csv.writer(file, delimiter={"semicolons": ";", "title": ","}.get(way, "\t"))
            table.writerows([["My notes", ""], []] if way == "title" else [])
            table.writerows([["id", " Text "], *enumerate(NOTES), ["", ""]])
    assert figures(evaluate(path)) == figures(evaluate(as_prose(model, tmp_path / "text", NOTES)))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("id,body\n" + "1,the tide turns at seven\n" * 9, "`id`, `body`.*calls that one `text`"),
        ("id,text\n" + "1,the tide, at seven\n" * 9, "line 2 of the table has 3 cells"),
        ("text,text\n" + "the tide,turns at seven\n" * 9, "two columns called `text`"),
        ('{"body": "the tide turns at seven"}\n' * 9, "record 1 has none of `text`.*`body`"),
        ('{"text": ["the tide", "turns at seven"]}\n' * 9, "a `text` that is no text"),
        (
            "messages,id\n" + "\"[{'role': 'user', 'content': 'a'}]\",1\n" * 9,
            "no JSON list of turns",
        ),
        (
            '{"messages": [{"role": "user", "body": "the tide"}]}\n' * 9,
            "a turn without a `content`",
        ),
        ("```json\n" + json.dumps([{"text": NOTES[0]}] * 9, indent=1) + "\n```", "not the first"),
        ("prompt,completion\n" + "\"[{'role': 'user'}]\",a tide\n" * 9, "as Python prints it"),
        ('id,text\n1,"the tide\n' + "2,turns at seven\n" * 9, "line 2 .* never ends"),
        (json.dumps({"text": dict(enumerate(NOTES))}), 'orient="records"'),
        ("PAR1\x15" + "\0" * 200, "it begins as Parquet, but"),
        ("\x1f\x8b\x08" + "\xff" * 200, "uncompressed"),
    ],
    ids=lambda value: value[:12] if len(value) < 90 else "",
)
def test_what_cannot_be_told_is_refused_with_its_cause(evaluate, tmp_path, content, cause):
    (tmp_path / "data").write_bytes(content.encode("latin-1"))
    with pytest.raises(RefusedError, match=cause):
        evaluate(tmp_path / "data")


def test_prose_with_commas_and_headings_stays_prose(evaluate, tmp_path):
    for start in ("", "Question\n", "Text, and more\n", "[1] "):
        lines = "when, she asked, does the tide turn\nat seven, he said\n" * 9
        (tmp_path / "text").write_text(start + lines)
        assert "data_set" not in evaluate(tmp_path / "text")["model_quality"]


@pytest.mark.parametrize("extension", ["json", "jsonl", "csv", "parquet", "txt"])
def test_a_data_set_may_be_larger_than_the_options(server, model, evaluate, tmp_path, extension):
    notes = [f"{number} {NOTES[number % 12] * 4}" for number in range(40_000)]
    path = tmp_path / f"large.{extension}"
    if extension == "txt":
        as_prose(model, path, notes)
    else:
        write(path, [{"text": note} for note in notes])
    start, other = as_prose(model, tmp_path / "start", notes[:1000]), tmp_path / "other"
    assert figures(evaluate(path)) == figures(evaluate(start))
    other.write_text("another text, on rain and the south. " * 30)
    flags = ["--scheme", "int4", "--calibration-tokens", "512", "--effort", "calibrated"]
    here = evaluate(other, "--calibration", path, *flags)
    if extension != "txt":
        used = here["calibration"]["data_set"]
        assert (used["format"], used["records"]) == (extension, 40_000)
        assert 10_000 < used["kept_records"] < 20_000
    fields = ["scheme=int4", "calibration_tokens=512", "sequence_length=64"]
    fields += [
        f"checkpoint_id={server.upload(model)}",
        f"calibration=@{path}",
        f"evaluation_text=@{other}",
    ]
    job = server.call("/jobs?wait=120", *[part for field in fields for part in ("-F", field)])
    there = evaluate(other, "--calibration", path, *flags, "--server", server.url)
    assert job["files"][0]["sha256"] == there["files"][0]["sha256"] == here["files"][0]["sha256"]


@pytest.mark.parametrize(
    "text",
    [
        "2026-01-01 10:00:00,123 INFO the tide turns\n" * 9,
        "\tThe tide turns at seven in the north.\n" * 9,
        "let tide = turn(seven);\n" * 9,
        "".join(f"Question\tWhen on day {day}\nAnswer\tAt seven\n" for day in range(9)),
        "# Tides\n| Question | Answer |\n|---|---|\n" + "| When? | At seven. |\n" * 9,
        '["The Tide"](tide.html) turns at seven in the north.\n' * 9,
    ],
    ids=["log", "indented", "code", "transcript", "markdown", "link"],
)
def test_a_text_that_only_looks_like_a_data_set_stays_prose(evaluate, tmp_path, text):
    (tmp_path / "text").write_text(text)
    assert "data_set" not in evaluate(tmp_path / "text")["model_quality"]


def test_a_table_with_tabs_and_no_quoting_keeps_its_rows(evaluate, tmp_path):
    rows = ["the tide turns\t1", '"at seven in the north\t0'] + ["and in the south\t1"] * 7
    (tmp_path / "table").write_text("\n".join(["sentence\tlabel", *rows]))
    assert evaluate(tmp_path / "table")["model_quality"]["data_set"]["records"] == 9


@pytest.mark.parametrize("name", ["Qwen-Qwen3-0.6B", "mistralai-Mistral-Nemo-Instruct-2407"])
def test_logs_go_through_a_released_template_as_in_transformers(evaluate, tmp_path, name):
    folder, source = tmp_path / "model", os.environ["QUANTD_TEST_LLAMA_SOURCE"]
    saved(folder, "qwen3")
    shutil.copy(f"{source}/models/templates/{name}.jinja", folder / "chat_template.jinja")

    def log(port, call_id):
        function = {"name": "tide", "arguments": {port: "Brest"}}
        calling = say("assistant", "", tool_calls=[{"id": call_id, "function": function}])
        result = say("tool", "seven", tool_call_id=call_id)
        return {
            "messages": [
                say("user", "when"),
                calling,
                result,
                say("assistant", "at seven", thinking="so"),
            ]
        }

    logged = write(
        tmp_path / "log.parquet", [log(it, "call_xy" + "a" * 9) for it in ("port", "town")]
    )
    expected = as_prose(folder, tmp_path / "text", [log(it, "a" * 9) for it in ("port", "town")])
    report = evaluate(logged, model=folder)
    assert figures(report) == figures(evaluate(expected, model=folder))
    assert ("reasoning" in warnings(report).get("turns_left_out", "")) == name.startswith("mistral")


def test_a_few_chats_that_the_template_refuses_are_counted_and_so_are_lone_prompts(
    evaluate, tmp_path
):
    saved(tmp_path / "model", "qwen3")
    refusal = "{{ raise_exception('user first') if messages[0].role != 'user' else '' }}"
    (tmp_path / "model/chat_template.jinja").write_text(refusal + TEMPLATE)
    records = [{"prompt": it, "reply": "a"} for it in NOTES] + [{"messages": [say("tool", "a")]}]
    found = warnings(evaluate(write(tmp_path / "data.jsonl", records), model=tmp_path / "model"))
    assert "whole chats that it refuses: 1" in found["turns_left_out"]
    assert "12 records have a prompt and no answer" in found["prompts_without_answers"]


def test_one_long_document_is_kept_in_passages(model, tmp_path):
    path = write(tmp_path / "book.json", [{"text": " ".join(NOTES) * 9000}])
    flags = ["--scheme", "int4", "--calibration", path, "--calibration-tokens", "131072", "--json"]
    plan = json.loads(subprocess.check_output([BINARY, "plan", model, *flags]))
    assert "short_calibration_text" not in warnings(plan)
