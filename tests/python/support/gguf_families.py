"""Which of the tiny models become GGUF files, and further variants that only GGUF needs."""

import functools
from pathlib import Path

import torch

from support.harness import ROOT
from support.models import families
from support.models.family_table import FAMILIES, FULL, TIED, changed

TEXT = (ROOT / "LICENSE").read_text()[:1500]

# What llama.cpp has no way to be told, by the setting that the refusal names.
REFUSED = {
    "gemma3_text-query_scalar": "query_pre_attn_scalar",
    "qwen3_moe-dense_layer": "mlp_only_layers",
    "qwen4_exp-wide_ngrams": "ple_embed_dim",
}
# llama.cpp's converter has no such model.
UNKNOWN = ["qwen4", "qwen4_moe"]
CONVERTED = [
    name for name in FAMILIES if name not in [*REFUSED, *UNKNOWN] and "verbatim" not in name
]
# Settings that take another path through the conversion, or through llama.cpp.
VARIANTS = {
    "olmo3-tied": changed(FAMILIES["olmo3"], **TIED),
    "gemma4-uncapped": changed(FAMILIES["gemma4-k_eq_v"], final_logit_softcapping=None),
    "ministral3-steep": changed(
        FAMILIES["ministral3"],
        rope_parameters=FAMILIES["ministral3"].settings["rope_parameters"]
        | dict(beta_fast=4.0, mscale_all_dim=0.0, llama_4_scaling_beta=0.0)
        | dict(original_max_position_embeddings=256, factor=8.0),
    ),
    "deepseek_v3-whole_queries": changed(FAMILIES["deepseek_v3"], q_lora_rank=None, topk_group=4),
    # The packaged llama.cpp loads this family only while no layers share an indexer.
    "glm_moe_dsa-unshared": FAMILIES["glm_moe_dsa"],
    "granitemoehybrid-attention": changed(FAMILIES["granitemoehybrid"], layer_types=[FULL] * 2),
    "granitemoehybrid-plain": changed(FAMILIES["granitemoehybrid-dense"], layer_types=[FULL] * 2),
    "nemotron_h-deep": changed(
        FAMILIES["nemotron_h-dense"], num_hidden_layers=9, hybrid_override_pattern="M-M-*-M--"
    ),
}
# The converter takes the first for a model with experts, and transposes the second's experts. It
# keeps the third's in MXFP4, and mistakes the last one's attention layers for Mamba's.
MISREAD = ["nemotron_h-dense", "qwen3_vl_moe-stacked", "gpt_oss-mxfp4", "granitemoehybrid-dense"]
# It reads this family's settings only as the release spells them.
MISREAD += ["minimax_m3_vl-resaved"]
COMPARED = [name for name in CONVERTED if name not in MISREAD and "unused" not in name]


@functools.cache
def family_folder(name):
    if name not in VARIANTS:
        return families.family_folder(name)
    torch.manual_seed(0)
    model = families.build(name.partition("-")[0], VARIANTS[name].settings)
    families.disturb(model)
    return families.save(model, VARIANTS[name], Path(families.SCRATCH.name, name))
