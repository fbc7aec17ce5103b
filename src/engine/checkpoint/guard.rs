//! Keeps transformers from running a folder that it would misread.
//!
//! It would not find some of the weights, and fill them with random values. So `config.json`
//! names a notice as the file to load, at which `from_pretrained` raises an error that quotes it.
//! `AutoConfig` reads such a file as any other, and leaves the setting out when it saves one.

use std::sync::Arc;

use serde_json::Value;

use super::side_files::{self, CONFIG, WEIGHTS_KEY};
use super::{Checkpoint, InputFile};
use crate::engine::base::error::Result;

pub const OWN_LAYOUT: &str = "none, since these weights are in quantd's own layout. Dequantize them with \
                              scheme=bf16, or quantize the original with runtime=transformers";

/// `reason` is what the plan says of transformers.
pub fn notice(reason: &str) -> String {
    format!(
        "none, since transformers may run this folder with random weights ({reason}). To try it \
         anyway, pass {WEIGHTS_KEY}=None, and check that no weight is reported missing or unexpected"
    )
}

/// It goes after the opening brace, so that taking it out restores the very bytes.
fn entry(notice: &Value) -> String {
    format!("\n  \"{WEIGHTS_KEY}\": {notice},")
}

/// `config` is a JSON object with at least one entry.
pub fn guarded(config: &str, notice: &str) -> String {
    config.replacen('{', &format!("{{{}", entry(&notice.into())), 1)
}

/// Leaves the configuration with no such setting, since a result's files have the usual names.
pub(super) fn remove(checkpoint: &mut Checkpoint) -> Result<()> {
    let settings = checkpoint.config.as_mut().and_then(|config| config.as_object_mut());
    let Some(notice) = settings.and_then(|settings| settings.remove(WEIGHTS_KEY)) else {
        return Ok(());
    };
    let is_config = |file: &&mut InputFile| file.path == CONFIG;
    let Some(file) = checkpoint.side_files.iter_mut().find(is_config) else { return Ok(()) };
    match side_files::read_text(file)?.split_once(&entry(&notice)) {
        Some((before, after)) => file.source = Arc::new([before, after].concat().into_bytes()),
        None => checkpoint.change_config(|_| {}),
    }
    Ok(())
}
