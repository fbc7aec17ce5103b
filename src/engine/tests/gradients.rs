//! The backward pass against differences of the forward one.

use std::path::Path;

use super::families::{check_all, every_family, open};
use super::math::{assert_close, cuda, drawn, with_score_terms};
use crate::engine::base::Progress;
use crate::engine::math::{AttentionSettings, CpuMath, Gradients, Qkv, Unary};
use crate::engine::model::{
    Backward, Batch, Model, Runner, Sequences, ValueGradients, Visited, approximated,
};
use crate::engine::spec::Op;

/// The loss, and its gradient at the output of the first layer's first matrix, once `change` is
/// added to that output.
fn loss_and_gradient(math: &impl Gradients, model: &Model, change: &[f32]) -> (f64, Vec<f32>) {
    let (spec, progress) = (model.spec(), Progress::default());
    let length = spec.max_length.min(20);
    // The first tokens may be padding, whose zeros a norm magnifies beyond any small step.
    let tokens = (0..2 * length).map(|at| (3 + at * 37 % (spec.vocabulary - 3)) as u32).collect();
    let text = Sequences { length, tokens };
    let runner = Runner::new(math, model, length, &progress).unwrap();
    let backward = Backward::new(&runner, length).unwrap();
    let layers =
        spec.body.iter().chain([&spec.head]).map(|layer| runner.load_whole(layer).unwrap());
    let layers = Vec::from_iter(layers);
    let step = spec.body[1].steps.iter().find(|step| matches!(step.op, Op::Linear { .. })).unwrap();

    let mut tape = Batch::of_text(&text, text.tokens.len()).remove(0);
    let replay =
        |tape| layers.iter().fold(tape, |tape, layer| backward.replay(layer, &tape).unwrap());
    let mut output = math.download(replay(tape.clone()).get(step.output)).unwrap();
    output.iter_mut().zip(change).for_each(|(value, change)| *value += change);
    tape.set(step.output, math.upload(output, step.output.width).unwrap());
    let values = replay(tape);

    let (logits, labels) = (values.get(spec.logits), &text.tokens);
    let scores = math.score([logits, logits], labels).unwrap();
    let loss = scores.iter().map(|score| f64::from(score.negative_log_likelihood[0])).sum();
    let mut pending =
        ValueGradients::from([(spec.logits.id, math.loss_gradient(logits, labels).unwrap())]);
    let mut found = Vec::new();
    for layer in layers.iter().rev() {
        let visit = &mut |visited: Visited<_>| {
            if let Visited::Product { shares, gradient, .. } = visited
                && step.op.matrix() == Some(shares[0].0)
            {
                found = math.download(gradient)?;
            }
            Ok(())
        };
        backward.propagate(layer, &values, &mut pending, visit).unwrap();
    }
    (loss, found)
}

fn check_differences(folder: &Path) {
    const LOSS_STEP: f32 = 0.02;
    let model = open(folder);
    let (_, gradient) = loss_and_gradient(&CpuMath::default(), &model, &[]);
    assert!(gradient.iter().all(|slope| slope.is_finite()));
    if !approximated(&model).is_empty() {
        return;
    }
    // A step along the gradient, and one along a third of its entries.
    for spacing in [1, 3] {
        let keep = |(at, slope): (usize, &f32)| if at % spacing == 0 { *slope } else { 0.0 };
        let direction = Vec::from_iter(gradient.iter().enumerate().map(keep));
        let squares: f32 = direction.iter().map(|slope| slope * slope).sum();
        let [above, below] = [LOSS_STEP, -LOSS_STEP].map(|step| {
            let change = Vec::from_iter(direction.iter().map(|slope| slope * step / squares));
            loss_and_gradient(&CpuMath::default(), &model, &change).0
        });
        let ratio = (above - below) / f64::from(2.0 * LOSS_STEP);
        assert!((ratio - 1.0).abs() < 0.01, "{ratio}");
    }
}

#[test]
fn gradients_foretell_how_the_fixtures_losses_change() {
    check_all("tests/fixtures/models", check_differences);
}

#[test]
#[ignore = "needs a folder of tiny models in QUANTD_TEST_FAMILIES"]
fn every_familys_gradients_foretell_how_its_loss_changes() {
    check_all(every_family(), check_differences);
}

fn check_derivatives(math: &impl Gradients) {
    use Unary::*;
    const STEP: f32 = 1.0 / 256.0;
    let points = [-2.3, -0.7, 0.6, 1.9];
    let functions = [Identity, Silu, Gelu, ReluSquared, Sigmoid, Tanh, Softplus, Exp, SignedSqrt];
    let others = [Scale(3.0), Shift(3.0), AtLeast(0.0), AtMost(0.0), Reciprocal, ExactGelu];
    for function in functions.into_iter().chain(others) {
        let at = |shift: f32| math.upload(points.map(|point| point + shift).into(), 4).unwrap();
        let [above, below] = [STEP, -STEP].map(|shift| {
            math.download(&math.elementwise(at(shift), function, None).unwrap()).unwrap()
        });
        let found = math.function_gradient(
            math.upload(vec![2.0 * STEP; 4], 4).unwrap(),
            &at(0.0),
            function,
        );
        for (at, found) in math.download(&found.unwrap()).unwrap().into_iter().enumerate() {
            assert!((found - (above[at] - below[at])).abs() < 1e-3 * STEP, "{function:?}");
        }
    }
}

#[test]
fn each_function_has_its_derivative() {
    check_derivatives(&CpuMath::default());
}

/// Two long sequences, with four query heads on two key heads and values of another size.
fn attention_gradients(math: &impl Gradients, sliding_window: Option<usize>) -> [Vec<f32>; 3] {
    const ROWS: usize = 2 * 601;
    let queries = drawn(math, [ROWS, 4 * 6], [-3.0, 3.0], 1);
    let keys = drawn(math, [ROWS, 2 * 6], [-3.0, 3.0], 2);
    let values = drawn(math, [ROWS, 2 * 10], [-1.0, 1.0], 3);
    let found = with_score_terms(math, ROWS, sliding_window, |terms| {
        math.attention_gradients(
            &drawn(math, [ROWS, 4 * 10], [-1.0, 1.0], 5),
            Qkv { queries: &queries, keys: &keys, values: &values },
            terms,
            AttentionSettings { head_dim: 6, scale: 0.4, sliding_window, weight_format: None },
            2,
        )
    });
    let Qkv { queries, keys, values } = found.unwrap();
    [queries, keys, values].map(|gradient| math.download(&gradient).unwrap())
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_finds_the_gradients_of_the_cpu() {
    let math = cuda();
    check_derivatives(&math);
    for window in [None, Some(70), Some(71)] {
        let expected = attention_gradients(&CpuMath::default(), window);
        for (found, expected) in attention_gradients(&math, window).iter().zip(&expected) {
            assert_close(found, expected, &format!("a window of {window:?}"));
        }
    }
    check_all("tests/fixtures/models", |folder| {
        let model = open(folder);
        let expected = loss_and_gradient(&CpuMath::default(), &model, &[]).1;
        assert_close(&loss_and_gradient(&math, &model, &[]).1, &expected, "gradients");
    });
}
