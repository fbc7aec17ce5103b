//! llama.cpp's name for each weight.

use crate::engine::ports::gguf::GgufSpec;
use crate::engine::spec::{MessagePart, Operand, Role, Site, StreamsPart, Weight};

/// The names of these roles are complete, and get no `.weight`.
const WHOLE_NAMES: [Role; 7] = [
    Role::IndexerKeyBias,
    Role::DecayRates,
    Role::StepBias,
    Role::Skip,
    Role::SelectionBias,
    Role::RouterNorm,
    Role::ExpertScales,
];

/// Returns `None` for a weight that GGUF stores as metadata.
fn usual(role: Role) -> Option<String> {
    use Role::*;
    let name = match role {
        Embedding => "token_embd",
        FinalNorm => "output_norm",
        Head => "output",
        PositionEmbedding => "position_embd",
        TokenTypeEmbedding => "token_types",
        EmbeddingNorm => "token_embd_norm",
        Pooler => "cls",
        Classifier => "cls.output",
        MixerNorm => "attn_norm",
        MixerPostNorm => "post_attention_norm",
        FeedForwardNorm => "ffn_norm",
        FeedForwardPostNorm => "post_ffw_norm",
        Query => "attn_q",
        Key => "attn_k",
        Value => "attn_v",
        QueryKeyValue => "attn_qkv",
        QueryNorm => "attn_q_norm",
        KeyNorm => "attn_k_norm",
        AttentionGate | DeltaGate => "attn_gate",
        AttentionOutput => "attn_output",
        Sinks => "attn_sinks",
        IndexerQuery => "indexer.q_proj",
        IndexerKey => "indexer.k_proj",
        IndexerQueryNorm => "indexer.q_norm",
        IndexerKeyNorm => "indexer.k_norm",
        DistanceMixes => "attn_rel",
        DistanceScales => "attn_rel_clip",
        DistanceTable => "attn_rel_bias",
        QueryScales => "attn_q_clip",
        SinkProjection => "attn_sink_proj",
        OperandNorm(operand) => return Some(format!("attn_{}_inp_norm", of_operand(operand))),
        OperandTaps(operand) => return Some(format!("attn_{}_conv", of_operand(operand))),
        OperandTapProjection(operand) => {
            return Some(format!("attn_{}_conv_proj", of_operand(operand)));
        }
        OutputTaps(Site::Mixer) => "attn_post_conv",
        OutputTaps(_) => "ffn_post_conv",
        MessageQuery => "loop_msg_query",
        Message(operand, part) => return Some(of_message(operand, part)),
        IndexerKeyBias => "indexer.k_norm.bias",
        IndexerHeadWeights => "indexer.proj",
        IndexerPoolGate => "indexer_compressor_gate",
        IndexerPoolPositions => "indexer_compressor_ape",
        QueryDown => "attn_q_a",
        QueryLatentNorm => "attn_q_a_norm",
        QueryUp => "attn_q_b",
        KeyValueDown => "attn_kv_a_mqa",
        KeyValueLatentNorm => "attn_kv_a_norm",
        KeyUp => "attn_k_b",
        ValueUp => "attn_v_b",
        MixerInput => "ssm_in",
        Convolution => "ssm_conv1d",
        MixerOutput => "ssm_out",
        DeltaRate => "ssm_beta",
        DeltaDecay => "ssm_alpha",
        DecayRates => "ssm_a",
        StepBias => "ssm_dt.bias",
        Skip => "ssm_d",
        StateNorm => "ssm_norm",
        QueryConvolution => "ssm_conv1d_q",
        KeyConvolution => "ssm_conv1d_k",
        ValueConvolution => "ssm_conv1d_v",
        DecayDown => "ssm_f_a",
        DecayUp => "ssm_f_b",
        DeltaGateDown => "ssm_g_a",
        DeltaGateUp => "ssm_g_b",
        Gate => "ffn_gate",
        Up => "ffn_up",
        Down => "ffn_down",
        Router => "ffn_gate_inp",
        SelectionBias => "exp_probs_b.bias",
        SharedGate => "ffn_gate_shexp",
        SharedUp => "ffn_up_shexp",
        SharedDown => "ffn_down_shexp",
        SharedExpertGate => "ffn_gate_inp_shexp",
        LatentDown => "ffn_latent_down",
        LatentUp => "ffn_latent_up",
        RouterNorm => "ffn_gate_inp.scale",
        ExpertScales => "ffn_down_exps.scale",
        ExpertsNorm => "pre_ffw_norm_2",
        ExpertsPostNorm => "post_ffw_norm_2",
        DensePostNorm => "post_ffw_norm_1",
        LayerEmbedding | NgramEmbedding => "per_layer_token_embd",
        LayerInputProjection => "per_layer_model_proj",
        LayerInputNorm => "per_layer_proj_norm",
        LayerInputGate => "inp_gate",
        LayerInputOutput => "proj",
        LayerInputPostNorm => "post_norm",
        LayerScale => "layer_output_scale",
        NgramKey => "ple_key",
        NgramValue => "ple_value",
        NgramKeyNorm => "ple_norm_key",
        NgramQueryNorm => "ple_norm_query",
        NgramConvolutionNorm => "ple_norm_conv",
        NgramConvolution => "ple_conv1d",
        DraftEmbeddingNorm => "nextn.enorm",
        DraftStateNorm => "nextn.hnorm",
        DraftProjection | DraftStreamProjection => "nextn.eh_proj",
        NgramHash => return None,
        Streams(site, part) => return Some(of_streams(site, part)),
    };
    Some(name.to_owned())
}

fn of_operand(operand: Operand) -> &'static str {
    match operand {
        Operand::Query => "q",
        Operand::Key => "k",
        Operand::Value => "v",
        Operand::FeedForward => "ffn",
    }
}

fn of_message(operand: Operand, part: MessagePart) -> String {
    let part = match part {
        MessagePart::Down => "down",
        MessagePart::Forget => "forget",
        MessagePart::Gain => "gain",
    };
    format!("loop_{}_ctrl_{part}", of_operand(operand))
}

fn of_streams(site: Site, part: StreamsPart) -> String {
    let site = match site {
        Site::Mixer => "hc_attn",
        Site::FeedForward => "hc_ffn",
        Site::Head => "output_hc",
    };
    let part = match part {
        StreamsPart::Norm => "norm",
        StreamsPart::Down => "down",
        StreamsPart::Up => "up",
        StreamsPart::Inject => "inject",
        StreamsPart::Mixes => "fn",
        StreamsPart::Scales => "scale",
        StreamsPart::Base => "base",
        StreamsPart::Query => "query",
    };
    format!("{site}_{part}")
}

/// Weights that have the same name are joined into one tensor.
pub fn name(weight: &Weight, spec: &GgufSpec) -> Option<String> {
    let own = spec.names.iter().find(|(role, _)| *role == weight.role);
    let module = own.map(|(_, name)| (*name).to_owned()).or_else(|| usual(weight.role))?;
    let module = match (weight.expert, weight.role) {
        (None, _) => module,
        (_, Role::Gate | Role::Up) if spec.joins_gate_and_up_of_experts => {
            "ffn_gate_up_exps".into()
        }
        _ => format!("{module}_exps"),
    };
    // The table of n-grams counts as the whole model's.
    let layer = weight.layer.filter(|_| weight.role != Role::NgramEmbedding);
    let layer = layer.map(|layer| format!("blk.{layer}.")).unwrap_or_default();
    let ending = match weight.is_bias {
        true => ".bias",
        false if WHOLE_NAMES.contains(&weight.role) => "",
        false => ".weight",
    };
    Some(format!("{layer}{module}{ending}"))
}
