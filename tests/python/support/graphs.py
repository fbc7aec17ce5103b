"""Small ONNX graphs, and what quantd and ONNX Runtime make of them."""

import json
import subprocess
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

from support.harness import BINARY


def normal(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def weight(name, *shape, dtype=np.float32):
    values = normal(*shape, seed=sum(name.encode())) / np.sqrt(np.prod(shape) / shape[0])
    return numpy_helper.from_array(values.astype(dtype), name)


def scalar(name, value):
    return numpy_helper.from_array(np.array(value), name)


def node(op, inputs, outputs, **attributes):
    return helper.make_node(
        op, inputs.split(), outputs.split(), f"{op} for {outputs}", **attributes
    )


def typed(values):
    """Takes a dict of shapes, or of pairs of a numpy type and a shape."""
    pairs = {name: it if isinstance(it, tuple) else (np.float32, it) for name, it in values.items()}
    return [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(kind)), shape)
        for name, (kind, shape) in pairs.items()
    ]


def graph(nodes, inputs, outputs, constants=()):
    return helper.make_graph(nodes, "graph", typed(inputs), typed(outputs), constants)


def model(nodes, inputs, outputs, constants=(), opset=17):
    opsets = [helper.make_opsetid("", opset)]
    whole = graph(nodes, inputs, outputs, constants)
    return helper.make_model(whole, opset_imports=opsets, ir_version=8 if opset < 19 else 10)


def perceptron(widths=(64, 256, 256, 8), **settings):
    """Its middle product is large enough to be computed in integers."""
    nodes, constants = [], []
    for layer in range(len(widths) - 1):
        source, is_last = f"h{layer}" if layer else "x", layer == len(widths) - 2
        constants += [weight(f"w{layer}", *widths[layer : layer + 2])]
        nodes += [node("MatMul", f"{source} w{layer}", "y" if is_last else f"p{layer}")]
        nodes += [] if is_last else [node("Tanh", f"p{layer}", f"h{layer + 1}")]
    return model(nodes, {"x": ["n", widths[0]]}, {"y": ["n", widths[-1]]}, constants, **settings)


def residual_network(opset):
    """One channel of the first convolution is switched off, as training leaves some."""
    first = numpy_helper.to_array(weight("k0", 48, 3, 3, 3)).copy()
    first[0] *= 1e-12
    kernels = [numpy_helper.from_array(first, "k0"), weight("head", 4, 48, 1, 1)]
    kernels += [weight(f"k{it}", 48, 48, 3, 3) for it in (1, 2, 3)]
    constants = [
        *kernels,
        weight("b", 48),
        scalar("low", np.float32(0)),
        scalar("six", np.float32(6)),
    ]
    same = {"pads": [1] * 4}
    nodes = [
        node("Conv", "x k0 b", "c0", **same),
        node("Clip", "c0 low six", "r0"),
        node("MaxPool", "r0", "p", kernel_shape=[2, 2], strides=[2, 2]),
        node("Conv", "p k1 b", "c1", **same),
        node("Relu", "c1", "r1"),
        node("Conv", "r1 k2", "c2", auto_pad="SAME_UPPER"),
        node("Add", "c2 p", "sum"),
        node("Relu", "sum", "r2"),
        node("Conv", "r2 k3 b", "c3", strides=[2, 2]),
        node("Conv", "c3 head", "y"),
    ]
    return model(nodes, {"x": ["n", 3, 16, 16]}, {"y": ["n", 4, 3, 3]}, constants, opset)


def correlated(count, width, seed=0):
    """Inputs that vary mostly in a few directions, as real ones do."""
    directions = normal(width // 8, width) / np.sqrt(width // 8, dtype=np.float32)
    return normal(count, width // 8, seed=seed + 1) @ directions + 0.05 * normal(
        count, width, seed=seed
    )


def run(path, inputs):
    return onnxruntime.InferenceSession(path).run(None, inputs)


def relative_error(found, expected):
    found, expected = np.float64(found), np.float64(expected)
    return float(np.linalg.norm(found - expected) / np.linalg.norm(expected))


def operators(whole):
    nested = [it.g for node in whole.node for it in node.attribute if it.HasField("g")]
    return [node.op_type for node in whole.node] + [op for g in nested for op in operators(g)]


def fused_operators(path):
    """The operators that ONNX Runtime runs, once it has folded and fused what it can."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = f"{path}.fused"
    onnxruntime.InferenceSession(path, options)
    return operators(onnx.load(f"{path}.fused").graph)


@dataclass
class Result:
    original: Path
    folder: Path
    report: dict

    @property
    def path(self):
        return self.folder / "model.onnx"

    def errors(self, inputs):
        pairs = zip(run(self.path, inputs), run(self.original, inputs), strict=True)
        return [relative_error(*pair) for pair in pairs]

    def outcomes(self):
        return {it["name"]: (it["scheme"], it["reason"]) for it in self.report["tensors"]}


class Workbench:
    """Saves models and samples in a folder, and runs quantd on them."""

    def __init__(self, folder):
        self.folder = folder
        self.count = 0
        self.device = "cpu"

    def place(self):
        self.count += 1
        return self.folder / str(self.count)

    def save(self, source, **settings):
        if isinstance(source, Path):
            return source
        path = self.place() / "model.onnx"
        path.parent.mkdir()
        if isinstance(source, bytes):
            path.write_bytes(source)
        else:
            onnx.save(source, path, **settings)
        return path

    def start(self, source, flags, samples):
        original, output = self.save(source), self.place()
        if isinstance(samples, dict):
            arrays, samples = samples, self.place().with_suffix(".npz")
            np.savez(samples, **arrays)
        flags = [*flags, *(["--samples", samples] if samples else []), "--device", self.device]
        command = [BINARY, "quantize", original, "--json", "-o", output, *map(str, flags)]
        return original, output, subprocess.run(command, capture_output=True, text=True)

    def quantize(self, source, *flags, samples=None, status=0):
        original, output, done = self.start(source, flags, samples)
        assert done.returncode == status, done.stderr
        result = Result(original, output, json.loads(done.stdout))
        if status == 0:
            onnx.checker.check_model(result.path)
        return result

    def refusal(self, source, *flags, samples=None):
        _, output, done = self.start(source, flags, samples)
        assert done.returncode in (1, 2), done.stderr
        assert "panicked" not in done.stderr
        assert not output.exists()
        return done.stderr
