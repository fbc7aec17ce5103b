"""A transformers model's tensors as releases store them. All of it works on the meta device too."""

import functools
import re

import torch
from torch.nn.functional import pad
from transformers.core_model_loading import revert_weight_conversion

SELECTION_BIASES = ("e_score_correction_bias", "expert_bias")
# transformers saves these parts of names otherwise than the releases have them.
RENAMED = {
    "gemma3": {"vision_tower.": "vision_tower.vision_model."},
    "kimi_k25": {
        "language_model.model.blocks.": "language_model.model.layers.",
        "model.mm_projector.": "mm_projector.",
        "encoder.patch_embed.": "patch_embed.",
    },
}
FP8_BLOCK = 128
FP8_MATRIX = re.compile(
    r".*model\.layers\..*((?<!eh)(?<!weights)_proj|_proj_with_mqa|\.w([123k]|q_b))\.weight"
)
MXFP4_STACK = re.compile(r".*\.experts\.(gate_up|down)_proj")
E4M3_MAX = 448
E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6]


def is_tied(model):
    return model.get_output_embeddings().weight is model.get_input_embeddings().weight


def stored_tensors(model, experts=None):
    """The tensors under their names on disk, without a tied head."""
    state = model.state_dict()
    if is_tied(model):
        del state["lm_head.weight"]
    stacks = {}
    if experts:
        stacks = {name: state.pop(name) for name in list(state) if ".mlp.experts." in name}
    tensors = revert_weight_conversion(model, state)
    for name, stack in stacks.items():
        tensors |= expert_tensors(name, stack, experts)
    for saved, released in RENAMED.get(model.config.model_type, {}).items():
        tensors = {name.replace(saved, released): tensor for name, tensor in tensors.items()}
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


def reversed_block(tensors, layer, prefix):
    """Tensors with the shapes of a layer's, and its values in reverse."""
    block = layer_tensors(tensors, layer)
    return {prefix + name: tensor.flip(0) for name, tensor in block.items()}


def draft_tensors(config, tensors):
    """A layer for multi-token prediction, which transformers does not build."""
    hidden = config.hidden_size
    layers = config.num_hidden_layers
    merge = 0.05 * torch.randn(hidden, 2 * hidden)
    norms = {}
    if config.model_type == "nemotron_h":
        draft = {"mtp.layers.0.eh_proj.weight": merge}
        for at, kind in enumerate(config.mtp_layers_block_type):
            draft |= reversed_block(tensors, config.layer_types.index(kind), f"mtp.layers.{at}.")
        for name in ("0.enorm", "0.hnorm", "1.final_layernorm"):
            norms[f"mtp.layers.{name}"] = hidden
    elif config.model_type == "qwen4_exp_text":
        draft = reversed_block(tensors, layers - 1, "mtp.layers.0.")
        draft["mtp.fc_embedding.weight"], draft["mtp.fc_hidden.weight"] = merge.chunk(2, dim=1)
        for name in tensors:
            if ".hyper_connection_mixer." in name:
                draft[name.replace("model.language_model", "mtp")] = tensors[name].flip(0)
        norms["mtp.pre_fc_norm_embedding"] = hidden
        norms["mtp.pre_fc_norm_hidden"] = hidden * config.hc_count
    elif config.model_type.startswith("qwen"):
        draft = reversed_block(tensors, layers - 1, "mtp.layers.0.") | {"mtp.fc.weight": merge}
        for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"):
            norms[f"mtp.{name}"] = hidden
    elif config.model_type == "glm5_next_text":
        prefix = f"model.language_model.layers.{layers}."
        last = len(config.layer_types) - 1 - config.layer_types[::-1].index("indexed_attention")
        # The draft has a single residual stream.
        block = reversed_block(tensors, last, prefix)
        draft = {name: tensor for name, tensor in block.items() if ".hc_" not in name}
        draft[f"{prefix}eh_proj.weight"] = merge
        for name in ("enorm", "hnorm", "shared_head.norm"):
            norms[prefix + name] = hidden
    else:
        prefix = f"model.layers.{layers}."
        # The draft has an indexer of its own, even if the last layer shares an earlier one's.
        kinds = getattr(config, "indexer_types", ["full"] * layers)
        draft = reversed_block(tensors, layers - 1 - kinds[::-1].index("full"), prefix) | {
            f"{prefix}eh_proj.weight": merge,
            f"{prefix}embed_tokens.weight": tensors["model.embed_tokens.weight"],
            f"{prefix}shared_head.head.weight": tensors["lm_head.weight"],
        }
        for name in ("enorm", "hnorm", "shared_head.norm"):
            norms[prefix + name] = hidden
    draft |= {f"{name}.weight": 1 + 0.2 * torch.randn(size) for name, size in norms.items()}
    return {name: tensor.to(stored_type(name, tensor)) for name, tensor in draft.items()}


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


def block_fp8(matrix):
    """E4M3 codes, and the factor that restores each block of 128 by 128."""
    rows, columns = matrix.shape
    padded = pad(matrix.float(), (0, -columns % FP8_BLOCK, 0, -rows % FP8_BLOCK))
    blocks = padded.unflatten(1, (-1, FP8_BLOCK)).unflatten(0, (-1, FP8_BLOCK))
    scales = blocks.abs().amax((1, 3), keepdim=True) / E4M3_MAX
    codes = (blocks / scales).reshape(padded.shape)[:rows, :columns]
    return {".weight": codes.to(torch.float8_e4m3fn), ".weight_scale_inv": scales[:, 0, :, 0]}


def static_fp8(matrix):
    """Mistral's form: E4M3 codes with one factor for them all, and one for the layer's input."""
    scale = matrix.abs().amax() / E4M3_MAX
    codes = (matrix.float() / scale).clamp(-E4M3_MAX, E4M3_MAX)
    return {
        ".weight": codes.to(torch.float8_e4m3fn),
        ".weight_scale_inv": scale,
        ".activation_scale": torch.full_like(scale, 1 / 16),
    }


def mxfp4(stack):
    """[experts, in, out] as `_blocks` [experts, out, in / 32, 16] and `_scales` without the 16.

    A byte holds two E2M1 codes, the earlier in its low half. A scale is an exponent plus 127.
    """
    groups = stack.mT.float().unflatten(-1, (-1, 32))
    exponents = (groups.abs().amax(-1, keepdim=True) / E2M1[-1]).log2().ceil()
    levels = torch.tensor(E2M1, device=stack.device)
    nearest = ((groups / exponents.exp2()).abs()[..., None] - levels).abs().argmin(-1)
    codes = (nearest + 8 * (groups < 0)).to(torch.uint8)
    return {
        "_blocks": codes[..., 0::2] | codes[..., 1::2] << 4,
        "_scales": (exponents[..., 0] + 127).to(torch.uint8),
    }


@functools.cache
def encoded_shapes(encode, shape):
    return encode(torch.empty(shape, dtype=torch.bfloat16, device="meta"))


def quantized_tensors(tensors, quantization):
    """The tensors of a release that has this `quantization_config`."""
    if quantization["quant_method"] == "mxfp4":
        encode, chosen = mxfp4, MXFP4_STACK
    else:
        encode, chosen = block_fp8 if quantization["weight_block_size"] else static_fp8, FP8_MATRIX
    result = {}
    for name, tensor in tensors.items():
        if not chosen.fullmatch(name):
            result[name] = tensor
            continue
        # Operations on the meta device are slow, and a release may have 45,000 matrices.
        parts = encoded_shapes(encode, tensor.shape) if tensor.is_meta else encode(tensor)
        result |= {name.removesuffix(".weight") + end: part for end, part in parts.items()}
    return result
