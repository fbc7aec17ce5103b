//! Tells a model's statistics from its weights, for a model of no known family.
//!
//! A normalizer's deviations or a scale for each channel may have any shape. Their values differ by
//! orders of magnitude and each matters by itself, so one shared scale would turn the small ones to zero.

/// A layer's matrix has one of these names. Digits at the end of a word do not count.
const WEIGHTS: [&str; 4] = ["weight", "weights", "kernel", "w"];
const STATISTICS: &str = "\
    alpha avg beta bias biases count cov covariance cos deviation ema freq freqs gain gamma high \
    loc logstd logvar low mask max maximum mean means median min minimum mu norm offset quantile \
    quantiles rms running scale scales shift sigma sin stats std stddev stds temperature var variance";
/// These end the name of a statistic of some weights, as in `weight_scale`.
const OF_WEIGHTS: &str = "bias mask scale scales";
/// Modules that hold nothing but statistics, however those are named.
const NORMALIZERS: &str = "\
    norm normalization normalize normalizer normaliser rms scaler statistics stats unnormalize \
    unnormalizer";

fn words(part: &str) -> impl Iterator<Item = &str> {
    let words = part.split('_').map(|word| word.trim_end_matches(|c: char| c.is_ascii_digit()));
    words.filter(|word| !word.is_empty())
}

fn has_word(part: &str, list: &str) -> bool {
    words(part).any(|word| list.split(' ').any(|listed| listed == word))
}

/// `LayerNorm`, `norm_q` and `ln_1` are norms, but `norm_proj` is not.
fn is_norm(module: &str) -> bool {
    let is_so_called = |word: &str| word.ends_with("norm") || ["ln", "bn", "gn"].contains(&word);
    words(module).any(is_so_called) && !has_word(module, "dense fc linear mlp proj")
}

/// GPT-2 and its kin save a causal mask as floats, which is a tenth of gpt2's file. It is read only
/// for which of its values are zero, and quantizing leaves that as it is.
fn is_causal_mask(name: &str, shape: &[u64]) -> bool {
    name.ends_with(".attn.bias") && matches!(shape, [1, 1, rows, columns] if rows == columns)
}

/// Whether a tensor of two axes or more holds something other than a layer's weights. `bias_shape`
/// is that of the tensor `bias` in the same module, if there is one.
pub fn holds_statistics(name: &str, shape: &[u64], bias_shape: Option<&[u64]>) -> bool {
    let name = name.to_lowercase();
    let mut parts = name.rsplit(['.', '/']);
    let (own, mut modules) = (parts.next().unwrap_or_default(), parts);
    let is_vector = shape.iter().filter(|&&extent| extent > 1).count() <= 1;
    let last_word = words(own).last().unwrap_or_default();
    if WEIGHTS.contains(&last_word) {
        // A layer with one output has a vector for its matrix. A norm calls its gains `weight` too,
        // and has a bias of the same shape if it has one.
        let module = modules.next().unwrap_or_default();
        let is_matrix =
            shape.len() == 2 && words(own).count() == 1 && !has_word(module, OF_WEIGHTS);
        return (is_vector && !is_matrix) || is_norm(module) || bias_shape == Some(shape);
    }
    // Names such as `weight_ih_l0` and `weight_mu` are a matrix's, but `weight_g` is its rows' norms.
    let is_of_weights =
        words(own).any(|word| WEIGHTS.contains(&word)) && !has_word(last_word, OF_WEIGHTS);
    let is_quantile =
        own.strip_prefix('q').is_some_and(|it| it.len() == 2 && it.parse::<u8>().is_ok());
    let is_named_so =
        is_quantile || has_word(own, STATISTICS) || modules.any(|it| has_word(it, NORMALIZERS));
    is_vector || (is_named_so && !is_of_weights && !is_causal_mask(&name, shape))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn statistics_are_told_from_weights_whatever_their_shape() {
        let statistics: [(&str, &[u64]); 15] = [
            ("action.q01", &[16, 14]),
            ("layer_scale.weight", &[1, 96]),
            ("channel_weights", &[1, 64, 1, 1]),
            ("norm_q.weight", &[8, 64]),
            ("fc.weight_scale", &[256, 4]),
            ("obs_std", &[1, 48]),
            ("obs_normalizer._mean", &[10, 48]),
            ("normalize_inputs.buffer_state.q01", &[16, 14]),
            ("running_mean_std.running_var", &[3, 84, 84]),
            ("blocks.0.layer_scale_1", &[96, 1, 1]),
            ("anything", &[1, 64, 1, 1]),
            ("conv.weight_g", &[1, 1, 128]),
            ("encoder.LayerNorm.weight", &[32, 32]),
            ("norm2.weight", &[1, 64, 1, 1]),
            ("blocks.0.attn.bias", &[1, 12, 64, 64]),
        ];
        let weights: [(&str, &[u64]); 11] = [
            ("h.0.attn.bias", &[1, 1, 64, 64]),
            ("w", &[256, 48]),
            ("w", &[1, 4096]),
            ("W1", &[256, 48]),
            ("projection", &[256, 48]),
            ("actor.log_std.weight", &[8, 256]),
            ("value_net.weight", &[1, 256]),
            ("lstm.weight_ih_l0", &[512, 64]),
            ("noisy.weight_sigma", &[256, 256]),
            ("norm1.linear.weight", &[1536, 256]),
            ("params/Dense_0/kernel", &[48, 256]),
        ];
        for (cases, expected) in [(&statistics[..], true), (&weights[..], false)] {
            for (name, shape) in cases {
                assert_eq!(holds_statistics(name, shape, None), expected, "{name}");
            }
        }
        assert!(holds_statistics("1.weight", &[32, 32], Some(&[32, 32])));
        assert!(!holds_statistics("1.weight", &[32, 32], Some(&[32])));
    }
}
