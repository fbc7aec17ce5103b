"""A briefly trained Qwen3.5 with a draft layer, which transformers does not build by itself."""

import functools
import shutil
from pathlib import Path

import gguf
import torch
from safetensors.torch import load_file, save_file
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5DecoderLayer, Qwen3_5RMSNorm

from support import ggml
from support.command_line import edit_json
from support.models import families
from support.models.trained_models import BATCH, LENGTH, corpus, trained_folder

NAME = "qwen3_5_text"
STEPS = 200
# These are llama.cpp's names for the matrices of a layer with attention.
MATRICES = {f"self_attn.{part}_proj": f"attn_{part}" for part in "qkv"}
MATRICES |= {f"mlp.{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")}
MATRICES |= {"self_attn.o_proj": "attn_output"}


class Draft(torch.nn.Module):
    """Its parameters have the names that follow `mtp.` in a release."""

    def __init__(self, config):
        super().__init__()
        hidden = config.hidden_size
        for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"):
            self.add_module(name, Qwen3_5RMSNorm(hidden, config.rms_norm_eps))
        self.fc = torch.nn.Linear(2 * hidden, hidden, bias=False)
        layer = Qwen3_5DecoderLayer(config, config.layer_types.index("full_attention"))
        self.layers = torch.nn.ModuleList([layer])

    def forward(self, model, tokens, states):
        """Predicts what follows each token but the first, from the state of the one before it."""
        embedded = self.pre_fc_norm_embedding(model.model.embed_tokens(tokens[:, 1:]))
        stream = self.fc(torch.cat([embedded, self.pre_fc_norm_hidden(states[:, :-1])], dim=-1))
        length = stream.shape[1]
        angles = model.model.rotary_emb(stream, torch.arange(length)[None])
        mask = torch.full((length, length), -torch.inf).triu(1)
        return model.lm_head(self.norm(self.layers[0](stream, angles, mask[None, None])))


@torch.no_grad()
def states_of(model, tokens):
    return model.model(input_ids=tokens, use_cache=False).last_hidden_state


def train(model, tokens):
    draft = Draft(model.config)
    optimizer = torch.optim.AdamW(draft.parameters(), 2e-3)
    windows = tokens.unfold(0, LENGTH, 1)
    for _ in range(STEPS):
        batch = windows[torch.randint(len(windows), (BATCH,))]
        states = states_of(model, batch)
        wanted = model.lm_head(states[:, 1:]).softmax(-1)
        loss = torch.nn.functional.cross_entropy(draft(model, batch, states).mT, wanted.mT)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return draft


@functools.cache
def folder_with_draft():
    """Returns the folder, and windows of the text that it was trained on."""
    folder = shutil.copytree(trained_folder(NAME), Path(families.SCRATCH.name, "with-draft"))
    tokens = corpus(NAME, folder)
    torch.manual_seed(0)
    draft = train(families.load(folder).requires_grad_(False), tokens)
    tensors = {f"mtp.{name}": weight.bfloat16() for name, weight in draft.state_dict().items()}
    path = folder / "model.safetensors"
    save_file(load_file(path) | tensors, path, {"format": "pt"})
    edit_json(folder / "config.json", mtp_num_hidden_layers=1)
    return folder, tokens.unfold(0, LENGTH, 4 * LENGTH)


def load_draft(folder, config):
    draft, tensors = Draft(config), load_file(folder / "model.safetensors")
    draft.load_state_dict({name: tensors[f"mtp.{name}"] for name in draft.state_dict()})
    return draft.requires_grad_(False)


@torch.no_grad()
def take_matrices(path, modules):
    """Gives each linear layer the decoded values of the tensor that names it in a GGUF file."""
    tensors = ggml.read(path)
    for name, module in modules.items():
        tensor = tensors[f"{name}.weight"]
        module.weight.copy_(torch.from_numpy(gguf.dequantize(tensor.data, tensor.tensor_type)))


def matrices_of(layer, number):
    present = dict(layer.named_modules())
    return {f"blk.{number}.{MATRICES[name]}": present[name] for name in MATRICES if name in present}
