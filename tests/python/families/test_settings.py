"""No setting that changes what transformers computes is ignored: it is followed, or refused."""

import json
import shutil

import pytest
import torch
from tokenizers import Tokenizer

from support.harness import ROOT
from support.marks import mostly_slow
from support.models.families import family_folder, family_model
from support.models.family_table import FAMILIES
from support.setting_changes import changed_configs, changed_model

TEXT = (ROOT / "LICENSE").read_text()[400:560]


@torch.inference_mode()
def perplexity(model, tokens):
    logits = model(input_ids=tokens[None], use_cache=False).logits[0, :-1]
    return float(torch.nn.functional.cross_entropy(logits.double(), tokens[1:]).exp())


@pytest.mark.parametrize("name", mostly_slow([name for name in FAMILIES if "-" not in name]))
def test_each_setting_is_followed_or_refused_by_name(server, tmp_path, name):
    folder = shutil.copytree(family_folder(name), tmp_path / "model")
    tokens = torch.tensor(Tokenizer.from_file(str(folder / "tokenizer.json")).encode(TEXT).ids)
    model = family_model(name)
    usual = perplexity(model, tokens)
    config = json.loads((folder / "config.json").read_text())
    followed, wrong = 0, []
    for key, changed in changed_configs(config):
        (folder / "config.json").write_text(json.dumps(changed))
        expected = changed_model(folder, model.state_dict(), lambda it: perplexity(it, tokens))
        if expected is None or not abs(expected / usual - 1) > 1e-4:
            continue
        try:
            job = server.run(folder, scheme="bf16", evaluation_text=TEXT, sequence_length=128)
        except RuntimeError as refusal:
            if key not in str(refusal):
                wrong.append(f"{key} is refused without its name: {refusal}")
            continue
        followed += 1
        found = job["model_quality"]["original_perplexity"]
        if found != pytest.approx(expected, rel=3e-5):
            wrong.append(f"{key}: {found} against {expected}, and {usual} unchanged")
    assert not wrong
    assert followed
