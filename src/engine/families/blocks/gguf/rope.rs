//! RoPE, its scalings, and the sections of M-RoPE.

use crate::engine::base::error::Result;
use crate::engine::base::names::excerpt;
use crate::engine::families::blocks::Attention;
use crate::engine::ports::gguf::GgufSpec;
use crate::engine::spec::{Config, Rope, Scaling, unsupported};

/// Accepts RoPE that is unscaled, scaled linearly, or scaled by YaRN with its usual settings.
pub fn describe_rope(settings: &Config, attention: &Attention, spec: &mut GgufSpec) -> Result<()> {
    let Some(rope) = &attention.rope else { return Ok(()) };
    if let Scaling::Yarn { factor, .. } = rope.scaling {
        assume_yarn_gain(settings, rope, 1.0 + 0.1 * factor.max(1.0).ln())?;
        assume_yarn_ramp(settings)?;
    }
    write_rope(settings, rope, spec)
}

/// Also writes how many columns of each head are rotated.
pub fn describe_partial_rope(
    settings: &Config,
    attention: &Attention,
    spec: &mut GgufSpec,
) -> Result<()> {
    spec.size("rope.dimension_count", attention.rope.as_ref().map_or(0, |rope| rope.dims));
    describe_rope(settings, attention, spec)
}

/// llama.cpp works the gain out by itself.
pub fn assume_yarn_gain(settings: &Config, rope: &Rope, assumed: f64) -> Result<()> {
    let key = settings.spelling(&["attention_factor", "mscale"]);
    GgufSpec::ensure((rope.gain() / assumed - 1.0).abs() < 1e-5, key)
}

pub fn assume_yarn_ramp(settings: &Config) -> Result<()> {
    GgufSpec::assume(settings, "truncate", true)?;
    GgufSpec::assume(settings, "beta_fast", 32.0)?;
    GgufSpec::assume(settings, "beta_slow", 1.0)
}

/// The caller has checked those of YaRN's settings that its architecture does not read.
pub fn write_rope(settings: &Config, rope: &Rope, spec: &mut GgufSpec) -> Result<()> {
    spec.number("rope.freq_base", rope.theta);
    match rope.scaling {
        Scaling::None => {}
        Scaling::Linear { factor } => {
            spec.set("rope.scaling.type", "linear");
            spec.number("rope.scaling.factor", factor);
        }
        Scaling::Yarn { factor, context, beta_fast, beta_slow, .. } => {
            spec.set("rope.scaling.type", "yarn");
            spec.number("rope.scaling.factor", factor);
            spec.size("rope.scaling.original_context_length", context as usize);
            for (key, beta) in [("beta_fast", beta_fast), ("beta_slow", beta_slow)] {
                if settings.is_given(key) {
                    spec.number(&format!("rope.scaling.yarn_{key}"), beta);
                }
            }
        }
        _ => {
            let kind = excerpt(settings.rope_type());
            return Err(unsupported(format!("the rope scaling `{kind}` cannot be converted")));
        }
    }
    Ok(())
}

/// How M-RoPE shares a head's pairs among time, height and width, with the family's usual counts.
#[derive(Clone, Copy)]
pub enum Sections {
    Consecutive([usize; 3]),
    Interleaved([usize; 3]),
}

pub fn describe_sections(
    settings: &Config,
    attention: &Attention,
    kind: Sections,
    spec: &mut GgufSpec,
) -> Result<()> {
    const KEY: &str = "mrope_section";
    let pairs = attention.rope.as_ref().map_or(0, |rope| rope.dims / 2);
    let (Sections::Consecutive(usual) | Sections::Interleaved(usual)) = kind;
    let count = |count: &serde_json::Value| {
        count.as_u64().map(|count| count as usize).filter(|&count| count <= pairs)
    };
    let sections = match settings.list(KEY, count)? {
        Some(given) => given.try_into().map_err(|_| settings.refuse(KEY))?,
        None if usual.iter().sum::<usize>() == pairs => usual,
        None => [2, 1, 0].map(|extra| (pairs + extra) / 3),
    };
    GgufSpec::ensure(sections.iter().sum::<usize>() == pairs, KEY)?;
    if let Sections::Interleaved(_) = kind {
        // llama.cpp does not rotate a pair whose section is used up. In Qwen3-VL's releases that
        // affects two of the last three, which hardly rotate anyway.
        let turns = |pair: usize| pair / 3 < sections[pair % 3];
        GgufSpec::ensure((0..pairs.saturating_sub(3)).all(turns), KEY)?;
    }
    spec.sizes("rope.dimension_sections", sections.into_iter().chain([0]));
    Ok(())
}
