//! What the jobs of a batch share: the sampled text, and the original's outputs on the evaluation text.
//! That only saves time. A job that cannot read them computes them itself, to the same result, and one
//! that cannot store them goes on.

use std::io::BufRead;

use crate::engine::base::error::{Error, Result};
use crate::engine::io::{FileHash, Fill, LayerStore, read_item, write_item};
use crate::engine::model::{HiddenStates, Sequences};
use crate::engine::plan::CalibrationPlan;

const SAMPLED: &str = "sampled-";

#[derive(Clone, Copy)]
pub struct BatchCache<'a>(pub Option<&'a dyn LayerStore>);

/// Whether a shared file is one that other jobs had better wait for.
pub fn is_sampled_text(name: &str) -> bool {
    name.starts_with(SAMPLED)
}

fn text_name(planned: &CalibrationPlan) -> String {
    format!("{SAMPLED}{}-{}-{}", planned.tokens, planned.length, planned.sampled_at_once)
}

impl BatchCache<'_> {
    pub fn sampled_text(self, planned: &CalibrationPlan) -> Result<Option<Sequences>> {
        self.fetch(&text_name(planned), |file| Ok(read_item(file)?))
    }

    pub fn store_sampled_text(self, planned: &CalibrationPlan, text: &Sequences) -> Result<()> {
        let bytes = size_of_val(&text.tokens[..]) as u64;
        self.store(&text_name(planned), bytes, &mut |file| Ok(write_item(file, text)?))
    }

    pub fn hidden_states(
        self,
        text: &Sequences,
        compute: impl FnOnce() -> Result<HiddenStates>,
    ) -> Result<HiddenStates> {
        let mut digest = FileHash::default();
        digest.update(bytemuck::cast_slice(&text.tokens));
        let name = format!("outputs-{}-{}", text.length, digest.into_hex());
        if let Some(states) = self.fetch(&name, HiddenStates::read)? {
            tracing::info!("another job has run the original on the evaluation text");
            return Ok(states);
        }
        let states = compute()?;
        self.store(&name, states.bytes(), &mut |file| states.write(file)).map(|()| states)
    }

    fn fetch<T>(self, name: &str, read: fn(&mut dyn BufRead) -> Result<T>) -> Result<Option<T>> {
        let Some(store) = self.0 else { return Ok(None) };
        let opened = store.open_checked(name);
        match opened.and_then(|file| file.map(|mut file| read(&mut file)).transpose()) {
            Err(Error::Io(error)) => {
                tracing::warn!(%error, file = name, "cannot read what the batch shares");
                Ok(None)
            }
            fetched => fetched,
        }
    }

    fn store(self, name: &str, bytes: u64, fill: Fill) -> Result<()> {
        match self.0.map_or(Ok(()), |store| store.put_checked(name, bytes, fill)) {
            Err(Error::Io(error)) => {
                tracing::warn!(%error, file = name, "cannot share this with the batch");
                Ok(())
            }
            cached => cached,
        }
    }
}
