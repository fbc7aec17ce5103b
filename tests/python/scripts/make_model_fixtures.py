"""Writes `tests/fixtures/models`: tiny models of a few families, with their logits.

Usage: PYTHONPATH=tests/python python tests/python/scripts/make_model_fixtures.py [FAMILY ...]
"""

import sys
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoModelForCausalLM

from support.models.tiny_models import tiny_model

FOLDER = Path(__file__).parents[2] / "fixtures/models"
SIZES = {
    "vocab_size": 256,
    "hidden_size": 32,
    "intermediate_size": 96,
    "head_dim": 8,
    "max_position_embeddings": 64,
    "initializer_range": 0.2,
    "tie_word_embeddings": True,
}
SCALED = {"rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 16}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
FAMILIES = {
    "llama": {
        "rope_parameters": {
            "rope_type": "llama3",
            "low_freq_factor": 0.2,
            "high_freq_factor": 2.0,
            **SCALED,
        },
        "attention_bias": True,
        "mlp_bias": True,
    },
    "mistral": {
        "rope_parameters": {"rope_type": "linear", "rope_theta": 100.0, "factor": 2.0},
        "sliding_window": 32,
        "tie_word_embeddings": False,
    },
    "qwen2": {"rope_parameters": {"rope_type": "yarn", **SCALED}},
    "qwen3": {"head_dim": 24, "rms_norm_eps": 1e-3},
    "gemma3_text": {
        "layer_types": ["sliding_attention", "full_attention"],
        "sliding_window": 5,
        "query_pre_attn_scalar": 12,
        "final_logit_softcapping": 8.0,
    },
    "phi3": {
        "pad_token_id": 0,
        "eos_token_id": 2,
        "original_max_position_embeddings": 8,
        "rope_parameters": {
            "rope_type": "longrope",
            "rope_theta": 500.0,
            "partial_rotary_factor": 0.75,
            "short_factor": [1.0, 1.1, 1.2],
            "long_factor": [1.5, 2.5, 3.5],
        },
    },
    "qwen3_next": {
        **EXPERTS,
        "num_experts": 4,
        "shared_expert_intermediate_size": 32,
        "layer_types": ["linear_attention", "full_attention"],
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 8,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
    },
    "gpt_oss": {
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "intermediate_size": 32,
        "sliding_window": 5,
    },
    "deepseek_v3": {
        **EXPERTS,
        "n_routed_experts": 4,
        "n_group": 2,
        "topk_group": 1,
        "first_k_dense_replace": 1,
        "num_key_value_heads": 4,
        "q_lora_rank": 16,
        "kv_lora_rank": 16,
        "qk_nope_head_dim": 4,
        "qk_rope_head_dim": 8,
        "v_head_dim": 8,
    },
    "mamba2": {"num_heads": 8, "n_groups": 2, "state_size": 8, "chunk_size": 4},
}


@torch.no_grad()
def write(family):
    model, folder = tiny_model(family, **SIZES | FAMILIES[family]), FOLDER / family
    for name, weight in model.named_parameters():
        if weight.dim() == 1:
            # Gains far apart make some inputs matter far more than others, as in trained models.
            weight.copy_(
                torch.randn_like(weight) * 0.2
                if "bias" in name
                else torch.randn_like(weight).exp() / 2
            )
    model.save_pretrained(folder)
    (folder / "generation_config.json").unlink()
    tokens = torch.randint(256, (2, 12))
    logits = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)(tokens).logits
    save_file({"tokens": tokens.int(), "logits": logits}, folder / "logits")


if __name__ == "__main__":
    for name in sys.argv[1:] or FAMILIES:
        write(name)
    # GGUF wants a merge. It takes the place of a byte that UTF-8 never has.
    alphabet = sorted({*pre_tokenizers.ByteLevel.alphabet(), "th"} - {"ÿ"})
    tokenizer = Tokenizer(
        models.BPE({letter: index for index, letter in enumerate(alphabet)}, [("t", "h")])
    )
    tokenizer.pre_tokenizer, tokenizer.decoder = (
        pre_tokenizers.ByteLevel(False),
        decoders.ByteLevel(),
    )
    tokenizer.save(str(FOLDER / "tokenizer.json"), pretty=False)
