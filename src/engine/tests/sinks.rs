//! Calibration of a model in which one expert gives a few tokens huge activations.

use std::sync::Arc;

use serde_json::json;

use super::harness::{folder, plan_on, run_plan};
use crate::engine::job::Device;
use crate::engine::options::Effort;
use crate::engine::plan::{Hardware, Safeguards};
use crate::engine::report::Report;

/// The result's weights, and its report.
fn quantized(effort: &str, safeguards: Safeguards) -> (Vec<u8>, Report) {
    let mut options = json!({"scheme": "int4", "effort": effort});
    if effort != "search" {
        (options["calibration_tokens"], options["sequence_length"]) = (1024.into(), 32.into());
    }
    let mut plan =
        plan_on(Hardware::default(), folder("tests/fixtures/sink_model"), &options).unwrap();
    if let Some(model) = &mut plan.model {
        Arc::get_mut(model).unwrap().calibration.as_mut().unwrap().safeguards = safeguards;
    }
    let (mut files, report) = run_plan(&mut Device::cpu(1), &plan).unwrap();
    (files.remove("model.safetensors").unwrap(), report)
}

/// The result's KL divergence as a share of plain rounding's, and the most that a matrix has moved.
fn figures(report: &Report) -> [f64; 2] {
    let quality = report.model_quality.as_ref().unwrap();
    let moved = report.tensors.iter().filter_map(|tensor| tensor.errors.relative_error);
    [quality.kl_divergence / quality.plain_kl_divergence.unwrap(), moved.fold(0.0, f64::max)]
}

#[test]
fn huge_activations_derail_no_effort() {
    for (name, effort) in [("calibrated", Effort::Calibrated), ("best", Effort::Best)] {
        let (_, report) = quantized(name, Safeguards { weighs_tokens: true, checks_shifts: true });
        let [share, moved] = figures(&report);
        assert_eq!(report.effort, Some(effort));
        assert!(share < 0.85 && moved < 0.5, "{name}: {share}, {moved}");
    }
}

#[test]
fn without_the_weighing_the_guards_alone_keep_the_result_from_being_worse_than_plain() {
    let [checked, unchecked] = [true, false].map(|checks_shifts| {
        let safeguards = Safeguards { weighs_tokens: false, checks_shifts };
        let (file, report) = quantized("calibrated", safeguards);
        assert_eq!(report.effort, Some(Effort::Search));
        assert_eq!(report.warnings[0].code, "calibration_discarded");
        assert_eq!(figures(&report)[0], 1.0);
        assert!(file == quantized("search", safeguards).0);
        report.calibration.unwrap().discarded_kl_divergence.unwrap()
    });
    assert!(checked < unchecked / 3.0, "{checked} against {unchecked}");
}
