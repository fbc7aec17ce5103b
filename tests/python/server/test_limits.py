"""Each stated limit, just past its edge, on a server that cannot have more than 1 GiB."""

import gzip
import io
import json
import resource
import socket
import sqlite3
import struct
import tarfile
import zipfile
from contextlib import ExitStack, closing

import pytest

from support.command_line import RefusedError, quantize
from support.harness import ROOT, file_fields, form, serve

MODELS = ROOT / "tests/fixtures/models"
MAX_UPLOAD = 200_000_000


def safetensors(names, shape=(1,), size=1, dtype="U8"):
    entry = f'"dtype":"{dtype}","shape":{list(shape)},"data_offsets"'
    entries = (
        f'"{name}":{{{entry}:[{n * size},{(n + 1) * size}]}}' for n, name in enumerate(names)
    )
    header = ("{" + ",".join(entries) + "}").encode()
    return struct.pack("<Q", len(header)) + header + bytes(min(size, 4) * len(names))


def tar(entries):
    return gzip.compress(b"".join(entries) + bytes(1024), 1)


def entry(name, kind=tarfile.REGTYPE):
    info = tarfile.TarInfo(name)
    info.type = kind
    return info.tobuf()


def torch_file(pickled):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("m/data.pkl", b"\x80\x02" + pickled + b".")
        archive.writestr("m/data/0", bytes(4))
        archive.writestr("m/version", "3")
    return buffer.getvalue()


def text(letters):
    return b"X" + struct.pack("<I", len(letters)) + letters


def view(length):
    """A tensor that repeats one float."""
    storage = (
        b"(" + text(b"storage") + b"ctorch\nFloatStorage\n" + text(b"0") + text(b"cpu") + b"K\x01tQ"
    )
    shape = b"J" + struct.pack("<i", length) + b"\x85"
    return (
        b"ctorch._utils\n_rebuild_tensor_v2\n(" + storage + b"K\x00" + shape + b"K\x00\x85\x89}tR"
    )


def gguf(keys, rest):
    return b"GGUF" + struct.pack("<IQQ", 3, 1, keys) + rest


def llama(extra=None, **changes):
    config = json.loads((MODELS / "llama/config.json").read_text()) | changes
    files = {"m.safetensors": (MODELS / "llama/model.safetensors").read_bytes()}
    return files | {"config.json": json.dumps(config).encode()} | (extra or {})


SMALL = safetensors(["w"])
# For each limit: what to send, and words that the refusal has.
FILES = {
    "upload": (lambda: bytes(MAX_UPLOAD + 1), "--max-upload-bytes"),
    "files": (lambda: tar(entry(f"{n}.txt") for n in range(10_001)), "10000"),
    "entries": (lambda: tar([entry("d", tarfile.DIRTYPE)] * 200_001), "200000"),
    "tar header": (lambda: tar([entry("m"), entry("a" * 2**20)]), "header"),
    "path": (lambda: {"/".join(["a" * 204] * 5) + "a": SMALL}, "1024"),
    "tensor name": (lambda: safetensors(["a" * 1025]), "1024"),
    "tensors": (lambda: safetensors(range(500_001)), "500000"),
    "rank": (lambda: safetensors(["w"], [1] * 65), "64"),
    "elements": (lambda: safetensors(["w"], [2**48 + 1]), "2^48"),
    "safetensors header": (
        lambda: struct.pack("<Q", 10**8 + 1) + b"{}".ljust(10**8 + 1),
        "100000000",
    ),
    "GGUF header": (
        lambda: gguf(1, struct.pack("<Q1sIQ", 1, b"k", 8, 10**8) + bytes(10**8 + 99)),
        "100000000",
    ),
    "GGUF keys": (lambda: gguf(65_537, bytes(2**21)), "65536"),
    "Burnpack header": (
        lambda: b"NRUB" + struct.pack("<HI", 1, 2**25 + 1) + bytes(2**25 + 1),
        "33554432",
    ),
    "pickled tensors": (
        lambda: torch_file(b"(" + view(1) + b"q\x00" + b"h\x00" * 100_000 + b"l"),
        "100000 tensors",
    ),
    "pickled values": (lambda: torch_file(b"]" * 2_000_001), "2000000 values"),
    "pickled operations": (lambda: torch_file(b"]" + b"q\x00" * 8_000_000), "8000000 operations"),
    "pickled text": (lambda: torch_file(text(b"a" * 2048) * (2**14 + 1)), "bytes of text"),
    "pickled levels": (lambda: torch_file(b"]" * 102 + b"a" * 101), "deeper than 100"),
    "pickled views": (
        lambda: torch_file(b"}" + text(b"w") + view(2**26 + 2**16) + b"s"),
        "64 times",
    ),
    "configuration": (lambda: {"m": SMALL, "config.json": b"{}".ljust(2**26 + 1)}, "67108864"),
}
GGUF, BURN = {"scheme": "q8_0"}, {"format": "burnpack"}
JOBS = {
    "layers": (lambda: llama(num_hidden_layers=513), GGUF, "512"),
    "vocabulary": (lambda: llama(vocab_size=2**22 + 1), GGUF, "4194304"),
    "tokenizer.model": (lambda: llama({"tokenizer.model": bytes(2**24 + 1)}), GGUF, "16777216"),
    "tokenizer.json": (
        lambda: llama({"tokenizer.json": b"{}".ljust(2**26 + 1)}),
        {"evaluate": True},
        "67108864",
    ),
    "Burnpack tensors": (lambda: safetensors(range(100_001)), BURN, "100000"),
    "name": (lambda: SMALL, {"name": "é" * 257}, "256"),
    "fields": (lambda: SMALL, {f"field{n}": "" for n in range(101)}, "100"),
    "rules": (lambda: SMALL, {"rules": [{"match": "w", "scheme": "keep"}] * 1001}, "1000"),
    "pattern": (lambda: SMALL, {"rules": [{"match": "w" * 1025, "scheme": "keep"}]}, "1024"),
    "group": (lambda: SMALL, {"group_size": 65_544}, "65536"),
    "tokens": (lambda: SMALL, {"effort": "calibrated", "calibration_tokens": 2**20 + 1}, "1048576"),
    "webhook": (lambda: SMALL, {"webhook_url": "http://127.0.0.1/".ljust(2049, "a")}, "2048"),
} | {name: (make, {}, words) for name, (make, words) in FILES.items()}
CALLS = {
    "page": (["/jobs?limit=1001"], "1000"),
    "key": (["/jobs", "-H", f"Idempotency-Key: {'k' * 256}", "-d", "{}"], "255"),
    "rows": (["/comparisons", "-d", json.dumps({"rows": [{"job_id": "x"}] * 1001})], "1000"),
    "part": (["/checkpoints/x/files/m?part=10001", "-X", "PUT"], "10000"),
}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("limits")
    (home / "sources").mkdir()
    return home


@pytest.fixture(scope="module")
def capped(home):
    flags = ["--max-upload-bytes", str(MAX_UPLOAD), "--source-root", str(home / "sources")]
    with pytest.MonkeyPatch.context() as patch, ExitStack() as stack:
        # The cap counts address space, of which the allocator would reserve 1 GiB at once.
        patch.setenv("MIMALLOC_ARENA_RESERVE", "32MiB")
        server = stack.enter_context(serve(*flags, data=home / "data"))
        resource.prlimit(server.pid, resource.RLIMIT_DATA, (2**30, 2**30))
        yield server
        assert server.call("/jobs")["items"] == []
        print(f"the server peaked at {server.peak_memory_mib():.0f} MiB")


def assert_refused(server, words, *call):
    with pytest.raises(RuntimeError) as refusal:
        server.curl(*call, "-w", "\n%{time_total}")
    body, seconds = str(refusal.value).rsplit("\n", 1)
    print(f"refused in {seconds} s")
    problem = json.loads(body)
    assert 400 <= problem["status"] < 500
    assert words in problem["detail"]


@pytest.mark.parametrize("limit", JOBS)
def test_a_job_past_a_limit_is_refused(capped, tmp_path, limit):
    make, options, words = JOBS[limit]
    files, fields = make(), form(options)
    for number, (name, content) in enumerate(
        (files if isinstance(files, dict) else {"m": files}).items()
    ):
        (tmp_path / str(number)).write_bytes(content)
        fields += ["-F", f"file=@{tmp_path / str(number)};filename={name}"]
    assert_refused(capped, words, "/jobs", *fields)


@pytest.mark.parametrize("limit", CALLS)
def test_a_call_past_a_limit_is_refused(capped, limit):
    call, words = CALLS[limit]
    assert_refused(capped, words, *call)


def test_options_of_too_many_bytes_are_refused(capped, tmp_path):
    (tmp_path / "text").write_bytes(b"a" * (2**22 + 1))
    assert_refused(capped, "4 MiB", "/jobs", "-F", f"calibration=<{tmp_path / 'text'}")
    assert_refused(capped, "4194304", "/jobs", "-d", f"@{tmp_path / 'text'}")


def test_a_file_of_too_many_bytes_for_a_text_is_refused(tmp_path):
    with (tmp_path / "text").open("wb") as file:
        file.truncate(2**31 + 1)
    with pytest.raises(RefusedError, match="over 2 GiB"):
        quantize(tmp_path, tmp_path / "out", "--evaluation-text", tmp_path / "text")


def test_a_burnpack_tensor_of_too_many_bytes_is_a_blocker(capped, tmp_path):
    size = 10 * 2**30 + 1
    start = safetensors(["w"], [size], size)
    (tmp_path / "m").write_bytes(start.ljust(1024))
    options = BURN | {"lengths": {"m": len(start) - 4 + size}}
    plan = capped.call("/plans", *file_fields(tmp_path / "m"), *form(options))
    assert "10 GiB" in plan["blockers"][0]["message"]


def test_a_source_of_too_many_files_or_levels_is_refused(capped, home):
    deep, wide = home / "sources/deep", home / "sources/wide"
    (deep / "/".join("123456789")).mkdir(parents=True)
    wide.mkdir()
    for number in range(10_001):
        (wide / str(number)).touch()
    assert_refused(capped, "8", "/jobs", *form({"source": str(deep)}))
    assert_refused(capped, "10000", "/jobs", *form({"source": str(wide)}))


def test_a_part_too_many_is_refused(capped, home):
    """The first 100,000 are put in the database, since sending them would take minutes."""
    checkpoint = capped.call("/checkpoints", "-X", "POST")["id"]
    rows = ((checkpoint, f"f{n // 10_000}", 1 + n % 10_000, f"b{n}") for n in range(100_000))
    with closing(sqlite3.connect(home / "data/quantd.db")) as database, database:
        columns = "checkpoint_id, path, number, blob, bytes, sha256"
        database.executemany(f"INSERT INTO parts ({columns}) VALUES (?, ?, ?, ?, 0, '')", rows)
    route = f"/checkpoints/{checkpoint}/files/m?part=1"
    assert_refused(capped, "100000", route, "-X", "PUT", "-d", "x")


def test_a_connection_too_many_waits_for_one_to_close(capped):
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))

    def ask():
        connection = socket.create_connection(("127.0.0.1", int(capped.url.rsplit(":", 1)[1])))
        connection.sendall(b"GET /healthz HTTP/1.1\r\nHost: localhost\r\n\r\n")
        return connection

    held = []
    for _ in range(10_000):
        held.append(ask())
        assert held[-1].recv(1000).startswith(b"HTTP/1.1 200")
    with ask() as waiting:
        waiting.settimeout(0.5)
        with pytest.raises(TimeoutError):
            waiting.recv(1000)
        for connection in held:
            connection.close()
        waiting.settimeout(60)
        assert waiting.recv(1000).startswith(b"HTTP/1.1 200")
