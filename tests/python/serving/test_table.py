"""The `[served]` section of `tested.toml` is what the GPU served. It runs after the others."""

import json

from support import tested
from support.serving.cases import RELEASED, RESULTS
from support.serving.measure import assert_served_as_evaluated, is_measured, measured, original_of


def language_type(model):
    config = json.loads((original_of(model) / "config.json").read_text())
    return config.get("text_config", config).get("model_type", f"{config['model_type']}_text")


def is_recorded(case, card):
    served = tested.TABLE["served"]
    name = RELEASED.get(case.model, case.model)
    rows = (row for row in served["models"] if row["model"] == name)
    return served["card"] == card and any(case.label in row["schemes"] for row in rows)


def test_the_table_lists_what_was_served():
    """An unmeasured case keeps its record from the same card, and a failure stops the writing."""
    cases = list(filter(is_measured, RESULTS))
    for case in cases:
        assert_served_as_evaluated(case)
    [(version, card)] = {(found["version"], found["card"]) for found in map(measured, cases)}
    assert version.startswith(tested.TABLE["versions"]["vllm"] + ".")
    rows = {}
    for case in RESULTS:
        if case in cases or is_recorded(case, card):
            row = {"model": RELEASED.get(case.model, case.model), "schemes": []}
            row = rows.setdefault(case.model, {"model_type": language_type(case.model)} | row)
            row["schemes"].append(case.label)
    tested.hold_section("served", {"card": card, "models": list(rows.values())})
