//! Adds the product of each pair of factors to the matrix that it was trained on.

use super::detection::MergeDetector;
use super::parts::Factors;
use super::settings::AdapterSettings;
use super::weights::{BaseWeights, Rows, Slot};
use super::{mismatch, unsupported};
use crate::engine::base::error::{Error, Fault, Result};
use crate::engine::base::names::excerpt;
use crate::engine::io::Floats;
use crate::engine::tensor::{LowRank, Magnitudes, Tensor, Transform};

/// Tinker trains apart what transformers keeps in one matrix: a module, that matrix, and how many
/// modules of the same height come before it there. `None` puts it last.
const FUSED: [(&str, &str, Option<u64>); 7] = [
    (".in_proj_q", ".in_proj_qkv", Some(0)),
    (".in_proj_k", ".in_proj_qkv", Some(1)),
    (".in_proj_v", ".in_proj_qkv", None),
    (".mixer.gate_proj", ".mixer.in_proj", Some(0)),
    (".mixer.x_proj", ".mixer.in_proj", Some(1)),
    (".mlp.gate_proj", ".shared_mlp.input_linear", Some(0)),
    (".mlp.up_proj", ".shared_mlp.input_linear", Some(1)),
];

pub struct Updater<'a> {
    pub weights: &'a mut BaseWeights,
    pub settings: &'a AdapterSettings,
    pub detector: &'a mut MergeDetector,
}

fn as_matrix(tensor: &Tensor) -> Option<[u64; 2]> {
    let is_matrix = tensor.is_float() && tensor.shape.len() > 1 && tensor.elements() > 0;
    is_matrix.then(|| [tensor.shape[0], tensor.elements() / tensor.shape[0]])
}

pub fn transposed(factor: &Tensor) -> Result<Tensor> {
    let shape = vec![factor.shape[0], factor.elements() / factor.shape[0]];
    factor.transformed(&[Transform::Reshape(shape), Transform::Transpose])
}

impl Factors {
    pub fn pair(&self, module: &str) -> Result<[&Tensor; 2]> {
        let lone = || mismatch(format!("`{}` has only one of its two factors", excerpt(module)));
        self.a.as_ref().zip(self.b.as_ref()).map(Into::into).ok_or_else(lone)
    }
}

fn shape_mismatch([a, b]: [&Tensor; 2], base: &Tensor) -> Error {
    let of_base = format!("the adapter's factors for `{}`", base.name);
    if a.elements().min(b.elements()) == 0 {
        return Fault::AdapterMismatch.because(format!(
            "{of_base} are empty, as when ZeRO-3 or FSDP saves without gathering them; save it again from the whole model"
        ));
    }
    if !a.is_float() || !b.is_float() {
        let message =
            format!("{of_base} are {} and {}; save them in F32, F16 or BF16", b.dtype, a.dtype);
        return Fault::AdapterMismatch.because(message);
    }
    mismatch(format!(
        "its factors of {:?} and {:?} do not fit `{}`, which is {} {:?}",
        b.shape, a.shape, base.name, base.dtype, base.shape
    ))
}

impl Updater<'_> {
    /// Returns the position of the module's matrix.
    pub fn update_module(&mut self, module: &str, wrappers: &[Factors]) -> Result<usize> {
        let [factors] = wrappers else {
            let module = excerpt(module);
            return Err(unsupported(format!("it targets several parameters of `{module}`")));
        };
        let parameters = self.settings.targeted_parameters(module);
        let mut parameters = parameters.map(|parameter| format!("{module}.{parameter}"));
        let parameter = parameters.find(|name| self.weights.find(name).is_some());
        let name = parameter.clone().unwrap_or_else(|| format!("{module}.weight"));
        let (position, rows) = match self.weights.find(&name) {
            Some(position) => (position, None),
            None => self
                .find_fused(module, factors)
                .ok_or_else(|| mismatch(format!("the base has no `{}`", excerpt(&name))))?,
        };
        self.update(parameter.as_deref().unwrap_or(module), factors, position.into(), rows)?;
        Ok(position)
    }

    fn find_fused(&self, module: &str, factors: &Factors) -> Option<(usize, Option<Rows>)> {
        let [count, _] = as_matrix(factors.b.as_ref()?)?;
        FUSED.into_iter().find_map(|(part, whole, before)| {
            let position =
                self.weights.find(&format!("{}{whole}.weight", module.strip_suffix(part)?))?;
            let last = as_matrix(self.weights.get(position))?[0].checked_sub(count)?;
            let first = before.map_or(last, |before| before * count);
            (first <= last).then_some((position, Some(Rows { first, step: 1, count })))
        })
    }

    /// Whether the matrix has a row for each input, as an embedding and GPT-2's Conv1D have.
    fn is_transposed(&self, factors: &Factors, slot: Slot, inputs_by_outputs: [u64; 2]) -> bool {
        let tables = self.weights.tables();
        let is_table = tables.is_some_and(|tables| tables.all.contains(&slot.position));
        let is_head = tables.is_some_and(|tables| tables.head == Some(slot.position));
        // PEFT goes by the module's class, and saves `fan_in_fan_out` as it was for the last one.
        let may_be_conv1d =
            self.weights.has_conv1d.unwrap_or(self.settings.fan_in_fan_out == Some(true));
        let base = self.weights.get(slot);
        factors.is_embedding
            || (self.settings.is_mlx() && is_table && !is_head)
            || (may_be_conv1d
                && !is_head
                && !base.name.ends_with("lm_head.weight")
                && as_matrix(base) == Some(inputs_by_outputs))
    }

    /// Updates these `rows` of the slot, or all of it. `target` is its name in the settings.
    pub fn update(
        &mut self,
        target: &str,
        factors: &Factors,
        slot: Slot,
        rows: Option<Rows>,
    ) -> Result<()> {
        let (base, [a, b]) = (self.weights.get(slot), factors.pair(target)?);
        let [Some([rank, inputs]), Some([outputs, rank_of_b]), Some([height, width])] =
            [a, b, base].map(as_matrix)
        else {
            return Err(shape_mismatch([a, b], base));
        };
        let is_transposed = self.is_transposed(factors, slot, [inputs, outputs]);
        let expected = if is_transposed { [inputs, outputs] } else { [outputs, inputs] };
        let is_table = self.weights.tables().is_some_and(|it| it.all.contains(&slot.position));
        if is_table && expected[0] != height && expected[1] == width {
            return Err(mismatch(format!(
                "it was trained with {} tokens, and `{}` has {height}; save it with `save_embedding_layers=True`",
                expected[0], base.name
            )));
        }
        if rank != rank_of_b || expected != [rows.map_or(height, |rows| rows.count), width] {
            return Err(shape_mismatch([a, b], base));
        }
        let (mut left, right) = match is_transposed {
            true => (transposed(a)?, transposed(b)?),
            false => (b.clone(), a.clone()),
        };
        if let Some(rows) = rows {
            left = rows.spread(
                &left.transformed(&[Transform::Reshape(vec![rows.count, rank])])?,
                height,
            )?;
        }
        // mlx-lm gives each token of an embedding a magnitude, and PEFT each channel.
        let of_columns = is_transposed && !self.settings.is_mlx();
        let count = if of_columns { width } else { height };
        let magnitudes = match factors.magnitudes.clone() {
            None if !self.settings.is_dora() => None,
            Some(it) if self.settings.is_dora() && it.is_float() && it.elements() == count => {
                Some(if of_columns { Magnitudes::OfColumns(it) } else { Magnitudes::OfRows(it) })
            }
            _ => {
                let target = excerpt(target);
                return Err(mismatch(format!(
                    "the magnitudes of `{target}` do not suit `use_dora` and its shape"
                )));
            }
        };
        let scale = self.settings.scale(target, rank);
        let update = LowRank { left, right, scale, magnitudes };
        if !is_table {
            self.detector.add(base, &update);
        }
        self.weights.add(slot, update)?;
        factors.bias.iter().try_for_each(|term| self.add_to_bias(target, term, scale))
    }

    fn add_to_bias(&mut self, module: &str, term: &Tensor, scale: f32) -> Result<()> {
        let fits = |&at: &usize| {
            let bias = self.weights.get(at);
            term.is_float()
                && bias.shape == term.shape
                && bias.shape.len() == 1
                && bias.elements() > 0
        };
        let position = self.weights.find(&format!("{module}.bias")).filter(fits).ok_or_else(|| {
            mismatch(format!(
                "it has a `lora_bias` for `{}`, which has no bias of that shape to take it; train it without `lora_bias`",
                excerpt(module)
            ))
        })?;
        let left = term.transformed(&[Transform::Reshape(vec![term.elements(), 1])])?;
        let right = Tensor::of_floats(vec![1, 1], Floats(vec![1.0]));
        self.weights.add(position, LowRank { left, right, scale, magnitudes: None })
    }
}
