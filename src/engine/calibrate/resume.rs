//! Saves a calibration between two layers, and takes it up again.
//!
//! Each save writes two files. `layers-N` has the tensors that were finished since the last save.
//! Then `state` is replaced: it names those files, and has the activations. So whenever a process
//! dies, the store describes some moment between two layers.

use std::collections::BTreeMap;
use std::io::{BufRead, Write};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::activations::Activations;
use super::cache::CalibrationCache;
use super::finished::FinishedTensors;
use crate::engine::base::error::{Error, Result};
use crate::engine::io::{LayerStore, STATE, read_item, write_item};
use crate::engine::math::Math;
use crate::engine::model::Runner;

/// A save is due once the work that it would keep took as long as a store this slow would need.
/// With a store ten times as fast, saving thus adds a tenth to a job's time.
const SLOW_BYTES_PER_SECOND: f64 = 50e6;
const SLOW_DELAY: Duration = Duration::from_millis(200);

/// For each layer with experts, how many tokens went to each of them.
pub type TokensPerExpert = BTreeMap<usize, Vec<u64>>;

/// How far a calibration has come. In its file the activations follow, as little-endian F32: for each
/// batch of the original model and then of the quantized one, each of the values.
#[derive(Default, Serialize, Deserialize)]
pub struct SavedState {
    #[serde(rename = "notes")]
    pub cache: CalibrationCache,
    pub routed: TokensPerExpert,
    /// The next layer, as a position in the spec's body.
    pub next: usize,
    /// For each file of finished tensors, the layer that came after it.
    files: Vec<usize>,
    /// The id of each value that a batch holds, and its length in each batch.
    values: Vec<(usize, Vec<usize>)>,
}

impl SavedState {
    pub fn new(cache: CalibrationCache) -> Self {
        Self { cache, ..Self::default() }
    }
}

fn file_name(next_layer: usize) -> String {
    format!("layers-{next_layer}")
}

pub struct EarlierAttempt {
    pub state: SavedState,
    activations: Box<dyn BufRead>,
    tensor_files: Vec<Box<dyn BufRead>>,
}

impl EarlierAttempt {
    /// Returns `None` unless every file is there and passes its checksum.
    pub fn open(store: &dyn LayerStore) -> Result<Option<Self>> {
        let Some(mut activations) = store.open_checked(STATE)? else { return Ok(None) };
        let state: SavedState = read_item(&mut activations)?;
        let files = state.files.iter().map(|&next| store.open_checked(&file_name(next)));
        let opened = files.collect::<Result<Option<_>>>()?;
        Ok(opened.map(|tensor_files| Self { state, activations, tensor_files }))
    }

    pub fn restore<M: Math>(
        mut self,
        runner: &Runner<M>,
        activations: &mut Activations<M::Matrix>,
        finished: &FinishedTensors,
    ) -> Result<SavedState> {
        self.tensor_files.into_iter().try_for_each(|mut file| finished.restore(&mut file))?;
        let batches = activations.original.iter_mut().chain(&mut activations.quantized);
        for (number, batch) in batches.enumerate() {
            runner.progress.check()?;
            for (id, lengths) in &self.state.values {
                let mut floats = vec![0f32; lengths[number]];
                self.activations.read_exact(bytemuck::cast_slice_mut(&mut floats))?;
                let value = runner.value(*id);
                batch.set(value, runner.math.upload(floats, value.width)?);
            }
        }
        Ok(self.state)
    }
}

pub struct Saver<'a> {
    /// This is `None` if there is no store, or if it has refused a file.
    store: Option<&'a dyn LayerStore>,
    latest: Instant,
}

impl<'a> Saver<'a> {
    pub fn new(store: Option<&'a dyn LayerStore>) -> Self {
        Self { store, latest: Instant::now() }
    }

    /// A job does not need its saves, so it goes on if the store has no room for them.
    pub fn save_if_due<M: Math>(
        &mut self,
        math: &M,
        state: &mut SavedState,
        activations: &Activations<M::Matrix>,
        finished: &FinishedTensors,
    ) -> Result<()> {
        let Some(store) = self.store else { return Ok(()) };
        let batches = || activations.original.iter().chain(&activations.quantized);
        let lengths = |id| batches().map(|batch| math.elements(batch.by_id(id))).collect();
        state.values = activations.original[0].ids().map(|id| (id, lengths(id))).collect();
        let state_bytes =
            4 * state.values.iter().flat_map(|(_, lengths)| lengths).sum::<usize>() as u64;
        let layer_bytes = finished.unsaved_bytes();
        let slow = (state_bytes + layer_bytes) as f64 / SLOW_BYTES_PER_SECOND;
        if self.latest.elapsed() < SLOW_DELAY + Duration::from_secs_f64(slow) {
            return Ok(());
        }
        state.files.push(state.next);
        let mut write_state = |file: &mut dyn Write| {
            write_item(file, state)?;
            for batch in batches() {
                finished.progress.check()?;
                for &(id, _) in &state.values {
                    file.write_all(bytemuck::cast_slice(&math.download(batch.by_id(id))?))?;
                }
            }
            Ok(())
        };
        let saved = store
            .put_checked(&file_name(state.next), layer_bytes, &mut |file| finished.save(file))
            .and_then(|()| store.put_checked(STATE, state_bytes, &mut write_state));
        match saved {
            Ok(()) => tracing::info!(layers = state.next - 1, "saved the finished layers"),
            Err(error @ (Error::Cancelled | Error::Device(_))) => return Err(error),
            Err(error) => {
                tracing::warn!(%error, "cannot save the finished layers, so the job goes on without");
                self.store = None;
            }
        }
        self.latest = Instant::now();
        Ok(())
    }
}
