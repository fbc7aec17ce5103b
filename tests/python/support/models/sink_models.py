"""Tiny models with what trained ones have: a few tokens whose activations are huge.

Usage: PYTHONPATH=tests/python python -m support.models.sink_models FOLDER [NAME ...]

One neuron of the first layer makes them, in a dense network, a shared expert or one routed expert.
Each FOLDER/NAME is laid out as by families.py. `fixture` is in tests/fixtures/sink_model.
"""

import functools
import sys
from pathlib import Path

import torch

from support.models import families
from support.models.family_table import FAMILIES, changed

# For each model, its family and the module that makes the sinks.
SINKS = {
    "qwen3": ("qwen3", "mlp"),
    "mixtral": ("mixtral", "mlp.experts"),
    "granitemoe": ("granitemoe", "block_sparse_moe.experts"),
    "deepseek_v3": ("deepseek_v3", "mlp.experts"),
    "qwen3_next": ("qwen3_next", "mlp.shared_expert"),
    "gemma4_unified": ("gemma4_unified", "mlp"),
    "qwen4": ("qwen4", "mlp"),
    "qwen4_moe": ("qwen4_moe", "mlp.shared_expert"),
    "kimi_k25": ("kimi_k25", "mlp.experts"),
    "deepseek_v32": ("deepseek_v32", "mlp"),
    "glm_moe_dsa": ("glm_moe_dsa", "mlp.shared_experts"),
    "glm5_next": ("glm5_next", "mlp"),
    "minimax_m3_vl": ("minimax_m3_vl", "mlp"),
    "inkling2": ("inkling2", "mlp.experts"),
    "inkling2_loop": ("inkling2_loop", "mlp.experts"),
}
FIXTURE = dict(hidden_size=64, intermediate_size=64, head_dim=16, tie_word_embeddings=True)
# One token in so many is a sink, and the first of them starts every text.
SPACING = 16
# The channel that marks those tokens, and the neuron that answers it.
MARK, NEURON = 0, 0
GAIN = 30.0


def matrices_of(maker):
    """Returns views of the gate, up and down projections. Of a stack, it takes the first expert."""
    if hasattr(maker, "gate_proj"):
        return maker.gate_proj.weight, maker.up_proj.weight, maker.down_proj.weight
    both, down = (
        it.weight if hasattr(it, "weight") else it[0]
        for it in (maker.gate_up_proj, maker.down_proj)
    )
    return *both.chunk(2), down


@torch.no_grad()
def plant(model, module):
    embedding = model.get_input_embeddings().weight
    layers = getattr(model.model, "language_model", model.model).layers
    embedding[:, MARK] = 0
    embedding[1::SPACING, MARK] = embedding[1::SPACING].norm(dim=1)
    layer = next(layer for layer in layers if module in dict(layer.named_modules()))
    for earlier in layers[: list(layers).index(layer) + 1]:
        for name, weight in earlier.named_parameters():
            if name.endswith(("o_proj.weight", "out_proj.weight", "down_proj.weight")):
                weight[MARK] = 0
    maker = layer.get_submodule(module)
    gate, up, down = matrices_of(maker)
    gate[NEURON, MARK] = up[NEURON, MARK] = GAIN
    if module.endswith(".experts"):
        around = layer.get_submodule(module.removesuffix(".experts"))
        router = getattr(around, "gate", None) or around.router
        router.weight[0, MARK] = 1
    norm = getattr(layer, "post_feedforward_layernorm", None)
    settings = model.config.get_text_config()
    if norm or hasattr(maker, "swiglu_limit") or hasattr(settings, "mlp_up_softcap"):
        # A cap or a norm would flatten the output. So the neuron answers only the mark, and writes
        # alone to one channel, with a huge weight or a huge gain.
        gate[NEURON, MARK + 1 :] = up[NEURON, MARK + 1 :] = down[:, NEURON] = 0
        down[MARK, NEURON] = 1 if norm else GAIN**2
        if norm:
            norm.weight[MARK] = GAIN**2


def write(name, folder):
    kind, module = SINKS["mixtral" if name == "fixture" else name]
    family = changed(FAMILIES[kind], **FIXTURE if name == "fixture" else {})
    torch.manual_seed(0)
    model = families.build(kind, family.settings)
    torch.manual_seed(1)
    families.disturb(model)
    plant(model, module)
    return families.save(model, family, folder)


@functools.cache
def sink_folder(name):
    """Writes the model once for each process. Copy it before changing it."""
    return write(name, Path(families.SCRATCH.name, f"{name}-sink"))


if __name__ == "__main__":
    for chosen in sys.argv[2:] or SINKS:
        write(chosen, Path(sys.argv[1], chosen))
