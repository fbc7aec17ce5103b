//! Plans the running of the model: on which text, in how much memory, and with which tensors.

use std::collections::{BTreeSet, HashMap};

use safetensors::Dtype;

use super::{CalibrationPlan, EmbeddingPlan, EvaluationPlan, Hardware, Plan, Texts};
use crate::engine::base::error::{Error, Fault, Result, invalid};
use crate::engine::base::{Reason, names};
use crate::engine::checkpoint::Checkpoint;
use crate::engine::model::{Model, approximated};
use crate::engine::options::Options;
use crate::engine::recipe::{Action, Findings, PlannedTensor};
use crate::engine::spec::{ModelSpec, Place};
use crate::engine::targets::{Draft, Request, Target};

/// A text is short if it has under half of this many tokens, and under half of those wanted.
const SHORT_TEXT: usize = 16_384;

pub struct PlannedModel {
    pub original: Model,
    /// Each of the model's weights has an entry, at its `WeightId`. A blocked plan has none.
    pub stored: Vec<StoredWeight>,
    /// This is present if the draft layer is calibrated.
    pub draft: Option<PlannedDraft>,
    pub calibration: Option<CalibrationPlan>,
    pub evaluation: Option<EvaluationPlan>,
    /// This is present if the job evaluates an embedder or a reranker.
    pub embeddings: Option<EmbeddingPlan>,
    pub memory_bytes: u64,
}

pub struct PlannedDraft {
    pub model: Model,
    /// A weight that the draft shares with the main model has `None`.
    pub stored: Vec<Option<StoredWeight>>,
}

impl PlannedDraft {
    /// Returns `None` if the rules drop some of the draft.
    fn new(Draft { model, places }: &Draft, tensors: &[PlannedTensor]) -> Option<Self> {
        let find = |place: &Place| {
            let index =
                tensors.iter().rposition(|it| it.is_written() && it.tensor.name == place.tensor)?;
            Some(StoredWeight { index, place: place.clone() })
        };
        let stored =
            places.iter().map(|place| place.as_ref().map_or(Some(None), |it| find(it).map(Some)));
        Some(Self { model: model.clone(), stored: stored.collect::<Option<_>>()? })
    }
}

/// Where the result has a weight.
pub struct StoredWeight {
    /// This is the position of the weight's tensor in the plan.
    pub index: usize,
    pub place: Place,
}

impl PlannedModel {
    /// A plan that is blocked may have no target.
    pub(super) fn new(
        request: &Request,
        target: Option<&dyn Target>,
        hardware: Hardware,
        plan: &mut Plan,
    ) -> Result<Self> {
        let Request { checkpoint, options, recognized, .. } = request;
        let original =
            Model::new(recognized.as_ref().map_err(Error::repeat)?.clone(), &checkpoint.tensors)?;
        let embeddings =
            EmbeddingPlan::for_job(&original, checkpoint, options, &mut plan.findings.warnings)?;
        let texts = Texts::new(&original, options, &checkpoint.side_files);
        let calibration = (options.needs_calibration_text())
            .then(|| texts.calibrating(hardware, &mut plan.findings))
            .transpose()?;
        let evaluation = match calibration.as_ref().filter(|it| it.rounds_weights) {
            _ if original.spec().is_bidirectional => None,
            _ if options.evaluate => Some(texts.evaluating()?),
            Some(calibration) => Some(texts.checking(calibration)?),
            None => None,
        };
        plan.findings.warnings.extend(evaluation.iter().flat_map(|it| it.warnings.clone()));
        let mut planned = Self {
            calibration,
            evaluation,
            embeddings,
            original,
            stored: Vec::new(),
            draft: None,
            memory_bytes: 0,
        };
        planned.memory_bytes = planned.memory_needed(options);
        planned.check_texts(&mut plan.findings)?;
        planned.warn_of_approximations(&mut plan.findings);
        if let Some(target) = target.filter(|_| !plan.findings.is_blocked()) {
            planned.stored = planned.find_stored(target, &plan.tensors)?;
            let draft = target.draft().filter(|_| planned.rounding().is_some());
            planned.draft = draft.and_then(|draft| PlannedDraft::new(draft, &plan.tensors));
            planned.warn_of_uncalibrated(plan);
        }
        Ok(planned)
    }

    /// Returns the calibration, if it rounds the weights.
    pub fn rounding(&self) -> Option<&CalibrationPlan> {
        self.calibration.as_ref().filter(|planned| planned.rounds_weights)
    }

    fn memory_needed(&self, options: &Options) -> u64 {
        let (model, calibration) = (&self.original, self.calibration.as_ref());
        let evaluation = self.evaluation.as_ref();
        let sampling =
            |tokens, length| model.sampling_bytes(model.sampled_at_once(tokens, length, 0), length);
        // Distilling, and sampling more sequences at once, are planned only with memory to spare.
        let needs = [
            calibration.filter(|it| it.text.is_none()).map(|it| sampling(it.tokens, it.length)),
            calibration.map(|plan| model.measuring_bytes(plan.tokens)),
            self.rounding().map(|plan| model.calibration_bytes(plan.tokens)),
            calibration
                .filter(|plan| plan.uses_gradients)
                .map(|plan| model.backward_bytes(plan.tokens)),
            self.rounding().and(options.budget()).map(|_| model.sensitivity_bytes()),
            evaluation.map(|plan| model.evaluation_bytes(plan.tokens, plan.length)),
            evaluation.filter(|it| it.text.is_none()).map(|it| sampling(it.tokens, it.length)),
            self.embeddings
                .as_ref()
                .map(|it| model.embedding_bytes(it.inputs.tokens(), it.inputs.longest())),
        ];
        needs.into_iter().flatten().max().unwrap_or(0)
    }

    fn check_texts(&self, findings: &mut Findings) -> Result<()> {
        if let Some(CalibrationPlan { tokens, wanted_tokens, .. }) = self.calibration
            && tokens < wanted_tokens.min(SHORT_TEXT) / 2
        {
            let message = format!(
                "the calibration text has only {tokens} tokens; more text, or calibration=sampled, is likely to do better"
            );
            findings.warn("short_calibration_text", message);
        }
        let Some(evaluated) = self.evaluation.as_ref().and_then(|it| it.text.as_ref()) else {
            return Ok(());
        };
        match self.calibration.as_ref().and_then(|calibration| calibration.text.as_ref()) {
            Some(seen) if evaluated.overlaps(seen) => Err(invalid(
                "evaluation_text",
                "calibration sees the same passages, which would flatter the result; use another text",
            )),
            _ => Ok(()),
        }
    }

    fn warn_of_approximations(&self, findings: &mut Findings) {
        let blocks = approximated(&self.original).join(" and ");
        if self.calibration.as_ref().is_some_and(|plan| plan.uses_gradients) && !blocks.is_empty() {
            let message = format!(
                "the backward pass only approximates {blocks}, so effort=best gains less on this model than on others"
            );
            findings.warn("approximate_gradients", message);
        }
    }

    fn warn_of_uncalibrated(&self, plan: &mut Plan) {
        let weights = self.original.spec().weights.iter().zip(&self.stored).enumerate();
        let mut names = BTreeSet::new();
        for (id, (weight, stored)) in weights.filter(|_| self.rounding().is_some()) {
            let planned = &plan.tensors[stored.index];
            let is_searched = match &planned.action {
                Action::Blocks(recipe) => recipe.kind.codebook().is_some(),
                _ => planned.recipe().is_some_and(|recipe| recipe.method.search),
            };
            if weight.input.is_some()
                && is_searched
                && stored.calibrated_matrix(id, &plan.tensors).is_none()
            {
                names.insert(planned.tensor.name.clone());
            }
        }
        let message = "these tensors are only searched, since the scheme's blocks straddle the experts of a stack, \
                       which format=compressed-tensors stores apart, or a codebook's vectors do not follow the inputs";
        plan.findings.warn_of("not_calibrated", message, names.into_iter().collect());
    }

    /// A format may store either of a tied pair, and leave out the other.
    fn find_stored(
        &self,
        target: &dyn Target,
        tensors: &[PlannedTensor],
    ) -> Result<Vec<StoredWeight>> {
        let is_kept = |planned: &PlannedTensor| {
            planned.is_written() || planned.reason == Some(Reason::InMetadata)
        };
        let written = tensors.iter().enumerate().filter(|(_, planned)| is_kept(planned));
        let by_name: HashMap<_, _> = written.map(|(index, p)| (&p.tensor.name, index)).collect();
        let find = |place: &Place| {
            Some(StoredWeight { index: *by_name.get(&place.tensor)?, place: place.clone() })
        };
        let spec = self.original.spec();
        let places = Vec::from_iter((0..spec.weights.len()).map(|id| target.place(spec, id)));
        let pair = [ModelSpec::EMBEDDING, spec.head_weight()];
        let (mut stored, mut missing) = (Vec::new(), Vec::new());
        for (id, place) in places.iter().enumerate() {
            let mut partners = pair.iter().filter(|_| self.original.is_tied && pair.contains(&id));
            match find(place).or_else(|| partners.find_map(|&id| find(&places[id]))) {
                Some(found) => stored.push(found),
                None => missing.push(&spec.weights[id].name),
            }
        }
        if missing.is_empty() {
            return Ok(stored);
        }
        let missing = names::list(&missing);
        Err(Fault::MissingTensors
            .because(format!("the model cannot run without {missing}, which the rules drop")))
    }

    /// Returns the model that the written files hold. Integer weights come from the original, since
    /// they never change, and a format may store them as metadata.
    pub fn result(&self, written: &Checkpoint) -> Result<Model> {
        let integers = self.original.weights.iter().filter(|weight| weight.dtype == Dtype::I64);
        let tensors = Vec::from_iter(integers.chain(&written.tensors).cloned());
        self.original.with_weights(self.stored.iter().map(|stored| &stored.place), &tensors)
    }
}
