"""Each random adapter is merged into what PEFT runs, or refused for a true cause."""

import re
import shutil

import pytest

from support.adapter_draws import NAMES, TOLERANCE, outcome

DRAWS = 300
# PEFT has not saved a table that grew with the vocabulary, so its new rows are lost.
LOST_ROWS = re.compile(r"embeddings and \d+ rows in|was trained with \d+ tokens|no row for token")


def has_true_cause(drawn):
    if "has a norm within it" in drawn.refusal:
        return drawn.family == "muse_glimmer"
    return drawn.added_tokens and LOST_ROWS.search(drawn.refusal)


def check_draws(count, tmp_path):
    """Returns how many of the adapters were refused."""
    outcomes = {}
    for seed in range(count):
        outcomes[seed] = outcome(seed, tmp_path)
        shutil.rmtree(tmp_path / f"merged-{seed}", ignore_errors=True)
    refused = {seed: it for seed, it in outcomes.items() if it.refusal}
    errors = {seed: it.error for seed, it in outcomes.items() if not it.refusal}
    print(f"{len(refused)} refused, and the others are within {max(errors.values()):.1e}")
    assert not {seed: outcomes[seed] for seed in errors if not errors[seed] < TOLERANCE}
    assert not [it for it in refused.values() if not has_true_cause(it)]
    return len(refused)


def test_a_random_adapter_on_each_family_gives_the_logits_of_pefts_model(tmp_path):
    assert check_draws(len(NAMES), tmp_path) <= 0.05 * len(NAMES)


@pytest.mark.slow
def test_random_adapters_give_the_logits_of_pefts_model(tmp_path):
    assert check_draws(DRAWS, tmp_path) <= 0.05 * DRAWS
