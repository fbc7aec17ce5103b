//! A user's samples: an array for each of the graph's inputs, with a sample to a row.

use std::path::Path;
use std::sync::Arc;

use ::safetensors::Dtype;
use half::{bf16, f16};

use super::array::{Array, ArrayType, Element, Values};
use crate::engine::base::error::{Error, Fault, Result};
use crate::engine::base::{Progress, Warning, names};
use crate::engine::containers::numpy::{self, Entry};
use crate::engine::containers::onnx::{Dimension, Model, ValueInfo};
use crate::engine::containers::safetensors;
use crate::engine::io::{Source, SourceExt, Spool, window};
use crate::engine::model::Random;
use crate::engine::tensor::Tensor;

/// Three quarters calibrate, and each half of the rest has to fill a batch.
const MIN_BATCHES: u64 = 8;
const MAX_SAMPLES: u64 = 1 << 24;
const MAX_SAMPLE_ELEMENTS: u64 = 1 << 26;
const MAX_BYTES: u64 = 64 << 30;
const ZIP_MAGIC: &[u8] = b"PK";

/// The array for one of the graph's inputs.
struct Column {
    input: String,
    array: String,
    element: Element,
    sample_shape: Vec<u64>,
    /// True if the input has no axis for a batch, so that each sample is the whole input.
    is_whole: bool,
}

pub struct Samples {
    source: Arc<dyn Source>,
    columns: Vec<Column>,
    pub count: u64,
    /// This is present if the graph takes only batches of one size.
    pub fixed_batch: Option<u64>,
    /// The arrays take so much scratch space once they are unpacked.
    pub bytes: u64,
}

/// Some of the samples, in batches.
pub struct SampleSets {
    pub calibration: Vec<Values>,
    /// A search is steered by the first half, and checked on the second.
    pub evaluation: [Vec<Values>; 2],
}

fn invalid(problem: impl std::fmt::Display) -> Error {
    Fault::InvalidSamples.because(format!("`samples`: {problem}"))
}

fn in_array(name: &str) -> impl Fn(Error) -> Error {
    move |error| match error {
        Error::Input { message, .. } => invalid(format!("`{}`: {message}", names::excerpt(name))),
        other => other,
    }
}

/// `read_zip` reads an `.npz` file, with or without its values.
fn arrays(
    source: &Arc<dyn Source>,
    read_zip: impl FnOnce() -> Result<Vec<Entry>>,
) -> Result<Vec<Entry>> {
    let found = match &source.first_bytes()?[..] {
        [_, _, _, _, 0, 0, 0, 0, b'{', ..] => safetensors::read(source)
            .map(|read| read.tensors.into_iter().map(|it| (it.name.clone(), Ok(it))).collect()),
        start if start.starts_with(ZIP_MAGIC) => read_zip(),
        start if start.starts_with(numpy::MAGIC) => {
            Ok(vec![("array".into(), numpy::read_array(source))])
        }
        _ => return Err(invalid("expected a file from numpy.savez, numpy.save or safetensors")),
    };
    found.map_err(
        |error| if let Error::Input { message, .. } = error { invalid(message) } else { error },
    )
}

fn spelled(shape: &[Dimension]) -> String {
    let sizes = shape.iter().map(|size| size.map_or("any".into(), |size| size.to_string()));
    format!("[{}]", Vec::from_iter(sizes).join(", "))
}

impl Column {
    /// Returns the column, and the size of batch that the input demands.
    fn new(input: &ValueInfo, name: &str, array: &Tensor) -> Result<(Self, Option<u64>)> {
        let refuse = |problem: String| Err(in_array(name)(Fault::InvalidSamples.because(problem)));
        let shown = names::excerpt(&input.name);
        let Some(dtype) = input.dtype() else {
            return refuse(format!("the input `{shown}` takes no numbers"));
        };
        let element = Element::holding(dtype);
        if number_reader(array.dtype).is_none() || (array.is_float() && element != Element::F32) {
            return refuse(format!(
                "it holds {}, and the input `{shown}` takes {dtype}",
                array.dtype
            ));
        }
        let wanted = input.shape().unwrap_or_else(|| vec![None; array.shape.len()]);
        let is_whole = array.shape.len() == wanted.len() + 1;
        let of_sample = &wanted[usize::from(!is_whole).min(wanted.len())..];
        let sample_shape = array.shape.get(1..).unwrap_or_default().to_vec();
        let fits = !array.shape.is_empty()
            && sample_shape.len() == of_sample.len()
            && of_sample
                .iter()
                .zip(&sample_shape)
                .all(|(wanted, &size)| wanted.is_none_or(|it| it == size));
        if !fits {
            return refuse(format!(
                "it has the shape {:?}, and the input `{shown}` takes {}; each row has to be a sample",
                array.shape,
                spelled(&wanted)
            ));
        }
        if !(1..=MAX_SAMPLE_ELEMENTS).contains(&sample_shape.iter().product()) {
            return refuse(format!("a sample has to have from 1 to {MAX_SAMPLE_ELEMENTS} values"));
        }
        let column = Self {
            input: input.name.clone(),
            array: name.to_owned(),
            element,
            sample_shape,
            is_whole,
        };
        Ok((column, if is_whole { Some(1) } else { wanted[0] }))
    }

    fn elements(&self) -> u64 {
        self.sample_shape.iter().product()
    }

    /// Appends one sample, in the runtime's type.
    fn append(&self, array: &Tensor, row: u64, out: &mut Vec<u8>) -> Result<()> {
        let (view, read) = (array.values()?.0, number_reader(array.dtype).expect("it was checked"));
        let stored = view.read_vec(row * self.elements(), self.elements() as usize)?;
        for number in stored.chunks(view.element_bytes()).map(read) {
            let fits = match self.element {
                Element::F32 => (number as f32).is_finite(),
                Element::I32 => f64::from(number as i32) == number,
                Element::I8 => f64::from(number as i8) == number,
                Element::U8 => f64::from(number as u8) == number,
            };
            match self.element {
                _ if !fits => {
                    let problem =
                        format!("row {row} has the value {number}, which the graph cannot take");
                    return Err(in_array(&self.array)(Fault::InvalidSamples.because(problem)));
                }
                Element::F32 => out.extend((number as f32).to_le_bytes()),
                Element::I32 => out.extend((number as i32).to_le_bytes()),
                Element::I8 | Element::U8 => out.push(number as i32 as u8),
            }
        }
        Ok(())
    }
}

fn number_reader(dtype: Dtype) -> Option<fn(&[u8]) -> f64> {
    use bytemuck::pod_read_unaligned as read;
    Some(match dtype {
        Dtype::F16 => |bytes| read::<f16>(bytes).into(),
        Dtype::BF16 => |bytes| read::<bf16>(bytes).into(),
        Dtype::F32 => |bytes| read::<f32>(bytes).into(),
        Dtype::F64 => read::<f64>,
        Dtype::BOOL | Dtype::U8 => |bytes| read::<u8>(bytes).into(),
        Dtype::I8 => |bytes| read::<i8>(bytes).into(),
        Dtype::I16 => |bytes| read::<i16>(bytes).into(),
        Dtype::U16 => |bytes| read::<u16>(bytes).into(),
        Dtype::I32 => |bytes| read::<i32>(bytes).into(),
        Dtype::U32 => |bytes| read::<u32>(bytes).into(),
        Dtype::I64 => |bytes| read::<i64>(bytes) as f64,
        Dtype::U64 => |bytes| read::<u64>(bytes) as f64,
        _ => return None,
    })
}

impl Samples {
    /// Reads only headers. If the graph has one input and the file one array, their names may differ.
    pub fn open(
        source: &Arc<dyn Source>,
        model: &Model,
        warnings: &mut Vec<Warning>,
    ) -> Result<Self> {
        let mut unused = arrays(source, || numpy::list_zip(source))?;
        let inputs = Vec::from_iter(model.required_inputs());
        let all_names = names::list(&Vec::from_iter(unused.iter().map(|(name, _)| name)));
        let is_lone = inputs.len() == 1 && unused.len() == 1;
        let mut samples = Self {
            source: source.clone(),
            columns: Vec::new(),
            count: 0,
            fixed_batch: None,
            bytes: 0,
        };
        for input in &inputs {
            let position = unused.iter().position(|(name, _)| is_lone || *name == input.name);
            let (name, array) = unused.remove(position.ok_or_else(|| {
                let wanted = names::list(&Vec::from_iter(inputs.iter().map(|input| &input.name)));
                invalid(format!("the graph's inputs are {wanted}, and the file has {all_names}; name an array for each input"))
            })?);
            samples.add(input, &name, &array.map_err(in_array(&name))?)?;
        }
        let least = MIN_BATCHES.saturating_mul(samples.fixed_batch.unwrap_or(1));
        if !(least..=MAX_SAMPLES).contains(&samples.count) || samples.bytes > MAX_BYTES {
            return Err(invalid(format!(
                "there are {} samples in {} bytes; this graph needs from {least} to {MAX_SAMPLES}, in at most {MAX_BYTES} bytes",
                samples.count, samples.bytes
            )));
        }
        if !unused.is_empty() {
            let unused = names::list(&Vec::from_iter(unused.iter().map(|(name, _)| name)));
            warnings.push(Warning::new(
                "unused_samples",
                format!("the graph has no input for the arrays {unused}"),
            ));
        }
        Ok(samples)
    }

    fn add(&mut self, input: &ValueInfo, name: &str, array: &Tensor) -> Result<()> {
        let (column, batch) = Column::new(input, name, array)?;
        if let Some(first) = self.columns.first().filter(|_| array.shape[0] != self.count) {
            let both = names::list(&[&first.array, name]);
            return Err(invalid(format!(
                "{both} have {} and {} rows; each needs one for every sample",
                self.count, array.shape[0]
            )));
        }
        if batch.zip(self.fixed_batch).is_some_and(|(own, earlier)| own != earlier) {
            let problem = "the graph's inputs differ in their first axis; give each array one more axis in front, so that a row is a whole input";
            return Err(invalid(problem));
        }
        (self.count, self.fixed_batch) = (array.shape[0], self.fixed_batch.or(batch));
        self.bytes += array.stored_bytes;
        self.columns.push(column);
        Ok(())
    }

    /// Guesses how many rows a sample gives each product: an integer is a token, and a thousand floats are
    /// a patch of a picture or a moment of sound.
    pub fn tokens_per_sample(&self) -> u64 {
        let tokens = |it: &Column| {
            if it.element == Element::I32 { it.elements() } else { it.elements() / 1000 }
        };
        self.columns.iter().map(tokens).max().unwrap_or(0).max(1)
    }

    /// Draws so many `batches` for calibration and for each half of the evaluation, none of which share a
    /// sample. They wait in the `scratch` folder.
    pub fn draw(
        &self,
        batches: [u64; 3],
        batch_size: u64,
        scratch: &Path,
        progress: &Progress,
    ) -> Result<SampleSets> {
        let wanted = Vec::from_iter(self.columns.iter().map(|column| column.array.as_str()));
        let found =
            arrays(&self.source, || numpy::unpack_zip(&self.source, &wanted, scratch, progress))?;
        let rows = self.choose_rows(batches.map(|count| count * batch_size));
        let mut all = vec![Values::new(); rows.len() / batch_size as usize];
        for (name, array) in found {
            let Some(column) = self.columns.iter().find(|column| column.array == name) else {
                continue;
            };
            let (array, mut spool, mut places) = (array?, Spool::new(scratch), Vec::new());
            for rows in rows.chunks(batch_size as usize) {
                progress.check()?;
                let mut bytes = Vec::new();
                rows.iter().try_for_each(|&row| column.append(&array, row.into(), &mut bytes))?;
                places.push(spool.append(&bytes)?);
            }
            let spool: Arc<dyn Source> = Arc::new(spool);
            let sizes =
                (!column.is_whole).then_some(&batch_size).into_iter().chain(&column.sample_shape);
            let kind = ArrayType {
                element: column.element,
                shape: sizes.map(|&size| size as usize).collect(),
            };
            for (values, place) in all.iter_mut().zip(places) {
                values.insert(
                    column.input.clone(),
                    Array { kind: kind.clone(), bytes: window(&spool, place) },
                );
            }
        }
        let [calibration, first, second] =
            batches.map(|count| Vec::from_iter(all.drain(..count as usize)));
        Ok(SampleSets { calibration, evaluation: [first, second] })
    }

    /// Each half of the evaluation draws from so many rows, and calibration from all others.
    pub fn held_out(&self) -> u64 {
        self.count / 8
    }

    /// Draws the rows for calibration and for each half of the evaluation, one set after the other.
    ///
    /// Neighbouring rows are often alike, as the steps of an episode are, and a row whose neighbour has
    /// calibrated would flatter the result. So the evaluation takes the end of each quarter of the file.
    fn choose_rows(&self, counts: [u64; 3]) -> Vec<u32> {
        let mut sets = [const { Vec::new() }; 3];
        let edge = |quarter: u64| (quarter * self.count / 4) as u32;
        for quarter in 0..4 {
            let held_out = (self.held_out() + u64::from(quarter < 2)) / 2;
            let border = edge(quarter + 1) - held_out as u32;
            sets[0].extend(edge(quarter)..border);
            sets[1 + quarter as usize % 2].extend(border..edge(quarter + 1));
        }
        let mut random = Random::default();
        for (rows, count) in sets.iter_mut().zip(counts) {
            for place in 0..count as usize {
                let other = place + random.below(rows.len() - place) as usize;
                rows.swap(place, other);
            }
            rows.truncate(count as usize);
        }
        sets.concat()
    }
}
