//! The forms that a weight can take, and which of them suits it.

use std::sync::Arc;

use safetensors::Dtype;

use super::convolutions::can_round_around;
use super::network::{Network, Use, Weight};
use crate::engine::base::Reason;
use crate::engine::containers::onnx::manifest;
use crate::engine::io::BandCache;
use crate::engine::options::{Activations, Effort, Options, Scheme};
use crate::engine::recipe::{Action, Decision, Recipe};
use crate::engine::scheme::{Method, ScaleRule, ValueType};

const DEFAULT_GROUP: u64 = 32;
const MIN_GROUP: u64 = 16;
/// The nodes that decode a smaller weight, and its scales, would take most of what it saves.
const MIN_WEIGHTS: u64 = 1024;
const MIN_COLUMNS: u64 = 16;
/// Rounding the activations costs a smaller product more time than integers save it. A `Gemm` has
/// to be larger, since it often gets a single row.
const MIN_INTEGER_SIDE: u64 = 128;
const MIN_INTEGER_MATMUL: u64 = 1 << 16;
const MIN_INTEGER_GEMM: u64 = 1 << 18;
/// Convolutions gain as a chain, so if one has this many weights, all of them compute in integers.
const MIN_INTEGER_KERNEL: u64 = 1 << 14;
/// This version of the operators brought `DynamicQuantizeLinear` and `Round`.
const INTEGER_OPSET: u64 = 11;

#[derive(Clone, Copy, PartialEq)]
pub enum Form {
    Floats,
    /// Codes of 8 bits, which the runtime decodes once, as it loads the model. Lookups decode only
    /// the rows that they take.
    Bytes,
    /// Codes from -64 to 64, which multiply rounded activations. With the whole range of a byte, two
    /// products would overflow the 16 bits in which x86 adds them unless it has VNNI.
    Integers,
    /// Codes of 4 bits, in groups.
    Nibbles,
}

impl Form {
    pub fn of(action: &Action) -> Self {
        let Action::Quantize(recipe) = action else { return Self::Floats };
        match recipe.layout.value {
            ValueType::Q4F => Self::Nibbles,
            ValueType::Q7S => Self::Integers,
            _ => Self::Bytes,
        }
    }

    /// Whether a node that uses a weight in this way takes its codes.
    pub fn serves(self, kind: Use) -> bool {
        match kind {
            Use::Lookup => self != Self::Floats,
            Use::Product => matches!(self, Self::Integers | Self::Nibbles),
            Use::Convolution => self == Self::Integers,
            Use::Decoded => false,
        }
    }
}

/// Chooses among the forms, for one request.
pub struct Forms {
    pub network: Network,
    options: Options,
    rounds_products: bool,
    rounds_convolutions: bool,
    bands: Arc<BandCache>,
}

impl Forms {
    pub fn new(network: Network, options: &Options, has_samples: bool) -> Self {
        let rounds_products = options.activations != Some(Activations::None)
            && network.model.opset() >= INTEGER_OPSET;
        let is_large_kernel = |weight: &Weight| {
            let is_dense = weight.sites.iter().all(|site| site.node.int("group").unwrap_or(1) == 1);
            weight.has(Use::Convolution)
                && is_dense
                && weight.tensor.elements() >= MIN_INTEGER_KERNEL
        };
        let rounds_convolutions = rounds_products
            && has_samples
            && options.activations != Some(Activations::Dynamic)
            && network.weights.iter().any(is_large_kernel);
        let (options, bands) = (options.clone(), Arc::default());
        Self { network, options, rounds_products, rounds_convolutions, bands }
    }

    /// Decides on a float tensor that is to take `int8` or `int4`.
    pub fn decide(&self, weight: &Weight, scheme: Scheme, is_by_rule: bool) -> Decision {
        if let Some(reason) = self.why_kept(weight) {
            return (Action::Keep, Some(reason));
        }
        let reason = match self.nibbles(weight) {
            _ if scheme == Scheme::Int8 => None,
            _ if weight.has(Use::Lookup) && !is_by_rule => Some(Reason::Embedding),
            Ok(action) => return (action, is_by_rule.then_some(Reason::Rule)),
            Err(reason) => Some(reason),
        };
        (self.eight_bits(weight), reason.or(is_by_rule.then_some(Reason::Rule)))
    }

    /// Lists what a budget may choose among, leaving floats aside. Where only size counts, weights of 8
    /// bits leave the activations alone, which halves their error.
    pub fn choices(&self, weight: &Weight) -> Vec<Action> {
        if self.why_kept(weight).is_some() {
            return Vec::new();
        }
        let wide = if self.options.smallest { self.bytes(weight) } else { self.eight_bits(weight) };
        self.nibbles(weight).into_iter().chain([wide]).collect()
    }

    /// Returns the next form with less error.
    pub fn wider(&self, index: usize, action: &Action) -> Option<Action> {
        let weight = &self.network.weights[index];
        match Form::of(action) {
            Form::Nibbles => Some(self.eight_bits(weight)),
            Form::Integers => Some(self.bytes(weight)),
            Form::Bytes => Some(Action::Keep),
            Form::Floats => None,
        }
    }

    fn why_kept(&self, weight: &Weight) -> Option<Reason> {
        match weight.tensor.shape.len() {
            ..2 => Some(Reason::OneDimensional),
            _ if weight.sites.is_empty() => Some(Reason::NotLinear),
            _ if weight.tensor.dtype == Dtype::F64 => Some(Reason::UnsupportedType),
            _ if self.gains_from_integers(weight) => None,
            _ => (weight.tensor.elements() < MIN_WEIGHTS || weight.matrix()[1] < MIN_COLUMNS)
                .then_some(Reason::Small),
        }
    }

    fn gains_from_integers(&self, weight: &Weight) -> bool {
        let [rows, cols] = weight.matrix();
        let least = |op: &str| if op == "Gemm" { MIN_INTEGER_GEMM } else { MIN_INTEGER_MATMUL };
        let mut products = weight.sites.iter().filter(|site| site.kind == Use::Product);
        let is_large = rows.min(cols) >= MIN_INTEGER_SIDE
            && products.any(|site| rows * cols >= least(&site.node.op));
        let can_be_rounded = weight.has_only(Use::Convolution)
            && weight.sites.iter().all(|site| can_round_around(&self.network, site));
        let gains = (self.rounds_products && is_large && !weight.has(Use::Convolution))
            || (self.rounds_convolutions && can_be_rounded);
        gains && weight.tensor.dtype == Dtype::F32
    }

    fn eight_bits(&self, weight: &Weight) -> Action {
        match self.gains_from_integers(weight) {
            true => self.action(weight, ValueType::Q7S, None),
            false => self.bytes(weight),
        }
    }

    fn bytes(&self, weight: &Weight) -> Action {
        self.action(weight, ValueType::Q8S, None)
    }

    /// No standard operator decodes these codes, so every node has to take them as they are.
    fn nibbles(&self, weight: &Weight) -> Result<Action, Reason> {
        let has_kernel = weight.has_only(Use::Product) || weight.has_only(Use::Lookup);
        if !has_kernel || weight.tensor.dtype == Dtype::BF16 {
            return Err(Reason::Needs8Bits);
        }
        let groups = self.options.group_size.map_or([DEFAULT_GROUP, MIN_GROUP], |asked| [asked; 2]);
        let group = groups.into_iter().find(|&group| weight.matrix()[1].is_multiple_of(group));
        Ok(self.action(weight, ValueType::Q4F, Some(group.ok_or(Reason::ShapeMismatch)?)))
    }

    fn action(&self, weight: &Weight, value: ValueType, group_size: Option<u64>) -> Action {
        let mut layout = manifest::layout(weight.matrix(), group_size, weight.tensor.dtype);
        layout.value = value;
        let is_signed = group_size.is_some() && self.options.signed_scales != Some(false);
        // A search clips an embedding's outliers, which are what the model reads most closely.
        let is_embedding = weight.has(Use::Lookup) && group_size.is_none();
        let method = Method {
            rule: if is_signed { ScaleRule::SignedPeak } else { ScaleRule::MinMax },
            round_up: false,
            search: self.options.effort != Effort::Fast && !is_embedding,
        };
        Action::Quantize(Arc::new(Recipe {
            scheme: group_size.map_or(Scheme::Int8, |_| Scheme::Int4),
            layout,
            method,
            per_tensor: false,
            carried: false,
            transposed: weight.is_transposed().then(|| self.bands.clone()),
        }))
    }
}
