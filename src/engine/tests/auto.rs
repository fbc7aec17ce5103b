//! What `effort=auto` comes to on a worker with little memory.

use serde_json::json;
use sha2::{Digest, Sha256};

use super::harness::{folder, plan_on};
use crate::engine::VERSION;
use crate::engine::job::cache_keys::calibration_cache_key;
use crate::engine::options::{Effort, Options};
use crate::engine::plan::{Hardware, Plan, Processor};

fn planned(effort: &str, free_bytes: u64) -> Plan {
    let options = json!({"scheme": "int4", "effort": effort, "runtime": "candle"});
    let hardware = Hardware { free_bytes, ..Hardware::any(Processor::Gpu) };
    plan_on(hardware, folder("tests/fixtures/sink_model"), &options).unwrap()
}

fn needed(plan: &Plan) -> u64 {
    plan.model.as_ref().unwrap().memory_bytes
}

#[test]
fn with_less_memory_it_takes_fewer_tokens_and_at_last_rounds_plainly() {
    let outcome = |plan: &Plan| {
        let codes = Vec::from_iter(plan.findings.warnings.iter().map(|it| it.code.clone()));
        (plan.effort, plan.calibrating().map(|it| it.tokens), codes.join(" "))
    };
    let whole = planned("auto", u64::MAX);
    assert_eq!(outcome(&whole), (Effort::Calibrated, Some(131_072), String::new()));
    let short = planned("auto", needed(&whole) - 1);
    assert_eq!(
        outcome(&short),
        (Effort::Calibrated, Some(16_384), "fewer_calibration_tokens".into())
    );
    assert_ne!(short.calibration_key("card"), whole.calibration_key("card"));
    let plain = planned("auto", needed(&short) - 1);
    assert_eq!(outcome(&plain), (Effort::Search, None, "rounded_plainly".into()));
    assert!(plain.findings.warnings[0].message.contains("MiB free"));
    assert_eq!(planned("calibrated", 0).effort, Effort::Calibrated);
}

#[test]
fn the_cache_key_has_the_text_and_the_tokens_that_the_plan_chose() {
    let key = |effort| {
        let plan = planned(effort, u64::MAX);
        calibration_cache_key(&plan, &Options::default(), json!({"a": "b"}), "card")
    };
    let choices = "131072 tokens on card, 512 sequences at once, rounding weights: true";
    let facts = format!(r#"["sampled",null,null,{{"a":"b"}},"{choices}"]"#);
    let hashed = format!(r#"[["{VERSION}","{}"],{facts}]"#, env!("CARGO_PKG_VERSION"));
    assert_eq!(key("auto"), Some(hex::encode(Sha256::digest(hashed))));
    assert_eq!(key("search"), None);
}
