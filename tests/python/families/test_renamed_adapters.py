"""Adapters on modules that transformers renames, joins or splits as it loads a release."""

import peft
import pytest
import torch

from support.adapter_draws import TOLERANCE, base_folder, load, scores, train
from support.command_line import RefusedError, distance, quantize
from support.models.families import TOKENS


def adapted(tmp_path, name, **settings):
    """Returns PEFT's model, and the one that quantd merges."""
    base = base_folder(tmp_path, name, False)
    torch.manual_seed(0)
    tuned = peft.get_peft_model(load(base, None)[0], peft.LoraConfig(r=2, **settings)).eval()
    assert train(tuned, TOKENS) > 20 * TOLERANCE
    tuned.save_pretrained(tmp_path / "adapter")
    quantize(base, tmp_path / "merged", "--scheme", "f32", "--adapter", tmp_path / "adapter")
    return tuned, load(tmp_path / "merged", None)[0]


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("glm5_next", {"target_modules": ["f_a_proj", "f_b_proj", "o_proj"]}),
        ("gemma4_unified", {"target_modules": "all-linear", "bias": "all"}),
        ("kimi_k25", {"target_modules": ["q_b_proj", "kv_b_proj", "gate_proj"]}),
        ("minimax_m3_vl", {"target_modules": ["q_proj", "k_proj", "down_proj"]}),
    ],
)
def test_an_adapter_on_renamed_modules_gives_the_logits_of_pefts_model(tmp_path, name, settings):
    tuned, merged = adapted(tmp_path, name, **settings)
    with torch.no_grad():
        assert distance(scores(tuned, TOKENS), scores(merged, TOKENS)) < TOLERANCE


@pytest.mark.parametrize(
    ("name", "module"), [("kimi_k25", "q_proj"), ("minimax_m3_vl", "gate_up_proj")]
)
def test_an_adapter_on_a_joined_or_split_matrix_is_refused(tmp_path, name, module):
    with pytest.raises(RefusedError, match=module):
        adapted(tmp_path, name, target_modules=["o_proj", module])
