//! compressed-tensors: a Hugging Face folder that vLLM and transformers load.
//!
//! A loader that misreads such a folder usually says nothing and runs with random weights, so most
//! of this module is about knowing what it will do.

mod carrying;
mod checks;
mod config;
mod experts;
mod layout;
mod loaders;
mod model;
mod patterns;
mod serving;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

pub use loaders::{check_own_layout, why_guarded};

use self::loaders::vllm;
use self::model::{Eligibility, LoaderView};
use super::{Request, Target, folder, why_not_floats};
use crate::engine::base::error::{Fault, Result};
use crate::engine::base::{Reason, json};
use crate::engine::checkpoint::guard;
use crate::engine::checkpoint::side_files::WEIGHTS_KEY;
use crate::engine::families::fusion::{fusion_key, is_interleaved, sibling_key};
use crate::engine::options::{Activations, Runtime, Scheme, Treatment};
use crate::engine::recipe::presets::{self, DEFAULT_GROUPS};
use crate::engine::recipe::{
    Action, Decision, Findings, OutputFile, PlannedTensor, Recipe, Served,
};
use crate::engine::runtimes::tested;
use crate::engine::spec::{ModelSpec, Place, Purpose, WeightId};
use crate::engine::tensor::Tensor;

/// Loaders need these files to prepare any input but text.
const PROCESSORS: [&str; 3] =
    ["preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json"];

struct CompressedTensors {
    request: Arc<Request>,
    /// Servers need one group size for all layers.
    default_group: u64,
    /// Experts in int8 get this group size, since vLLM has no kernel for them with per-row scales.
    expert_group: Option<u64>,
    keeps_stacks: bool,
    /// These matrices of a release cannot keep their global scales.
    unshared_globals: HashSet<String>,
}

pub fn open(
    request: Arc<Request>,
    findings: &mut Findings,
) -> Result<(Box<dyn Target>, Vec<Tensor>)> {
    if let Some(why) = LoaderView::of(&request).stated_port().refusal {
        let message = format!(
            "nothing would load this model from compressed-tensors: {why}; use format=gguf"
        );
        return Err(Fault::UnsupportedArchitecture.because(message));
    }
    request.warn_of_gguf_metadata(findings);
    request.warn_of_burn_scalars(findings);
    request.check_tokenizer(findings)?;
    let keeps_stacks = experts::stay_stacked(LoaderView::of(&request))?;
    let mut target = CompressedTensors {
        request,
        default_group: DEFAULT_GROUPS[0],
        expert_group: None,
        keeps_stacks,
        unshared_globals: HashSet::new(),
    };
    let stored = target.request.checkpoint.tensors.iter().cloned();
    let mut tensors = Vec::from_iter(stored.map(|tensor| target.drop_if_tied(tensor)));
    if !keeps_stacks {
        tensors = experts::split(target.model(), tensors)?;
    }
    target.unshared_globals = carrying::with_unshared_globals(&target.request, &tensors)?;
    Ok((Box::new(target), tensors))
}

/// Returns the side files of a folder for vLLM or transformers. Both would fill an absent tower with
/// random weights, so such a result gets no processor that could feed one.
pub fn side_files(
    request: &Request,
    tensors: &[PlannedTensor],
    config: Option<Vec<u8>>,
) -> impl Iterator<Item = OutputFile> {
    let has_towers = LoaderView::of(request).absent_towers(tensors).is_empty();
    folder::side_files(&request.checkpoint, config)
        .filter(move |file| has_towers || !PROCESSORS.contains(&file.path.as_str()))
}

impl CompressedTensors {
    fn model(&self) -> LoaderView<'_> {
        LoaderView::of(&self.request)
    }

    /// Loaders tie a head themselves.
    fn drop_if_tied(&self, tensor: Tensor) -> Tensor {
        let is_tied_head = tensor.tied_to.is_some()
            && self.model().eligibility(&tensor) == Eligibility::Never(Reason::TiedHead)
            && self.model().setting("tie_word_embeddings") == true;
        Tensor { unwanted: tensor.unwanted.or(is_tied_head.then_some(Reason::TiedHead)), ..tensor }
    }

    fn quantize(&self, tensor: &Tensor, scheme: Scheme, is_by_rule: bool) -> Decision {
        match self.model().eligibility(tensor) {
            Eligibility::Never(reason) => self.request.keep(tensor, reason),
            Eligibility::ByRule(reason) if !is_by_rule => self.request.keep(tensor, reason),
            Eligibility::Always | Eligibility::ByRule(_) => {
                let options = &self.request.options;
                let replacement = self.integers_instead(tensor, scheme);
                let scheme = replacement.unwrap_or(scheme);
                let mut recipe = layout::recipe(scheme, tensor, options, self.default_group);
                if let Some(Recipe { layout, .. }) = &mut recipe
                    && scheme == Scheme::Int8
                    && self.model().is_expert(tensor)
                {
                    layout.block[1] = self.expert_group.unwrap_or(layout.block[1]);
                    // No loader takes them, and with groups, 8 bits lose little without them.
                    layout.zero_point = false;
                }
                let action =
                    recipe.map_or(Action::Keep, |recipe| Action::Quantize(Arc::new(recipe)));
                (action, replacement.map(|_| Reason::NeedsIntegers))
            }
        }
    }

    /// vLLM would leave out the biases of interleaved experts with any scheme of floats.
    fn integers_instead(&self, tensor: &Tensor, scheme: Scheme) -> Option<Scheme> {
        let is_narrow = presets::value_bits(scheme, &self.request.options) < 8;
        (is_interleaved(&tensor.name) && !scheme.is_integer()).then_some(if is_narrow {
            Scheme::Int4
        } else {
            Scheme::Int8
        })
    }
}

impl Target for CompressedTensors {
    /// Towers and draft layers reuse the language model's names, and loaders often fail on them.
    fn needs_explicit_rule(&self, tensor: &Tensor) -> bool {
        matches!(self.model().purpose(&tensor.name), Some(Purpose::Tower | Purpose::Draft))
    }

    fn prepare(&mut self, tensors: &[Tensor], rules: &[Option<Treatment>]) {
        let largest = carrying::common_group(&self.request, tensors).unwrap_or(DEFAULT_GROUPS[0]);
        self.default_group = largest;
        let options = &self.request.options;
        let narrowest = options.ladder().first().copied().unwrap_or(options.scheme);
        let is_grouped = |(tensor, rule): &(&Tensor, &Option<Treatment>)| {
            let treatment = rule.unwrap_or(Treatment::Scheme(narrowest));
            let Treatment::Scheme(scheme) = treatment else { return false };
            let Action::Quantize(recipe) = self.decide(tensor, scheme, rule.is_some()).0 else {
                return false;
            };
            recipe.scheme.is_narrow_integer()
        };
        let is_open =
            |tensor: &Tensor| tensor.unwanted.is_none() && why_not_floats(tensor).is_none();
        let open = tensors.iter().zip(rules).filter(|(tensor, _)| is_open(tensor));
        let grouped = Vec::from_iter(open.filter(is_grouped).map(|(tensor, _)| tensor));
        let [.., smallest] = DEFAULT_GROUPS;
        self.default_group =
            checks::fitting_group(&grouped, self.model(), largest).unwrap_or(smallest);
        let model = self.model();
        let experts = Vec::from_iter(tensors.iter().filter(|tensor| model.is_expert(tensor)));
        let has_rows = options.group_size.is_none() && !options.quantizes_activations(Scheme::Int8);
        self.expert_group =
            checks::fitting_group(&experts, model, DEFAULT_GROUPS[0]).filter(|_| has_rows);
    }

    fn decide(&self, tensor: &Tensor, scheme: Scheme, is_by_rule: bool) -> Decision {
        self.request.decide(tensor, scheme, is_by_rule, || {
            let carried = self.carried(tensor, scheme, is_by_rule);
            carried.unwrap_or_else(|| self.quantize(tensor, scheme, is_by_rule))
        })
    }

    fn keep(&self, tensor: &Tensor) -> Decision {
        self.request.keep(tensor, Reason::Rule)
    }

    fn choices(&self, tensor: &Tensor, _: &Action) -> Vec<Action> {
        let mut choices = self.request.ladder(self, tensor);
        let model = self.model();
        let splits = |recipe: &Recipe| checks::can_split(tensor, recipe, model.options);
        choices.retain(|action| matches!(action, Action::Quantize(recipe) if splits(recipe)));
        // transformers loads no mix among experts, so a mix must not need it for one of its schemes.
        let has_kernel = |action: &Action| {
            let Action::Quantize(recipe) = action else { return false };
            let activations =
                model.options.quantizes_activations(recipe.scheme).then_some(Activations::Dynamic);
            let scheme = serving::layer_scheme(tensor, recipe, activations, model);
            tested::cards_lacking_layer(vllm::layer_kind(tensor, model), scheme).is_some()
        };
        if model.is_expert(tensor) && choices.iter().any(has_kernel) {
            choices.retain(has_kernel);
        }
        choices
    }

    fn tensor_bytes(&self, tensor: &Tensor, action: &Action) -> u64 {
        folder::tensor_bytes(tensor, action, layout::arrays)
    }

    /// The matrices that a server fuses share one global scale.
    fn link(&mut self, tensors: &mut [PlannedTensor], _: &mut Findings) {
        let mut fused_sets = HashMap::<_, Vec<usize>>::new();
        for (index, planned) in
            tensors.iter().enumerate().filter(|(_, planned)| planned.recipe().is_some())
        {
            if let Some(key) = sibling_key(&planned.tensor.name) {
                fused_sets.entry(key).or_default().push(index);
            }
        }
        for set in fused_sets.into_values().collect::<Vec<_>>() {
            set.iter().for_each(|&index| tensors[index].siblings = set.clone());
        }
    }

    fn budget_unit<'t>(&self, planned: &'t PlannedTensor) -> Option<(&'t str, usize)> {
        // transformers decodes the experts of all layers with one scheme.
        let joins_layers = self.request.options.runtime == Some(Runtime::Transformers)
            && self.model().is_expert(&planned.tensor);
        fusion_key(&planned.tensor.name)
            .map(|(layer, set)| (if joins_layers { "" } else { layer }, set))
            .filter(|_| planned.is_quantized() || !planned.choices.is_empty())
    }

    fn place(&self, spec: &ModelSpec, weight: WeightId) -> Place {
        let weight = &spec.weights[weight];
        if self.keeps_stacks { weight.place.clone() } else { experts::place(self.model(), weight) }
    }

    /// Only a model of a known family is ever run.
    fn served(&self, tensors: &[PlannedTensor]) -> Vec<Served> {
        let Ok(known) = &self.request.recognized else { return Vec::new() };
        let spec = &known.spec;
        let mut served = self.served_inputs(spec, tensors);
        if self.request.options.kv_cache.is_some() {
            served.extend(serving::served_cache(spec, tensors));
        }
        served
    }

    fn check(&self, tensors: &[PlannedTensor], findings: &mut Findings) {
        self.check_serving(tensors, findings);
        checks::check(tensors, self.model(), findings);
    }

    fn lay_out(&self, tensors: &[PlannedTensor]) -> Result<Vec<OutputFile>> {
        let checkpoint = &self.request.checkpoint;
        let describe = |_: &_| Ok([("format".into(), "pt".into())].into());
        let served = self.served(tensors);
        let mut files = folder::shards(tensors, &self.request, layout::arrays, &served, describe)?;
        let model = self.model();
        let mut config = checkpoint.config.as_ref().map(|_| config::config_file(model, tensors));
        if let Some(config) = &mut config
            && let Some(reason) = why_guarded(|findings| loaders::check(tensors, model, findings))
        {
            config[WEIGHTS_KEY] = guard::notice(&reason).into();
        }
        files.extend(side_files(
            &self.request,
            tensors,
            config.as_ref().map(json::to_pretty_bytes),
        ));
        Ok(files)
    }
}
