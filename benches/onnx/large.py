"""Time and peak memory for a generated model of 4 GB with external data, without samples.

Usage: python -m benches.onnx.large WORK_FOLDER [--peers-only] [FLAG...]

The flags are quantd's. Each tool runs in a process of its own, from file to file, with the model in
the page cache. The peers run once, and their figures are kept in the work folder.
"""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper

from benches.onnx.quality import print_table
from support.harness import BINARY

WIDTH = 2048
LAYERS = 20
SHAPES = {name: (WIDTH, WIDTH) for name in ("query", "key", "value", "output")} | {
    "up": (WIDTH, 4 * WIDTH),
    "down": (4 * WIDTH, WIDTH),
}
# The peer's time leaves out starting Python and importing it.
PEER = """
import sys, time
from pathlib import Path
from benches.onnx import peers
folder, path = map(Path, sys.argv[1:])
start = time.perf_counter(), time.process_time()
peers.{call}
print(time.perf_counter() - start[0], time.process_time() - start[1])
"""
CALLS = {
    "int8": "dynamic(folder, path, use_external_data_format=True)",
    "int4": "four_bits(folder, path, external=True)",
}


def layer_nodes(layer: int) -> list[onnx.NodeProto]:
    steps = [
        ("MatMul", ["x", "query.weight"], "query"),
        ("MatMul", ["x", "key.weight"], "key"),
        ("MatMul", ["x", "value.weight"], "value"),
        ("Transpose", ["key"], "keys"),
        ("MatMul", ["query", "keys"], "scores"),
        ("Softmax", ["scores"], "attention"),
        ("MatMul", ["attention", "value"], "mixed"),
        ("MatMul", ["mixed", "output.weight"], "output"),
        ("Add", ["x", "output"], "stream"),
        ("MatMul", ["stream", "up.weight"], "up"),
        ("Relu", ["up"], "active"),
        ("MatMul", ["active", "down.weight"], "down"),
    ]
    nodes = [
        helper.make_node(kind, [f"{layer}.{each}" for each in inputs], [f"{layer}.{output}"])
        for kind, inputs, output in steps
    ]
    nodes.append(helper.make_node("Add", [f"{layer}.stream", f"{layer}.down"], [f"{layer + 1}.x"]))
    for node in nodes:
        node.name = f"{node.output[0]}/{node.op_type}"
    return nodes


def write_model(folder: Path) -> None:
    """Every matrix is another stretch of the same normal draws, which is quicker than new ones."""
    folder.mkdir(parents=True, exist_ok=True)
    draws = 0.01 * np.random.default_rng(0).standard_normal(5 * WIDTH**2, dtype=np.float32)
    weights: list[TensorProto] = []
    with (folder / "model.onnx.data").open("wb") as data:
        for layer in range(LAYERS):
            for name, (rows, columns) in SHAPES.items():
                values = draws[997 * len(weights) :][: rows * columns]
                weight = TensorProto(name=f"{layer}.{name}.weight", dims=[rows, columns])
                weight.data_type = TensorProto.FLOAT
                weight.data_location = TensorProto.EXTERNAL
                place = {"location": "model.onnx.data", "offset": data.tell()}
                for key, value in (place | {"length": values.nbytes}).items():
                    weight.external_data.add(key=key, value=str(value))
                data.write(values.data)
                weights.append(weight)
    first, last = (
        helper.make_tensor_value_info(f"{layer}.x", TensorProto.FLOAT, ["tokens", WIDTH])
        for layer in (0, LAYERS)
    )
    nodes = [node for layer in range(LAYERS) for node in layer_nodes(layer)]
    graph = helper.make_graph(nodes, "large", [first], [last], weights)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=10)
    onnx.save(model, folder / "model.onnx")


def measured(folder: Path, command: list[str]) -> tuple[dict[str, float], str]:
    """Returns GNU time's figures and the command's output, and removes the result."""
    with (folder / "model.onnx.data").open("rb") as data:
        while data.read(1 << 24):
            pass
    output = folder / "result"
    shutil.rmtree(output, ignore_errors=True)
    output.mkdir()
    timer = ["/usr/bin/time", "-o", str(folder / "time"), "-f", "%e %U %S %M"]
    printed = subprocess.check_output([*timer, *command], text=True)
    wall, user, system, kibibytes = map(float, (folder / "time").read_text().split())
    size = sum(file.stat().st_size for file in output.glob("model.onnx*"))
    shutil.rmtree(output)
    return {"wall": wall, "cpu": user + system, "MiB": kibibytes / 1024, "MB": size / 1e6}, printed


def peer_figures(folder: Path, scheme: str) -> dict[str, float]:
    cache = folder / f"peer-{scheme}.json"
    if not cache.exists():
        script = PEER.format(call=CALLS[scheme])
        command = [sys.executable, "-c", script, str(folder), str(folder / "result/model.onnx")]
        figures, printed = measured(folder, command)
        figures["wall"], figures["cpu"] = map(float, printed.split()[-2:])
        cache.write_text(json.dumps(figures))
    return dict(json.loads(cache.read_text()))


def cells(label: str, figures: dict[str, float], peer: dict[str, float]) -> dict[str, str]:
    return {
        "Tool": label,
        "Seconds": f"{figures['wall']:.1f}",
        "Speed": f"{peer['wall'] / figures['wall']:.1f}x",
        "Processor seconds": f"{figures['cpu']:.1f}",
        "Speed by those": f"{peer['cpu'] / figures['cpu']:.1f}x",
        "Peak MiB": f"{figures['MiB']:.0f}",
        "Result's MB": f"{figures['MB']:.0f}",
    }


def main(folder: Path, flags: list[str]) -> None:
    if not (folder / "model.onnx").exists():
        write_model(folder)
    rows = []
    for scheme in CALLS:
        peer = peer_figures(folder, scheme)
        rows.append(cells(f"ONNX Runtime, {scheme}", peer, peer))
        if "--peers-only" not in flags:
            command = [BINARY, "quantize", str(folder / "model.onnx"), "--runtime", "onnxruntime"]
            command += ["--scheme", scheme, "--json", "-o", str(folder / "result"), *flags]
            rows.append(cells(f"quantd, {scheme}", measured(folder, command)[0], peer))
    print_table(rows)


if __name__ == "__main__":
    main(Path(sys.argv[1], "large"), sys.argv[2:])
