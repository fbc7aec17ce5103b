"""Streams a form with one file open at a time. httpx's own forms need all files open at once."""

import secrets
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

CHUNK_BYTES = 1 << 20


@dataclass(frozen=True)
class FilePart:
    field: str
    name: str
    path: Path
    size: int
    """How many bytes are sent, from the start of the file."""

    @classmethod
    def whole(cls, field: str, name: str, path: Path) -> Self:
        return cls(field, name, path, path.stat().st_size)

    def chunks(self) -> Iterator[bytes]:
        left = self.size
        with self.path.open("rb") as file:
            while left:
                chunk = file.read(min(left, CHUNK_BYTES))
                if not chunk:
                    raise OSError(f"{self.path} became shorter while it was sent")
                left -= len(chunk)
                yield chunk


def quoted(name: str) -> str:
    if "\r" in name or "\n" in name:
        raise ValueError(f"the name {name!r} has a line break, which a form cannot carry")
    return '"' + name.replace("\\", "\\\\").replace('"', '\\"') + '"'


class Form:
    """A multipart body. Options go first, so the server can refuse one before the files arrive."""

    def __init__(self, fields: Mapping[str, str], files: Sequence[FilePart]) -> None:
        boundary = secrets.token_hex(16)
        start = f"--{boundary}\r\nContent-Disposition: form-data; name="
        self._pieces: list[bytes | FilePart] = [
            f"{start}{quoted(name)}\r\n\r\n{text}\r\n".encode() for name, text in fields.items()
        ]
        for file in files:
            head = f"{start}{quoted(file.field)}; filename={quoted(file.name)}\r\n\r\n"
            self._pieces += [head.encode(errors="replace"), file, b"\r\n"]
        self._pieces.append(f"--{boundary}--\r\n".encode())
        length = sum(len(each) if isinstance(each, bytes) else each.size for each in self._pieces)
        self.headers = {
            "Content-Type": f"multipart/form-data; boundary={boundary}",
            "Content-Length": str(length),
        }

    def __iter__(self) -> Iterator[bytes]:
        for piece in self._pieces:
            yield from [piece] if isinstance(piece, bytes) else piece.chunks()
