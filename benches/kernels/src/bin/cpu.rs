//! One core: quantd's kernels, error statistics included, beside candle's Q8_0 and unsloth-rs.

use std::hint::black_box;
use std::sync::Arc;
use std::time::Instant;

use candle_core::quantized::GgmlType;
use candle_core::quantized::k_quants::BlockQ8_0;
use quantd::bench::Case;
use quantd_benches::{Result, gaussian};
use unsloth_rs::kernels::ternary::{TernaryConfig, quantize_tensor};

/// The matrix of unsloth-rs's own example.
const SHAPE: [usize; 2] = [512, 2048];
const WEIGHTS: usize = SHAPE[0] * SHAPE[1];
const RUNS: usize = 101;

/// The median rate in billions of weights a second.
fn rate<T>(mut run: impl FnMut() -> T) -> f64 {
    let mut seconds: Vec<f64> = (0..RUNS)
        .map(|_| {
            let start = Instant::now();
            black_box(run());
            start.elapsed().as_secs_f64()
        })
        .collect();
    seconds.sort_by(f64::total_cmp);
    WEIGHTS as f64 / seconds[RUNS / 2] / 1e9
}

fn main() -> Result<()> {
    let weights = gaussian(WEIGHTS);
    let bytes = Arc::new(bytemuck::cast_slice(&weights).to_vec());
    let ours = |options: &str| -> Result<f64> {
        let case = Case::new(options, "F32", SHAPE, bytes.clone())?;
        Ok(rate(|| case.quantize_on_cpu()))
    };
    let candle = rate(|| {
        let mut blocks = vec![BlockQ8_0::zeros(); WEIGHTS / BlockQ8_0::BLCK_SIZE];
        BlockQ8_0::from_float(&weights, &mut blocks);
        blocks
    });
    let tensor =
        unsloth_candle::Tensor::from_slice(&weights, &SHAPE, &unsloth_candle::Device::Cpu)?;
    quantize_tensor(&tensor, &TernaryConfig::default())?;
    let unsloth = rate(|| quantize_tensor(&tensor, &TernaryConfig::default()));

    println!("G weights/s on one core, {SHAPE:?} F32");
    let races = [
        (r#"{"scheme":"int8","effort":"fast"}"#, "candle Q8_0", candle),
        (r#"{"scheme":"ternary","threshold":"absmax"}"#, "unsloth-rs", unsloth),
    ];
    for (options, peer, theirs) in races {
        let rate = ours(options)?;
        println!("{options:<44} {rate:5.2}  {peer} {theirs:.3}  {:.1}x", rate / theirs);
    }
    println!("{:<10} {:5.2}", "ternary", ours(r#"{"scheme":"ternary"}"#)?);
    for scheme in ["int8", "int4", "int2", "fp8", "fp8_block", "nvfp4", "mxfp4", "mxfp8"] {
        let with = |effort| ours(&format!(r#"{{"scheme":"{scheme}","effort":"{effort}"}}"#));
        println!("{scheme:<10} {:5.2} fast  {:5.2} search", with("fast")?, with("search")?);
    }
    Ok(())
}
