"""The command line, for tests of folders with subfolders and links."""

import json
import subprocess

import torch

from support.harness import BINARY, PLAIN
from support.models.families import default_model
from support.models.tiny_tokenizer import write_tokenizer

TOKENS = torch.arange(24).mul(13).unsqueeze(0)


class RefusedError(Exception):
    pass


def quantize(model, output, *flags):
    """The files and the report of a job that succeeds. By default it rounds plainly."""
    flags += () if "--effort" in flags else PLAIN
    command = [BINARY, "quantize", model, "-o", output, "--device", "cpu", "--json", *flags]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        raise RefusedError(done.stderr)
    return json.loads(done.stdout)


def warnings(report):
    return {warning["code"]: warning["message"] for warning in report["warnings"]}


def loading(report):
    return {fit["runtime"] for fit in report["runtimes"] if fit["loads"]}


def saved(folder, family="llama", **settings):
    """Writes a tiny model with its tokenizer, and returns the model."""
    model = default_model(family, **settings)
    model.save_pretrained(folder)
    write_tokenizer(folder, 320, family)
    return model


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def loaded(model_class, folder, **options):
    model, found = model_class.from_pretrained(folder, output_loading_info=True, **options)
    assert not found["missing_keys"], found
    assert not found["mismatched_keys"], found
    return model.eval()


@torch.no_grad()
def output(model):
    return model(TOKENS)[0].float()


def distance(ours, theirs):
    """About 0.03 for a sound 8-bit result of a tiny model, and over 1 for noise."""
    return float((torch.as_tensor(ours) - theirs).norm() / theirs.norm())
