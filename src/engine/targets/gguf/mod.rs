//! GGUF, which llama.cpp and Ollama run.

mod convert;
mod decide;
mod draft;
mod drops;
mod encoder_tokens;
mod importance;
mod mixes;
mod names;
mod pooling;
mod pre_tokenizer;
mod projector;
mod reading;
mod runtimes;
mod sentencepiece;
mod special_tokens;
mod token_types;
mod tokens;
mod vocabulary;
mod write;

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

pub use convert::{model_of, tensors_of};
pub use reading::recognize;

use self::convert::Converted;
use self::draft::GgufDraft;
use self::mixes::{MixRules, file_type, file_type_with, layer_of};
use super::{Draft, Request, Target, shards};
use crate::engine::base::Reason;
use crate::engine::base::error::Result;
use crate::engine::base::names::Named;
use crate::engine::checkpoint::{Imatrix, InputFile, is_projector};
use crate::engine::containers::gguf::Metadata;
use crate::engine::families::{reranker, tokenizers};
use crate::engine::io::Piece;
use crate::engine::options::{Runtime, Scheme};
use crate::engine::recipe::{Action, BlockRecipe, Decision, Findings, OutputFile, PlannedTensor};
use crate::engine::runtimes::ollama::{Prompting, WITH_LLAMA_SERVER};
use crate::engine::scheme::{BlockType, Levels};
use crate::engine::spec::{ModelSpec, Place, Purpose, WeightId};
use crate::engine::tensor::Tensor;

const QUANTIZATION_VERSION: u32 = 2;

struct Gguf {
    request: Arc<Request>,
    metadata: Metadata,
    /// Each weight of a converted model has an entry, at its `WeightId`.
    places: Vec<Place>,
    /// These small tensors are sensitive to rounding, and are kept unless a rule names them.
    sensitive: HashSet<String>,
    mix: MixRules,
    imatrix: Option<Imatrix>,
    prompting: Prompting,
    /// This is the metadata of `mmproj.gguf`, if there is one. Its tensors come last in the plan.
    projector: Option<Metadata>,
    language_tensors: usize,
    draft: Option<GgufDraft>,
}

pub fn open(
    request: Arc<Request>,
    findings: &mut Findings,
) -> Result<(Box<dyn Target>, Vec<Tensor>)> {
    request.warn_of_burn_scalars(findings);
    let Request { checkpoint, options, .. } = &*request;
    let Converted { mut tensors, mut metadata, warnings, places, projector, draft } =
        convert::convert(&request)?;
    let imatrix = checkpoint.imatrix.as_ref().filter(|_| options.takes_imatrix());
    let imatrix = imatrix.map(Imatrix::read).transpose()?;
    findings.warnings.extend(warnings);
    tensors.sort_by_cached_key(|tensor| (layer_of(&tensor.name), tensor.name.clone()));
    let has_importance = imatrix.is_some() || options.is_calibrated();
    let mix = MixRules::new(
        options.scheme,
        &with_draft(&metadata, draft.as_ref()),
        &tensors,
        has_importance,
    );
    let outdated = ["split.", "quantize.imatrix.", "general.tensor_extra."];
    metadata.0.retain(|key, _| !outdated.iter().any(|start| key.starts_with(start)));
    metadata.set("general.quantization_version", QUANTIZATION_VERSION);
    if let Some(imatrix) = &imatrix {
        metadata.set("quantize.imatrix.entries_count", imatrix.0.len() as u32);
    }
    let weights = request.recognized.iter().flat_map(|known| &known.spec.weights).zip(&places);
    let of_draft = draft.iter().flat_map(|it| it.draft.own_weights());
    let sensitive =
        weights.chain(of_draft).filter(|(weight, _)| weight.purpose() == Purpose::Sensitive);
    let sensitive = sensitive
        .map(|(_, place)| place.tensor.clone())
        .chain([reranker::CLASSIFIER.into()])
        .collect();
    let renderers = runtimes::ollama_renderers(&request, &metadata);
    let prompting = Prompting::of(&metadata, renderers, findings)?;
    let language_tensors = tensors.len();
    let projector = projector.map(|projector| {
        tensors.extend(projector.tensors);
        projector.metadata
    });
    let target = Gguf {
        request,
        metadata,
        places,
        sensitive,
        mix,
        imatrix,
        prompting,
        projector,
        language_tensors,
        draft,
    };
    Ok((Box::new(target), tensors))
}

fn with_draft(metadata: &Metadata, draft: Option<&GgufDraft>) -> Metadata {
    let mut metadata = metadata.clone();
    metadata.0.extend(draft.into_iter().flat_map(|draft| draft.metadata.0.clone()));
    metadata
}

fn has_codebook(scheme: Scheme) -> bool {
    scheme.gguf_mix().is_some_and(|(base, _)| base.codebook().is_some())
}

impl Gguf {
    /// Where the scheme does not choose the types, the file's is the one that most weights got.
    fn file_type(&self, tensors: &[PlannedTensor]) -> u32 {
        let mut weights_by_type = BTreeMap::<_, u64>::new();
        let options = &self.request.options;
        let has_own_types = tensors.iter().any(|planned| planned.action.is_carried())
            && (options.carries_over() || options.budget().is_some());
        let counts = |planned: &&PlannedTensor| match planned.reason {
            Some(Reason::CarriedOver) => has_own_types,
            reason => reason == Some(Reason::Budget),
        };
        for planned in tensors.iter().filter(counts) {
            if let Action::Blocks(recipe) = &planned.action {
                *weights_by_type.entry(recipe.kind).or_default() += planned.tensor.elements();
            }
        }
        let commonest = weights_by_type.into_iter().max_by_key(|&(_, weights)| weights);
        commonest.map_or(file_type(self.request.options.scheme), |(kind, _)| file_type_with(kind))
    }

    /// A GGUF input may bring several projectors, of which Ollama would use only one.
    fn projector_path(&self, tensors: &[PlannedTensor]) -> Option<&str> {
        let is_written = tensors.get(self.language_tensors).is_some_and(PlannedTensor::is_written);
        let copied = self.request.checkpoint.side_files.iter().map(|file| file.path.as_str());
        is_written.then_some(projector::PATH).or(copied.filter(|path| is_projector(path)).min())
    }

    /// Returns the version that the result needs, unless the tested one will do.
    fn later_ollama(&self, tensors: &[PlannedTensor], parts: usize) -> Option<&'static str> {
        let has_projector = self.projector_path(tensors).is_some();
        let suits =
            runtimes::suits_tested_ollama(&self.request, &self.metadata, parts, has_projector);
        let suits =
            suits && self.draft.as_ref().is_none_or(|draft| draft.loads_in(Runtime::Ollama));
        self.prompting.requires.or((!suits).then_some(WITH_LLAMA_SERVER))
    }
}

impl Target for Gguf {
    /// Towers reuse the language model's names.
    fn needs_explicit_rule(&self, tensor: &Tensor) -> bool {
        self.projector.is_some() && projector::holds(&tensor.name)
    }

    fn is_converted_attachment(&self, position: usize, tensor: &Tensor) -> bool {
        let is_in_draft = |layer: u64| {
            self.request.language_model().is_some_and(|it| layer >= it.spec.layer_count as u64)
        };
        position >= self.language_tensors || layer_of(&tensor.name).is_some_and(is_in_draft)
    }

    fn decide(&self, tensor: &Tensor, scheme: Scheme, is_by_rule: bool) -> Decision {
        self.choose(tensor, Some(scheme), is_by_rule)
    }

    fn keep(&self, tensor: &Tensor) -> Decision {
        match super::why_not_floats(tensor) {
            Some(reason) => (Action::Keep, Some(reason)),
            None => self.choose(tensor, None, true),
        }
    }

    /// Offers every type whose blocks divide the rows, except the ternary ones and FP4, which suit
    /// only weights that were trained for them. A release's own codes replace all that are no smaller.
    fn choices(&self, tensor: &Tensor, action: &Action) -> Vec<Action> {
        let Action::Blocks(recipe) = action else { return Vec::new() };
        let cols = tensor.shape[tensor.shape.len() - 1];
        let own = self.own_type(tensor);
        let bytes = |kind: BlockType| kind.bytes_for(tensor.elements());
        let suits = |&kind: &BlockType| {
            cols.is_multiple_of(kind.weights())
                && !matches!(kind.shape().levels, Levels::Ternary | Levels::E2m1)
                && own.is_none_or(|own| bytes(kind) < bytes(own))
        };
        let choice = |kind| BlockRecipe { kind, carried: own == Some(kind), ..recipe.clone() };
        let kinds = BlockType::ALL.iter().copied().filter(suits).chain(own);
        kinds.map(choice).map(Action::Blocks).collect()
    }

    fn tensor_bytes(&self, tensor: &Tensor, action: &Action) -> u64 {
        match action {
            Action::Drop | Action::Tie | Action::Quantize(_) => 0,
            Action::Keep => tensor.plain_bytes(),
            Action::Convert(float) => tensor.elements() * float.bytes() as u64,
            Action::Blocks(recipe) => {
                recipe.kind.bytes_for(tensor.elements()) + write::scale_bytes(tensor, action)
            }
        }
    }

    fn link(&mut self, tensors: &mut [PlannedTensor], findings: &mut Findings) {
        let (tensors, towers) = tensors.split_at_mut(self.language_tensors);
        projector::drop_whole(towers, findings);
        if self.request.checkpoint.gguf.is_none() {
            self.draft.take_if(|draft| !draft.drop_whole(tensors, findings));
        }
        drops::check(&self.request, &self.metadata, tensors, findings);
        if let Some(imatrix) = self.imatrix.take() {
            importance::attach(tensors, &imatrix, findings);
        } else if !self.request.options.is_calibrated() && self.request.options.uses(has_codebook) {
            let message = "the iq2 and iq3 types lose much more quality without effort=calibrated or an importance matrix";
            findings.warn("no_importance", message);
        }
    }

    /// llama.cpp fuses no layers, so each tensor may have a type of its own.
    fn budget_unit<'t>(&self, _: &'t PlannedTensor) -> Option<(&'t str, usize)> {
        None
    }

    fn place(&self, _: &ModelSpec, weight: WeightId) -> Place {
        self.places[weight].clone()
    }

    fn draft(&self) -> Option<&Draft> {
        self.draft.as_ref().map(|it| &it.draft)
    }

    fn check(&self, tensors: &[PlannedTensor], findings: &mut Findings) {
        let language = &tensors[..self.language_tensors];
        runtimes::check(&self.request, &self.metadata, language, findings);
        let is_converted = self.request.checkpoint.gguf.is_none();
        if is_converted && self.draft.as_ref().is_some_and(|it| !it.loads_in(Runtime::LlamaCpp)) {
            let reason = "only recent builds load this model's draft layer, and none of them was tried; \
                          name the `runtime`, or use the rule `*.nextn.*=drop`, to leave it out";
            findings.mark_all_unsupported(&[Runtime::LlamaCpp, Runtime::Ollama], reason);
        }
        if language.iter().any(write::is_nvfp4) {
            let reason =
                "it was not tried with NVFP4 tensors; runtime=ollama gives them another type";
            findings.mark_unsupported(Runtime::Ollama, reason);
        }
        let parts = shards::ranges([language], &self.request.options).map_or(1, |it| it.len());
        if let Some(version) = self.later_ollama(tensors, parts) {
            findings.require_version(Runtime::Ollama, version);
        }
    }

    /// Only licences and a projector are copied, since the metadata replaces the other side files.
    fn lay_out(&self, tensors: &[PlannedTensor]) -> Result<Vec<OutputFile>> {
        let mut metadata = with_draft(&self.metadata, self.draft.as_ref());
        metadata.set("general.file_type", self.file_type(tensors));
        let (language, towers) = tensors.split_at(self.language_tensors);
        write::describe_activations(&mut metadata, language);
        let ranges = shards::ranges([language], &self.request.options)?;
        let mut files = write::files(language, ranges, &metadata)?;
        // Ollama guesses at a pre-tokenizer that it lacks, where llama.cpp refuses the file.
        let pre_tokenizer = self.request.options.tokenizer_pre.as_deref();
        if pre_tokenizer.is_none_or(tokenizers::is_tested) {
            let paths =
                files.iter().map(|file| file.path.as_str()).chain(self.projector_path(tensors));
            let requires = self.later_ollama(tensors, files.len());
            let modelfile = self.prompting.modelfile(paths.collect(), requires);
            files.push(OutputFile::side_file("Modelfile", Piece::literal(modelfile.into_bytes())));
        }
        if let Some(metadata) = self.projector.as_ref().filter(|_| towers[0].is_written()) {
            let metadata = projector::describe(metadata, towers);
            let range = language.len()..tensors.len();
            let pieces = write::assemble(tensors, range.clone(), &metadata)?;
            files.push(OutputFile { path: projector::PATH.into(), pieces, tensors: range });
        }
        for InputFile { path, source } in &self.request.checkpoint.side_files {
            let starts = |start: &&str| path.to_lowercase().starts_with(start);
            if ["licen", "notice", "use_policy"].iter().any(starts) || is_projector(path) {
                files.push(OutputFile::side_file(path, Piece::copy_of(source.clone())));
            }
        }
        Ok(files)
    }
}
