//! Has the child process compute values of a graph, batch by batch.

use std::collections::BTreeSet;
use std::io::{self, Write};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use super::array::{Array, ArrayType, Values};
use super::extract::extract;
use super::lower::lower;
use super::process::{DATA_PATH, Request, TASK};
use crate::engine::base::Progress;
use crate::engine::base::contained::{Answer, ChildLimits};
use crate::engine::base::conversation::{Conversation, begin_frame, write_frame};
use crate::engine::base::error::{Error, Fault, Result};
use crate::engine::base::names::excerpt;
use crate::engine::containers::onnx::{self, EXTERNAL_BYTES, Model};
use crate::engine::io::{Content, Part, Piece, Source, SourceExt, Spool, window};

/// A graph may take so long to load, or to run one batch.
const TIMEOUT: Duration = Duration::from_secs(600);
/// Only the time for a batch has a limit that a job can meet.
const CPU_SECONDS: u64 = 1 << 24;
const SEND_BYTES: u64 = 4 << 20;

/// Gives a part of the plan's tensor of this index.
pub type Parts<'a> = &'a dyn Fn(usize, Part) -> Result<Arc<dyn Source>>;

/// A model, and where to find those of its constants that are parts of a plan's tensors.
#[derive(Clone, Copy)]
pub struct Program<'a> {
    pub model: &'a Model,
    pub parts: Parts<'a>,
}

impl<'a> Program<'a> {
    /// Takes a model that has all its data.
    pub fn whole(model: &'a Model) -> Self {
        Self { model, parts: &|_, _| Err(io::Error::other("a constant has no data").into()) }
    }
}

pub struct Interpreter<'a> {
    child: Conversation,
    memory_bytes: u64,
    scratch: &'a Path,
    pub progress: &'a Progress,
}

impl<'a> Interpreter<'a> {
    pub fn start(memory_bytes: u64, scratch: &'a Path, progress: &'a Progress) -> Result<Self> {
        let child =
            Conversation::start(TASK, ChildLimits { memory_bytes, cpu_seconds: CPU_SECONDS })?;
        Ok(Self { child, memory_bytes, scratch, progress })
    }

    /// Shows `visit` the `wanted` values of each batch in turn. All `batches` have the same names.
    pub fn run(
        &mut self,
        program: Program,
        batches: &[Values],
        wanted: &[String],
        mut visit: impl FnMut(Values) -> Result<()>,
    ) -> Result<()> {
        let Some(first) = batches.first() else { return Ok(()) };
        let (known, missing): (Vec<_>, Vec<_>) =
            BTreeSet::from_iter(wanted.iter().map(String::as_str))
                .into_iter()
                .partition(|it| first.contains_key(*it));
        let part = extract(program.model, first, &missing);
        let inputs = Vec::from_iter(part.graph.inputs.iter().map(|input| input.name.clone()));
        if !missing.is_empty() {
            self.load(part, program.parts)?;
        }
        for batch in batches {
            let mut values =
                Values::from_iter(known.iter().map(|&name| (name.to_owned(), batch[name].clone())));
            if !missing.is_empty() {
                let inputs = Vec::from_iter(inputs.iter().map(|name| &batch[name]));
                let request = Request::Run(inputs.iter().map(|array| array.kind.clone()).collect());
                let frames = Vec::from_iter(inputs.iter().map(|array| vec![array.bytes.clone()]));
                values.extend(
                    missing.iter().map(|&name| name.to_owned()).zip(self.ask(&request, &frames)?),
                );
            }
            visit(values)?;
        }
        Ok(())
    }

    /// Returns the `wanted` values of all batches. Those that are new wait in the scratch folder.
    pub fn compute(
        &mut self,
        program: Program,
        batches: &[Values],
        wanted: &[String],
    ) -> Result<Vec<Values>> {
        let mut spool = Spool::new(self.scratch);
        let (mut results, mut places) = (Vec::new(), Vec::new());
        let is_new = |name: &String| !batches[0].contains_key(name);
        self.run(program, batches, wanted, |mut values| {
            for (_, array) in values.iter_mut().filter(|(name, _)| is_new(name)) {
                places.push(spool.append(&array.read()?)?);
                array.bytes = Arc::new(Vec::new());
            }
            results.push(values);
            Ok(())
        })?;
        let spool: Arc<dyn Source> = Arc::new(spool);
        let arrays = results.iter_mut().flatten().filter(|(name, _)| is_new(name));
        arrays.zip(places).for_each(|((_, array), place)| array.bytes = window(&spool, place));
        Ok(results)
    }

    fn load(&mut self, mut model: Model, parts: Parts) -> Result<()> {
        model.graph.change_each(&mut |graph| {
            for data in graph.constants.iter_mut().filter_map(|constant| constant.data.as_mut()) {
                if let Content::Tensor(index, part) = data.content {
                    data.content = Content::Fixed(parts(index, part)?);
                }
            }
            Ok(())
        })?;
        lower(&mut model)?;
        model.graph.change_each(&mut |graph| {
            let mut read = BTreeSet::from_iter(graph.nodes.iter().flat_map(|node| node.reads()));
            read.extend(graph.outputs.iter().map(|output| output.name.as_str()));
            graph.constants.retain(|constant| read.contains(constant.name.as_str()));
            Ok(())
        })?;
        let both =
            onnx::assemble(&model, Some((DATA_PATH, &|piece| piece.bytes >= EXTERNAL_BYTES)));
        let sources = |pieces: Vec<Piece>| {
            let fixed = |piece: Piece| {
                if let Content::Fixed(source) = piece.content { Some(source) } else { None }
            };
            Vec::from_iter(pieces.into_iter().filter_map(fixed))
        };
        self.ask(&Request::Load, &[both.model, both.data].map(sources)).map(drop)
    }

    /// Each of the `frames` is made of some sources.
    fn ask(&mut self, request: &Request, frames: &[Vec<Arc<dyn Source>>]) -> Result<Vec<Array>> {
        let request = serde_json::to_vec(request).map_err(io::Error::from)?;
        write_frame(&mut self.child.input, &request).map_err(|_| self.ended())?;
        for sources in frames {
            let length = sources.iter().map(|source| source.size()).sum();
            begin_frame(&mut self.child.input, length).map_err(|_| self.ended())?;
            sources.iter().try_for_each(|source| self.send(&**source))?;
        }
        let answer: Answer<Vec<ArrayType>> =
            serde_json::from_slice(&self.receive()?).map_err(io::Error::from)?;
        let kinds = answer.map_err(|problem| cannot_run(&excerpt(&problem)))?;
        kinds.into_iter().map(|kind| Ok(Array { kind, bytes: Arc::new(self.receive()?) })).collect()
    }

    fn send(&mut self, source: &dyn Source) -> Result<()> {
        for offset in (0..source.size()).step_by(SEND_BYTES as usize) {
            self.progress.check()?;
            let bytes = source.read_up_to(offset, SEND_BYTES)?;
            self.child.input.write_all(&bytes).map_err(|_| self.ended())?;
        }
        Ok(())
    }

    fn receive(&self) -> Result<Vec<u8>> {
        self.child.receive(TIMEOUT, self.progress)?.ok_or_else(|| self.ended())
    }

    fn ended(&self) -> Error {
        let (seconds, mebibytes) = (TIMEOUT.as_secs(), self.memory_bytes >> 20);
        cannot_run(&format!(
            "it crashes, or one batch needs more than {seconds} s or {mebibytes} MiB of memory"
        ))
    }
}

fn cannot_run(problem: &str) -> Error {
    Fault::GraphFailed.because(format!(
        "the graph does not run on the samples: {problem}. Check them against the model, or quantize without `samples`"
    ))
}
