//! Finds each expert's matrices in the base, however its files lay them out.

use super::weights::{BaseWeights, Rows, Slot};
use crate::engine::base::error::Result;
use crate::engine::tensor::Tensor;

/// A layer may have this many experts, each of which becomes a view of its own.
const MAX_EXPERTS: u64 = 4096;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Projection {
    Gate,
    Up,
    /// The gate's rows and the up projection's, in one matrix.
    GateUp,
    Down,
}

use Projection::{Down, Gate, GateUp, Up};

impl Projection {
    const ALL: [Self; 4] = [Gate, Up, GateUp, Down];

    fn names(self) -> &'static [&'static str] {
        match self {
            Gate => &["gate_proj", "w1"],
            Up => &["up_proj", "w3", "fc1"],
            GateUp => &["gate_up_proj", "input_linear"],
            Down => &["down_proj", "w2", "output_linear", "fc2"],
        }
    }

    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|projection| projection.names().contains(&name))
    }
}

enum Stored {
    Split(Vec<usize>),
    Stacked(usize),
}

pub struct AdaptedExperts {
    stored: Vec<(Projection, Stored)>,
    pub count: u64,
    /// Whether the gate's rows and the up projection's take turns in their fused matrix.
    is_interleaved: bool,
}

/// A segment says where the base stores some of the rows of an expert's projection.
pub struct Segment {
    pub slot: Slot,
    /// These rows of the projection are meant. `None` means all of them.
    pub source_rows: Option<Rows>,
    /// They go to these rows of the slot. `None` means all of them.
    pub slot_rows: Option<Rows>,
}

/// Returns the parent of `module`, if that is any tool's name for a layer's experts.
fn parent(module: &str) -> Option<&str> {
    let endings = [".experts.switch_glu", ".experts", ".switch_mlp"];
    endings.into_iter().find_map(|ending| module.strip_suffix(ending))
}

fn find_stored(weights: &BaseWeights, parent: &str, projection: Projection) -> Option<Stored> {
    let find = |name: String| weights.names.find(&format!("{parent}.{name}"));
    projection.names().iter().find_map(|name| {
        let split = (0..).map_while(|expert| find(format!("experts.{expert}.{name}.weight")));
        let split = Vec::from_iter(split);
        let is_alike = |&at: &usize| weights.get(at).shape == weights.get(split[0]).shape;
        if split.first().is_some_and(|&at| weights.get(at).shape.len() == 2) {
            return split.iter().all(is_alike).then_some(Stored::Split(split));
        }
        let places = ["experts.", "experts.switch_glu.", "switch_mlp.", ""];
        let names = places.map(|at| [format!("{at}{name}"), format!("{at}{name}.weight")]);
        let mut stacks = names.into_iter().flatten().filter_map(find);
        stacks.find(|&at| weights.get(at).shape.len() == 3).map(Stored::Stacked)
    })
}

impl AdaptedExperts {
    /// Returns `None` unless the base has experts in this module.
    pub fn find(weights: &mut BaseWeights, module: &str) -> Result<Option<Self>> {
        let Some(parent) = parent(module) else { return Ok(None) };
        let found = Projection::ALL.map(|it| Some((it, find_stored(weights, parent, it)?)));
        let stored = Vec::from_iter(found.into_iter().flatten());
        let first = |stored: &Stored| match stored {
            Stored::Split(positions) => (positions.len() as u64, weights.get(positions[0])),
            Stored::Stacked(position) => (weights.get(*position).shape[0], weights.get(*position)),
        };
        let Some((Down, down)) = stored.last() else { return Ok(None) };
        let (count, down) = first(down);
        let is_sound = |(own, tensor): (u64, &Tensor)| {
            own == count && tensor.is_float() && tensor.elements() > 0 && count <= MAX_EXPERTS
        };
        if !stored.iter().all(|(_, stored)| is_sound(first(stored))) {
            return Ok(None);
        }
        // Only one way round does the pair have twice as many outputs as the other has inputs.
        let is_transposed = match (&stored[0], &down.shape[..]) {
            ((GateUp, Stored::Stacked(pair)), &[_, inner, hidden]) => {
                weights.get(*pair).shape[1..] == [hidden, 2 * inner]
            }
            _ => false,
        };
        for (_, stored) in &stored {
            if let Stored::Stacked(position) = stored {
                weights.take_apart(*position, is_transposed)?;
            }
        }
        Ok(Some(Self { stored, count, is_interleaved: weights.port.interleaves_gate_and_up }))
    }

    fn slot(&self, projection: Projection, expert: u64) -> Option<Slot> {
        self.stored.iter().find(|(own, _)| *own == projection).map(|(_, stored)| match stored {
            Stored::Split(positions) => positions[expert as usize].into(),
            &Stored::Stacked(position) => Slot { position, expert: Some(expert) },
        })
    }

    pub fn is_gated(&self) -> bool {
        self.slot(Gate, 0).or(self.slot(GateUp, 0)).is_some()
    }

    /// The gate's rows or the up projection's, within a pair of `count` rows each.
    fn half(&self, projection: Projection, count: u64) -> Rows {
        let second = u64::from(projection == Up);
        match self.is_interleaved {
            true => Rows { first: second, step: 2, count },
            false => Rows { first: second * count, step: 1, count },
        }
    }

    /// Returns nothing if the experts have no such projection. `expert` is less than their count.
    pub fn segments(
        &self,
        weights: &BaseWeights,
        projection: Projection,
        expert: u64,
    ) -> Vec<Segment> {
        let rows = |slot: Slot| weights.get(slot).shape[0];
        if let Some(slot) = self.slot(projection, expert) {
            return vec![Segment { slot, source_rows: None, slot_rows: None }];
        }
        match (projection, [Gate, Up, GateUp].map(|it| self.slot(it, expert))) {
            (GateUp, [Some(gate), Some(up), _]) if rows(gate) == rows(up) => {
                let segment = |(half, slot)| Segment {
                    slot,
                    source_rows: Some(self.half(half, rows(slot))),
                    slot_rows: None,
                };
                [(Gate, gate), (Up, up)].map(segment).into()
            }
            (Gate | Up, [.., Some(slot)]) if rows(slot) % 2 == 0 => {
                vec![Segment {
                    slot,
                    source_rows: None,
                    slot_rows: Some(self.half(projection, rows(slot) / 2)),
                }]
            }
            _ => Vec::new(),
        }
    }

    /// Returns the outputs and the inputs of one expert's projection.
    pub fn shape(&self, weights: &BaseWeights, projection: Projection) -> Option<[u64; 2]> {
        let segments = self.segments(weights, projection, 0);
        let rows =
            |it: &Segment| it.slot_rows.map_or(weights.get(it.slot).shape[0], |rows| rows.count);
        Some([segments.iter().map(rows).sum(), weights.get(segments.first()?.slot).shape[1]])
    }
}
