"""A transformers model's tensors as releases store them. All of it works on the meta device too."""

import re

import torch
from torch.nn.functional import pad
from transformers.core_model_loading import revert_weight_conversion

SELECTION_BIASES = ("e_score_correction_bias", "expert_bias")
FP8_BLOCK = 128
FP8_MATRIX = re.compile(r"layers\.\d+\..*(_proj|_proj_with_mqa|\.w[123])\.weight")
E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6]


def stored_tensors(model, experts=None):
    """The tensors under their names on disk, without a tied head."""
    state = model.state_dict()
    if model.config.tie_word_embeddings:
        del state["lm_head.weight"]
    stacks = {}
    if experts:
        stacks = {name: state.pop(name) for name in list(state) if ".mlp.experts." in name}
    tensors = revert_weight_conversion(model, state)
    for name, stack in stacks.items():
        tensors |= expert_tensors(name, stack, experts)
    if model.config.model_type == "gemma3":
        # transformers no longer writes this level of SigLIP's names, which the releases have.
        tower = "vision_tower."
        tensors = {name.replace(tower, f"{tower}vision_model."): tensors[name] for name in tensors}
    return {name: tensor.to(stored_type(name, tensor)) for name, tensor in tensors.items()}


def stored_type(name, tensor):
    if not tensor.is_floating_point():
        return tensor.dtype
    return torch.float32 if name.endswith(SELECTION_BIASES) else torch.bfloat16


def expert_tensors(name, stack, layout):
    if layout != "split":
        return {name: stack.mT if layout == "transposed" else stack}
    module, _, kind = name.rpartition(".")
    parts = ["gate_proj", "up_proj"] if kind == "gate_up_proj" else [kind]
    return {
        f"{module}.{expert}.{part}.weight": matrix
        for expert, fused in enumerate(stack)
        for part, matrix in zip(parts, fused.chunk(len(parts)), strict=True)
    }


def layer_tensors(tensors, layer):
    """A language model layer's tensors, by their names within the layer."""
    inside = re.compile(rf"(?:model|model\.language_model|backbone)\.layers\.{layer}\.(.+)")
    return {found[1]: tensors[name] for name in tensors if (found := inside.fullmatch(name))}


def draft_tensors(config, tensors):
    """A layer for multi-token prediction, which transformers does not build.

    Its block has the shapes of the model's last layer, and that layer's values in reverse.
    """
    last = layer_tensors(tensors, config.num_hidden_layers - 1)
    block = {name: tensor.flip(0) for name, tensor in last.items()}
    norm = block["input_layernorm.weight"]
    merge = 0.05 * torch.randn(len(norm), 2 * len(norm), device=norm.device).to(norm.dtype)
    if config.model_type.startswith("qwen"):
        prefix = "mtp"
        draft = {f"layers.0.{name}": tensor for name, tensor in block.items()}
        draft["fc.weight"] = merge
        norms = ["pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"]
    else:
        prefix = f"model.layers.{config.num_hidden_layers}"
        draft = block | {
            "eh_proj.weight": merge,
            "embed_tokens.weight": tensors["model.embed_tokens.weight"],
            "shared_head.head.weight": tensors["lm_head.weight"],
        }
        norms = ["enorm", "hnorm", "shared_head.norm"]
    draft |= {f"{name}.weight": norm.roll(shift) for shift, name in enumerate(norms, 1)}
    return {f"{prefix}.{name}": tensor for name, tensor in draft.items()}


def unused_kv_tensors(config, tensors):
    """The key and value weights of the Gemma 4 layers that reuse an earlier layer's."""
    first = config.num_hidden_layers - config.num_kv_shared_layers
    unused = {}
    for layer in range(first, config.num_hidden_layers):
        alike = layer_tensors(tensors, config.layer_types.index(config.layer_types[layer]))
        for part in ("k_proj", "v_proj", "k_norm"):
            name = f"self_attn.{part}.weight"
            unused[f"model.language_model.layers.{layer}.{name}"] = alike[name].flip(0)
    return unused


def block_fp8(name, matrix):
    """E4M3 codes, and the factor that restores each block of 128 by 128."""
    rows, columns = matrix.shape
    padded = pad(matrix.float(), (0, -columns % FP8_BLOCK, 0, -rows % FP8_BLOCK))
    blocks = padded.unflatten(1, (-1, FP8_BLOCK)).unflatten(0, (-1, FP8_BLOCK))
    scales = blocks.abs().amax((1, 3), keepdim=True) / 448
    codes = (blocks / scales).reshape(padded.shape)[:rows, :columns]
    return {name: codes.to(torch.float8_e4m3fn), f"{name}_scale_inv": scales[:, 0, :, 0]}


def mxfp4(name, stack):
    """[experts, in, out] as `_blocks` [experts, out, in / 32, 16] and `_scales` without the 16.

    A byte holds two E2M1 codes, the earlier in its low half. A scale is an exponent plus 127.
    """
    groups = stack.mT.float().unflatten(-1, (-1, 32))
    exponents = (groups.abs().amax(-1, keepdim=True) / E2M1[-1]).log2().ceil()
    levels = torch.tensor(E2M1, device=stack.device)
    nearest = ((groups / exponents.exp2()).abs()[..., None] - levels).abs().argmin(-1)
    codes = (nearest + 8 * (groups < 0)).to(torch.uint8)
    return {
        f"{name}_blocks": codes[..., 0::2] | codes[..., 1::2] << 4,
        f"{name}_scales": (exponents[..., 0] + 127).to(torch.uint8),
    }


def quantized_tensors(tensors, method):
    """The tensors of a release whose `quant_method` is "fp8" or "mxfp4"."""
    result = {}
    for name, tensor in tensors.items():
        if method == "fp8" and FP8_MATRIX.search(name) and "eh_proj" not in name:
            result |= block_fp8(name, tensor)
        elif method == "mxfp4" and name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            result |= mxfp4(name, tensor)
        else:
            result[name] = tensor
    return result
