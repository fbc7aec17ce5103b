"""What transformers predicts in F32, against which vLLM's predictions are measured."""

import json
import re

import torch
import transformers
from safetensors.torch import load_file
from tokenizers import Tokenizer

from support.harness import ROOT
from support.models.families import model_class

DEVICE = "cuda"
SEQUENCES = 16
LENGTH = 256
PASSAGES = map(json.loads, (ROOT / "src/engine/model/evaluation.jsonl").read_text().splitlines())
TEXT = "\n\n".join(passage["text"] for passage in PASSAGES if "text" in passage)
EXPERT = re.compile(r"(.*)\.experts\.(\d+)\.(\w+)(?:\.weight)?")
STACK = re.compile(r"(.*?)\.(?:experts\.)?(gate_up_proj|down_proj|input_linear|output_linear)\b.*")
DOWN = ("down_proj", "output_linear", "w2", "w2_weight")


def evaluated_tokens(folder):
    """The sequences that quantd takes from TEXT."""
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    prefix = tokenizer.encode("").ids[:1]
    tokens = tokenizer.encode(TEXT, add_special_tokens=False).ids
    room = LENGTH - len(prefix)
    return torch.tensor([prefix + tokens[row * room :][:room] for row in range(SEQUENCES)])


def tensors_in(folder):
    files = folder.glob("*.safetensors")
    return {name: tensor for file in files for name, tensor in load_file(file).items()}


def restacked(name, original, decoded):
    """Joins the experts' matrices that compressed-tensors cut from the stack `original`."""
    layer, kind = STACK.fullmatch(name).groups()
    experts = [[] for _ in original]
    # The gate's name sorts before that of the up projection.
    for found in filter(None, map(EXPERT.fullmatch, sorted(decoded))):
        if found[1] == layer and (found[3] in DOWN) == (kind in DOWN):
            experts[int(found[2])].append(decoded[found[0]])
    stack = torch.stack([torch.cat(matrices) for matrices in experts])
    fitting = [way for way in (stack, stack.mT) if way.shape == original.shape]
    return min(fitting, key=lambda way: (way[0] - original[0]).norm()).contiguous()


def load(original, decoded=None):
    """The original model, or that model with the weights of quantd's decoded copy."""
    tensors = tensors_in(original)
    if decoded:
        found = tensors_in(decoded)
        tensors = {
            name: found[name] if name in found else restacked(name, tensor, found)
            for name, tensor in tensors.items()
        }
    config = transformers.AutoConfig.from_pretrained(original)
    # An auto class wants a folder, and Kimi's `architectures` names a class in its own code.
    model, loading = (
        model_class(config)
        ._model_mapping[type(config)]
        .from_pretrained(
            None,
            config=config,
            state_dict=tensors,
            dtype=torch.float32,
            attn_implementation="eager",
            experts_implementation="eager",
            output_loading_info=True,
        )
    )
    assert not any(loading.values()), loading
    return model.to(DEVICE, torch.float32).eval()


@torch.no_grad()
def log_probabilities(model, tokens):
    """The distribution of the next token, at each position but the last."""
    # cuDNN would compute convolutions in TF32.
    torch.backends.cudnn.enabled = False
    logits = model(input_ids=tokens.to(DEVICE), use_cache=False).logits
    return logits[:, :-1].log_softmax(-1)


def of_next(distributions, tokens):
    return distributions.gather(-1, tokens[:, 1:, None].to(DEVICE))[..., 0].cpu()


def distance(model, tokens, served):
    """The mean difference of the log-probabilities that vLLM gave its prompts and continuations."""
    prompted = of_next(log_probabilities(model, tokens), tokens)
    whole, continued = served["continuations"], served["continued"]
    expected = of_next(log_probabilities(model, whole), whole)[:, -continued.shape[1] :]
    differences = [served["prompted"] - prompted, continued - expected]
    return float(torch.cat(differences, 1).abs().mean())


def quality(original, tokens, served):
    """The served model's KL divergence from the original, and the original's perplexity."""
    before = log_probabilities(original, tokens)
    after = served["logits"].to(DEVICE).float().log_softmax(-1)
    # The logits were recorded inside the engine, so they have to be those behind its answers.
    torch.testing.assert_close(of_next(after, tokens), served["prompted"], atol=1e-3, rtol=1e-3)
    return {
        "kl_divergence": float((before.exp() * (before - after)).sum(-1).mean()),
        "original_perplexity": float((-of_next(before, tokens).mean()).exp()),
    }
