//! Gathers a model's weights into the tensors of a runtime that has names and shapes of its own.

use std::collections::BTreeMap;

use crate::engine::base::error::Result;
use crate::engine::base::{Reason, Warning};
use crate::engine::model::Model;
use crate::engine::spec::{ModelSpec, Place, Purpose, WeightId};
use crate::engine::tensor::{Tensor, Transform};

pub struct Conversion<'a> {
    pub model: &'a Model,
    /// Names the tensor that each weight goes into, if any. Experts that share a name are stacked,
    /// and other weights are concatenated along their first axis.
    pub names: Vec<Option<String>>,
    /// These steps bring each weight into the runtime's layout. Each step has an inverse.
    pub transforms: &'a [Vec<Transform>],
    /// Whether the runtime uses the embedding as its head.
    pub drops_head: bool,
}

/// A tensor, with the steps that extract each of its weights again.
type JoinedTensor = (Tensor, Vec<Vec<Transform>>);

impl Conversion<'_> {
    /// Returns the new tensors followed by those that are left out, and each weight's place.
    pub fn convert(&self, stored: &[Tensor]) -> Result<(Vec<Tensor>, Vec<Place>)> {
        let spec = self.model.spec();
        let head = &spec.weights[spec.head_weight()];
        let count = spec.weights.len() - usize::from(self.drops_head);
        let mut parts = BTreeMap::<_, Vec<_>>::new();
        for (id, name) in self.names.iter().enumerate().take(count) {
            if let Some(name) = name {
                parts.entry(name.clone()).or_default().push(id);
            }
        }
        let mut converted = Vec::new();
        let mut places = Vec::from_iter(spec.weights.iter().map(|weight| weight.place.clone()));
        for (name, ids) in parts {
            let (mut tensor, inverses) = self.join(&ids)?;
            if ids == [spec.head_weight()] && head.place.tensor != head.name {
                tensor.stored_bytes = 0;
            }
            for (id, steps) in ids.into_iter().zip(inverses) {
                places[id] = Place { tensor: name.clone(), steps };
            }
            converted.push(Tensor { name, tied_to: None, ..tensor });
        }
        if self.drops_head {
            places[spec.head_weight()] = places[ModelSpec::EMBEDDING].clone();
        }
        converted.extend(stored.iter().filter_map(|tensor| self.left_out(tensor)));
        Ok((converted, places))
    }

    fn left_out(&self, tensor: &Tensor) -> Option<Tensor> {
        let unwanted = match self.model.spec().purpose(&tensor.name) {
            _ if tensor.unwanted.is_some() => tensor.unwanted,
            Some(Purpose::Head) if self.drops_head => Some(Reason::TiedHead),
            Some(Purpose::Derived) => Some(Reason::Derived),
            Some(Purpose::Tower) => Some(Reason::VisionTower),
            Some(Purpose::Draft) => Some(Reason::DraftLayer),
            Some(Purpose::Unused) => Some(Reason::Unused),
            _ => return None,
        };
        Some(Tensor { unwanted, ..tensor.clone() })
    }

    fn join(&self, ids: &[WeightId]) -> Result<JoinedTensor> {
        let expert = |id: &WeightId| self.model.spec().weights[*id].expert;
        if expert(&ids[0]).is_none() {
            return self.join_rows(ids);
        }
        let mut stack = Vec::new();
        let mut inverses = Vec::new();
        for (slot, ids) in (0..).zip(ids.chunk_by(|a, b| expert(a) == expert(b))) {
            let (part, within) = self.join_rows(ids)?;
            stack.push(part);
            inverses.extend(
                within.into_iter().map(|steps| [vec![Transform::Index(slot)], steps].concat()),
            );
        }
        Ok((Tensor::stack(&stack)?, inverses))
    }

    fn join_rows(&self, ids: &[WeightId]) -> Result<JoinedTensor> {
        let mut parts = Vec::new();
        let mut inverses = Vec::new();
        let mut first = 0;
        for &id in ids {
            let mut part = self.model.weights[id].clone();
            let mut back = Vec::new();
            for step in &self.transforms[id] {
                back.extend(step.inverse(&part.shape));
                part = part.transformed(std::slice::from_ref(step))?;
            }
            if ids.len() > 1 {
                back.push(Transform::rows(first..first + part.shape[0]));
            }
            first += part.shape[0];
            back.reverse();
            inverses.push(back);
            parts.push(part);
        }
        Ok((Tensor::concatenate(&parts, 0)?, inverses))
    }
}

pub fn warn_of_drafts_left_out(tensors: &[Tensor]) -> Option<Warning> {
    let message = "the layers for multi-token prediction are left out, which changes no output but rules out drafting with them";
    let has_drafts = tensors.iter().any(|tensor| tensor.unwanted == Some(Reason::DraftLayer));
    has_drafts.then(|| Warning::new("draft_layers_left_out", message))
}
