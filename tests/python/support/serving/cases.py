"""The models and the options of the results that vLLM serves on a GPU."""

from dataclasses import dataclass

from support.compressed_results import OPTIONS
from support.harness import GRANITE, SMOLLM2
from support.models.family_table import FAMILIES, MINIMAX_3_BLOCKS, changed
from support.tested import is_listed

# vLLM's kernels for these kinds of attention take only the sizes that the releases have.
LATENT_HEADS = dict(kv_lora_rank=512, qk_nope_head_dim=128, qk_rope_head_dim=64, v_head_dim=128)
SPARSE_HEADS = dict(
    head_dim=256,
    indexer_n_heads=4,
    indexer_head_dim=128,
    linear_key_head_dim=128,
    linear_value_head_dim=128,
    rope_parameters=FAMILIES["qwen4_exp"].settings["text_config"]["rope_parameters"]
    | dict(mrope_section=[11, 11, 10]),
)
# Sparse latent attention has kernels only for 64 or 128 heads, and its indexer for 32 or 64.
INDEXED_HEADS = LATENT_HEADS | dict(
    num_attention_heads=64, num_key_value_heads=64, index_n_heads=32, index_head_dim=128
)
UNROTATED_HEADS = dict(
    qk_nope_head_dim=256,
    qk_rope_head_dim=0,
    v_head_dim=256,
    linear_attn_config=dict(num_heads=64, head_dim=128, short_conv_kernel_size=4),
)
# MiniMax-M3's kernels want heads of 128, sixteen for each key head, and as many in the indexer.
BLOCK_HEADS = dict(
    num_attention_heads=32,
    head_dim=128,
    rotary_dim=64,
    sparse_attention_config=MINIMAX_3_BLOCKS | dict(sparse_index_dim=128),
)
# With the releases' multipliers, so few layers would hardly change the embeddings.
GRANITE_MULTIPLIERS = dict(embedding_multiplier=1.5, residual_multiplier=0.7, logits_scaling=0.8)
VARIANTS = ["gemma4-moe", "mistral3-ministral3", "nemotron_h-latent"]
TINY = {name: family for name, family in FAMILIES.items() if "-" not in name or name in VARIANTS}
TINY = {name: family for name, family in TINY.items() if is_listed("vllm", name)}
for model, heads in {
    "deepseek_v3": LATENT_HEADS,
    "glm4_moe_lite": LATENT_HEADS,
    "kimi_k25": LATENT_HEADS,
    "deepseek_v32": INDEXED_HEADS,
    "glm_moe_dsa": INDEXED_HEADS | dict(qk_nope_head_dim=192, v_head_dim=256),
    "glm5_next": INDEXED_HEADS | UNROTATED_HEADS,
    "minimax_m3_vl": BLOCK_HEADS,
    "qwen4_exp": SPARSE_HEADS,
    "qwen4_moe": SPARSE_HEADS,
}.items():
    TINY[model] = changed(TINY[model], **heads)
TINY |= {name: changed(TINY[name], **GRANITE_MULTIPLIERS) for name in TINY if "granite" in name}
# At its released width, which 128 does not divide, gpt-oss gets other groups and other kernels.
TINY["gpt_oss-wide"] = changed(TINY["gpt_oss"], hidden_size=2880, intermediate_size=2880)
# With only 128 channels, experts get groups of 64, and Marlin does not start with MXFP4.
TINY["qwen3_moe-wide"] = changed(TINY["qwen3_moe"], hidden_size=256)
RELEASED = {"smollm2": SMOLLM2, "granite_experts": GRANITE}

SCHEMES = OPTIONS | {
    "default": {"runtime": "vllm"},
    "int4_groups_of_32": {"scheme": "int4", "group_size": 32},
    "int8_asymmetric": {"scheme": "int8", "symmetric": False},
    "fp8_block_fast": {"scheme": "fp8_block", "effort": "fast"},
    "int8_head": {"scheme": "int4", "rules": [{"match": "lm_head.weight", "scheme": "int8"}]},
    "fp8_cache": {"scheme": "int8", "kv_cache": "fp8", "calibration_tokens": 256},
    # The test asks for a size between those of int4 and int8.
    "budget": {},
}
IN_EVERY_FAMILY = ["default", "int4", "fp8"]
OTHERS = [name for name in SCHEMES if name not in [*IN_EVERY_FAMILY, "int8"] and "kept" not in name]
SERVED_APART = ["fp8_weights", "fp8_block_fast", "int8_asymmetric", "mxfp4"]
# vLLM does not find this in an original's RoPE settings, and quantd's results state it.
QUERY_SCALING = {"llama_4_scaling": {"beta": 0.1, "original_max_position_embeddings": 16}}
CONTROL_OVERRIDES = {
    "ministral3": QUERY_SCALING,
    "mistral3-ministral3": {"text_config": QUERY_SCALING},
}


@dataclass(frozen=True)
class Case:
    model: str
    # The float original has no scheme.
    scheme: str | None = None
    # vLLM chooses the kernels, unless this names them.
    backend: str = "auto"

    def __str__(self):
        return f"{self.model}+{self.scheme or 'float'}+{self.backend}"

    @property
    def label(self):
        """The scheme's name in `tested.toml`, with the kernels if the case chooses others."""
        is_usual = self.backend in ("auto", "emulation")
        return self.scheme if is_usual else f"{self.scheme}+{self.backend}"

    def engine_settings(self):
        if self.scheme not in (None, "kept_experts"):
            return {"linear_backend": self.backend, "moe_backend": self.backend}
        # For experts in floats, vLLM would choose kernels that FlashInfer has to download.
        overrides = {} if self.scheme else CONTROL_OVERRIDES.get(self.model, {})
        return {"moe_backend": "triton", "hf_overrides": overrides}


def cases(models, schemes):
    # Before Blackwell, vLLM rounds activations to 4 bits only if it is told to emulate that.
    return [
        Case(model, scheme, "emulation" if scheme == "w4a4" else "auto")
        for model in models
        for scheme in schemes
    ]


CONTROLS = [Case(model) for model in RELEASED | TINY]
RESULTS = cases([name for name in RELEASED | TINY if name != "qwen3_moe-wide"], IN_EVERY_FAMILY)
# Humming compiles kernels for each shape and scheme, so few models get every scheme.
RESULTS += cases(["qwen3_moe"], [name for name in OTHERS if name not in SERVED_APART])
RESULTS += cases(["llama"], ["fp8_weights", "nvfp4", "mxfp4", "fp8_block", "w4a4", "w8a8"])
RESULTS += cases(["llama"], ["fp8_cache", "int8_asymmetric", "fp8_block_fast"])
RESULTS += cases(["smollm2"], ["nvfp4", "budget", "w8a8", "static", "w4a4"])
RESULTS += cases(["llama", "phi3", "qwen3_5", "deepseek_v3"], ["mixed", "budget"])
RESULTS += cases(["llama", "gemma3", "mixtral", "qwen3_5"], ["static"])
RESULTS += cases(["mixtral", "gpt_oss"], ["kept_experts"])
# Hopper prefers Machete and Humming. Ampere and Ada take Marlin, which runs on Hopper too.
RESULTS += [Case("qwen3_moe", scheme, "marlin") for scheme in ("default", "int4", "nvfp4")]
RESULTS += [Case("gpt_oss", "default", "marlin"), Case("llama", "mxfp4", "marlin")]
# For experts in MXFP4, Hopper prefers kernels that FlashInfer takes many minutes to compile.
RESULTS += [Case("qwen3_moe-wide", scheme, "marlin") for scheme in ("default", "int4", "mxfp4")]
