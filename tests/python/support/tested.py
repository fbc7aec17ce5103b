"""The table of what loads where, which also chooses the cases of the runtimes' tests."""

import tomllib

from support.harness import ROOT
from support.models.family_table import FAMILIES

TABLE = tomllib.loads((ROOT / "src/engine/runtimes/tested.toml").read_text())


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
