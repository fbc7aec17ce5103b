//! Each CUDA kernel beside the pinned host link and the card's own copy bandwidth.

use std::sync::Arc;

use half::bf16;
use quantd::bench::{Card, Case};
use quantd_benches::{Result, gaussian};

const SCHEMES: [(&str, &str); 10] = [
    ("int8", r#""scheme":"int8""#),
    ("int4", r#""scheme":"int4""#),
    ("int4 asym", r#""scheme":"int4","symmetric":false"#),
    ("int2", r#""scheme":"int2""#),
    ("fp8", r#""scheme":"fp8""#),
    ("fp8_block", r#""scheme":"fp8_block""#),
    ("nvfp4", r#""scheme":"nvfp4""#),
    ("mxfp4", r#""scheme":"mxfp4""#),
    ("mxfp8", r#""scheme":"mxfp8""#),
    ("ternary", r#""scheme":"ternary""#),
];
const THRESHOLDS: [&str; 4] = ["absmax", "absmean", "percentile", "mean_std"];
/// Several times the card's cache.
const ROWS: usize = 32_768;
const COPY_BYTES: usize = 1 << 29;

fn main() -> Result<()> {
    let mut card = Card::open()?;
    let link = COPY_BYTES as f64 / card.upload(COPY_BYTES)?;
    let copy = 2.0 * COPY_BYTES as f64 / card.copy(COPY_BYTES)?;
    println!(
        "{}: host link {:.1} GB/s; copy {:.0} GB/s read and written",
        card.name,
        link / 1e9,
        copy / 1e9
    );
    println!(
        "Each cell: bytes read and written as a share of copy, and float bytes as a multiple of the link"
    );
    let weights = gaussian(ROWS * 4096);
    for (dtype, cols) in [("BF16", 4096), ("F32", 4096), ("BF16", 4093)] {
        let floats = weights[..ROWS * cols].iter();
        let bytes: Arc<Vec<u8>> = Arc::new(match dtype {
            "F32" => floats.flat_map(|weight| weight.to_le_bytes()).collect(),
            _ => floats.flat_map(|&weight| bf16::from_f32(weight).to_le_bytes()).collect(),
        });
        let case = |options: String| Case::new(&options, dtype, [ROWS, cols], bytes.clone());
        let cell = |case: &Case, seconds: f64| {
            let share = (bytes.len() + case.stored_bytes) as f64 / seconds / copy;
            format!("{:5.0}% {:5.1}x", 100.0 * share, bytes.len() as f64 / seconds / link)
        };
        println!(
            "\n{dtype} {ROWS} x {cols}\n{:<20}{:>13} {:>13} {:>13}",
            "", "fast", "search", "dequantize"
        );
        for (name, options) in SCHEMES {
            let fast = case(format!(r#"{{{options},"effort":"fast"}}"#))?;
            let search = case(format!("{{{options}}}"))?;
            let seconds = [card.quantize(&fast)?, card.quantize(&search)?, card.dequantize(&fast)?];
            println!("{name:<20}{}", seconds.map(|seconds| cell(&fast, seconds)).join(" "));
        }
        for threshold in THRESHOLDS {
            let case = case(format!(r#"{{"scheme":"ternary","threshold":"{threshold}"}}"#))?;
            println!("ternary {threshold:<12}{}", cell(&case, card.quantize(&case)?));
        }
    }
    Ok(())
}
