//! Moves a part of each input channel's size into the weights that read it, as SmoothQuant does.
//!
//! The scales follow from a run of the model. A plan's tensors are lazy, so they can refer to scales
//! that the job measures before it reads any of them.

use std::collections::HashMap;
use std::io;
use std::sync::{Arc, Mutex, OnceLock};

use crate::engine::base::error::Result;
use crate::engine::base::{Progress, lock};
use crate::engine::io::{Floats, Source};
use crate::engine::kernels::cpu::{narrow, widen};
use crate::engine::math::{Binary, Math};
use crate::engine::model::{Batch, Model, Runner, Sequences, batch_tokens};
use crate::engine::scheme::FloatType;
use crate::engine::spec::{Activation, Purpose, WeightId};
use crate::engine::tensor::{FloatReader, Tensor};

/// A channel that is quiet in a short text may be loud in another, so it is amplified only so far.
const MIN_SCALE: f64 = 1.0 / 16.0;
/// The neurons that make an attention sink need large scales. This keeps their weights within F16's range.
const MAX_SCALE: f64 = 512.0;
/// The first few experts stand for all in the sizes of the weights.
const MEASURED_EXPERTS: usize = 8;
const SLAB_WEIGHTS: usize = 1 << 22;

/// A vector that is known once the job has measured it.
#[derive(Clone)]
pub struct Measured {
    width: usize,
    values: Arc<OnceLock<Floats>>,
}

impl Measured {
    fn new(width: usize) -> Self {
        Self { width, values: Arc::default() }
    }

    pub fn tensor(&self) -> Tensor {
        Tensor::of_floats(vec![self.width as u64], self.clone())
    }

    fn set(&self, values: impl IntoIterator<Item = f32>) {
        self.values.get_or_init(|| Floats(values.into_iter().collect()));
    }
}

impl Source for Measured {
    fn size(&self) -> u64 {
        (self.width * size_of::<f32>()) as u64
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        let early = || io::Error::other("a weight was read before its scales were measured");
        self.values.get().ok_or_else(early)?.read_at(offset, buffer)
    }
}

/// An input of matrices, each channel of which is divided by a scale.
pub struct Site {
    pub readers: Vec<WeightId>,
    pub scales: Measured,
    pub inverses: Measured,
    /// This is present if a norm makes the input.
    gains: Option<Gains>,
}

struct Gains {
    weight: WeightId,
    /// The model adds this to what is stored.
    offset: f32,
    float: FloatType,
    stored: Measured,
}

impl Site {
    pub fn new(width: usize) -> Self {
        let [scales, inverses] = [(); 2].map(|()| Measured::new(width));
        Self { readers: Vec::new(), scales, inverses, gains: None }
    }

    /// Returns what a norm has to store for its gains to do the dividing.
    pub fn divide_gains(&mut self, weight: WeightId, offset: f32, float: FloatType) -> Tensor {
        let stored = Measured::new(self.scales.width);
        self.gains.insert(Gains { weight, offset, float, stored }).stored.tensor()
    }

    /// Peaks decide the steps of the activations, so those count by their fourth powers. The weights
    /// count by their squares, as their errors do.
    fn settle(&self, smoothing: &Smoothing, fourth_powers: &[f64], squares: &[f64]) -> Result<()> {
        let Smoothing { ref model, exponent, .. } = *smoothing;
        let balance = |(input, weight): (&f64, &f64)| (input.sqrt() / weight).powf(exponent);
        let balanced = Vec::from_iter(fourth_powers.iter().zip(squares).map(balance));
        let mut sorted = balanced.clone();
        sorted.sort_by(f64::total_cmp);
        let relative = balanced.iter().map(|scale| scale / sorted[sorted.len() / 2]);
        let limit = |it: f64| if it.is_nan() { 1.0 } else { it.clamp(MIN_SCALE, MAX_SCALE) };
        let mut scales = Vec::from_iter(relative.map(|scale| limit(scale) as f32));
        if let Some(gains) = &self.gains {
            gains.divide(model, &mut scales)?;
        }
        self.inverses.set(scales.iter().map(|scale| scale.recip()));
        self.scales.set(scales);
        Ok(())
    }
}

impl Gains {
    /// A small gain that is stored minus one keeps few digits, so the scales become what the rounded
    /// gains really divide by.
    fn divide(&self, model: &Model, scales: &mut [f32]) -> Result<()> {
        let mut buffers = Default::default();
        let reader = FloatReader::new(&model.weights[self.weight])?;
        let gains = reader.read_f32(0..scales.len() as u64, &mut buffers)?;
        let store = |(gain, scale): (&f32, &mut f32)| {
            let bytes = &mut [0; size_of::<f32>()][..self.float.bytes()];
            narrow(self.float, &[gain / *scale - self.offset], bytes);
            let stored = widen(self.float, bytes, &mut Vec::new())[0];
            *scale = gain / (stored + self.offset);
            if scale.is_normal() {
                return stored;
            }
            *scale = 1.0;
            gain - self.offset
        };
        self.stored.set(gains.iter().zip(scales).map(store));
        Ok(())
    }
}

pub struct Smoothing {
    /// This is the model as it was sent.
    pub model: Model,
    pub sites: Vec<Site>,
    /// A channel's scale is this power of its energy in the inputs over its energy in the weights.
    pub exponent: f64,
}

impl Smoothing {
    /// Runs the text through the model, after which the smoothed tensors can be read.
    pub fn measure<M: Math>(&self, math: &M, text: &Sequences, progress: &Progress) -> Result<()> {
        let weights = &self.model.spec().weights;
        // An expert sees only some of the tokens, and its router all of them.
        let probe =
            |site: &Site| site.readers.iter().copied().find(|&id| weights[id].expert.is_none());
        let zeros = |id: WeightId| vec![0.0; weights[id].columns()];
        let sums = self.sites.iter().filter_map(probe).map(|id| (id, zeros(id)));
        let sums = Mutex::new(sums.collect::<HashMap<_, _>>());
        let note = |activation, values: &M::Matrix| {
            if let Activation::InputOf(weight) = activation
                && let Some(sums) = lock(&sums).get_mut(&weight)
            {
                add_columns(math, squared(math, &squared(math, values)?)?, sums)?;
            }
            Ok(None)
        };
        let mut runner = Runner::new(math, &self.model, text.length, progress)?;
        runner.hook = Some(&note);
        runner.run_body(&mut Batch::of_text(text, batch_tokens(text.tokens.len())))?;
        for site in &self.sites {
            progress.check()?;
            let inputs = probe(site).and_then(|id| lock(&sums).remove(&id));
            let inputs = inputs.unwrap_or_else(|| zeros(site.readers[0]));
            site.settle(self, &inputs, &self.squares_of_columns(math, site)?)?;
        }
        Ok(())
    }

    fn squares_of_columns<M: Math>(&self, math: &M, site: &Site) -> Result<Vec<f64>> {
        let cols = site.scales.width;
        let mut sums = vec![0.0; cols];
        for &id in &site.readers {
            let weight = &self.model.spec().weights[id];
            if weight.purpose() != Purpose::Linear || weight.expert >= Some(MEASURED_EXPERTS) {
                continue;
            }
            let (reader, rows) = (FloatReader::new(&self.model.weights[id])?, weight.shape[0]);
            let height = SLAB_WEIGHTS.div_ceil(cols).next_power_of_two();
            for first in (0..rows as usize).step_by(height) {
                let slab = math.load(&reader, first..(first + height).min(rows as usize), cols)?;
                add_columns(math, squared(math, &slab)?, &mut sums)?;
            }
        }
        Ok(sums)
    }
}

fn squared<M: Math>(math: &M, values: &M::Matrix) -> Result<M::Matrix> {
    math.combine(math.copy(values)?, Binary::Multiply, values)
}

/// Adds up each column. A product with ones might round its inputs to a type of too small a range, so
/// the device adds the halves of the matrix for as long as it can.
fn add_columns<M: Math>(math: &M, mut values: M::Matrix, sums: &mut [f64]) -> Result<()> {
    let mut rows = (math.elements(&values) / sums.len()) as u32;
    while rows > 0 && rows.is_multiple_of(2) {
        rows /= 2;
        let half = |first: u32| math.select_rows(&values, &Vec::from_iter(first..first + rows));
        values = math.combine(half(0)?, Binary::Add, &half(rows)?)?;
    }
    for row in math.download(&values)?.chunks(sums.len()) {
        sums.iter_mut().zip(row).for_each(|(sum, &value)| *sum += f64::from(value));
    }
    Ok(())
}
