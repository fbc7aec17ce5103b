"""What mlx-lm writes of each family is read as the model that it was."""

import re

import pytest
import torch
from transformers import AutoConfig

from support import mlx_models
from support.command_line import distance, quantize
from support.marks import variants_slow
from support.mlx_models import MODELS, in_f32, mlx_lm
from support.models import families

NAMES = [name for name in MODELS if not name.endswith(("-fp8", "-mxfp4"))]


def written_by_mlx_lm(name, scratch):
    """mlx-lm converts the source if it can read its settings, and otherwise saves our result."""
    source = in_f32(name, scratch / "source")
    try:
        mlx_lm.convert(str(source), str(scratch / "mlx"), dtype="float32")
    except (TypeError, ValueError, KeyError, AttributeError):
        quantize(source, scratch / "ours", "--format", "mlx", "--scheme", "f32")
        mlx_lm.convert(str(scratch / "ours"), str(scratch / "mlx"), dtype="float32")
    return source


def text_logits(folder, name):
    """mlx-lm leaves out a tower and its settings, and transformers' default tower is large."""
    config = AutoConfig.from_pretrained(folder)
    original = AutoConfig.from_pretrained(families.family_folder(name))
    has_tower = "vision_config" in original and "vision_config" in config
    if has_tower:
        config.vision_config = original.vision_config
    eager = {"attn_implementation": "eager", "experts_implementation": "eager"}
    model, found = families.model_class(config if has_tower else {}).from_pretrained(
        folder, config=config, dtype=torch.float32, output_loading_info=True, **eager
    )
    assert not [key for key in found["missing_keys"] if not re.search("vis|projector", key)]
    return families.logits(model)


@pytest.mark.parametrize("name", variants_slow(NAMES))
def test_a_folder_of_mlx_lms_gives_the_originals_logits(tmp_path, name):
    expected = families.logits(families.load(written_by_mlx_lm(name, tmp_path)))
    quantize(tmp_path / "mlx", tmp_path / "again", "--format", "mlx", "--scheme", "f32")
    assert mlx_models.distance(mlx_models.logits(tmp_path / "again"), expected) < 1e-3
    quantize(tmp_path / "mlx", tmp_path / "floats", "--runtime", "transformers", "--scheme", "f32")
    assert distance(text_logits(tmp_path / "floats", name), expected) < 1e-3
