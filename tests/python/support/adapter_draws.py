"""Adapters with random PEFT settings on tiny models of every family, and what merging gives.

Usage: PYTHONPATH=tests/python python -m support.adapter_draws FOLDER FIRST_SEED END_SEED
"""

import copy
import functools
import random
import shutil
import sys
import warnings
from dataclasses import dataclass, replace
from pathlib import Path

import peft
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer

from support.command_line import RefusedError, distance, quantize
from support.models import families
from support.models.family_table import FAMILIES, VOCABULARY, changed

# transformers joins or splits some matrices of these families, so they have tests of their own.
REARRANGED = ("inkling", "kimi_k25", "minimax_m3_vl")
# One of each other family, and each other way to store its experts.
NAMES = [name for name in FAMILIES if "-" not in name and not name.startswith(REARRANGED)]
NAMES += ["gemma4-moe", "qwen3_moe-stacked", "qwen3_5_moe-split", "qwen3_moe-dense_layer"]
NAMES += ["granitemoehybrid-dense", "nemotron_h-latent", "glm4_moe-mtp", "gemma4-unused_kv"]
USUAL = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
CLASSIFIERS = {
    "SEQ_CLS": transformers.AutoModelForSequenceClassification,
    "TOKEN_CLS": transformers.AutoModelForTokenClassification,
}
# The bases are in F32, so nothing but the order of sums differs.
TOLERANCE = 1e-3


@dataclass
class Outcome:
    family: str
    settings: dict
    added_tokens: int
    # How far training has moved the logits, and how far the result's are from the trained model's.
    effect: float
    error: float | None = None
    refusal: str | None = None


@functools.cache
def base_folder(scratch, name, is_tied):
    family = changed(FAMILIES[name], tie_word_embeddings=is_tied)
    family = replace(family, settings=family.settings | {"tie_word_embeddings": is_tied})
    folder = families.write(name, scratch / f"{name}-{is_tied}", family)
    tensors = load_file(folder / "model.safetensors")
    wide = {key: it.float() if it.is_floating_point() else it for key, it in tensors.items()}
    save_file(wide, folder / "model.safetensors", {"format": "pt"})
    (folder / "logits").unlink()
    return folder


def load(folder, task, **settings):
    config = transformers.AutoConfig.from_pretrained(folder, **settings)
    model_class = CLASSIFIERS.get(task) or families.model_class(config)
    eager = {"attn_implementation": "eager", "experts_implementation": "eager"}
    return model_class.from_pretrained(
        folder, config=config, dtype=torch.float32, output_loading_info=True, **eager
    )


def leaves(model, kind):
    found = {name.rpartition(".")[2] for name, it in model.named_modules() if kind(it)}
    return sorted(name for name in found if not name.isdigit())


def some(dice, names, most):
    return dice.sample(names, min(len(names), dice.randint(1, most)))


def draw_settings(dice, model, task, added):
    embedding = leaves(model, lambda it: it is model.get_input_embeddings())
    head = ["lm_head"] if hasattr(model, "lm_head") else []
    linear = leaves(model, lambda it: isinstance(it, torch.nn.Linear))
    linear = [name for name in linear if name not in ("lm_head", "score")]
    targets = dice.choice(["all-linear", USUAL, ["q_proj", "v_proj"], *[some(dice, linear, 4)] * 2])
    settings = {
        "task_type": task,
        "target_modules": targets,
        "r": dice.choice([1, 2, 4, 8]),
        "lora_alpha": dice.choice([4, 8, 16]),
        "use_rslora": dice.random() < 0.2,
        "use_dora": dice.random() < 0.25,
        "bias": dice.choice(["none"] * 6 + ["all", "lora_only"]),
        "fan_in_fan_out": dice.random() < 0.1,
        "ensure_weight_tying": dice.random() < 0.25,
    }
    if dice.random() < 0.25:
        settings["rank_pattern"] = {dice.choice(linear): 3}
        settings["alpha_pattern"] = {dice.choice([*linear, r"0\..*", "down_proj"]): 5}
    stacks = [name for name, it in model.named_parameters() if ".experts." in name and it.ndim > 1]
    if stacks and dice.random() < 0.6:
        ends = {".".join(name.split(".")[-dice.choice([1, 2, 4]) :]) for name in stacks}
        settings |= {"target_parameters": some(dice, sorted(ends), 3), "use_dora": False}
    tables = embedding + head
    # This one grows with the vocabulary too.
    further = [it for it in ["embed_tokens_per_layer"] if added and leaves(model, bool).count(it)]
    saved = further if dice.random() < 0.8 else []
    match dice.choice(["none"] * (1 if added else 3) + ["saved", "saved", "targets", "tokens"]):
        case "saved":
            saved += tables if added and dice.random() < 0.8 else some(dice, tables, 2)
        case "targets" if targets != "all-linear":
            settings["target_modules"] = targets + some(dice, tables, 2)
        case "tokens":
            rows = dice.sample(families.TOKENS.unique().tolist(), 5)
            rows += range(VOCABULARY, VOCABULARY + added)
            by_module = {name: dice.sample(rows, len(rows)) for name in some(dice, tables, 2)}
            settings["trainable_token_indices"] = dice.choice([rows, by_module])
    if dice.random() < 0.25:
        norms = leaves(model, lambda it: "Norm" in type(it).__name__)
        saved += some(dice, norms + leaves(model, lambda it: "Experts" in type(it).__name__), 2)
    return settings | {"modules_to_save": saved or None}


def scores(model, tokens):
    """One text at a time, since a classifier's padding is no part of what was trained."""
    return torch.cat([model(input_ids=text[None], use_cache=False).logits for text in tokens])


def train(model, tokens):
    """Moves what a gradient reaches, well away from where it starts. Returns the effect."""
    before = scores(model, tokens)
    before.square().mean().backward()
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if weight.grad is not None:
                weight += (0.01 if "experts" in name else 0.05) * torch.randn_like(weight)
        return distance(before.detach(), scores(model, tokens))


def draw_trained(dice, name, scratch):
    base = base_folder(scratch, name, dice.random() < 0.5 and not FAMILIES[name].draft)
    task = dice.choice(["CAUSAL_LM"] * 6 + [None] * 2 + list(CLASSIFIERS))
    model, _ = load(base, task, **({"num_labels": 3} if task in CLASSIFIERS else {}))
    added, tokens = dice.choice([0, 0, 0, 8]), families.TOKENS[:, :24].clone()
    if added:
        model.resize_token_embeddings(VOCABULARY + added, mean_resizing=False)
        tokens[:, 5] = VOCABULARY + added - 1
    settings = draw_settings(dice, model, task, added)
    tuned = peft.get_peft_model(model, peft.LoraConfig(**copy.deepcopy(settings))).eval()
    return base, tuned, tokens, Outcome(name, settings, added, train(tuned, tokens))


def save(dice, tuned, drawn, folder):
    """Who adds tokens saves the tokenizer, and mostly does not leave the embeddings to PEFT."""
    shutil.rmtree(folder, ignore_errors=True)
    is_told = drawn.added_tokens and dice.random() < 0.6
    tuned.save_pretrained(folder, save_embedding_layers=True if is_told else "auto")
    if drawn.added_tokens:
        tokenizer = Tokenizer.from_file(f"{tuned.name_or_path}/tokenizer.json")
        tokenizer.add_tokens([f"<new{number}>" for number in range(drawn.added_tokens)])
        tokenizer.save(str(folder / "tokenizer.json"))


def outcome(seed, scratch):
    dice, name = random.Random(seed), NAMES[seed % len(NAMES)]
    torch.manual_seed(seed)
    with warnings.catch_warnings(action="ignore"):
        for _ in range(100):
            # PEFT or transformers refuses many of the settings, or fails to run them.
            try:
                base, tuned, tokens, drawn = draw_trained(dice, name, scratch)
                save(dice, tuned, drawn, scratch / f"adapter-{seed}")
            except (ValueError, TypeError, AttributeError, RuntimeError, NotImplementedError):
                continue
            if drawn.effect > 20 * TOLERANCE:
                break
        else:
            raise AssertionError(f"no adapter can be trained on {name}")
    result = scratch / f"merged-{seed}"
    try:
        quantize(base, result, "--scheme", "f32", "--adapter", scratch / f"adapter-{seed}")
    except RefusedError as error:
        return replace(drawn, refusal=str(error))
    merged, found = load(result, drawn.settings["task_type"])
    assert not found["missing_keys"], found
    with torch.no_grad():
        return replace(drawn, error=distance(scores(merged, tokens), scores(tuned, tokens)))


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    for number in range(int(sys.argv[2]), int(sys.argv[3])):
        print(number, outcome(number, Path(sys.argv[1])), flush=True)
