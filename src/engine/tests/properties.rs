//! The engine against the F64 reference, across the space of schemes.

use std::collections::BTreeMap;

use serde_json::json;

use super::cases::{Case, cases};
use super::harness::{self, Ran};
use super::reference::{self, Stored};
use crate::engine::recipe::Recipe;
use crate::engine::scheme::{ScaleRule, ScaleType};

const WIDTHS: [usize; 6] = [7, 16, 33, 64, 225, 256];
/// The spacing of F32's subnormals, times the largest code: what a step that small can be off by.
const SUBNORMAL_SLACK: f64 = 1e-40;

fn quantize(case: &Case) -> (Ran, Recipe, Vec<Stored>) {
    let ran = harness::run(&case.matrix.file(), &case.options);
    let recipe = ran.plan.tensors[0].recipe().unwrap().clone();
    let stored = reference::read(&ran.file, &recipe.layout);
    (ran, recipe, stored)
}

fn close(a: f64, b: f64, tolerance: f64) -> bool {
    (a - b).abs() <= tolerance * a.abs().max(b.abs())
}

#[test]
fn every_code_is_the_nearest_and_decodes_to_its_value() {
    for case in cases(1, &WIDTHS).take(250) {
        let (ran, recipe, stored) = quantize(&case);
        let codes = reference::code_values(recipe.layout.value);
        let decoded = harness::dequantize(&ran.file);
        for ((&weight, stored), decoded) in case.matrix.values.iter().zip(&stored).zip(decoded) {
            let (weight, value, decoded) = (f64::from(weight), stored.value(), f64::from(decoded));
            assert!(
                (value - decoded).abs() <= 2e-7 * value.abs() + SUBNORMAL_SLACK,
                "{case}: {value} read as {decoded}"
            );
            assert!(weight != 0.0 || value == 0.0, "{case}: a zero became {value}");
            assert!(codes.contains(&stored.code), "{case}: code {}", stored.code);
            if !matches!(recipe.method.rule, ScaleRule::Ternary(..)) {
                let errors = codes
                    .iter()
                    .map(|code| (weight - (code - stored.zero_point) * stored.step).abs());
                let slack = 5e-7 * weight.abs() + SUBNORMAL_SLACK;
                assert!(
                    (weight - value).abs() <= errors.fold(f64::MAX, f64::min) + slack,
                    "{case}: {weight} became {value}"
                );
            }
        }
    }
}

/// The step that a rule asks for, before it is rounded.
fn wanted_step(recipe: &Recipe, weights: &[f64]) -> Option<f64> {
    let (low, high) = recipe.layout.value.range();
    let (low, high) = (f64::from(low), f64::from(high));
    let (min, max) = weights.iter().fold((0f64, 0f64), |(min, max), &w| (min.min(w), max.max(w)));
    let peak = max.max(-min);
    Some(match recipe.method.rule {
        ScaleRule::MinMax if recipe.layout.zero_point => (max - min) / (high - low),
        ScaleRule::MinMax => 2.0 * peak / (high - low),
        ScaleRule::SignedPeak => (if max > -min { max } else { min }) / low,
        ScaleRule::AbsMean => {
            2.0 * weights.iter().map(|w| w.abs()).sum::<f64>() / weights.len() as f64 / (high - low)
        }
        ScaleRule::SharedExponent => {
            let exponent = peak.log2().floor();
            (exponent + f64::from(peak / exponent.exp2() >= 1.75) - high.log2().floor()).exp2()
        }
        ScaleRule::Ternary(..) => return None,
    })
}

#[test]
fn fast_scales_follow_each_rule() {
    let mut checked = 0;
    for mut case in cases(2, &WIDTHS).take(250) {
        case.options["effort"] = "fast".into();
        let (_, recipe, stored) = quantize(&case);
        let mut blocks = BTreeMap::<u64, (f64, Vec<f64>)>::new();
        for (&weight, stored) in case.matrix.values.iter().zip(&stored) {
            blocks.entry(stored.block).or_insert((stored.step, Vec::new())).1.push(weight.into());
        }
        let (spacing, smallest, largest) = match recipe.layout.scale {
            ScaleType::F32 => (0.0, 1e-37, 1e38),
            ScaleType::Bf16 => (1.0 / 128.0, 1e-37, 1e38),
            ScaleType::Ue8m0 => (1.0, 1e-37, 1e38),
            ScaleType::F16 => (1.0 / 1024.0, 1.0 / 16384.0, 65504.0),
            ScaleType::Ue4m3 => (1.0 / 8.0, 1.0 / 64.0, 448.0),
        };
        let has_global = recipe.layout.global != crate::engine::scheme::GlobalScale::None;
        let top = blocks
            .values()
            .filter_map(|(_, weights)| wanted_step(&recipe, weights))
            .fold(0.0, f64::max);
        let global = if has_global { (top / largest).max(f32::MIN_POSITIVE.into()) } else { 1.0 };
        let (below, above) =
            if recipe.method.round_up { (0.0, spacing) } else { (spacing / 2.0, spacing / 2.0) };
        for (step, weights) in blocks.values() {
            let in_range = |wanted: &f64| {
                wanted.abs() > 1e-37 && (smallest..=largest).contains(&(wanted.abs() / global))
            };
            let Some(wanted) = wanted_step(&recipe, weights).filter(in_range) else { continue };
            assert!(
                (1.0 - below - 1e-6..=1.0 + above + 1e-6).contains(&(step / wanted)),
                "{case}: {step} for {wanted}"
            );
            checked += 1;
        }
    }
    assert!(checked > 2000, "only {checked} blocks were in range");
}

#[test]
fn the_report_agrees_with_sums_in_f64() {
    for case in cases(3, &WIDTHS).take(200) {
        let ran = harness::run(&case.matrix.file(), &case.options);
        let pairs = case.matrix.values.iter().zip(harness::dequantize(&ran.file));
        let pairs: Vec<(f64, f64)> = pairs.map(|(&x, y)| (x.into(), y.into())).collect();
        let sum = |term: fn(f64, f64) -> f64| pairs.iter().map(|&(x, y)| term(x, y)).sum::<f64>();
        let count = pairs.len() as f64;
        let noise = sum(|x, y| (x - y).powi(2));
        let signal = sum(|x, _| x * x);
        let tensor = &ran.report.tensors[0];
        let figures = [
            (tensor.errors.mean_abs_error, sum(|x, y| (x - y).abs()) / count),
            (
                tensor.errors.max_abs_error,
                pairs.iter().map(|(x, y)| (x - y).abs()).fold(0.0, f64::max),
            ),
            (tensor.errors.rmse, (noise / count).sqrt()),
            (tensor.errors.relative_error, (noise / signal).sqrt()),
            (tensor.zero_ratio, sum(|_, y| f64::from(y == 0.0)) / count),
            (tensor.positive_ratio, sum(|_, y| f64::from(y > 0.0)) / count),
            (tensor.negative_ratio, sum(|_, y| f64::from(y < 0.0)) / count),
        ];
        for (index, (reported, expected)) in figures.into_iter().enumerate() {
            let agrees =
                reported.map_or(!expected.is_finite(), |reported| close(reported, expected, 1e-5));
            assert!(agrees, "{case}: figure {index} is {reported:?}, not {expected}");
        }
        let cosine = sum(|x, y| x * y) / signal.sqrt() / sum(|_, y| y * y).sqrt();
        assert!(
            tensor.errors.cosine.map_or(cosine.is_nan(), |c| close(c, cosine, 1e-4)),
            "{case}: {:?}, not {cosine}",
            tensor.errors.cosine
        );
    }
}

#[test]
fn search_never_loses_to_fast_and_mostly_wins() {
    let mut wins = 0;
    for mut case in cases(4, &WIDTHS).filter(|case| case.options["scheme"] != "ternary").take(200) {
        let [fast, search] = ["fast", "search"].map(|effort| {
            case.options["effort"] = json!(effort);
            let pairs = case.matrix.values.iter().zip(quantize(&case).2);
            pairs.map(|(&weight, stored)| (f64::from(weight) - stored.value()).powi(2)).sum::<f64>()
        });
        assert!(search <= fast, "{case}: {search} against {fast}");
        wins += usize::from(search < fast);
    }
    assert!(wins > 120, "search won only {wins} times");
}
