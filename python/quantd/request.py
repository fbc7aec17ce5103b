"""Turns a model and its options into the form that a job, a batch or a plan takes."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from quantd.multipart import FilePart, Form
from quantd.paths import Location, tree

Options = Mapping[str, Any]

FILE_OPTIONS = ("calibration", "evaluation_text", "imatrix", "samples")
CALIBRATION_KEYWORDS = ("builtin", "sampled")
SOURCE = re.compile(r"[a-z][a-z0-9]+://", re.IGNORECASE)
GGUF_SCHEME = re.compile(r"[it]?q\d|mxfp4[_-]moe", re.IGNORECASE)
# The server reads no longer header than this.
MAX_HEADER_BYTES = 100 << 20


def job_form(model: Location | None, options: Options) -> Form:
    return Form(*split(model, with_runtime(model, normalized(options), {})))


def batch_form(model: Location | None, jobs: Sequence[Options], options: Options) -> Form:
    shared = normalized(options)
    listed = [with_runtime(model, normalized(job), shared) for job in jobs]
    for job in listed:
        for key, value in job.items():
            if key == "adapter" or names_file(key, value):
                raise ValueError(f"a batch's jobs share their files; give {key} outside `jobs`")
    return Form(*split(model, shared | {"jobs": listed}))


def plan_form(model: Location | None, options: Options) -> Form:
    """A plan reads only the headers of weight files, so the rest of those files is not sent."""
    fields, files = split(model, with_runtime(model, normalized(options), {}))
    starts = [replace(file, size=min(file.size, planned_bytes(file))) for file in files]
    pairs = zip(files, starts, strict=True)
    if lengths := {file.name: file.size for file, start in pairs if start.size < file.size}:
        fields["lengths"] = json.dumps(lengths | json.loads(fields.get("lengths", "{}")))
    return Form(fields, starts)


def planned_bytes(file: FilePart) -> int:
    if file.field != "file" or "imatrix" in file.name.lower():
        return file.size
    with file.path.open("rb") as content:
        start = content.read(9)
    if file.name.endswith(".safetensors") and start[8:] == b"{":
        # The server tells a file's format from its first bytes, so a tiny header is not enough.
        return max(8 + int.from_bytes(start[:8], "little"), 1 << 16)
    return MAX_HEADER_BYTES if start.startswith(b"GGUF") else file.size


def normalized(options: Options) -> dict[str, Any]:
    """Drops options without a value, and spells the other names as the server reads them."""
    return {
        key.lower().replace("-", "_"): value for key, value in options.items() if value is not None
    }


def with_runtime(model: Location | None, own: dict[str, Any], shared: Options) -> dict[str, Any]:
    """Adds the runtime that suits the model, unless the options ask for a kind of result."""
    options = {**shared, **own}
    is_gguf = GGUF_SCHEME.match(str(options.get("scheme")))
    is_chosen = is_gguf or "format" in options or "runtime" in options
    is_onnx = "samples" in options or str(model).lower().endswith(".onnx")
    return own if is_chosen else own | {"runtime": "onnxruntime" if is_onnx else "pytorch"}


def names_file(key: str, value: object) -> bool:
    if key not in FILE_OPTIONS:
        return False
    if key in ("imatrix", "samples") or isinstance(value, os.PathLike):
        return True
    is_keyword = key == "calibration" and str(value).lower() in CALIBRATION_KEYWORDS
    return isinstance(value, str) and not is_keyword and os.path.isfile(value)


def split(model: Location | None, options: Options) -> tuple[dict[str, str], list[FilePart]]:
    """Splits a request into the form's text fields and its files."""
    fields = {}
    files = []
    for key, value in options.items():
        if names_file(key, value):
            files.append(FilePart.whole(key, Path(value).name, Path(value)))
        elif key != "adapter":
            is_text = isinstance(value, str | os.PathLike)
            fields[key] = os.fspath(value) if is_text else json.dumps(value, default=os.fspath)
    inputs = [("adapter", "adapter_source", options.get("adapter")), ("file", "source", model)]
    for field, source_key, location in inputs:
        if isinstance(location, str) and SOURCE.match(location):
            if source_key in fields:
                raise ValueError(f"both {location} and {source_key} are given; leave one out")
            fields[source_key] = location
        elif location is not None:
            files += [FilePart.whole(field, name, path) for name, path in tree(location).items()]
    return fields, files
