"""ONNX jobs on a GPU, against the CPU's. Run this file by name, on a machine that has one."""

import pytest

from support.graphs import correlated, normal, perceptron, residual_network

CASES = {
    "products": (perceptron([64, 256, 512, 256, 8]), lambda seed: correlated(512, 64, seed)),
    "convolutions": (residual_network(13), lambda seed: normal(128, 3, 16, 16, seed=seed)),
}


def on_both(bench, *arguments, **settings):
    results = []
    for bench.device in ("cpu", "cuda"):
        results.append(bench.quantize(*arguments, **settings))
    return results


@pytest.mark.parametrize("scheme", ["int8", "int4"])
@pytest.mark.parametrize("name", CASES)
def test_a_gpu_gives_the_same_plain_bytes_and_calibrates_as_well(bench, name, scheme):
    source, draw = CASES[name]
    cpu, gpu = on_both(bench, source, "--scheme", scheme)
    assert gpu.path.read_bytes() == cpu.path.read_bytes()
    cpu, gpu = on_both(bench, source, "--scheme", scheme, samples={"x": draw(0)})
    assert gpu.report["effort"] == "calibrated"
    unseen = {"x": draw(7)}
    assert gpu.errors(unseen) == pytest.approx(cpu.errors(unseen), rel=0.1)
