//! The blockers and warnings that follow from a plan as a whole.

use std::collections::BTreeMap;

use super::Plan;
use crate::engine::base::error::{Fault, Result};
use crate::engine::base::{Reason, names};
use crate::engine::checkpoint::{Checkpoint, Quantization, has_only_floats};
use crate::engine::options::Options;
use crate::engine::recipe::{Action, PlannedTensor, names_where};
use crate::engine::spec::Purpose;
use crate::engine::targets::{Request, Target};

const MAX_NAMED_IN_FOLDER: usize = 3;

/// Skips hidden folders, which hold other tools' records. A folder of many files is one entry.
fn worth_naming(paths: &[String]) -> Vec<String> {
    let mut folders = BTreeMap::<&str, Vec<&String>>::new();
    for path in paths {
        match path.split_once('/') {
            Some((folder, _)) if folder.starts_with('.') => {}
            within => {
                folders.entry(within.map_or(path, |(folder, _)| folder)).or_default().push(path)
            }
        }
    }
    let name = |(folder, files): (&str, Vec<&String>)| match files.len() {
        ..=MAX_NAMED_IN_FOLDER => files.into_iter().cloned().collect(),
        _ => vec![format!("{folder}/")],
    };
    folders.into_iter().flat_map(name).collect()
}

/// Says what the tensors that could not take their scheme got, as in `3 as q5_0 (1.20 MB, …)`.
fn outcomes<'a>(tensors: impl Iterator<Item = &'a PlannedTensor>) -> String {
    let mut kinds = BTreeMap::<_, [u64; 3]>::new();
    for planned in tensors {
        let kind = planned.action.scheme_name();
        let kind = kind.unwrap_or_else(|| planned.tensor.dtype.to_string().to_lowercase());
        let [count, bytes, weights] = kinds.entry(kind).or_default();
        *count += 1;
        *bytes += planned.output_bytes;
        *weights += planned.tensor.elements();
    }
    let describe = |(kind, [count, bytes, weights]): (String, [u64; 3])| {
        let (megabytes, bits) = (bytes as f64 / 1e6, 8.0 * bytes as f64 / weights as f64);
        format!("{count} as {kind} ({megabytes:.2} MB, {bits:.2} bits a weight)")
    };
    Vec::from_iter(kinds.into_iter().map(describe)).join(", ")
}

/// Refuses an unmerged adapter or a foreign quantization, which would make other findings noise.
pub(super) fn check_is_model(checkpoint: &Checkpoint) -> Result<()> {
    if let Some((fault, message)) = &checkpoint.unmergeable {
        return Err(fault.because(message.clone()));
    }
    if let Quantization::Foreign(tool) = &checkpoint.quantization {
        let advice = match has_only_floats(&checkpoint.tensors) && checkpoint.onnx.is_none() {
            true => {
                "but its tensors are all floats; if they are plain weights, take `quantization_config` out of `config.json`"
            }
            false => "so start from the original weights",
        };
        let message = format!("the checkpoint is already quantized ({tool}), {advice}");
        return Err(Fault::AlreadyQuantized.because(message));
    }
    if checkpoint.is_adapter {
        let message = "this is a LoRA or other adapter without its base model; send the base as the input and this as `adapter`, and quantd merges the two";
        return Err(Fault::AdapterOnly.because(message));
    }
    Ok(())
}

impl Plan {
    pub(super) fn check_input(&mut self, checkpoint: &Checkpoint, options: &Options) {
        let already_quantized = names_where(&self.tensors, |planned| {
            planned.tensor.is_quantized()
                && (planned.is_quantized() || matches!(planned.action, Action::Keep))
        });
        if let Quantization::Known(tool) = &checkpoint.quantization
            && !already_quantized.is_empty()
        {
            let message = format!(
                "the checkpoint is already quantized (by {tool}), so its quantized tensors can only be \
                 dropped or dequantized with scheme f32, f16 or bf16; to quantize, start from the original weights"
            );
            self.findings.block_for(Fault::AlreadyQuantized, message, already_quantized);
        }
        if !checkpoint.state_keys.is_empty() {
            let keys = names::list(&checkpoint.state_keys);
            let message = format!(
                "the file holds several state dicts: {keys}; choose one with `state_key`, or take all with `state_key=.`"
            );
            self.findings.block(Fault::AmbiguousWeights, message);
        }
        let ignored = worth_naming(&checkpoint.ignored_files);
        if !ignored.is_empty() {
            let files = names::list(&ignored);
            let message = format!("these files are neither read nor copied: {files}");
            self.findings.warn("ignored_files", message);
        }
        if let Some(file) = checkpoint.imatrix.as_ref().filter(|_| !options.takes_imatrix()) {
            self.findings.warn(
                "imatrix_unused",
                format!("`{}` is used only by GGUF's schemes, with effort=search", file.path),
            );
        }
    }

    /// Warns if `name`, which the user calls the model, differs from the base that its adapter names.
    pub fn check_name(&mut self, name: &str) {
        let warning = self.adapter.as_ref().and_then(|it| it.warn_of_other_name(name));
        self.findings.warnings.extend(warning);
    }

    /// Towers write the residual stream and draft layers read it, and neither is rotated with it.
    pub(super) fn check_attachments(&mut self, request: &Request, target: &dyn Target) {
        let is_attached = |(position, planned): &(usize, &PlannedTensor)| {
            let purpose = request.purpose(&planned.tensor);
            planned.is_written()
                && (matches!(purpose, Some(Purpose::Tower | Purpose::Draft))
                    || target.is_converted_attachment(*position, &planned.tensor))
        };
        let attached = self.tensors.iter().enumerate().filter(is_attached);
        let attached = Vec::from_iter(attached.map(|(_, planned)| planned.tensor.name.clone()));
        if !attached.is_empty() {
            let message = format!(
                "`rotate` leaves towers and draft layers as they are, so they would no longer fit the model; \
                 for the language model alone, drop these with a rule: {}",
                names::list(&attached)
            );
            self.findings.block_for(Fault::UnsupportedArchitecture, message, attached);
        }
    }

    pub(super) fn check_actions(&mut self, options: &Options) {
        if !self.findings.is_blocked()
            && self.tensors.iter().all(|planned| matches!(planned.action, Action::Drop))
        {
            self.findings.block(Fault::NoWeights, "every tensor would be dropped");
        }
        let falls_back = |planned: &PlannedTensor| planned.reason.is_some_and(Reason::is_fallback);
        let fallbacks = names_where(&self.tensors, falls_back);
        if fallbacks.is_empty() {
            return;
        }
        let problem = format!(
            "{} tensors cannot take the scheme as asked, because it does not fit their shape or would \
             make them larger",
            fallbacks.len(),
        );
        if options.strict {
            let advice = "`strict` refuses that, so give them a rule or change the scheme";
            let message = format!("{problem}: {}; {advice}", names::list(&fallbacks));
            self.findings.block_for(Fault::StrictFallback, message, fallbacks);
        } else {
            let outcomes = outcomes(self.tensors.iter().filter(|planned| falls_back(planned)));
            let message = format!("{problem}. The result has {outcomes}");
            self.findings.warn_of("fallback", message, fallbacks);
        }
    }

    pub(super) fn warn_of_second_rounding(&mut self) {
        let rounded = names_where(&self.tensors, |planned| {
            planned.tensor.has_narrow_codes()
                && planned.is_under_8_bits()
                && !planned.action.is_carried()
        });
        let message = format!(
            "{} tensors were released in under 8 bits and are rounded again, which adds to their error; \
             8 bits add almost none, and a job that names no scheme keeps their codes where the format can hold them",
            rounded.len()
        );
        if !self.findings.is_blocked() {
            self.findings.warn_of("rounded_twice", message, rounded);
        }
    }

    pub(super) fn warn_of_size(&mut self, options: &Options) {
        if options.scheme.float().is_some() || self.findings.is_blocked() {
            return;
        }
        if self.tensors.iter().all(|planned| !planned.is_quantized()) {
            let message = "no tensor is quantized; each one's reason says why";
            self.findings.warn("nothing_quantized", message);
        } else if self.output_bytes() >= self.original_bytes {
            let message = match self.tensors.iter().any(|planned| planned.tensor.is_quantized()) {
                true => "the result is no smaller than the original, which is quantized already",
                false if self.findings.warnings.iter().any(|it| it.code == "head_untied") => {
                    "the result is no smaller than the original, because its untied head outweighs the saving"
                }
                false => {
                    "the result is no smaller than the original, because its header outweighs the saving"
                }
            };
            self.findings.warn("not_smaller", message);
        }
    }
}
