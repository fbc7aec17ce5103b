"""The settings of a tiny model of each family, spelled as the family's releases spell them.

Widths differ from each other where the family allows, so that a transposed matrix does not fit.
Patterns of layers are the releases' own, because llama.cpp assumes several of them.
"""

from dataclasses import replace

from support.models.family_parts import (
    CONTEXT,
    DEEPSTACK_TOWER,
    DENSE,
    EXPERTS,
    FULL,
    LOCAL_EXPERTS,
    NARROW,
    PATCHES,
    PIXTRAL,
    QWEN_3_TOWER,
    QWEN_TOWER,
    SIGMOID_EXPERTS,
    SIZES,
    SLIDING,
    TIED,
    TOWER,
    VOCABULARY,
    Family,
    changed,
    longrope,
    without,
    wrapped,
    yarn,
)

LLAMA_3_ROPE = dict(
    rope_type="llama3",
    factor=8.0,
    low_freq_factor=1.0,
    high_freq_factor=4.0,
    original_max_position_embeddings=256,
)
PHI_3 = NARROW | TIED | dict(partial_rotary_factor=0.75)
GRANITE = dict(
    embedding_multiplier=12.0,
    residual_multiplier=0.22,
    attention_multiplier=0.125,
    logits_scaling=4.0,
)
OLMO_3 = NARROW | dict(
    num_hidden_layers=4,
    layer_types=[SLIDING, SLIDING, SLIDING, FULL],
    sliding_window=16,
    rope_theta=500000.0,
    rope_scaling=yarn(256, attention_factor=1.2079441541679836, beta_fast=32.0, beta_slow=1.0),
)
MINISTRAL_3 = without(DENSE, "rope_theta") | dict(
    model_type="ministral3",
    rope_parameters=yarn(
        16,
        rope_theta=50000.0,
        beta_fast=32.0,
        beta_slow=1.0,
        mscale=1.0,
        mscale_all_dim=1.0,
        llama_4_scaling_beta=0.1,
    ),
)
MUSE_GLIMMER = DENSE | dict(
    num_hidden_layers=4,
    layer_types=[SLIDING, SLIDING, SLIDING, FULL],
    sliding_window=16,
    final_logit_softcapping=2.0,
    output_multiplier=0.6,
)
LFM_2 = without(NARROW, "rms_norm_eps") | dict(norm_eps=1e-5, conv_L_cache=3, conv_bias=False)

GEMMA_3 = (DENSE | TIED) | dict(
    num_hidden_layers=6,
    sliding_window=16,
    sliding_window_pattern=6,
    query_pre_attn_scalar=64,
    rope_theta=1000000.0,
    rope_local_base_freq=10000.0,
    rope_scaling=dict(rope_type="linear", factor=8.0),
)
GEMMA_4 = (without(DENSE, "rope_theta") | TIED) | dict(
    layer_types=[SLIDING, FULL],
    sliding_window=16,
    global_head_dim=128,
    final_logit_softcapping=5.0,
    vocab_size_per_layer_input=VOCABULARY,
    hidden_size_per_layer_input=0,
    rope_parameters={
        SLIDING: dict(rope_type="default", rope_theta=10000.0),
        FULL: dict(rope_type="proportional", rope_theta=1000000.0, partial_rotary_factor=0.25),
    },
)
GEMMA_4_SMALL = GEMMA_4 | dict(
    num_hidden_layers=5,
    layer_types=[SLIDING, SLIDING, FULL, SLIDING, FULL],
    intermediate_size=256,
    hidden_size_per_layer_input=128,
    num_kv_shared_layers=2,
    use_double_wide_mlp=True,
)
GEMMA_4_LARGE = GEMMA_4 | dict(attention_k_eq_v=True, num_global_key_value_heads=1)
GEMMA_4_EXPERTS = GEMMA_4_LARGE | dict(
    enable_moe_block=True, num_experts=4, top_k_experts=2, moe_intermediate_size=256
)
GEMMA_4_TOWER = TOWER | dict(num_key_value_heads=2, head_dim=32, position_embedding_size=64)
GEMMA_4_UNIFIED = without(GEMMA_4_LARGE, "vocab_size_per_layer_input")
GEMMA_4_PATCHES = dict(mm_embed_dim=128, output_proj_dims=128, mm_posemb_size=32, patch_size=4)

QWEN_2_VL = NARROW | dict(rope_scaling=dict(type="mrope", mrope_section=[4, 6, 6]))
QWEN_3_VL = DENSE | dict(
    rope_scaling=dict(rope_type="default", mrope_interleaved=True, mrope_section=[12, 10, 10])
)
QWEN_3_EXPERTS = EXPERTS | dict(norm_topk_prob=True)
SHARED_EXPERT = EXPERTS | dict(shared_expert_intermediate_size=384)
DELTA_NET = DENSE | dict(
    num_hidden_layers=4,
    full_attention_interval=4,
    layer_types=["linear_attention"] * 3 + [FULL],
    linear_conv_kernel_dim=4,
    linear_key_head_dim=64,
    linear_value_head_dim=64,
    linear_num_key_heads=2,
    linear_num_value_heads=6,
)
QWEN_3_5 = without(DELTA_NET, "rope_theta") | dict(
    rope_parameters=dict(
        rope_type="default",
        rope_theta=50000.0,
        partial_rotary_factor=0.25,
        mrope_interleaved=True,
        mrope_section=[3, 3, 2],
    )
)
QWEN_3_5_EXPERTS = without(QWEN_3_5, "intermediate_size") | SHARED_EXPERT
QWEN_4_LAYERS = dict(
    output_gate_type="sigmoid",
    hc_count=4,
    hc_lowrank=32,
    indexer_n_heads=2,
    indexer_kv_heads=1,
    indexer_head_dim=32,
    indexer_budget=CONTEXT,
    indexer_compress_ratio=4,
)
QWEN_4 = (QWEN_3_5_EXPERTS | QWEN_4_LAYERS) | dict(
    ple_layer_ids=[2],
    ple_embed_dim=128,
    ngram_size=3,
    heads_per_ngram=2,
    ngram_vocab_size_base=200,
    split_ngram_parts=4,
)

GLM_4 = (DENSE | SIGMOID_EXPERTS) | dict(
    first_k_dense_replace=1, partial_rotary_factor=0.5, attention_bias=True, use_qk_norm=True
)
LATENT = (NARROW | SIGMOID_EXPERTS) | dict(
    num_key_value_heads=4,
    first_k_dense_replace=1,
    q_lora_rank=256,
    kv_lora_rank=128,
    qk_nope_head_dim=32,
    qk_rope_head_dim=32,
    v_head_dim=96,
    # transformers gives the two low-rank norms this epsilon, whatever the configuration says.
    rms_norm_eps=1e-6,
)
DEEPSEEK_3 = LATENT | dict(
    n_routed_experts=8,
    num_experts_per_tok=3,
    n_group=4,
    topk_group=2,
    scoring_func="sigmoid",
    topk_method="noaux_tc",
    rope_scaling=without(yarn(256), "rope_type")
    | dict(type="yarn", beta_fast=32.0, beta_slow=1.0, mscale=1.0, mscale_all_dim=1.0),
)
KIMI = DEEPSEEK_3 | dict(model_type="kimi_k2", n_group=1, topk_group=1, num_nextn_predict_layers=0)
# The release's name for the class, which vLLM and llama.cpp go by, is not transformers'.
KIMI_WRAPPER = dict(architectures=["KimiK25ForConditionalGeneration"], projection_hidden_size=64)
# With few heads, many of an indexer's scores are zero, and runtimes break those ties differently.
INDEXER = dict(index_n_heads=32, index_head_dim=64, index_topk=CONTEXT, num_nextn_predict_layers=0)
GLM_5 = LATENT | INDEXER | dict(scoring_func="sigmoid", topk_method="noaux_tc")
GLM_5_NEXT = without(GLM_5, "rope_theta") | dict(
    num_hidden_layers=3,
    layer_types=["linear_attention", "linear_attention", "deepseek_sparse_attention"],
    mlp_layer_types=["dense", "sparse", "sparse"],
    linear_attn_config=dict(
        num_heads=4, head_dim=64, short_conv_kernel_size=4, gate_lower_bound=-5.0
    ),
    qk_nope_head_dim=64,
    qk_rope_head_dim=0,
    mla_use_nope=True,
    mhc=True,
    indexer_rope_interleave=True,
    index_kpool=4,
    rms_norm_eps=1e-5,
    # The activations reach this limit, and would not reach the release's 10.
    swiglu_limit=1.5,
)
GLM_TOWER = QWEN_TOWER | dict(projection_intermediate_size=128)
MINIMAX = (DENSE | LOCAL_EXPERTS) | dict(
    rotary_dim=32, scoring_func="sigmoid", use_routing_bias=True, use_qk_norm=True
)
MINIMAX_3_BLOCKS = dict(
    use_sparse_attention=True,
    sparse_attention_freq=[0, 1],
    sparse_num_index_heads=2,
    sparse_index_dim=64,
    sparse_block_size=128,
    sparse_topk_blocks=16,
    sparse_local_block=1,
)
MINIMAX_3 = MINIMAX | dict(
    hidden_act="swigluoai",
    swiglu_alpha=1.702,
    swiglu_limit=7.0,
    partial_rotary_factor=0.5,
    dense_intermediate_size=512,
    shared_intermediate_size=256,
    n_shared_experts=1,
    routed_scaling_factor=2.0,
    moe_layer_freq=[0, 1],
    sparse_attention_config=MINIMAX_3_BLOCKS,
)
GPT_OSS = (DENSE | LOCAL_EXPERTS) | dict(
    layer_types=[SLIDING, FULL],
    sliding_window=16,
    swiglu_limit=7.0,
    rope_scaling=yarn(256, beta_fast=32.0, beta_slow=1.0, truncate=False),
)
NEMOTRON = without(DENSE, "rms_norm_eps", "rope_theta") | dict(
    num_hidden_layers=3,
    hybrid_override_pattern="M*-",
    layer_norm_epsilon=1e-5,
    norm_eps=1e-5,
    mamba_num_heads=8,
    mamba_head_dim=32,
    n_groups=2,
    ssm_state_size=32,
    conv_kernel=4,
    chunk_size=16,
)
NEMOTRON_EXPERTS = (NEMOTRON | SIGMOID_EXPERTS) | dict(
    hybrid_override_pattern="M*E", moe_shared_expert_intermediate_size=384
)
GRANITE_HYBRID = (NARROW | GRANITE | LOCAL_EXPERTS | TIED) | dict(
    layer_types=["mamba", "attention"],
    position_embedding_type="nope",
    shared_intermediate_size=384,
    mamba_n_heads=8,
    mamba_d_head=32,
    mamba_d_state=32,
    mamba_d_conv=4,
    mamba_expand=2,
    mamba_n_groups=1,
    mamba_chunk_size=16,
)
MAMBA_2 = SIZES | dict(num_heads=8, head_dim=32, n_groups=1, state_size=32, chunk_size=16)

FP8 = dict(
    quant_method="fp8", fmt="e4m3", activation_scheme="dynamic", weight_block_size=[128, 128]
)
MXFP4 = dict(
    quant_method="mxfp4",
    modules_to_not_convert=[
        "model.layers.*.self_attn",
        "model.layers.*.mlp.router",
        "model.embed_tokens",
        "lm_head",
    ],
)

INKLING_2 = SIZES | dict(
    vocab_size=VOCABULARY + 32,
    unpadded_vocab_size=VOCABULARY,
    num_hidden_layers=3,
    layer_types=["hybrid_sliding", "hybrid", "hybrid_sliding"],
    n_layers_per_attn_res_block=2,
    model_max_length=CONTEXT,
    num_attention_heads=4,
    num_key_value_heads=2,
    head_dim=64,
    swa_num_attention_heads=6,
    swa_num_key_value_heads=3,
    swa_head_dim=32,
    sliding_window_size=16,
    rel_extent=24,
    n_routed_experts=4,
    num_experts_per_tok=2,
    intermediate_size=256,
    # About half of the heads reach these limits.
    qk_l2_clip_threshold=5.0,
    rel_l2_clip_threshold=3.2,
    mlp_gate_softcap=1.5,
    mlp_up_softcap=2.5,
    route_scale=1.5,
    final_logit_softcapping=6.0,
)
INKLING_2_LOOP = INKLING_2 | dict(
    num_hidden_layers=4,
    layer_types=["hybrid_sliding", "hybrid_sliding", "hybrid", "hybrid_sliding"],
    n_layers_per_attn_res_block=1,
    # Every token goes to every expert. Over three passes, a random router would turn any rounding
    # into another route, so that even int8 had a third of int4's divergence.
    num_experts_per_tok=4,
    loop_config=dict(core_start=1, core_end=3, num_passes=3, gate_rank=8, is_varloop=False),
)
INKLING_TOWER = TOWER | dict(text_hidden_size=128, posemb_grid_size=4, projection_hidden_dim=96)

# A name is a `model_type`, and after a dash a variant of it.
FAMILIES = {
    "llama": Family(DENSE | dict(rope_scaling=LLAMA_3_ROPE)),
    "mistral": Family(DENSE | dict(sliding_window=16)),
    "qwen2": Family(NARROW),
    "qwen3": Family(DENSE | TIED),
    # The text is longer than the first one's original context, so that takes the long factors.
    "phi3": Family(PHI_3 | longrope(32)),
    "phi3-short": Family(PHI_3 | longrope(512)),
    "gemma3_text": Family(GEMMA_3),
    "gemma3_text-query_scalar": Family(GEMMA_3 | dict(query_pre_attn_scalar=32)),
    "gemma3": wrapped(GEMMA_3, PATCHES | dict(vision_use_head=False), mm_tokens_per_image=4),
    "gemma4": wrapped(GEMMA_4_SMALL, GEMMA_4_TOWER),
    "gemma4-k_eq_v": wrapped(GEMMA_4_LARGE, GEMMA_4_TOWER),
    "gemma4-moe": wrapped(GEMMA_4_EXPERTS, GEMMA_4_TOWER),
    "gemma4_unified": wrapped(
        GEMMA_4_UNIFIED, GEMMA_4_PATCHES, audio_config=dict(audio_embed_dim=64)
    ),
    "mistral3": wrapped(DENSE | dict(model_type="mistral", sliding_window=None), PIXTRAL),
    "ministral3": Family(without(MINISTRAL_3, "model_type")),
    "mistral3-ministral3": wrapped(MINISTRAL_3 | TIED, PIXTRAL),
    "qwen3_vl": wrapped(QWEN_3_VL, DEEPSTACK_TOWER),
    "qwen2_5_vl": wrapped(QWEN_2_VL, QWEN_TOWER | dict(fullatt_block_indexes=[0])),
    "granite": Family(NARROW | GRANITE | TIED),
    "smollm3": Family(NARROW | TIED | dict(num_hidden_layers=4, no_rope_layers=[1, 1, 1, 0])),
    "olmo2": Family(NARROW),
    "olmo3": Family(OLMO_3),
    # The feed-forward's width is two thirds of `block_ff_dim`, rounded up to a multiple of 256.
    "lfm2": Family(
        without(LFM_2, "intermediate_size")
        | dict(block_dim=128, conv_dim=128, block_ff_dim=640, layer_types=["conv", FULL])
        | dict(block_auto_adjust_ff_dim=True, block_ffn_dim_multiplier=1.0, block_multiple_of=256)
    ),
    "muse_glimmer": wrapped(
        MUSE_GLIMMER,
        TOWER | dict(pos_emb_height=4, pos_emb_width=4),
        out_hidden_size=256,
        projector_hidden_size=128,
    ),
    "qwen3_5": wrapped(QWEN_3_5, QWEN_3_TOWER),
    "qwen3_5_text": Family(QWEN_3_5 | TIED),
    "qwen3_moe": Family(DENSE | QWEN_3_EXPERTS),
    "qwen3_5_moe": replace(wrapped(QWEN_3_5_EXPERTS, QWEN_3_TOWER), experts="stacked"),
    "qwen3_next": Family(DELTA_NET | SHARED_EXPERT | dict(partial_rotary_factor=0.25)),
    "qwen3_vl_moe": replace(
        wrapped(QWEN_3_VL | QWEN_3_EXPERTS, DEEPSTACK_TOWER), experts="transposed"
    ),
    "mixtral": Family(DENSE | LOCAL_EXPERTS),
    "granitemoe": Family(NARROW | GRANITE | LOCAL_EXPERTS | TIED),
    "granitemoeshared": Family(
        NARROW | GRANITE | LOCAL_EXPERTS | dict(shared_intermediate_size=384)
    ),
    "glm4_moe": Family(GLM_4 | dict(num_nextn_predict_layers=0)),
    "lfm2_moe": Family(
        LFM_2
        | EXPERTS
        | dict(num_hidden_layers=3, layer_types=["conv", FULL, "conv"], num_dense_layers=1)
    ),
    "minimax_m2": Family(MINIMAX),
    "minimax_m3_vl": replace(wrapped(MINIMAX_3, PATCHES, projector_hidden_size=128), verbatim=True),
    "qwen4_exp": replace(wrapped(QWEN_4, QWEN_3_TOWER), experts="stacked"),
    "qwen4": wrapped(QWEN_3_5 | QWEN_4_LAYERS, QWEN_3_TOWER),
    "qwen4_moe": replace(wrapped(QWEN_4, QWEN_3_TOWER), experts="stacked"),
    "gpt_oss": Family(GPT_OSS),
    "inkling2": wrapped(INKLING_2, INKLING_TOWER),
    "inkling2_loop": wrapped(INKLING_2_LOOP, INKLING_TOWER),
    "deepseek_v3": Family(DEEPSEEK_3 | dict(num_nextn_predict_layers=0)),
    "glm4_moe_lite": Family(LATENT | dict(routed_scaling_factor=1.8, topk_method="noaux_tc")),
    "kimi_k25": replace(wrapped(KIMI, TOWER, **KIMI_WRAPPER), verbatim=True),
    "deepseek_v32": Family(DEEPSEEK_3 | INDEXER),
    "glm_moe_dsa": Family(GLM_5),
    "glm5_next": wrapped(GLM_5_NEXT, GLM_TOWER),
    "nemotron_h": Family(NEMOTRON_EXPERTS),
    "nemotron_h-dense": Family(NEMOTRON),
    "nemotron_h-latent": Family(NEMOTRON_EXPERTS | dict(moe_latent_size=384)),
    "granitemoehybrid": Family(GRANITE_HYBRID),
    "granitemoehybrid-dense": Family(
        GRANITE_HYBRID
        | dict(num_local_experts=0, num_experts_per_tok=0, intermediate_size=384)
        | dict(position_embedding_type="rope")
    ),
    "mamba2": Family(MAMBA_2),
    "mamba2-groups": Family(MAMBA_2 | dict(n_groups=2)),
}


def with_draft(name, **settings):
    return replace(changed(FAMILIES[name], **settings), draft=True)


FAMILIES |= {
    "gemma4-unused_kv": replace(FAMILIES["gemma4"], unused_kv=True),
    "qwen3_moe-stacked": replace(FAMILIES["qwen3_moe"], experts="stacked"),
    "qwen3_moe-dense_layer": changed(
        FAMILIES["qwen3_moe"], mlp_only_layers=[0], norm_topk_prob=False
    ),
    "qwen3_5_moe-split": replace(FAMILIES["qwen3_5_moe"], experts="split"),
    "qwen3_vl_moe-stacked": replace(FAMILIES["qwen3_vl_moe"], experts="stacked"),
    "qwen4_exp-split": replace(FAMILIES["qwen4_exp"], experts="split"),
    # The indexer drops tokens only once the text is longer than its budget.
    "qwen4_exp-sparse": changed(FAMILIES["qwen4_exp"], indexer_budget=16),
    "deepseek_v32-sparse": changed(FAMILIES["deepseek_v32"], index_topk=16),
    "glm5_next-sparse": changed(FAMILIES["glm5_next"], index_topk=16),
    "minimax_m3_vl-sparse": changed(
        FAMILIES["minimax_m3_vl"],
        sparse_attention_config=MINIMAX_3_BLOCKS | dict(sparse_block_size=4, sparse_topk_blocks=4),
    ),
    "minimax_m3_vl-resaved": replace(FAMILIES["minimax_m3_vl"], verbatim=False),
    "glm_moe_dsa-shared": changed(FAMILIES["glm_moe_dsa"], indexer_types=["full", "shared"]),
    # llama.cpp takes the n-grams' width for the hidden size, as it is in the releases.
    "qwen4_exp-wide_ngrams": changed(FAMILIES["qwen4_exp"], ple_embed_dim=256),
    "qwen3_5-mtp": with_draft("qwen3_5", mtp_num_hidden_layers=1),
    "qwen3_5_moe-mtp": with_draft("qwen3_5_moe", mtp_num_hidden_layers=1),
    # Its release has no setting that tells of the draft layer.
    "qwen3_next-mtp": with_draft("qwen3_next"),
    "glm4_moe-mtp": with_draft("glm4_moe", num_nextn_predict_layers=1),
    "glm4_moe_lite-mtp": with_draft("glm4_moe_lite", num_nextn_predict_layers=1),
    "deepseek_v3-mtp": with_draft("deepseek_v3", num_nextn_predict_layers=1),
    "deepseek_v32-mtp": with_draft("deepseek_v32", num_nextn_predict_layers=1),
    "glm_moe_dsa-mtp": with_draft("glm_moe_dsa", num_nextn_predict_layers=1),
    "glm5_next-mtp": with_draft("glm5_next", num_nextn_predict_layers=1),
    "qwen4_exp-mtp": with_draft("qwen4_exp", mtp_num_hidden_layers=1),
    "nemotron_h-mtp": with_draft("nemotron_h", num_nextn_predict_layers=1),
    "gpt_oss-mxfp4": changed(FAMILIES["gpt_oss"], quantization_config=MXFP4),
    "qwen3_moe-fp8": changed(FAMILIES["qwen3_moe"], quantization_config=FP8),
}
# Families whose settings transformers renames or moves when it saves them.
RESPELLED = ["deepseek_v3", "gemma3", "gemma4", "granitemoehybrid", "lfm2", "minimax_m2"]
RESPELLED += ["nemotron_h", "olmo3", "phi3", "qwen3_moe", "qwen4_exp"]
FAMILIES |= {f"{name}-verbatim": replace(FAMILIES[name], verbatim=True) for name in RESPELLED}
