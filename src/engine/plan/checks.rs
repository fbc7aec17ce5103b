//! The blockers and warnings that follow from a plan as a whole.

use serde_json::Value;

use super::{Action, Plan};
use crate::engine::base::error::Fault;
use crate::engine::base::{Reason, Warning, names};
use crate::engine::checkpoint::{Checkpoint, Quantization};
use crate::engine::options::{Format, Options};
use crate::engine::targets::compressed::{self, Model};

impl Plan {
    pub(super) fn check_format(&mut self, config: Option<&Value>, options: &Options) {
        match options.format {
            Format::CompressedTensors => {
                compressed::check(self, config, options);
                self.tensor_parallel_sizes = config.map(|config| {
                    compressed::tensor_parallel_sizes(&self.tensors, Model(config), options)
                });
            }
            Format::Safetensors => self.warnings.extend(compressed::suggestion(config, options)),
            Format::Burnpack | Format::Gguf => {}
        }
    }

    pub(super) fn check_input(&mut self, checkpoint: &Checkpoint, options: &Options) {
        let stuck = self.names_where(|planned| {
            planned.tensor.is_quantized()
                && (planned.is_quantized() || matches!(planned.action, Action::Keep))
        });
        match &checkpoint.quantization {
            Quantization::Foreign(tool) => {
                let message = format!(
                    "the checkpoint is already quantized ({tool}); start from the original weights"
                );
                self.block(Fault::AlreadyQuantized, message, Vec::new());
            }
            Quantization::Known(tool) if !stuck.is_empty() => {
                let message = format!(
                    "the checkpoint is already quantized (by {tool}), so its quantized tensors can only be \
                     dropped or dequantized with scheme f32, f16 or bf16; to quantize, start from the original weights"
                );
                self.block(Fault::AlreadyQuantized, message, stuck);
            }
            _ => {}
        }
        if checkpoint.is_adapter {
            let message = "this is a LoRA or other adapter without its base model; merge the two (PEFT's `merge_and_unload`), and upload that";
            self.block(Fault::AdapterOnly, message.into(), Vec::new());
        }
        if !checkpoint.state_keys.is_empty() {
            let keys = names::list(&checkpoint.state_keys);
            let message = format!(
                "the file holds several state dicts: {keys}; choose one with `state_key`, or take all with `state_key=.`"
            );
            self.block(Fault::AmbiguousWeights, message, Vec::new());
        }
        if !checkpoint.ignored_files.is_empty() {
            let files = names::list(&checkpoint.ignored_files);
            let message = format!("these files are neither read nor copied: {files}");
            self.warn("ignored_files", message);
        }
        if checkpoint.gguf.is_some() && options.format != Format::Gguf {
            self.warn(
                "metadata_left_out",
                "only format=gguf keeps a GGUF file's settings and vocabulary",
            );
        }
        if let Some(file) = checkpoint.imatrix.as_ref().filter(|_| !options.takes_imatrix()) {
            self.warn(
                "imatrix_unused",
                format!("`{}` is used only by GGUF's schemes, with effort=search", file.path),
            );
        }
        let scalars: Vec<_> =
            checkpoint.weight_files.iter().flat_map(|file| file.burn_scalars.keys()).collect();
        if !scalars.is_empty() && options.format != Format::Burnpack {
            let message =
                format!("only format=burnpack keeps the scalars {}", names::list(&scalars));
            self.warn("scalars_left_out", message);
        }
    }

    pub(super) fn check_fates(&mut self, options: &Options) {
        if self.blockers.is_empty()
            && self.tensors.iter().all(|planned| matches!(planned.action, Action::Drop))
        {
            self.block(Fault::NoWeights, "every tensor would be dropped".into(), Vec::new());
        }
        let fallbacks = self.names_where(|planned| planned.reason.is_some_and(Reason::is_fallback));
        if fallbacks.is_empty() {
            return;
        }
        let message = format!(
            "{} tensors cannot take the scheme as asked, because it does not fit their shape or would \
             make them larger: {}",
            fallbacks.len(),
            names::list(&fallbacks)
        );
        if options.strict {
            let advice = "`strict` refuses that, so give them a rule or change the scheme";
            self.block(Fault::StrictFallback, format!("{message}; {advice}"), fallbacks);
        } else {
            self.warnings.push(Warning::new("fallback", message, fallbacks));
        }
    }

    pub(super) fn warn_of_size(&mut self, options: &Options) {
        if options.scheme.float().is_some() || !self.blockers.is_empty() {
            return;
        }
        if self.tensors.iter().all(|planned| !planned.is_quantized()) {
            let message = "no tensor is quantized; each one's reason says why";
            self.warn("nothing_quantized", message);
        } else if self.output_bytes() >= self.original_bytes {
            let message = "the result is no smaller than the original, because its header outweighs the saving";
            self.warn("not_smaller", message);
        }
    }
}
