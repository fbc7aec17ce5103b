"""Adapters that PEFT has made, and checks of what quantd merges of them."""

import copy

import peft
import torch
from transformers import AutoModelForCausalLM

from support.command_line import distance, loaded, output, quantize

LINEAR = ["q_proj", "v_proj", "down_proj"]


def trained(model, moves=0.03, **settings):
    """In F32, as trainers keep an adapter, and moved well away from where it starts."""
    usual = {"r": 4, "lora_alpha": 16, "target_modules": LINEAR, "task_type": "CAUSAL_LM"}
    tuned = peft.get_peft_model(copy.deepcopy(model).float(), peft.LoraConfig(**usual | settings))
    with torch.no_grad():
        for weight in tuned.parameters():
            if weight.requires_grad:
                weight += moves * torch.randn_like(weight)
    return tuned.eval()


def assert_merged(result, tuned):
    """Each weight is PEFT's, rounded to BF16 once or, for a bias that was trained, twice."""
    expected = copy.deepcopy(tuned).merge_and_unload().state_dict()
    found = loaded(AutoModelForCausalLM, result, dtype=torch.float32).state_dict()
    torch.testing.assert_close(found, expected, rtol=2**-8, atol=1e-6)
    assert not (result / "adapter_config.json").exists()


def merged(base, result, adapter=None, scheme="f32"):
    """The report."""
    return quantize(base, result, "--scheme", scheme, *(["--adapter", adapter] if adapter else []))


def assert_computes(result, model, model_class=AutoModelForCausalLM):
    """The merged weights are rounded to the base's BF16, which moves the outputs by under 1%."""
    found = loaded(model_class, result, dtype=torch.float32)
    assert distance(output(found), output(model)) < 0.02
    return found
