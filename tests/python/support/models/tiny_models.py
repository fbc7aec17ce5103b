"""Tiny random models of each family that quantd says it writes for."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

FAMILIES = ["llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text", "qwen3_moe"]


def tiny_model(family, dtype=torch.bfloat16, **settings):
    sizes = {
        "vocab_size": 320,
        "hidden_size": 128,
        "intermediate_size": 256,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 64,
        "initializer_range": 0.04,
    }
    if family == "qwen3_moe":
        # With every expert chosen, a small error cannot send a token to another one.
        sizes |= {"num_experts": 3, "num_experts_per_tok": 3, "moe_intermediate_size": 128}
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **sizes | settings))
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if "k_proj" in name or "v_proj" in name:
                weight *= 0.3 if "k_proj" in name else 2
    return model.to(dtype)
