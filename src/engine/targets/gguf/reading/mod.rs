//! Finds the model in a GGUF file, so that it can be run.
//!
//! The metadata gives the settings of `config.json`, from which the family builds the model. Converting
//! that shows where the file has each weight, and what else it has to say to be this very model.

mod tokenizer;

use std::collections::HashMap;
use std::sync::Arc;

use super::convert::convert_tensors;
use super::mixes::layer_of;
use crate::engine::base::error::{Error, Fault, Result};
use crate::engine::base::names;
use crate::engine::checkpoint::Checkpoint;
use crate::engine::containers::gguf::Metadata;
use crate::engine::families::{self, Recognized};
use crate::engine::model::Model;
use crate::engine::ports::gguf::{GgufHeader, GgufSpec, ROPE_DIVISORS};
use crate::engine::spec::{Place, Role, Scaling};
use crate::engine::tensor::{Tensor, Transform};

/// The tensors in which a converter may have joined matrices, each with the roles of its parts.
const JOINED: [(&str, &[Role]); 3] = [
    ("attn_qkv", &[Role::Query, Role::Key, Role::Value]),
    ("attn_qkv_gate", &[Role::MixerInput, Role::DeltaGate]),
    ("ssm_beta_alpha", &[Role::DeltaRate, Role::DeltaDecay]),
];
/// The optional biases, by llama.cpp's name and by transformers'.
const BIASES: [(&str, &str); 7] = [
    ("attn_q", "self_attn.q_proj"),
    ("attn_k", "self_attn.k_proj"),
    ("attn_v", "self_attn.v_proj"),
    ("attn_output", "self_attn.o_proj"),
    ("ffn_gate", "mlp.gate_proj"),
    ("ffn_up", "mlp.up_proj"),
    ("ffn_down", "mlp.down_proj"),
];

/// Also adds tokenizer files, made from the metadata, to a checkpoint that has none.
pub fn recognize(checkpoint: &mut Checkpoint, metadata: &Metadata) -> Result<Recognized> {
    let recognized = find_model(metadata, &checkpoint.tensors).map_err(|error| match error {
        Error::Input { fault, message } => {
            let cause = message.replace("`config.json`", "its metadata");
            fault.because(format!("this GGUF file cannot be run: {cause}"))
        }
        other => other,
    })?;
    tokenizer::add_files(metadata, &mut checkpoint.side_files);
    Ok(recognized)
}

fn find_model(metadata: &Metadata, tensors: &[Tensor]) -> Result<Recognized> {
    let header = GgufHeader::new(metadata, tensors);
    let (family, settings) = families::read_gguf(&header)?;
    let biases = if family.gguf.has_optional_biases { biases(tensors) } else { Vec::new() };
    let described = Arc::new(families::from_config_only(&settings, &biases)?);
    let mut spec = GgufSpec::new(&family.gguf, &described.config, &described.spec, &settings)?;
    header.check_unread(&spec.metadata)?;
    for (name, roles) in JOINED.into_iter().filter(|(name, _)| header.has_module(name)) {
        if !(name == "attn_qkv" && header.has_module("attn_q")) {
            spec.names.splice(..0, roles.iter().map(|&role| (role, name)));
        }
    }
    spec.joins_gate_and_up_of_experts = header.has_module("ffn_gate_up_exps");
    let (expected, mut places) = convert_tensors(&spec, &Model::of_shapes(described.clone()), &[])?;
    check_tensors(&header, &expected, &spec, &mut places)?;

    let mut recognized = families::from_config_only(&settings, &biases)?;
    recognized.spec.relocate(places);
    // The scaling `llama3` is stored only as the divisors that it comes to.
    let is_derived = spec.tables.iter().any(|table| table.name == ROPE_DIVISORS);
    if let Some(divisors) = header.floats(ROPE_DIVISORS)?.filter(|_| !is_derived) {
        for rope in &mut recognized.spec.ropes {
            if divisors.len() != rope.dims / 2 || rope.scaling != Scaling::None {
                let message = format!(
                    "`{ROPE_DIVISORS}` needs an unscaled RoPE, and one value for each rotated pair"
                );
                return Err(Fault::ShapeMismatch.because(message));
            }
            let (short, long) = (divisors.clone(), divisors.clone());
            rope.scaling = Scaling::LongRope { short, long, context: 0.0, gain: 1.0 };
        }
    }
    Ok(recognized)
}

/// Returns the optional biases under the names that a Hugging Face folder would give them.
fn biases(tensors: &[Tensor]) -> Vec<Tensor> {
    let renamed = |tensor: &Tensor| {
        let (module, layer) = (tensor.name.strip_suffix(".bias")?, layer_of(&tensor.name)?);
        let (_, own) = BIASES.iter().find(|(name, _)| module == format!("blk.{layer}.{name}"))?;
        Some(Tensor { name: format!("model.layers.{layer}.{own}.bias"), ..tensor.clone() })
    };
    tensors.iter().filter_map(renamed).collect()
}

/// Refuses a missing, unknown or misshapen tensor. llama.cpp's tools drop leading dimensions of 1,
/// so a place may get a first step that restores them.
fn check_tensors(
    header: &GgufHeader,
    expected: &[Tensor],
    spec: &GgufSpec,
    places: &mut [Place],
) -> Result<()> {
    let missing =
        expected.iter().map(|tensor| &tensor.name).filter(|name| header.tensor(name).is_none());
    let missing = Vec::from_iter(missing);
    if !missing.is_empty() {
        return Err(Fault::MissingTensors.because(format!("it lacks {}", names::list(&missing))));
    }
    let shapes: HashMap<_, _> =
        expected.iter().map(|tensor| (&tensor.name, &tensor.shape)).collect();
    let extents =
        |shape: &[u64]| Vec::from_iter(shape.iter().copied().skip_while(|&extent| extent == 1));
    let mut unknown = Vec::new();
    for Tensor { name, shape, dtype, .. } in header.tensors {
        let is_draft = layer_of(name).is_some_and(|layer| layer >= spec.model.layer_count as u64);
        match shapes.get(name) {
            Some(wanted)
                if extents(wanted) != extents(shape)
                    || !header.tensor(name).is_some_and(Tensor::is_float) =>
            {
                let message = format!(
                    "`{name}` is {dtype} {shape:?}, but `config.json` implies floats of the shape {wanted:?}"
                );
                return Err(Fault::ShapeMismatch.because(message));
            }
            None if name != ROPE_DIVISORS && !(is_draft && header.draft_layers() > 0) => {
                unknown.push(name)
            }
            _ => {}
        }
    }
    if !unknown.is_empty() {
        let message = format!("its architecture has no place for {}", names::list(&unknown));
        return Err(Fault::UnsupportedArchitecture.because(message));
    }
    for table in &spec.tables {
        header.check_table(table)?;
    }
    for place in places {
        if header.tensor(&place.tensor).is_some_and(|stored| &stored.shape != shapes[&place.tensor])
        {
            place.steps.insert(0, Transform::Reshape(shapes[&place.tensor].clone()));
        }
    }
    Ok(())
}
