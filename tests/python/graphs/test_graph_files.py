"""ONNX files as tools save them, and as they get damaged."""

import numpy as np
import onnx
import onnxruntime.quantization
import pytest
from onnx import TensorProto, helper, numpy_helper

from support.graphs import model, node, normal, perceptron, run, weight

X = {"x": normal(4, 64)}
UNKNOWN_FIELD = b"\xfa\xff\x01\x07unknown"


def weights_of(result):
    return {it.name: it.raw_data for it in onnx.load(result.path).graph.initializer}


def external(bench, location="weights.bin", **settings):
    settings |= dict(save_as_external_data=True, location=location, size_threshold=0)
    return bench.save(perceptron(), **settings)


def typed_floats(source):
    for it in source.graph.initializer:
        it.CopyFrom(helper.make_tensor(it.name, it.data_type, it.dims, numpy_helper.to_array(it)))
    return source


def test_the_same_weights_give_the_same_codes_however_they_are_stored(bench):
    expected = weights_of(bench.quantize(perceptron()))
    shuffled, old = perceptron(), perceptron()
    shuffled.graph.node.reverse()
    old.ir_version = 3
    old.graph.input.extend(
        helper.make_tensor_value_info(it.name, it.data_type, it.dims)
        for it in old.graph.initializer
    )
    stored = [
        external(bench),
        external(bench).parent,
        external(bench, "model.onnx_data"),
        external(bench, None, all_tensors_to_one_file=False).parent,
        typed_floats(perceptron()),
        shuffled,
        old,
    ]
    for source in stored:
        result = bench.quantize(source)
        assert weights_of(result) == expected
        assert [file.name for file in result.folder.iterdir()] == ["model.onnx"]
        assert [it.name for it in onnx.load(result.path).graph.input] == ["x"]


def test_halves_that_are_stored_as_varints_are_weights_too(bench):
    halves = {name: (np.float16, ["n", 64]) for name in "xy"}
    nodes, constants = [node("MatMul", "x w", "y")], [weight("w", 64, 64, dtype=np.float16)]
    source = model(nodes, {"x": halves["x"]}, {"y": halves["y"]}, constants)
    expected = weights_of(bench.quantize(source))
    assert weights_of(bench.quantize(typed_floats(source))) == expected


def test_every_field_that_quantd_does_not_know_is_kept(bench):
    source = perceptron()
    source.doc_string, source.producer_name = "about", "a tool"
    helper.set_model_props(source, {"labels": "cat,dog"})
    source.graph.value_info.append(
        helper.make_tensor_value_info("p0", TensorProto.FLOAT, ["n", 256])
    )
    double = [node("Add", "a a", "b")]
    opsets = list(source.opset_import)
    source.functions.append(helper.make_function("own", "Double", ["a"], ["b"], double, opsets))
    source.opset_import.append(helper.make_opsetid("own", 1))
    source.graph.node[1].CopyFrom(node("Double", "p0", "h1", domain="own"))
    whole = source.graph
    parts = [source, whole, *whole.node, *whole.initializer, *whole.input, *source.functions]
    for part in parts:
        part.MergeFromString(UNKNOWN_FIELD)
    result = bench.quantize(source)
    assert result.path.read_bytes().count(UNKNOWN_FIELD) == len(parts)
    found = onnx.load(result.path)
    for field in ("doc_string", "producer_name", "functions", "opset_import"):
        assert getattr(found, field) == getattr(source, field)
    assert found.metadata_props[0] == source.metadata_props[0]
    assert found.graph.value_info == whole.value_info
    assert result.errors(X) < [0.05]


def relocated(bench, **fields):
    path = external(bench)
    source = onnx.load(path, load_external_data=False)
    for entry in source.graph.initializer[0].external_data:
        entry.value = fields.get(entry.key, entry.value)
    path.write_bytes(source.SerializeToString())
    return path


@pytest.mark.parametrize("way", ["../{}", "a/../../{}", "..\\{}", "{folder}/{}", "C:\\{}", ""])
def test_a_path_in_the_file_never_leaves_the_models_folder(bench, way):
    (bench.folder / "outside").write_bytes(bytes(1 << 20))
    path = relocated(bench, location=way.format("outside", folder=bench.folder))
    for source in (path, path.parent):
        assert "not a path within the model's folder" in bench.refusal(source)


def delimited(number, content):
    length, prefix = len(content), bytes([number << 3 | 2])
    while length >= 128:
        prefix, length = prefix + bytes([length & 127 | 128]), length >> 7
    return prefix + bytes([length]) + content


def test_a_bad_file_is_refused_with_its_cause(bench):
    whole, deep = perceptron().SerializeToString(), b""
    for _ in range(1000):
        deep = delimited(1, delimited(5, delimited(6, deep)))
    short, circular, with_nan = perceptron(), perceptron(), perceptron()
    short.graph.initializer[0].raw_data = bytes(8)
    circular.graph.node[0].input[0] = "y"
    with_nan.graph.initializer[1].raw_data = np.full((256, 256), np.nan, np.float32).tobytes()
    missing = external(bench)
    missing.with_name("weights.bin").unlink()
    causes = [
        (b"", "empty"),
        (whole[: len(whole) // 2], "truncated"),
        (whole + bytes(3), "no field starts at"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (b"<!DOCTYPE html><html>", "HTML page"),
        (b"\x08\x08" + delimited(7, deep), "nested more than 100"),
        (short, "`w0` has 8 bytes"),
        (circular, "depends on itself"),
        (with_nan, "`w1` has 65536 values that are NaN"),
        (perceptron(opset=6), "version 7 or later"),
        (missing, "`weights.bin`, which is missing"),
        (relocated(bench, offset="99999999"), "truncated"),
        (relocated(bench, length="-1"), "is not a number"),
    ]
    for source, cause in causes:
        assert cause in bench.refusal(source)


def test_a_quantized_model_is_not_quantized_again(bench):
    own, other = bench.quantize(perceptron()), bench.folder / "other.onnx"
    onnxruntime.quantization.quantize_dynamic(own.original, other)
    edited = onnx.load(own.path)
    for it in edited.graph.node:
        it.name = ""
    for source in (own.path, other, edited):
        assert "already quantized" in bench.refusal(source)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--scheme fp8", "onnx holds int8 and int4"),
        ("--scheme f16", "a cast would change the graph's types"),
        ("--scheme int4 --group-size 24", "groups of 16, 32"),
        ("--rule w0=drop", "a rule gives int8, int4 or keep"),
        ("--runtime vllm", "use runtime=onnxruntime"),
        ("--format safetensors", "use runtime=onnxruntime"),
        ("--max-output-error 0.1", "needs `samples`"),
        ("--effort calibrated", "needs `samples`"),
        ("--min-top1-agreement 95", "from 0 to 1"),
        ("--max-kl-divergence 0.1", "max_output_error"),
    ],
)
def test_options_that_do_not_suit_a_graph_are_refused(bench, flags, cause):
    assert cause in bench.refusal(perceptron(), *flags.split())


@pytest.mark.slow
def test_a_result_of_over_two_gibibytes_gets_a_file_of_external_data(bench):
    """The kept table lies in a sparse file, and only its last row is not zero."""
    source, rows = perceptron(), 2_200_000
    table = source.graph.initializer.add(
        name="table", data_type=TensorProto.FLOAT, dims=[rows, 256]
    )
    table.data_location = TensorProto.EXTERNAL
    table.external_data.add(key="location", value="table.data")
    source.graph.initializer.append(numpy_helper.from_array(np.array([rows - 1]), "last"))
    source.graph.node.append(node("Gather", "table last", "row"))
    source.graph.output.append(helper.make_tensor_value_info("row", TensorProto.FLOAT, [1, 256]))
    path = bench.save(source.SerializeToString())
    with path.with_name("table.data").open("wb") as file:
        file.seek(4 * 256 * (rows - 1))
        file.write(normal(256).tobytes())
    result = bench.quantize(path, "--rule", "table=keep")
    assert result.path.stat().st_size < 10_000
    assert result.errors(X)[0] < 0.05
    assert np.array_equal(run(result.path, X)[1], [normal(256)])
