"""Each use of a weight in a graph, against ONNX Runtime's outputs and its fused operators."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from support.graphs import (
    fused_operators,
    graph,
    model,
    node,
    normal,
    operators,
    perceptron,
    relative_error,
    residual_network,
    run,
    scalar,
    weight,
)

ROWS = {"x": ["n", 512]}, {"y": ["n", 512]}
TOKENS = {"x": (np.int64, ["n", 6])}
MOST_ERROR = {"int8": 0.04, "int4": 0.16}


def branch(name):
    """Both branches call their own weight `own`, and the first also takes one from outside."""
    own = weight(name, 512, 512)
    own.name = "own"
    nodes = [node("MatMul", "x own", f"{name}.h"), node("MatMul", f"{name}.h w", f"{name}.y")]
    return graph(nodes, {}, {f"{name}.y": ["n", 512]}, [own])


def loop_body():
    nodes = [node("MatMul", "h w", "p"), node("Tanh", "p", "next"), node("Identity", "go", "on")]
    inputs = {"step": (np.int64, []), "go": (np.bool_, []), "h": ["n", 512]}
    return graph(nodes, inputs, {"on": (np.bool_, []), "next": ["n", 512]})


W, B = weight("w", 512, 512), weight("b", 512)
GRAPHS = {
    "matmul": model([node("MatMul", "x w", "y")], *ROWS, [W]),
    "opset 11": model([node("MatMul", "x w", "y")], *ROWS, [W], opset=11),
    "opset 21": model([node("MatMul", "x w", "y")], *ROWS, [W], opset=21),
    "opset 9": model([node("MatMul", "x w", "y")], *ROWS, [W], opset=9),
    "gemm": model([node("Gemm", "x w b", "y")], *ROWS, [W, B]),
    "gemm of rows": model([node("Gemm", "x w b", "y", transB=1)], *ROWS, [W, B]),
    "scaled gemm": model([node("Gemm", "x w b", "y", alpha=0.5, beta=2.0)], *ROWS, [W, B]),
    "constant node": model([node("Constant", "", "w", value=W), node("MatMul", "x w", "y")], *ROWS),
    "behind a transpose": model(
        [node("Identity", "w", "v"), node("Transpose", "v", "t"), node("MatMul", "x t", "y")],
        *ROWS,
        [W],
    ),
    "cut in two": model(
        [node("Split", "w", "top bottom"), node("Gemm", "x bottom", "y", transB=1)],
        ROWS[0],
        {"y": ["n", 256]},
        [W],
    ),
    "shared both ways": model(
        [node("MatMul", "x w", "h"), node("Gemm", "h w", "y", transB=1)], *ROWS, [W]
    ),
    "also an output": model(
        [node("MatMul", "x w", "y")], ROWS[0], ROWS[1] | {"w": [512, 512]}, [W]
    ),
    "also an input": model([node("MatMul", "x w", "y")], ROWS[0] | {"w": [512, 512]}, ROWS[1], [W]),
    "if": model(
        [
            node("ReduceSum", "x", "sum", keepdims=0),
            node("Greater", "sum zero", "which"),
            node("If", "which", "y", then_branch=branch("a"), else_branch=branch("b")),
        ],
        *ROWS,
        [W, scalar("zero", np.float32(0))],
    ),
    "loop": model(
        [node("Loop", "steps yes x", "y", body=loop_body())],
        *ROWS,
        [W, scalar("steps", 2), scalar("yes", True)],
    ),
    "embedding": model([node("Gather", "w x", "y")], TOKENS, {"y": ["n", 6, 512]}, [W]),
    "tied head": model(
        [node("Gather", "w x", "h"), node("Transpose", "w", "t"), node("MatMul", "h t", "y")],
        TOKENS,
        {"y": ["n", 6, 512]},
        [W],
    ),
    "halves": model(
        [node("MatMul", "x w", "y")],
        *({name: (np.float16, ["n", 512])} for name in "xy"),
        [weight("w", 512, 512, dtype=np.float16)],
    ),
    "lstm": model(
        [
            node("Transpose", "x", "t", perm=[1, 0, 2]),
            node("LSTM", "t w r", "h", hidden_size=32),
            node("Transpose", "h", "y", perm=[2, 0, 1, 3]),
        ],
        {"x": ["n", 5, 32]},
        {"y": ["n", 5, 1, 32]},
        [numpy_helper.from_array(normal(1, 128, 32, seed=it) / 6, "wr"[it]) for it in (0, 1)],
    ),
    "transposed convolution": model(
        [node("ConvTranspose", "x w", "y")],
        {"x": ["n", 16, 4, 4]},
        {"y": ["n", 8, 6, 6]},
        [weight("w", 16, 8, 3, 3)],
    ),
}


def inputs_of(source, count, seed=0):
    kind = source.graph.input[0].type.tensor_type
    shape = [count, *(size.dim_value for size in kind.shape.dim[1:])]
    dtype = helper.tensor_dtype_to_np_dtype(kind.elem_type)
    if dtype == np.int64:
        return {"x": np.random.default_rng(seed).integers(-512, 512, shape)}
    return {"x": normal(*shape, seed=seed, dtype=dtype)}


@pytest.mark.parametrize("scheme", MOST_ERROR)
@pytest.mark.parametrize("name", GRAPHS)
def test_every_use_of_a_weight_is_quantized_reported_and_restored(bench, name, scheme):
    source = GRAPHS[name]
    flags = ["--scheme", scheme, "--rule", f"[wr]={scheme}"]
    result = bench.quantize(source, *flags, samples=inputs_of(source, 64))
    assert result.report["summary"]["compression_ratio"] > 1.9
    unseen = inputs_of(source, 16, seed=1)
    error = max(result.errors(unseen))
    assert 0 < error < MOST_ERROR[scheme]
    assert result.report["output_quality"]["relative_error"] == pytest.approx(error, rel=0.25)

    restored = bench.quantize(result.path, "--scheme", "f32")
    assert not {"MatMulInteger", "MatMulNBits"} & {*operators(onnx.load(restored.path).graph)}
    # Only the rounding of the activations is gone.
    assert max(restored.errors(unseen)) < 0.02
    bench.quantize(restored.path, "--scheme", scheme)


def test_large_products_are_fused_and_small_ones_are_decoded_as_the_model_loads(bench):
    ops = fused_operators(bench.quantize(perceptron()).path)
    assert [op for op in ops if "MatMul" in op] == ["MatMul", "DynamicQuantizeMatMul", "MatMul"]
    assert not {"Cast", "Transpose", "Reshape"} & {*ops}
    weights_only = bench.quantize(perceptron(), "--runtime=onnxruntime", "--activations=none")
    assert fused_operators(weights_only.path) == fused_operators(weights_only.original)


def test_a_huge_row_leaves_the_others_their_precision_and_a_row_of_zeros_stays_zero(bench):
    result, x = bench.quantize(GRAPHS["matmul"]), normal(8, 512)
    x[0] *= 1e4
    x[1] = 0
    [found], [expected] = run(result.path, {"x": x}), run(result.original, {"x": x})
    assert not found[1].any()
    assert relative_error(found[2:], expected[2:]) < 0.02


def test_no_pair_of_products_overflows_the_sixteen_bits_that_x86_has_for_it(bench):
    ones = numpy_helper.from_array(np.ones((512, 512), np.float32), "w")
    result = bench.quantize(model([node("MatMul", "x w", "y")], *ROWS, [ones]))
    codes = next(it for it in onnx.load(result.path).graph.initializer if "codes" in it.name)
    assert 2 * 255 * int(numpy_helper.to_array(codes).max()) < 2**15
    assert result.errors({"x": np.ones((2, 512), np.float32)}) < [1e-3]


@pytest.mark.parametrize("opset", [12, 13, 21])
def test_with_samples_a_convolutional_network_stays_in_integers_up_to_its_output(bench, opset):
    source = residual_network(opset)
    result = bench.quantize(source, "--strict", samples=inputs_of(source, 128))
    expected = "QuantizeLinear QLinearConv MaxPool QLinearConv QLinearConv QLinearAdd QLinearConv"
    assert fused_operators(result.path) == [*expected.split(), "DequantizeLinear", "Conv"]
    [error] = result.errors(inputs_of(source, 32, seed=1))
    assert error < 0.04
    assert result.report["output_quality"]["relative_error"] == pytest.approx(error, rel=0.25)
    restored = onnx.load(bench.quantize(result.path, "--scheme", "f32").path)
    assert list(restored.graph.node) == list(source.graph.node)


def test_without_samples_convolutions_run_as_they_did(bench):
    result = bench.quantize(residual_network(13))
    assert result.report["summary"]["compression_ratio"] > 3.5
    assert fused_operators(result.path) == fused_operators(result.original)
    assert "convolutions compute in floats" in result.report["warnings"][0]["message"]


def test_under_int4_what_has_no_such_form_says_why(bench):
    constants = [weight("table", 512, 40), weight("odd", 40, 64), weight("w", 64, 48)]
    constants += [weight("last", 48, 64), weight("tiny", 64, 4), weight("shift", 6, 4)]
    nodes = [node("Gather", "table x", "h0"), node("Add", "h4 shift", "y")]
    nodes[1:1] = [
        node("MatMul", f"h{it} {name}", f"h{it + 1}")
        for it, name in enumerate(["odd", "w", "last", "tiny"])
    ]
    source = model(nodes, TOKENS, {"y": ["n", 6, 4]}, constants)
    result = bench.quantize(source, "--scheme", "int4")
    assert result.outcomes() == {
        "table": ("int8", "embedding"),
        "odd": ("int8", "shape_mismatch"),
        "w": ("int4", None),
        "last": ("int4", None),
        "tiny": (None, "small"),
        "shift": (None, "not_linear"),
    }
    assert result.errors(inputs_of(source, 8)) < [0.2]
    assert "`odd`" in bench.refusal(source, "--scheme", "int4", "--strict")
