"""Lists the local files of a model or an adapter."""

import os
from collections.abc import Iterator
from pathlib import Path

Location = str | os.PathLike[str]


def tree(location: Location) -> dict[str, Path]:
    """Maps a file's name, or the relative path of each file in a folder, to its path."""
    root = Path(location)
    if root.is_file():
        return {path.name: path for path in (root, *external_data(root))}
    files = {path.relative_to(root).as_posix(): path for path in walk(root, frozenset())}
    if not files:
        raise FileNotFoundError(f"{root} holds no files to send")
    return files


def external_data(file: Path) -> list[Path]:
    """Finds the weights that torch's exporter and Optimum write beside an ONNX graph."""
    beside = [file.with_name(file.name + ending) for ending in (".data", "_data")]
    return [path for path in beside if file.suffix.lower() == ".onnx" and path.is_file()]


def walk(folder: Path, ancestors: frozenset[Path]) -> Iterator[Path]:
    """Follows links, except those that lead nowhere or back up the tree."""
    real = folder.resolve()
    if any(ancestor.is_relative_to(real) for ancestor in ancestors):
        return
    # The snapshots of the Hugging Face cache link to its blobs, which would be sent twice.
    is_cache = (folder / "snapshots").is_dir()
    for path in sorted(folder.iterdir()):
        if path.name.startswith(".") or (is_cache and path.name == "blobs"):
            continue
        if path.is_dir():
            yield from walk(path, ancestors | {real})
        elif path.is_file():
            yield path
