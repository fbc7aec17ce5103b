"""The `[served]` section of `tested.toml` is what the GPU served. It runs after the others."""

import json

from support import tested
from support.serving.cases import RELEASED, RESULTS
from support.serving.measure import assert_served_as_evaluated, is_measured, measured, original_of


def language_type(model):
    config = json.loads((original_of(model) / "config.json").read_text())
    return config.get("text_config", config)["model_type"]


def test_the_table_lists_what_was_served():
    """A case that was not measured is left out, and one that failed stops the writing."""
    cases, rows = list(filter(is_measured, RESULTS)), {}
    for case in cases:
        assert_served_as_evaluated(case)
        row = {"model": RELEASED.get(case.model, case.model), "schemes": []}
        row = rows.setdefault(case.model, {"model_type": language_type(case.model)} | row)
        row["schemes"] += [] if case.scheme in row["schemes"] else [case.scheme]
    [(version, card)] = {(found["version"], found["card"]) for found in map(measured, cases)}
    assert version.startswith(tested.TABLE["versions"]["vllm"] + ".")
    tested.hold_section("served", {"card": card, "models": list(rows.values())})
