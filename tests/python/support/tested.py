"""The table of what loads where, which also chooses the cases of the runtimes' tests."""

import json
import os
import re
import tomllib

from support.harness import ROOT
from support.models.family_table import FAMILIES

PATH = ROOT / "src/engine/runtimes/tested.toml"
TABLE = tomllib.loads(PATH.read_text())
WRITES = os.environ.get("QUANTD_TEST_WRITE_TESTED") == "1"


def as_toml(value, is_nested=True):
    """Gives each table of an outermost list its own line."""
    if isinstance(value, dict):
        return "{ " + ", ".join(entry(*item) for item in value.items()) + " }"
    if not isinstance(value, list):
        return json.dumps(value)
    if is_nested or not any(isinstance(item, dict) for item in value):
        return "[" + ", ".join(map(as_toml, value)) + "]"
    return "[\n" + "".join(f"    {as_toml(item)},\n" for item in value) + "]"


def entry(key, value, is_nested=True):
    name = key if re.fullmatch(r"[\w-]+", key) else json.dumps(key)
    return f"{name} = {as_toml(value, is_nested)}"


def hold_section(name, seen):
    """Fails unless the section `[name]` is the dictionary `seen`.

    With QUANTD_TEST_WRITE_TESTED=1 it writes the section instead, in place of the lines from its
    heading to the next empty one. quantd then has to be built again.
    """
    text = PATH.read_text()
    if WRITES:
        lines = [f"[{name}]", *(entry(*item, is_nested=False) for item in seen.items())]
        section = "\n".join(lines) + "\n"
        old = re.search(rf"^\[{re.escape(name)}\]\n(.+\n)*", text, re.MULTILINE)
        text = text.replace(old[0], section) if old else f"{text}\n{section}"
        PATH.write_text(text)
    written = tomllib.loads(text).get(name)
    assert written == seen, f"to write [{name}] anew, set QUANTD_TEST_WRITE_TESTED=1"


def listed(runtime):
    rows = (row for row in TABLE["rows"] if row["runtime"] == runtime)
    return {model_type for row in rows for model_type in row["model_types"]}


def language_types(name):
    """The types that a tiny model's language model may have, since a wrapper's may be unstated."""
    outer = name.partition("-")[0]
    return {
        outer,
        f"{outer}_text",
        FAMILIES[name].settings.get("text_config", {}).get("model_type"),
    }


def is_listed(runtime, name):
    return bool(language_types(name) & listed(runtime))


def runs_draft(name):
    """Whether the tested llama.cpp loads a tiny model's draft layer, if it has one."""
    # A GGUF file of DeepSeek-V3 has no place for its draft.
    has_draft = name.endswith("-mtp") and name != "deepseek_v3-mtp"
    return not has_draft or bool(language_types(name) & set(TABLE["drafts"]["llama.cpp"]))
