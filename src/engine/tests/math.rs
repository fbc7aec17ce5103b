//! The algebra against plain F64.

use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use crate::engine::base::Progress;
use crate::engine::base::error::Error;
use crate::engine::kernels::cuda::Gpu;
use crate::engine::math::{
    ActivationFormat, ActivationScale, AttentionSettings, CpuMath, CudaMath, DistanceBias, Math,
    NormalEquations, Observed, Qkv, Quantizing, Runs, ScoreTerms, Unary, Window,
};
use crate::engine::scheme::ValueType;

pub fn assert_close(found: &[f32], expected: &[f32], what: &str) {
    let scale = expected.iter().fold(0f32, |peak, value| peak.max(value.abs()));
    assert_eq!(found.len(), expected.len(), "{what}");
    for (found, expected) in found.iter().zip(expected) {
        assert!((found - expected).abs() <= 1e-4 * scale, "{what}: {found} against {expected}");
    }
}

pub fn cuda() -> CudaMath {
    CudaMath::streams(&Gpu::open(0).unwrap(), 1).unwrap().remove(0)
}

fn check_draws_and_scores(math: &impl Math) {
    const TOKENS: usize = 300;
    let mut random = StdRng::seed_from_u64(1);
    let logits = [(); 2]
        .map(|()| (0..TOKENS).map(|_| random.random_range(20.0..26.0)).collect::<Vec<f32>>());
    let softmax = logits.each_ref().map(|logits| {
        let total: f64 = logits.iter().map(|&logit| f64::from(logit).exp()).sum();
        logits.iter().map(|&logit| f64::from(logit).exp() / total).collect::<Vec<_>>()
    });
    let upload = |model: usize, rows| math.upload(logits[model].repeat(rows), TOKENS).unwrap();
    let evenly: Vec<_> = (0..1000).map(|draw| (draw as f32 + 0.5) / 1000.0).collect();
    let drawn = math.sample(&upload(0, 1000), &evenly).unwrap();
    for (token, share) in (0..).zip(&softmax[0]) {
        let count = drawn.iter().filter(|&&drawn| drawn == token).count();
        assert!((count as f64 - 1000.0 * share).abs() < 1.01, "token {token}");
    }

    let score = |other| math.score([&upload(0, 1), &upload(other, 1)], &[7]).unwrap()[0];
    let divergence: f64 = softmax[0].iter().zip(&softmax[1]).map(|(p, q)| p * (p / q).ln()).sum();
    let expected = [divergence, -softmax[0][7].ln(), -softmax[1][7].ln()].map(|value| value as f32);
    let [original, result] = score(1).negative_log_likelihood;
    assert_close(&[score(1).kl_divergence, original, result], &expected, "scores");
    assert_eq!([score(0).kl_divergence, score(0).agreement, score(1).agreement], [0.0, 1.0, 0.0]);
}

/// Regresses outputs on inputs, with the outputs' true weights as the answer.
fn check_least_squares(math: &impl Quantizing) {
    let (rows, cols, tokens, progress) = (5, 150, 400, &Progress::default());
    let inputs = drawn(math, [tokens, cols], [-1.0, 1.0], 1);
    let weights = drawn(math, [cols, rows], [-1.0, 1.0], 2);
    let mut outputs = math.zeros(tokens, rows).unwrap();
    math.add_product(&mut outputs, [&inputs, &weights]).unwrap();
    let mut hessian = math.zeros(cols, cols).unwrap();
    math.add_hessian(&mut hessian, &inputs).unwrap();
    let mut cross = math.zeros(rows, cols).unwrap();
    math.add_transposed_product(&mut cross, [&outputs, &inputs]).unwrap();

    let order = Vec::from_iter(0..cols as u32);
    let diagonal = math.diagonal(&hessian).unwrap();
    let factor = math.cholesky(&hessian, &order, &diagonal, progress).unwrap().unwrap();
    let found = math.download(&math.solve(cross, &factor, progress).unwrap()).unwrap();
    let weights = math.download(&weights).unwrap();
    let expected = (0..rows).flat_map(|row| weights[row..].iter().step_by(rows).copied());
    assert_close(&found, &Vec::from_iter(expected), "weights");

    progress.cancel();
    assert!(matches!(math.cholesky(&hessian, &order, &diagonal, progress), Err(Error::Cancelled)));
    assert!(matches!(math.solve(inputs, &factor, progress), Err(Error::Cancelled)));

    let values = math.upload(vec![3.0, -4.0, 0.0, 0.0], 4).unwrap();
    let factors = math.download(&math.inverse_rms(&values, 2, 0.25).unwrap()).unwrap();
    assert_close(&factors, &[12.75f32.sqrt().recip(), 2.0], "inverse RMS");
}

/// The rows are longer than one strip of a GPU's Hessian, and no multiple of what a thread loads.
fn check_sums(math: &impl Quantizing, tolerance: f64) {
    let (tokens, cols, compared) = (9, 2051, 3);
    let inputs = drawn(math, [tokens, cols], [0.5, 1.0], 1);
    let errors = drawn(math, [tokens, compared], [1.0, 3.0], 2);
    let weights = drawn(math, [tokens, 1], [0.1, 3.0], 4);
    let mut sums = NormalEquations::new(math, cols, compared).unwrap();
    for weights in [&weights, &math.upload(vec![1.0; tokens], 1).unwrap()] {
        let observed = Observed { inputs: &inputs, errors: &errors, weights };
        math.add_observed(&mut sums, observed).unwrap();
    }

    let exact = |matrix| Vec::from_iter(math.download(matrix).unwrap().into_iter().map(f64::from));
    let [inputs, errors, weights, hessian, products] =
        [&inputs, &errors, &weights, &sums.hessian, &sums.products].map(exact);
    let check = |found: f64, left: &dyn Fn(usize) -> f64, col: usize| {
        let term = |at: usize| left(at) * inputs[at * cols + col] * (weights[at].powi(2) + 1.0);
        let expected: f64 = (0..tokens).map(term).sum();
        assert!((found / expected - 1.0).abs() < tolerance, "{found} against {expected}");
    };
    for col in 0..cols {
        for row in [col, col.max(2047), cols - 1] {
            check(hessian[row * cols + col], &|at| inputs[at * cols + row], col);
        }
        for row in 0..compared {
            let error = |at: usize| errors[at * compared + row];
            check(products[row * cols + col], &error, col);
        }
    }
}

#[test]
fn a_regression_sums_each_token_with_its_weight() {
    let math = CpuMath::with_integers();
    check_sums(&math, 1e-5);
    math.allow_fast_products(true).unwrap();
    check_sums(&math, 1e-3);
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_sums_a_regression_in_f32_and_in_bf16() {
    let math = cuda();
    check_sums(&math, 1e-5);
    math.allow_fast_products(true).unwrap();
    check_sums(&math, 1e-2);
}

#[test]
fn least_squares_find_the_true_weights_and_stop_when_cancelled() {
    check_least_squares(&CpuMath::default());
}

#[test]
fn draws_and_scores_follow_the_softmax() {
    check_draws_and_scores(&CpuMath::default());
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_samples_scores_and_solves() {
    let math = cuda();
    check_draws_and_scores(&math);
    check_least_squares(&math);
}

/// Llama 3.1 405B's down projections have 53,248 columns.
#[test]
#[ignore = "needs a GPU with 24 GiB"]
fn gpu_solves_with_more_entries_than_32_bits_count() {
    const DAMPING: f32 = 1000.0;
    let (math, cols, progress) = (cuda(), 53_248, &Progress::default());
    let input = drawn(&math, [1, cols], [-1.0, 1.0], 1);
    let mut hessian = math.zeros(cols, cols).unwrap();
    math.add_hessian(&mut hessian, &input).unwrap();
    let order = Vec::from_iter(0..cols as u32);
    let diagonal = Vec::from_iter(math.diagonal(&hessian).unwrap().iter().map(|it| it + DAMPING));
    let factor = math.cholesky(&hessian, &order, &diagonal, progress).unwrap().unwrap();

    // The input is an eigenvector of its own damped Hessian.
    let values = math.download(&input).unwrap();
    let eigenvalue = DAMPING + values.iter().map(|value| value * value).sum::<f32>();
    let product = math.upload(values.iter().map(|value| value * eigenvalue).collect(), cols);
    let found = math.download(&math.solve(product.unwrap(), &factor, progress).unwrap()).unwrap();
    let worst = found.iter().zip(&values).map(|(a, b)| (a - b).abs()).max_by(f32::total_cmp);
    assert!(worst.unwrap() < 0.01, "the solution is off by {worst:?}");
}

/// Makes values from `low` to `high` that are the same on any device.
pub fn drawn<M: Math>(
    math: &M,
    [rows, cols]: [usize; 2],
    [low, high]: [f32; 2],
    seed: u64,
) -> M::Matrix {
    let mut random = StdRng::seed_from_u64(seed);
    math.upload((0..rows * cols).map(|_| random.random_range(low..high)).collect(), cols).unwrap()
}

/// Draws the sinks, mixes and table for four heads. A window of odd width gets a sink for each head,
/// and one of even width a sink for each query and a bias by distance.
pub fn with_score_terms<M: Math, T>(
    math: &M,
    queries: usize,
    window: Option<usize>,
    visit: impl FnOnce(ScoreTerms<&M::Matrix>) -> T,
) -> T {
    let is_by_query = window.is_some_and(|width| width.is_multiple_of(2));
    let sinks = drawn(math, [if is_by_query { queries } else { 1 }, 4], [0.0, 9.0], 4);
    let mixes = &drawn(math, [queries, 4 * 3], [-2.0, 2.0], 6);
    let table = &drawn(math, [50, 3], [-2.0, 2.0], 7);
    let by_distance = is_by_query.then_some(DistanceBias { mixes, table });
    visit(ScoreTerms { sinks: window.and(Some(&sinks)), by_distance })
}

/// Two sequences, with four query heads on two key heads and values of another size.
fn attended(math: &impl Math, first_position: usize, sliding_window: Option<usize>) -> Vec<f32> {
    const POSITIONS: usize = 1101;
    let rows = 2 * (POSITIONS - first_position);
    let queries = drawn(math, [rows, 4 * 6], [-3.0, 3.0], 1);
    let keys = drawn(math, [2 * POSITIONS, 2 * 6], [-3.0, 3.0], 2);
    let values = drawn(math, [2 * POSITIONS, 2 * 70], [-1.0, 1.0], 3);
    let output = with_score_terms(math, rows, sliding_window, |terms| {
        math.attend(
            Qkv { queries: &queries, keys: &keys, values: &values },
            terms,
            AttentionSettings { head_dim: 6, scale: 0.4, sliding_window, weight_format: None },
            Window { sequences: 2, first_position },
        )
    });
    math.download(&output.unwrap()).unwrap()
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_attends_to_long_sequences_as_the_cpu_does() {
    let math = cuda();
    let windows = [None, Some(77), Some(130), Some(601)];
    for (first, window) in
        [0, 501, 1100].into_iter().flat_map(|first| windows.map(|it| (first, it)))
    {
        let what = format!("from {first} on, with a window of {window:?}");
        assert_close(
            &attended(&math, first, window),
            &attended(&CpuMath::default(), first, window),
            &what,
        );
    }
}

/// Two sequences that take several parts on a GPU, with four query heads on two key heads. A token that
/// sees everything gets what it would get from causal attention, if it came last.
fn check_attention_both_ways(math: &impl Math) {
    let attention =
        AttentionSettings { head_dim: 6, scale: 0.4, sliding_window: None, weight_format: None };
    for positions in [1, 7, 601] {
        let queries = drawn(math, [2 * positions, 4 * 6], [-3.0, 3.0], 1);
        let keys = drawn(math, [2 * positions, 2 * 6], [-3.0, 3.0], 2);
        let values = drawn(math, [2 * positions, 2 * 10], [-1.0, 1.0], 3);
        let inputs = Qkv { queries: &queries, keys: &keys, values: &values };
        let found = math.attend_both_ways(inputs, attention, 2).unwrap();
        let last = Window { sequences: 2, first_position: positions - 1 };
        for position in [0, positions / 2, positions - 1].map(|position| position as u32) {
            let rows =
                |matrix| math.select_rows(matrix, &[2 * position, 2 * position + 1]).unwrap();
            let alone = Qkv { queries: &rows(&queries), ..inputs };
            let expected = math.attend(alone, ScoreTerms::NONE, attention, last).unwrap();
            let [found, expected] = [rows(&found), expected].map(|it| math.download(&it).unwrap());
            assert_close(&found, &expected, &format!("position {position} of {positions}"));
        }
    }
}

/// The expected values are each input times the standard normal distribution function of it.
fn check_exact_gelu(math: &impl Math) {
    let inputs = math.upload(vec![-2.5, -1.0, 0.0, 0.5, 1.0], 5).unwrap();
    let found = math.download(&math.elementwise(inputs, Unary::ExactGelu, None).unwrap()).unwrap();
    assert_close(&found, &[-0.015_524, -0.158_655, 0.0, 0.345_731, 0.841_345], "GELU");
}

#[test]
fn an_encoder_attends_both_ways_and_has_the_exact_gelu() {
    check_attention_both_ways(&CpuMath::default());
    check_exact_gelu(&CpuMath::default());
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_attends_both_ways_and_has_the_exact_gelu() {
    let math = cuda();
    check_attention_both_ways(&math);
    check_exact_gelu(&math);
}

/// The second of two calls, which goes on from the first's state.
fn scanned(math: &impl Math, key_dim: usize, has_rates: bool, decays: usize) -> Vec<f32> {
    const ROWS: usize = 3 * 20;
    let [queries, keys] = [1, 2].map(|seed| drawn(math, [ROWS, 2 * key_dim], [-0.1, 0.1], seed));
    let values = drawn(math, [ROWS, 4 * 21], [-1.0, 1.0], 3);
    let decays = drawn(math, [ROWS, 4 * decays], [0.9, 1.0], 4);
    let rates = has_rates.then(|| drawn(math, [ROWS, 4], [0.0, 1.0], 5));
    let inputs = Qkv { queries: &queries, keys: &keys, values: &values };
    let mut state = math.zeros(3, key_dim * 4 * 21).unwrap();
    let [_, second] = [(); 2].map(|()| math.scan(inputs, &decays, rates.as_ref(), &mut state));
    math.download(&second.unwrap()).unwrap()
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_scans_wide_states_as_the_cpu_does() {
    let math = cuda();
    let by_head = [(128, true, 1), (128, false, 1), (96, true, 1), (7, true, 1), (512, false, 1)];
    for (key_dim, has_rates, decays) in by_head.into_iter().chain([(128, true, 128), (7, true, 7)])
    {
        let expected = scanned(&CpuMath::default(), key_dim, has_rates, decays);
        let found = scanned(&math, key_dim, has_rates, decays);
        assert_close(&found, &expected, &format!("{key_dim} keys with {decays} decays"));
    }
}

fn normalized_and_summed(math: &impl Math, run: usize) -> [Vec<f32>; 4] {
    let values = drawn(math, [3, 3 * run], [-1.0, 2.0], 1);
    let gains = drawn(math, [1, run], [0.5, 2.0], 2);
    let found = [
        math.rms_norm(&values, run, Some(&gains), 1e-6),
        math.inverse_rms(&values, run, 1e-6),
        math.rearrange(&values, Runs::Sum { run: 1, times: run }),
        math.softmax(drawn(math, [3, 3 * run], [190.0, 200.0], 3), run),
    ];
    found.map(|matrix| math.download(&matrix.unwrap()).unwrap())
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_sums_short_and_long_runs_as_the_cpu_does() {
    let math = cuda();
    for run in [5, 70, 1001] {
        let expected = normalized_and_summed(&CpuMath::default(), run);
        for (found, expected) in normalized_and_summed(&math, run).iter().zip(&expected) {
            assert_close(found, expected, &format!("runs of {run}"));
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_products_pass_nan_on() {
    let math = cuda();
    math.allow_fast_products(true).unwrap();
    let mut hessian = math.zeros(2, 2).unwrap();
    // This is the NaN that a GPU computes.
    let inputs = math.upload(vec![3.0, f32::from_bits(0x7fff_ffff)], 2).unwrap();
    math.add_hessian(&mut hessian, &inputs).unwrap();
    let diagonal = math.diagonal(&hessian).unwrap();
    assert!(diagonal[0] == 9.0 && diagonal[1].is_nan(), "{diagonal:?}");
}

/// Every level of a type that is not negative, written out.
fn magnitudes(value: ValueType) -> Vec<f64> {
    let e4m3 =
        |code: i32| f64::from(code % 8 + 8 * (code / 8).min(1)) * 2f64.powi((code / 8).max(1) - 10);
    match value {
        ValueType::E4M3 => (0..127).map(e4m3).collect(),
        _ => vec![0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0],
    }
}

fn check_activations(math: &impl Math) {
    use ActivationScale::{E4m3, Fixed, Peak, PowerOfTwo};
    const COLS: usize = 1184;
    let matrix = drawn(math, [3, COLS], [-9.0, 7.0], 5);
    let values = math.download(&matrix).unwrap();
    assert_eq!(
        math.peak(&matrix).unwrap(),
        values.iter().fold(0.0, |peak, value| value.abs().max(peak))
    );
    assert!(math.peak(&math.upload(vec![1.0, f32::NAN, 2.0], 3).unwrap()).unwrap().is_nan());
    let nearest = |levels: &[f64], wanted: f64| {
        let distance = |level: &&f64| (*level - wanted.abs()).abs();
        levels.iter().min_by(|a, b| distance(a).total_cmp(&distance(b))).unwrap().copysign(wanted)
    };
    let e4m3 = magnitudes(ValueType::E4M3);
    for (value, run, scale) in [
        (ValueType::E4M3, None, Fixed(0.013)),
        (ValueType::E4M3, None, Peak),
        (ValueType::E4M3, Some(32), PowerOfTwo),
        (ValueType::E2M1, Some(32), PowerOfTwo),
        (ValueType::E2M1, Some(16), E4m3(300.0)),
    ] {
        let (format, levels) = (ActivationFormat { value, run, scale }, magnitudes(value));
        let top = levels[levels.len() - 1];
        let round = |run: &[f32]| {
            let peak = run.iter().fold(0.0, |peak, &value| f64::from(value).abs().max(peak));
            let step = match scale {
                Fixed(step) => step.into(),
                Peak => peak / top,
                PowerOfTwo => ((peak * 8.0 / 7.0).log2().floor() - top.log2().floor()).exp2(),
                E4m3(global) => nearest(&e4m3, peak / top * f64::from(global)) / f64::from(global),
            };
            Vec::from_iter(
                run.iter().map(|&value| (nearest(&levels, f64::from(value) / step) * step) as f32),
            )
        };
        let expected = Vec::from_iter(values.chunks(run.unwrap_or(COLS)).flat_map(round));
        let found = math.download(&math.round_activations(&matrix, format).unwrap()).unwrap();
        assert_close(&found, &expected, &format!("{format:?}"));
    }
}

#[test]
fn activations_go_to_the_nearest_level() {
    check_activations(&CpuMath::default());
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_rounds_activations_to_the_nearest_level() {
    check_activations(&cuda());
}
