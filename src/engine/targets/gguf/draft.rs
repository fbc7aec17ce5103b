//! Keeps a model's layer for multi-token prediction, with which llama.cpp drafts. It follows the other
//! layers in the file.

use std::sync::Arc;

use serde_json::Value;

use super::mixes::layer_of;
use super::names;
use crate::engine::base::error::{Error, Fault, Result};
use crate::engine::base::{Reason, Warning};
use crate::engine::checkpoint::Checkpoint;
use crate::engine::containers::gguf::Metadata;
use crate::engine::families::{self, Recognized};
use crate::engine::model::Model;
use crate::engine::options::Runtime;
use crate::engine::ports::gguf::{DraftPort, GgufSpec};
use crate::engine::recipe::{Action, Findings, PlannedTensor, dropped_by_rule};
use crate::engine::runtimes::tested;
use crate::engine::spec::{ModelSpec, Place, Purpose, Role, Site, StreamsPart, Weight};
use crate::engine::targets::Draft;
use crate::engine::targets::conversion::Conversion;
use crate::engine::tensor::Tensor;

const NAMES: [(Role, &str); 6] = [
    (Role::Embedding, "nextn.embed_tokens"),
    (Role::FinalNorm, "nextn.shared_head_norm"),
    (Role::Head, "nextn.shared_head_head"),
    (Role::Streams(Site::Head, StreamsPart::Norm), "nextn.hc_head_norm"),
    (Role::Streams(Site::Head, StreamsPart::Down), "nextn.hc_head_down"),
    (Role::Streams(Site::Head, StreamsPart::Up), "nextn.hc_head_up"),
];

pub struct GgufDraft {
    pub draft: Draft,
    /// These entries of the metadata differ from those of a file without the draft.
    pub metadata: Metadata,
}

fn left_out(cause: &str) -> Warning {
    let message = format!(
        "the layers for multi-token prediction are left out, which changes no output but rules out drafting with them: {cause}"
    );
    Warning::new("draft_layers_left_out", message)
}

/// Puts the converted draft in the place of its tensors, which the model's conversion has left out.
/// A draft that does not convert stays left out, since the model is whole without it.
pub fn take(
    checkpoint: &Checkpoint,
    main: &Recognized,
    runtime: Option<Runtime>,
    tensors: &mut Vec<Tensor>,
    warnings: &mut Vec<Warning>,
) -> Result<Option<GgufDraft>> {
    let is_draft = |tensor: &Tensor| tensor.unwanted == Some(Reason::DraftLayer);
    if !tensors.iter().any(is_draft) {
        return Ok(None);
    }
    let Some(port) = &main.family.gguf.draft else {
        warnings.push(left_out("llama.cpp's converter leaves them out too"));
        return Ok(None);
    };
    if runtime.is_some() && !tested::loads_draft(Runtime::LlamaCpp, main.family.model_type) {
        let version = tested::version(Runtime::LlamaCpp);
        warnings.push(left_out(&format!(
            "llama.cpp {version} refuses a file that has them; for a newer build, use format=gguf without `runtime`"
        )));
        return Ok(None);
    }
    match of_folder(checkpoint, main, port) {
        Ok((draft, converted)) => {
            tensors.retain(|tensor| !is_draft(tensor));
            tensors.extend(converted);
            Ok(Some(draft))
        }
        Err(Error::Input { message, .. }) => {
            warnings.push(left_out(&message));
            Ok(None)
        }
        Err(other) => Err(other),
    }
}

fn of_folder(
    checkpoint: &Checkpoint,
    main: &Recognized,
    port: &DraftPort,
) -> Result<(GgufDraft, Vec<Tensor>)> {
    let shared =
        [ModelSpec::EMBEDDING, main.spec.head_weight()].map(|id| &*main.spec.weights[id].name);
    let is_read = |tensor: &&Tensor| {
        main.spec.purpose(&tensor.name) == Some(Purpose::Draft) || shared.contains(&&*tensor.name)
    };
    let mut tensors = Vec::from_iter(checkpoint.tensors.iter().filter(is_read).cloned());
    port.joined.into_iter().try_for_each(|pair| join_columns(&mut tensors, pair))?;
    let file = checkpoint.config.as_ref().unwrap_or(&Value::Null);
    let recognized = Arc::new(families::build_draft(port, file, &tensors, &shared)?);
    if let Some(spare) =
        tensors.iter().find(|it| recognized.spec.purpose(&it.name) == Some(Purpose::Draft))
    {
        let message = format!("llama.cpp's one draft layer has no place for `{}`", spare.name);
        return Err(Fault::UnsupportedArchitecture.because(message));
    }
    convert(&recognized, Model::new(recognized.clone(), &tensors)?, port, file)
}

/// Tensors that do not fit together stay as they are, for the builder to refuse.
fn join_columns(tensors: &mut Vec<Tensor>, names: [&str; 2]) -> Result<()> {
    let find = |name| {
        tensors.iter().position(|it| it.name == name && it.is_float() && it.shape.len() == 2)
    };
    if let [Some(first), Some(second)] = names.map(find)
        && tensors[first].shape == tensors[second].shape
    {
        let joined = Tensor::concatenate(&[tensors[first].clone(), tensors[second].clone()], 1)?;
        tensors[first] = Tensor { name: names[0].into(), ..joined };
        tensors.remove(second);
    }
    Ok(())
}

/// Finds the draft in a GGUF input, so that it can be calibrated. One that is laid out in another way
/// is rounded plainly.
pub fn of_file(main: &Recognized, metadata: &Metadata, tensors: &[Tensor]) -> Option<GgufDraft> {
    let port = main.family.gguf.draft.as_ref()?;
    (metadata.setting("nextn_predict_layers") == Some(1)).then_some(())?;
    let settings = main.config.with_defaults();
    let recognized = Arc::new(families::build_draft(port, &settings, &[], &[]).ok()?);
    let shapes = Model::of_shapes(recognized.clone());
    let Draft { model, places } = convert(&recognized, shapes, port, &settings).ok()?.0.draft;
    let shared = |id: usize| match id {
        ModelSpec::EMBEDDING => &main.spec.weights[id].place,
        _ => &main.spec.weights[main.spec.head_weight()].place,
    };
    let all = places.iter().enumerate().map(|(id, own)| own.as_ref().unwrap_or_else(|| shared(id)));
    let model = model.with_weights(all, tensors).ok()?;
    Some(GgufDraft { draft: Draft { model, places }, metadata: Metadata::default() })
}

fn convert(
    recognized: &Recognized,
    model: Model,
    port: &DraftPort,
    file: &Value,
) -> Result<(GgufDraft, Vec<Tensor>)> {
    let Recognized { family, config, spec: graph, .. } = recognized;
    let mut spec = GgufSpec::new(&family.gguf, config, graph, file)?;
    let without = spec.metadata.clone();
    spec.size("block_count", graph.layer_count + 1);
    spec.size("nextn_predict_layers", 1);
    spec.names.splice(..0, NAMES);
    (port.describe)(config, &mut spec)?;
    // The weights that belong to no layer are the main model's.
    let names = graph.weights.iter().map(|weight| weight.layer.and(names::name(weight, &spec)));
    let conversion = Conversion {
        model: &model,
        names: names.collect(),
        transforms: &spec.transforms,
        drops_head: false,
    };
    let (tensors, places) = conversion.convert(&[])?;
    let own = |(weight, place): (&Weight, Place)| weight.layer.and(Some(place));
    let places = graph.weights.iter().zip(places).map(own).collect();
    let mut metadata = spec.metadata;
    metadata.0.retain(|key, value| without.0.get(key) != Some(value));
    Ok((GgufDraft { draft: Draft { model, places }, metadata }, tensors))
}

impl GgufDraft {
    pub fn loads_in(&self, runtime: Runtime) -> bool {
        tested::loads_draft(runtime, self.draft.model.family().model_type)
    }

    /// llama.cpp takes all of a draft or none of it. Returns whether it is kept.
    pub fn drop_whole(&self, tensors: &mut [PlannedTensor], findings: &mut Findings) -> bool {
        let number = Some(self.draft.model.spec().layer_count as u64);
        let is_own = |name: &str| layer_of(name) == number;
        let Some(dropped) = dropped_by_rule(tensors).into_iter().find(|name| is_own(name)) else {
            return true;
        };
        findings.warnings.push(left_out(&format!("a rule drops `{dropped}`")));
        for planned in tensors.iter_mut().filter(|planned| is_own(&planned.tensor.name)) {
            (planned.action, planned.output_bytes) = (Action::Drop, 0);
            planned.reason = Some(Reason::DraftLayer);
        }
        false
    }
}
