"""What only Inkling 2 has: names that transformers changes."""

import peft
import pytest
import torch

from support.adapter_draws import TOLERANCE, base_folder, load, scores, train
from support.command_line import RefusedError, distance, quantize
from support.models import families
from support.models.families import family_folder


def adapted(tmp_path, **settings):
    base = base_folder(tmp_path, "inkling2_loop", False)
    torch.manual_seed(0)
    tuned = peft.get_peft_model(load(base, None)[0], peft.LoraConfig(r=2, **settings)).eval()
    assert train(tuned, families.TOKENS) > 20 * TOLERANCE
    tuned.save_pretrained(tmp_path / "adapter")
    quantize(base, tmp_path / "merged", "--scheme", "f32", "--adapter", tmp_path / "adapter")
    return tuned, load(tmp_path / "merged", None)[0]


def test_an_adapter_on_attention_gives_the_logits_of_pefts_model(tmp_path):
    models = adapted(tmp_path, target_modules=["linear", "gate_proj", "sink_proj"])
    with torch.no_grad():
        assert distance(*(scores(model, families.TOKENS) for model in models)) < TOLERANCE


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({"target_modules": ["weight_proj"]}, "weight_proj"),
        ({"target_modules": [], "target_parameters": ["experts.gate_up_proj"]}, "experts"),
    ],
)
def test_an_adapter_on_a_layer_that_is_not_found_is_refused(tmp_path, settings, name):
    with pytest.raises(RefusedError, match=name):
        adapted(tmp_path, **settings)


def test_compressed_tensors_is_refused_since_no_loader_would_read_it(tmp_path):
    with pytest.raises(RefusedError, match="nothing would load this model"):
        quantize(family_folder("inkling2"), tmp_path, "--format", "compressed-tensors")
