"""What the table of tiny models is made with: a model's record, and the sizes that most share."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Family:
    settings: dict
    # "split", "stacked" or "transposed", where transformers would save the experts otherwise.
    experts: str | None = None
    # Whether the file holds a draft layer for multi-token prediction.
    draft: bool = False
    # Whether layers that reuse keys and values still store the projections that they never run.
    unused_kv: bool = False
    # Whether config.json holds the settings as given, instead of as transformers rewrites them.
    verbatim: bool = False


def without(settings, *keys):
    return {key: value for key, value in settings.items() if key not in keys}


def changed(family, **settings):
    """The family with other settings for its language model."""
    if "text_config" in family.settings:
        settings = {"text_config": family.settings["text_config"] | settings}
    return replace(family, settings=family.settings | settings)


def wrapped(text, tower, **settings):
    tied = text.get("tie_word_embeddings", False)
    return Family(dict(text_config=text, vision_config=tower, tie_word_embeddings=tied, **settings))


def yarn(original, **settings):
    factor = CONTEXT / original
    return (
        dict(rope_type="yarn", factor=factor, original_max_position_embeddings=original) | settings
    )


def longrope(original):
    scaling = dict(
        type="longrope",
        short_factor=[1 + pair / 16 for pair in range(12)],
        long_factor=[1.5 + pair for pair in range(12)],
    )
    return dict(original_max_position_embeddings=original, rope_scaling=scaling)


CONTEXT = 2048
VOCABULARY = 384
SLIDING = "sliding_attention"
FULL = "full_attention"
TIED = dict(tie_word_embeddings=True)
SIZES = dict(
    vocab_size=VOCABULARY,
    hidden_size=128,
    num_hidden_layers=2,
    bos_token_id=1,
    eos_token_id=2,
    pad_token_id=0,
)
# Some families have no `head_dim`, and divide the hidden size among the heads.
NARROW = SIZES | dict(
    intermediate_size=512,
    num_attention_heads=4,
    num_key_value_heads=2,
    max_position_embeddings=CONTEXT,
    rms_norm_eps=1e-5,
    rope_theta=50000.0,
)
DENSE = NARROW | dict(head_dim=64)
EXPERTS = dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=256)
LOCAL_EXPERTS = dict(num_local_experts=4, num_experts_per_tok=2, intermediate_size=256)
SIGMOID_EXPERTS = dict(
    n_routed_experts=4,
    n_shared_experts=1,
    num_experts_per_tok=2,
    moe_intermediate_size=256,
    routed_scaling_factor=2.5,
    norm_topk_prob=True,
    n_group=1,
    topk_group=1,
)

TOWER = dict(hidden_size=64, intermediate_size=128, num_hidden_layers=1, num_attention_heads=2)
PATCHES = TOWER | dict(image_size=56, patch_size=14)
PIXTRAL = PATCHES | dict(model_type="pixtral", head_dim=32)
QWEN_TOWER = dict(depth=1, hidden_size=64, intermediate_size=128, num_heads=2, out_hidden_size=128)
QWEN_3_TOWER = QWEN_TOWER | dict(num_position_embeddings=64, deepstack_visual_indexes=[])
DEEPSTACK_TOWER = QWEN_3_TOWER | dict(deepstack_visual_indexes=[0])
