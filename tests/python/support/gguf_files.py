"""Making GGUF files, and reading them with llama.cpp and the gguf package."""

import json
import re
import shutil
import subprocess

import gguf
import sentencepiece

from support.harness import ROOT, SMOLLM2, model_folder
from support.models.families import default_model

TEXT = (
    "Hello, wörld! It's 3.14159 or 1234567.\n\n  Привет, мир. 你好，世界。 مرحبا नमस्ते 🙂👍🏽\n"  # noqa: RUF001
    "def f(x):\n\treturn x**2  # TWO\r\n    if (a != b) { y[i++] = 0xFF; }"
)


def run(*command):
    done = subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL)
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-3000:]
    return done.stdout.decode(errors="replace")


def convert(server, source, folder, **options):
    return server.download(server.run(source, format="gguf", **options), folder) / "model.gguf"


def metadata(path):
    fields = gguf.GGUFReader(path).fields.items()
    return {key: (field.types, field.contents()) for key, field in fields if "GGUF." not in key}


def tokenize(path, text, tmp_path):
    (tmp_path / "text").write_bytes(text.encode())
    flags = ["--ids", "--no-escape", "--log-disable"]
    return json.loads(run("llama-tokenize", "-m", path, "-f", tmp_path / "text", *flags))


def save_tiny(folder, family, pieces, settings):
    default_model(family, vocab_size=640 if pieces else 49216, **settings).save_pretrained(folder)
    if not pieces:
        for name in ("tokenizer.json", "tokenizer_config.json"):
            shutil.copy(model_folder(SMOLLM2) / name, folder)
        return folder
    sentencepiece.SentencePieceTrainer.train(
        input=ROOT / "LICENSE",
        model_prefix=folder / "tokenizer",
        vocab_size=600,
        model_type="bpe",
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        add_dummy_prefix=family != "gemma3_text",
        minloglevel=2,
    )
    added = {
        "600": {"content": "<|tool|>", "special": True},
        "601": {"content": "▁▁mine", "special": False},
    }
    settings = {"added_tokens_decoder": added, "add_bos_token": True, "chat_template": "[INST]"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def keys(path):
    """Returns the metadata without the architecture's prefix or the keys that only describe."""
    found = metadata(path)
    prefix = found["general.architecture"][1] + "."
    descriptive = re.compile(r"general\.(?!architecture|file_type|type|quantization_version)")
    return {key.removeprefix(prefix): found[key] for key in found if not descriptive.match(key)}
