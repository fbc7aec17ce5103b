"""The kernels that vLLM chooses for each card, at the sizes of released models.

QUANTD_TEST_VLLM_PYTHON names the interpreter of the environment that has vLLM.
"""

import collections
import copy
import json
from typing import NamedTuple

import pytest

from support import tested
from support.command_line import quantize, saved
from support.kernel_cases import (
    ASYMMETRIC,
    CACHE,
    CASES,
    DEFAULTS,
    MODELS,
    ONLY_EXPERTS,
    PROBES,
    Case,
    plan,
)
from support.vllm_scripts import run_in_vllm

CARDS = ["T4", "A100", "RTX 4090", "H100", "B200"]
INT8_EXPERTS = Case("qwen3_moe", "--scheme int8 --group-size 128" + ASYMMETRIC + ONLY_EXPERTS)
# quantd writes neither of these, and vLLM shows why.
AVOIDED = {
    "zero points": (INT8_EXPERTS, {"symmetric": False}),
    "row scales": (Case("gpt_oss"), {"strategy": "channel", "group_size": None}),
}


class Outcome(NamedTuple):
    plan: dict
    by_card: dict

    @property
    def failing(self):
        return [card for card in CARDS if self.by_card[card]["error"]]

    @property
    def fit(self):
        return next(fit for fit in self.plan["runtimes"] if fit["runtime"] == "vllm")

    @property
    def groups(self):
        return list(self.plan["quantization_config"]["config_groups"].values())


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    scratch = tmp_path_factory.mktemp("kernels")
    planned = {case: plan(case, scratch) for case in CASES}
    for name, (case, changes) in AVOIDED.items():
        planned[name] = copy.deepcopy(planned[case])
        planned[name][1]["quantization_config"]["config_groups"]["group_0"]["weights"] |= changes
    # Several cases come to the same configuration, which is built once.
    texts = {case: json.dumps(config) for case, (_, config) in planned.items()}
    folders = {text: scratch / str(number) for number, text in enumerate(texts.values())}
    for text, folder in folders.items():
        folder.mkdir()
        (folder / "config.json").write_text(text)
    by_folder = collections.defaultdict(dict)
    for line in run_in_vllm("vllm_kernels.py", *folders.values()):
        by_folder[line["folder"]][line["card"]] = line
    return {case: Outcome(planned[case][0], by_folder[str(folders[texts[case]])]) for case in texts}


def layer_rows(outcomes):
    """Groups that fare alike share a row, and what no card runs has none."""
    rows = collections.defaultdict(set)
    for layer, cases in PROBES.items():
        for case in cases:
            (group,) = outcomes[case].groups
            weights, inputs = group["weights"], group.get("input_activations")
            row = {"layer": layer, "scheme": case.flags.split()[1]}
            if not weights["symmetric"]:
                row["zero_point"] = True
            if inputs:
                row["activations"] = "dynamic" if inputs["dynamic"] else "static"
            size = weights.get("group_size", 0) if weights["type"] == "int" else 0
            rows[tuple(row.items()), tuple(outcomes[case].failing)].add(size)
    return [
        dict(row) | {"groups": sorted(sizes), "unsupported_cards": list(cards)}
        for (row, cards), sizes in rows.items()
        if len(cards) < len(CARDS)
    ]


def language_type(model):
    outer = MODELS[model]["model_type"]
    inner = MODELS[model].get("text_config", {}).get("model_type")
    return next(it for it in (inner, outer, f"{outer}_text") if it in tested.listed("vllm"))


def test_the_table_is_what_vllm_chose(outcomes):
    failing = collections.defaultdict(set)
    for case in DEFAULTS:
        failing[language_type(case.model)].update(outcomes[case].failing)
    assert failing.keys() == tested.listed("vllm") - {"gemma", "gemma2"}
    families = [
        {"model_type": name, "unsupported_cards": sorted(cards, key=CARDS.index)}
        for name, cards in sorted(failing.items())
        if cards
    ]
    seen = {"cache": outcomes[CACHE].failing, "families": families, "layers": layer_rows(outcomes)}
    tested.hold_section("kernels", seen)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_a_plan_names_the_cards_on_which_vllm_fails(outcomes, case):
    outcome = outcomes[case]
    claimed = outcome.fit["unsupported_cards"] if outcome.fit["loads"] else CARDS
    assert claimed == outcome.failing, (outcome.fit, outcome.by_card)
    assert all(found["error"] or found["kernels"] for found in outcome.by_card.values())


@pytest.mark.parametrize("case", DEFAULTS, ids=str)
def test_a_default_runs_on_every_card_from_ampere_on(outcomes, case):
    if "index_topk" in MODELS[case.model].get("text_config", MODELS[case.model]):
        # Whatever the scheme, vLLM has no sparse latent attention before Hopper.
        assert outcomes[case].failing == ["T4", "A100", "RTX 4090"]
    else:
        assert outcomes[case].failing in ([], ["T4"])
    assert outcomes[case].fit["version"]


@pytest.mark.parametrize("flags", ["", "--scheme int4", "--scheme fp8", "--scheme nvfp4"])
def test_gpt_oss_gets_a_kernel_that_adds_its_biases(outcomes, flags):
    outcome = outcomes[Case("gpt_oss", flags)]
    assert outcome.groups[0]["weights"]["group_size"] == 64
    assert all("HummingIndexedExperts" in outcome.by_card[card]["kernels"] for card in CARDS)
    assert outcomes["row scales"].failing == CARDS


def test_experts_in_int8_get_no_zero_points_since_no_kernel_takes_them(outcomes):
    assert outcomes["zero points"].failing == CARDS
    assert outcomes[INT8_EXPERTS].failing == []
    assert "int8_symmetric" in [it["code"] for it in outcomes[INT8_EXPERTS].plan["warnings"]]


@pytest.mark.parametrize(
    ("case", "cards", "words"),
    [
        (Case("llama", "--scheme mxfp4 --activations none"), ["T4"], "Min capability: 80"),
        (Case("llama", "--scheme int8 --activations dynamic"), ["B200"], "sm100_int8"),
        (Case("llama", "--scheme int4 --group-size 8"), CARDS, "weight_scale_group_size"),
    ],
    ids=str,
)
def test_a_scheme_fails_where_it_has_no_kernel(outcomes, case, cards, words):
    assert outcomes[case].failing == cards
    assert all(words in outcomes[case].by_card[card]["error"] for card in cards)


@pytest.mark.parametrize("bits", [2, 3, 5, 6])
def test_humming_takes_experts_of_any_width(outcomes, bits):
    outcome = outcomes[Case("qwen3_moe", f"--scheme int{bits} --group-size 128" + ONLY_EXPERTS)]
    assert outcome.fit["loads"]
    assert all(found["kernels"] == ["HummingIndexedExperts"] for found in outcome.by_card.values())


def test_vllm_leaves_fp8_blocks_as_they_are_unless_they_were_made_for_transformers(tmp_path):
    model = tmp_path / "model"
    saved(model)
    jobs = {
        "searched": (model, "--runtime vllm --effort search"),
        "fast": (model, "--format compressed-tensors --effort fast"),
        "usual": (model, "--runtime transformers --effort fast"),
        "release": (tmp_path / "usual", "--runtime vllm --effort fast"),
    }
    for name, (source, flags) in jobs.items():
        quantize(source, tmp_path / name, "--scheme", "fp8_block", *flags.split())
    shares = run_in_vllm("vllm_requantize.py", *(tmp_path / name for name in jobs))
    changed = dict(zip(jobs, shares, strict=True))
    assert changed.pop("usual") > 0.5
    assert changed == {"searched": 0, "fast": 0, "release": 0}
