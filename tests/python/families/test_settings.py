"""No setting that changes what transformers computes is ignored: it is followed, or refused."""

import json
import shutil

import pytest
import torch
from families import family_folder, family_model, model_class
from family_table import FAMILIES
from tokenizers import Tokenizer
from transformers import AutoConfig
from transformers.initialization import no_init_weights

from harness import ROOT

TEXT = (ROOT / "LICENSE").read_text()[400:560]
OTHER_WORDS = {"silu": "relu2", "relu2": "silu", "gelu_pytorch_tanh": "silu", "nope": "rope"}
# These steer generation, training or what a call returns.
IRRELEVANT = ("_token_id", "dropout", "_range", "_coef", "use_cache", "output_router_logits")


def other_values(value):
    match value:
        case bool():
            return [not value]
        case int():
            return [value // 2 or 2]
        case float():
            return [value * 1000 if value < 1e-3 else value / 2, *([0.5] if value == 0 else [])]
        case str():
            return [OTHER_WORDS.get(value, "silu")]
        case list():
            return [value[::-1]] if value != value[::-1] else []
        case None:
            return [8, 0.5, True]
    return []


def changes(settings):
    """Each is a setting's name, and all the settings with another value for that one."""
    for key, value in settings.items():
        if isinstance(value, dict):
            yield from ((name, settings | {key: inner}) for name, inner in changes(value))
        elif key != "model_type" and not key.endswith(IRRELEVANT):
            yield from ((key, settings | {key: other}) for other in other_values(value))


@torch.inference_mode()
def perplexity(model, tokens):
    logits = model(input_ids=tokens[None], use_cache=False).logits[0, :-1]
    return float(torch.nn.functional.cross_entropy(logits.double(), tokens[1:]).exp())


def changed_perplexity(folder, weights, tokens):
    """None if transformers cannot run these weights with the folder's configuration."""
    try:
        config = AutoConfig.from_pretrained(folder)
        with no_init_weights():
            model = model_class(config).from_config(
                config,
                dtype=torch.float32,
                attn_implementation="eager",
                experts_implementation="eager",
            )
        model.load_state_dict(weights)
        return perplexity(model.eval(), tokens)
    # transformers has no one type for what it refuses.
    except Exception:
        return None


@pytest.mark.parametrize("name", [name for name in FAMILIES if "-" not in name])
def test_each_setting_is_followed_or_refused_by_name(server, tmp_path, name):
    folder = shutil.copytree(family_folder(name), tmp_path / "model")
    tokens = torch.tensor(Tokenizer.from_file(str(folder / "tokenizer.json")).encode(TEXT).ids)
    model = family_model(name)
    usual = perplexity(model, tokens)
    config = json.loads((folder / "config.json").read_text())
    followed, wrong = 0, []
    for key, settings in changes(config.get("text_config", config)):
        changed = config | {"text_config": settings} if "text_config" in config else settings
        (folder / "config.json").write_text(json.dumps(changed))
        expected = changed_perplexity(folder, model.state_dict(), tokens)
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
