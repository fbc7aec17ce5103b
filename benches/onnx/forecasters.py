"""Two forecasters that train in under a minute, on patches of generated series."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Mamba2Config, Mamba2Model

from benches.onnx.exporting import export, save_inputs
from benches.onnx.scores import CHANNELS, CONTEXT, HORIZON, series

PATCH = 8
PATCHES = CONTEXT // PATCH
WIDTH = 128
BATCH = 32
SAMPLES = 512


class Forecaster(nn.Module):
    def __init__(self, body: nn.Module) -> None:
        super().__init__()
        self.embed = nn.Linear(PATCH * CHANNELS, WIDTH)
        self.positions = nn.Parameter(0.1 * torch.randn(PATCHES, WIDTH))
        self.body = body
        self.head = nn.Linear(WIDTH, HORIZON * CHANNELS)

    def forward(self, history: Tensor) -> Any:
        patches = self.embed(history.reshape(-1, PATCHES, PATCH * CHANNELS)) + self.positions
        if isinstance(self.body, Mamba2Model):
            states = self.body(inputs_embeds=patches, use_cache=False)[0]
        else:
            states = self.body(patches)
        return self.head(states[:, -1]).reshape(-1, HORIZON, CHANNELS)


def train(model: Forecaster, steps: int, folder: Path, *, dynamo: bool) -> None:
    histories, futures = map(torch.from_numpy, series(steps * BATCH, seed=0))
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, total_steps=steps)
    for history, future in zip(histories.chunk(steps), futures.chunk(steps), strict=True):
        optimizer.zero_grad()
        (model(history) - future).square().mean().backward()
        optimizer.step()
        schedule.step()
    arrays = {"history": series(2 * SAMPLES, seed=1)[0]}
    export(model, folder, arrays, "forecast", dynamo=dynamo)
    save_inputs(folder, arrays, SAMPLES)


def mamba2(folder: Path) -> None:
    torch.manual_seed(0)
    config = Mamba2Config(
        vocab_size=4,
        hidden_size=WIDTH,
        num_hidden_layers=2,
        num_heads=8,
        head_dim=32,
        state_size=16,
        n_groups=1,
        chunk_size=PATCHES,
    )
    train(Forecaster(Mamba2Model(config)), 500, folder, dynamo=True)


def forecaster(folder: Path) -> None:
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, 0, batch_first=True, norm_first=True)
    body = nn.TransformerEncoder(layer, 2, nn.LayerNorm(WIDTH), enable_nested_tensor=False)
    train(Forecaster(body), 1000, folder, dynamo=True)
