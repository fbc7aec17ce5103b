//! The child process in which a graph runs.
//!
//! A request is a frame of JSON, and so is its answer. Each array that either lists follows as a frame.

use std::error::Error;
use std::io::{self, BufWriter, Write};
use std::sync::mpsc::Receiver;

use rten::{Model, ModelOptions, Value};
use rten_tensor::{Layout, Tensor};
use serde::{Deserialize, Serialize};

use super::array::{ArrayType, Element};
use crate::engine::base::contained::Answer;
use crate::engine::base::conversation::{read_frames, write_frame};

pub const TASK: &str = "run-graph";
/// A model that is loaded names this file for its external data.
pub(super) const DATA_PATH: &str = "model.data";

#[derive(Serialize, Deserialize)]
pub(super) enum Request {
    /// The model and its external data follow.
    Load,
    /// The inputs are in the model's order, and so are the outputs of the answer.
    Run(Vec<ArrayType>),
}

type Outcome<T> = Result<T, Box<dyn Error>>;

pub fn serve() -> io::Result<()> {
    // Without its parent the process ends at once, even in the middle of an endless loop.
    let frames = read_frames(io::stdin(), || std::process::exit(0))?;
    let mut output = BufWriter::new(io::stdout());
    let mut model = None;
    for request in &frames {
        let outputs = match serde_json::from_slice(&request)? {
            Request::Load => {
                model = None;
                load(&frames).map(|loaded| model = Some(loaded)).map(|()| Vec::new())
            }
            Request::Run(inputs) => run(model.as_ref(), inputs, &frames),
        };
        let answer: Answer<Vec<_>> = match &outputs {
            Ok(arrays) => Ok(arrays.iter().map(|(kind, _)| kind).collect()),
            Err(error) => Err(error.to_string()),
        };
        write_frame(&mut output, &serde_json::to_vec(&answer)?)?;
        outputs.iter().flatten().try_for_each(|(_, bytes)| write_frame(&mut output, bytes))?;
        output.flush()?;
    }
    Ok(())
}

fn load(frames: &Receiver<Vec<u8>>) -> Outcome<Model> {
    let (model, data) = (frames.recv()?, frames.recv()?);
    Ok(ModelOptions::with_all_ops().external_data(DATA_PATH, data).load(model)?)
}

fn run(
    model: Option<&Model>,
    inputs: Vec<ArrayType>,
    frames: &Receiver<Vec<u8>>,
) -> Outcome<Vec<(ArrayType, Vec<u8>)>> {
    let values =
        Vec::from_iter(inputs.into_iter().zip(frames).map(|(kind, bytes)| to_value(&kind, &bytes)));
    let model = model.ok_or("no model is loaded")?;
    let inputs = model.input_ids().iter().copied().zip(values.into_iter().map(Into::into));
    model.run(inputs.collect(), model.output_ids(), None)?.into_iter().map(from_value).collect()
}

fn to_value(ArrayType { element, shape }: &ArrayType, bytes: &[u8]) -> Value {
    fn tensor<T: bytemuck::Pod>(shape: &[usize], bytes: &[u8]) -> Tensor<T> {
        Tensor::from_data(shape, bytemuck::pod_collect_to_vec(bytes))
    }
    match element {
        Element::F32 => tensor::<f32>(shape, bytes).into(),
        Element::I32 => tensor::<i32>(shape, bytes).into(),
        Element::I8 => tensor::<i8>(shape, bytes).into(),
        Element::U8 => tensor::<u8>(shape, bytes).into(),
    }
}

fn from_value(value: Value) -> Outcome<(ArrayType, Vec<u8>)> {
    fn array<T: bytemuck::Pod>(element: Element, tensor: Tensor<T>) -> (ArrayType, Vec<u8>) {
        let kind = ArrayType { element, shape: tensor.shape().to_vec() };
        (kind, bytemuck::cast_slice(&tensor.into_data()).to_vec())
    }
    Ok(match value {
        Value::FloatTensor(tensor) => array(Element::F32, tensor),
        Value::Int32Tensor(tensor) => array(Element::I32, tensor),
        Value::Int8Tensor(tensor) => array(Element::I8, tensor),
        Value::UInt8Tensor(tensor) => array(Element::U8, tensor),
        _ => return Err("a value that has to be compared is a sequence, and not a tensor".into()),
    })
}
