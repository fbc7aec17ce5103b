"""quantd's GGUF types beside llama.cpp's on SmolLM2: squared error, and KL divergence.

Usage: python -m benches.quality.gguf_quality [TEXT_FILE [SCHEME...]]

With a text it also runs llama-perplexity. llama.cpp's programs have to be on the PATH.
"""

import re
import sys
import tempfile
from pathlib import Path

from support import ggml
from support.gguf_errors import real_weights, squared_errors
from support.harness import BINARY, PLAIN, SMOLLM2, model_folder, run

CHUNKS = "8"


def divergences(text: Path, schemes: list[str], scratch: Path) -> None:
    folder, original, logits = model_folder(SMOLLM2), scratch / "f32.gguf", scratch / "logits"
    run(BINARY, "quantize", folder, "-o", original, "--scheme", "f32", "--format", "gguf")
    base = ["--kl-divergence-base", str(logits)]
    run("llama-perplexity", "-m", original, "-f", text, "--chunks", CHUNKS, *base)
    for scheme in schemes:
        ours, theirs = scratch / f"quantd-{scheme}.gguf", scratch / f"llama.cpp-{scheme}.gguf"
        run(BINARY, "quantize", folder, "-o", ours, "--scheme", scheme, *PLAIN)
        run("llama-quantize", original, theirs, scheme)
        for model in (ours, theirs):
            output = run("llama-perplexity", "-m", model, "--kl-divergence", *base)
            (mean, uncertainty), *_ = re.findall(r"Mean +KLD: +(\S+) ± +(\S+)", output)
            print(
                f"{model.stem}: KL {mean} ± {uncertainty}, {model.stat().st_size} bytes", flush=True
            )


def main(arguments: list[str]) -> None:
    weights = real_weights()
    with tempfile.TemporaryDirectory() as scratch:
        for name in ggml.SEARCHED_TYPES + ggml.LEGACY_TYPES + ggml.CODEBOOK_TYPES:
            ours, theirs = squared_errors(weights, name, Path(scratch))
            print(
                f"{name}: quantd {ours:.3e}, llama.cpp {theirs:.3e}, {1 - ours / theirs:.1%} less",
                flush=True,
            )
        if arguments:
            divergences(Path(arguments[0]), arguments[1:] or ["q4_k_m", "q4_0"], Path(scratch))


if __name__ == "__main__":
    main(sys.argv[1:])
