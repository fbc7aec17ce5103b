"""Calibration on samples, and the figures and the limits that come of it."""

import numpy as np
import pytest
from onnx import numpy_helper
from safetensors.numpy import save_file

from support.graphs import correlated, model, node, normal, perceptron, run, weight
from support.harness import codes

SAMPLES, UNSEEN = {"x": correlated(1024, 64)}, {"x": correlated(512, 64, seed=7)}
INT4 = ("--scheme", "int4")


def test_calibration_halves_the_error_and_the_report_has_both_figures(bench):
    plain = bench.quantize(perceptron(), *INT4)
    assert codes(plain.report["warnings"]) == {"not_evaluated"}
    result = bench.quantize(perceptron(), *INT4, "--strict", samples=SAMPLES)
    [[plain_error], [error]] = plain.errors(UNSEEN), result.errors(UNSEEN)
    assert error < plain_error / 2
    quality = result.report["output_quality"]
    assert (quality["calibration_samples"], quality["samples"]) == (768, 256)
    assert quality["relative_error"] == pytest.approx(error, rel=0.15)
    assert quality["plain_relative_error"] == pytest.approx(plain_error, rel=0.15)
    [[found], [expected]] = run(result.path, UNSEEN), run(result.original, UNSEEN)
    agreement = np.mean(found.argmax(-1) == expected.argmax(-1))
    cosine = np.vdot(found, expected) / np.linalg.norm(found) / np.linalg.norm(expected)
    [output] = quality["outputs"]
    assert output["top1_agreement"] == pytest.approx(agreement, abs=0.04)
    assert 1 - output["cosine"] == pytest.approx(1 - cosine, rel=0.3)


def test_samples_give_the_same_result_however_they_are_saved(bench):
    source, x = bench.save(perceptron()), np.round(SAMPLES["x"][:64] * 8)
    expected = bench.quantize(source, samples={"x": x}).path.read_bytes()
    ways = {
        "compressed.npz": lambda path: np.savez_compressed(path, x=x),
        "unnamed.npz": lambda path: np.savez(path, x),
        "doubles by column.npz": lambda path: np.savez(path, x=np.asfortranarray(x, np.float64)),
        "integers.npz": lambda path: np.savez(path, x=x.astype(np.int16)),
        "labelled.npz": lambda path: np.savez(path, x=x, labels=np.array(["cat"] * 64)),
        "alone.npy": lambda path: np.save(path, x),
        "halves.safetensors": lambda path: save_file({"x": x.astype(np.float16)}, path),
    }
    for name, save in ways.items():
        save(bench.folder / name)
        assert bench.quantize(source, samples=bench.folder / name).path.read_bytes() == expected
    np.savez(source.with_name("samples.npz"), x=x)
    beside = bench.quantize(source.parent)
    assert {file.name: file.read_bytes() for file in beside.folder.iterdir()} == {
        "model.onnx": expected
    }


@pytest.mark.parametrize("shape", [[1, 64], [4, 64], [64]], ids=str)
def test_a_graph_may_fix_its_batch_or_have_none(bench, shape):
    source = model([node("MatMul", "x w", "y")], {"x": shape}, {"y": shape}, [weight("w", 64, 64)])
    quality = bench.quantize(source, samples={"x": normal(64, 64)}).report["output_quality"]
    assert quality["samples"] == 16
    assert 0.002 < quality["relative_error"] < 0.02


def with_tokens():
    nodes = [node("Gather", "w ids", "h"), node("Add", "h x", "y")]
    inputs = {"ids": (np.int64, ["n"]), "x": ["n", 64]}
    return model(nodes, inputs, {"y": ["n", 64]}, [weight("w", 100, 64)])


def test_bad_samples_are_refused_with_their_cause(bench):
    source, ids, x = bench.save(with_tokens()), np.arange(32), normal(32, 64)
    ragged = np.array([[1], [1, 2]] * 16, dtype=object)
    causes = [
        ({"x": x}, "the graph's inputs are `ids`, `x`, and the file has `x`"),
        ({"ids": ids, "x": x[:, :60]}, "[32, 60], and the input `x` takes [any, 64]"),
        ({"ids": ids[:20], "x": x}, "20 and 32 rows"),
        ({"ids": ids[:3], "x": x[:3]}, "there are 3 samples"),
        ({"ids": ids + 0.5, "x": x}, "it holds F64, and the input `ids` takes I64"),
        ({"ids": ragged, "x": x}, "pad them to one length"),
        ({"ids": ids, "x": x.astype(">f4")}, "little-endian"),
        ({"ids": ids, "x": np.where(ids[:, None] == 5, np.nan, x)}, "row 5 has the value NaN"),
        ({"ids": ids + 2**40, "x": x}, "which the graph cannot take"),
        ({"ids": ids + 100, "x": x}, "the graph does not run on the samples"),
        (source, "expected a file from numpy.savez"),
    ]
    for samples, cause in causes:
        assert cause in bench.refusal(source, samples=samples)


def test_an_operator_that_cannot_run_is_named_and_bars_only_samples(bench):
    for op, attributes, cause in [
        ("Celu", {}, "operators `Celu`"),
        ("RandomNormalLike", {}, "draws random numbers with `RandomNormalLike`"),
    ]:
        source = perceptron()
        source.graph.node[1].CopyFrom(node(op, "p0", "h1", **attributes))
        assert cause in bench.refusal(source, samples=SAMPLES)
        assert bench.quantize(source).report["summary"]["quantized_count"] == 3


def test_a_graph_that_wants_a_terabyte_fails_alone(bench):
    source = perceptron()
    source.graph.initializer.append(numpy_helper.from_array(np.array([1 << 30, 1, 8]), "huge"))
    source.graph.node[-1].output[0] = "small"
    source.graph.node.append(node("Expand", "small huge", "y"))
    assert "MiB of memory" in bench.refusal(source, samples=SAMPLES)


def policy():
    """Its actions' values share an offset that makes any error look small."""
    source = perceptron()
    source.graph.initializer.append(numpy_helper.from_array(np.float32(1000), "offset"))
    source.graph.node[-1].output[0] = "advantages"
    source.graph.node.append(node("Add", "advantages offset", "y"))
    return source


def test_changed_answers_lower_the_grade_and_miss_their_limit_though_the_error_is_tiny(bench):
    flags = [*INT4, "--effort", "search", "--strict", "--max-output-error", 0.01]
    result = bench.quantize(
        policy(), *flags, "--min-top1-agreement", 0.97, samples=SAMPLES, status=3
    )
    quality = result.report["output_quality"]
    assert quality["relative_error"] < 0.002
    assert quality["grade"] in ("fair", "poor")
    checks = {check["name"]: check["passed"] for check in result.report["checks"]}
    assert checks == {"max_output_error": True, "min_top1_agreement": False}


def test_a_result_whose_outputs_collapse_fails_with_no_limit_given(bench):
    """The output is the small difference of two large products."""
    large = normal(64, 64)
    constants = [
        numpy_helper.from_array(large + it * normal(64, 64, seed=1), f"w{it}") for it in (0, 0.01)
    ]
    nodes = [node("MatMul", "x w0", "a"), node("MatMul", "x w0.01", "b"), node("Sub", "a b", "y")]
    source = model(nodes, {"x": ["n", 64]}, {"y": ["n", 64]}, constants)
    report = bench.quantize(
        source, *INT4, "--strict", samples={"x": normal(64, 64)}, status=3
    ).report
    assert report["output_quality"]["grade"] == "broken"
    assert [(check["name"], check["passed"]) for check in report["checks"]] == [("grade", False)]


def test_the_one_weight_that_causes_the_error_gets_a_wider_form(bench):
    """A huge feature, which the first product ignores, leaves the others no levels."""
    source = perceptron([256] * 10)
    first = numpy_helper.to_array(source.graph.initializer[0]).copy()
    first[0] = 0
    source.graph.initializer[0].CopyFrom(numpy_helper.from_array(first, "w0"))
    samples, unseen = ({"x": normal(256, 256, seed=it)} for it in (0, 1))
    samples["x"][:, 0] = unseen["x"][:, 0] = 200
    strict = bench.quantize(source, "--strict", samples=samples)
    result = bench.quantize(source, samples=samples)
    assert [name for name, (_, why) in result.outcomes().items() if why] == ["w0"]
    assert result.outcomes()["w0"] == ("int8", "output_error")
    assert result.errors(unseen)[0] < strict.errors(unseen)[0] / 3


def test_smallest_finds_a_mix_between_the_schemes_that_holds_its_limit(bench):
    source = bench.save(perceptron([64, 128, 128, 128, 128, 8]))
    narrow, wide = (
        bench.quantize(source, "--scheme", scheme, "--strict", samples=SAMPLES)
        for scheme in ("int4", "int8")
    )
    limit = 0.7 * narrow.errors(UNSEEN)[0]
    result = bench.quantize(source, "--smallest", "--max-output-error", limit, samples=SAMPLES)
    assert result.errors(UNSEEN)[0] < 1.1 * limit
    sizes = [it.path.stat().st_size for it in (narrow, result, wide)]
    assert sizes[0] < sizes[1] < sizes[2]
    tried = result.report["output_quality"]["mixes_tried"]
    assert [mix["output_bytes"] for mix in tried if mix["chosen"]] == [sizes[1]]

    for samples in (SAMPLES, None):
        fitted = bench.quantize(source, "--target-bytes", sizes[1], samples=samples)
        assert sizes[0] < fitted.path.stat().st_size <= sizes[1]
    exact = bench.quantize(source, "--smallest", "--max-output-error", 0, samples=SAMPLES)
    assert exact.errors(UNSEEN) == [0]
