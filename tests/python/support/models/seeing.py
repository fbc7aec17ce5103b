"""Tiny models whose towers can become `mmproj` files."""

import json
from dataclasses import replace

from support.models import families
from support.models.family_table import FAMILIES

PREPROCESSOR = {"image_mean": [0.5, 0.4, 0.3], "image_std": [0.5, 0.25, 0.2], "image_seq_length": 4}
AUDIO = dict(hidden_size=64, num_hidden_layers=1, num_attention_heads=2, output_proj_dims=96)

# llama.cpp cannot add the tower's features to a model's last layer.
DEEPER = FAMILIES["qwen3_vl"].settings["text_config"] | {"num_hidden_layers": 3}


def with_towers(name, vision=(), **others):
    settings = FAMILIES[name].settings
    tower = settings["vision_config"] | dict(vision)
    return replace(FAMILIES[name], settings=settings | {"vision_config": tower} | others)


SEEING = {
    "gemma3": FAMILIES["gemma3"],
    "gemma3-head": with_towers("gemma3", {"vision_use_head": True}),
    "gemma4": with_towers("gemma4", {"use_clipped_linears": True}, audio_config=AUDIO),
    "gemma4-standardized": with_towers("gemma4-k_eq_v", {"standardize": True}),
    "gemma4_unified": FAMILIES["gemma4_unified"],
    "inkling2": FAMILIES["inkling2"],
    "inkling2_loop": FAMILIES["inkling2_loop"],
    # The converter takes a tower of fewer layers for another model's.
    "mistral3": with_towers("mistral3", {"num_hidden_layers": 3}),
    "mistral3-ministral3": with_towers(
        "mistral3-ministral3", {"num_hidden_layers": 3, "hidden_act": "silu"}
    ),
    "qwen3_vl": with_towers(
        "qwen3_vl", {"depth": 3, "deepstack_visual_indexes": [1, 2]}, text_config=DEEPER
    ),
    "qwen2_5_vl": with_towers("qwen2_5_vl", {"depth": 4, "fullatt_block_indexes": [1, 3]}),
    "qwen3_vl_moe": FAMILIES["qwen3_vl_moe"],
    "qwen3_5": FAMILIES["qwen3_5"],
    "qwen3_5_moe": FAMILIES["qwen3_5_moe"],
}
# The packaged llama.cpp lacks these towers.
NEWER = ["gemma4_unified", "inkling2", "inkling2_loop"]


def write_seeing(name, folder):
    families.write(name, folder, SEEING[name])
    # transformers 5 saves the image processor's settings within the processor's.
    if "-" in name:
        settings = {"image_processor": PREPROCESSOR}
        (folder / "processor_config.json").write_text(json.dumps(settings))
    else:
        (folder / "preprocessor_config.json").write_text(json.dumps(PREPROCESSOR))
    return folder
