"""Error, score and speed of ONNX results, on inputs that no quantizer saw.

Usage: python -m benches.onnx.quality WORK_FOLDER [MODEL...] [--scheme int4] [--flags="--strict"]

The models and the peers' results are made once, and kept in the work folder. Each table has the
floats, every peer, and quantd with the same samples. The best peer is the one with the least error
of those that ONNX Runtime ships, and no other is timed.
"""

import argparse
import json
import shlex
import shutil
import subprocess
import sys
import time
from contextlib import redirect_stdout
from dataclasses import asdict, dataclass
from pathlib import Path

from benches.onnx.measure import Quality, compare, megabytes, milliseconds, observe, observe_floats
from benches.onnx.models import MAKERS, prepared
from benches.onnx.peers import Peer, peers_of
from support.harness import BINARY

CLASSIFIERS = ("resnet18", "vit", "dqn")


@dataclass
class Row:
    label: str
    path: Path
    quality: Quality
    milliseconds: float | None = None


def peer_row(folder: Path, label: str, peer: Peer) -> Row:
    path = folder / "peers" / label / "model.onnx"
    cache = path.with_name("quality.json")
    if not cache.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with redirect_stdout(sys.stderr):
            peer(folder, path)
        quality = compare(observe_floats(folder), observe(folder, path))
        cache.write_text(json.dumps(asdict(quality)))
    return Row(label, path, Quality(**json.loads(cache.read_text())))


def quantd_row(folder: Path, flags: list[str]) -> tuple[Row, str]:
    """Also returns a sentence on what the job reported."""
    output = folder / "quantd"
    shutil.rmtree(output, ignore_errors=True)
    command = [BINARY, "quantize", str(folder / "model.onnx"), "--runtime", "onnxruntime"]
    command += ["--samples", str(folder / "samples.npz"), "--json", "-o", str(output), *flags]
    start = time.perf_counter()
    report = json.loads(subprocess.check_output(command))
    taken = time.perf_counter() - start
    path = output / "model.onnx"
    quality = compare(observe_floats(folder), observe(folder, path))
    reported = report["output_quality"]["relative_error"]
    remark = (
        f"The job took {taken:.1f} s and reported {reported:.4g}, "
        f"{reported / quality.error:.2f} times the measured error."
    )
    return Row(f"quantd {shlex.join(flags)}", path, quality), remark


def cells(model: str, row: Row, best: Row | None) -> dict[str, str]:
    quality = row.quality
    shown = {"Result": row.label, "MB": f"{megabytes(row.path):.3g}"}
    shown["Error"] = f"{quality.error:.4g}"
    if best:
        shown["Of the best peer's"] = f"{quality.error / best.quality.error:.2f}x"
    if model in CLASSIFIERS:
        shown["Same answers"] = f"{quality.agreement:.1%}"
    if quality.score is not None:
        shown["Score"] = f"{quality.score:.5g}"
        shown["Lost"] = f"{quality.score_loss:.2%} ± {quality.standard_error:.2%}"
    return shown | {"ms": f"{row.milliseconds:.4g}" if row.milliseconds else ""}


def print_table(rows: list[dict[str, str]]) -> None:
    for line in [list(rows[0]), ["---"] * len(rows[0]), *(row.values() for row in rows)]:
        print(f"| {' | '.join(line)} |", flush=True)


def benchmark(folder: Path, scheme: str, flags: list[str], peers_only: bool) -> None:
    observed = observe_floats(folder)
    floats = Row("Floats", folder / "model.onnx", compare(observed, observed))
    peers = [peer_row(folder, *each) for each in peers_of(folder.name, scheme).items()]
    shipped = [row for row in peers if "repaired" not in row.label]
    best = min(shipped, key=lambda row: row.quality.error, default=None)
    print(f"\n{folder.name} in {scheme}\n", flush=True)
    ours = []
    if not peers_only:
        row, remark = quantd_row(folder, ["--scheme", scheme, *flags])
        ours.append(row)
        print(f"{remark}\n")
    timed = [floats, *([best] if best else []), *ours]
    for row, taken in zip(timed, milliseconds(folder, [row.path for row in timed]), strict=True):
        row.milliseconds = taken
    print_table([cells(folder.name, row, best) for row in (floats, *peers, *ours)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("models", nargs="*", default=list(MAKERS))
    parser.add_argument("--scheme", help="by default int8, and for MiniLM also int4")
    parser.add_argument("--flags", type=shlex.split, default=[], help="more flags for quantd")
    parser.add_argument("--peers-only", action="store_true")
    arguments = parser.parse_args()
    for model in arguments.models:
        usual = ["int8", "int4"] if model == "minilm" else ["int8"]
        for scheme in [arguments.scheme] if arguments.scheme else usual:
            folder = prepared(arguments.work, model)
            benchmark(folder, scheme, arguments.flags, arguments.peers_only)


if __name__ == "__main__":
    main()
