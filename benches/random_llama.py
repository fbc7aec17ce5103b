"""Llama-shaped BF16 checkpoints with random weights."""

import json
import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from harness import write_safetensors


@dataclass
class RandomLlama:
    layers: int
    hidden: int = 4096
    intermediate: int = 14336
    keys: int = 1024
    vocabulary: int = 32000
    shards: int = 1

    def shapes(self) -> dict[str, list[int]]:
        hidden, intermediate = self.hidden, self.intermediate
        layer = {
            "input_layernorm": [hidden],
            "post_attention_layernorm": [hidden],
            "self_attn.q_proj": [hidden, hidden],
            "self_attn.k_proj": [self.keys, hidden],
            "self_attn.v_proj": [self.keys, hidden],
            "self_attn.o_proj": [hidden, hidden],
            "mlp.gate_proj": [intermediate, hidden],
            "mlp.up_proj": [intermediate, hidden],
            "mlp.down_proj": [hidden, intermediate],
        }
        shapes = {"model.embed_tokens": [self.vocabulary, hidden]}
        for number in range(self.layers):
            shapes |= {f"model.layers.{number}.{name}": shape for name, shape in layer.items()}
        shapes |= {"model.norm": [hidden], "lm_head": [self.vocabulary, hidden]}
        return {f"{name}.weight": shape for name, shape in shapes.items()}

    def write(self, folder: Path) -> Path:
        folder.mkdir()
        shapes = self.shapes()
        draws = np.random.default_rng(0).standard_normal(2**24 + 1, dtype=np.float32) * 0.02
        halves, ones = (
            (draws.view(np.uint32) >> 16).astype(np.uint16),
            np.full(1, 0x3F80, np.uint16),
        )
        total, before = sum(map(math.prod, shapes.values())), 0
        files: dict[str, str] = {}
        for name, shape in shapes.items():
            shard = f"-{1 + before * self.shards // total:05}-of-{self.shards:05}"
            files[name] = f"model{shard if self.shards > 1 else ''}.safetensors"
            before += math.prod(shape)
        for file in set(files.values()):
            held = {name: shape for name, shape in shapes.items() if files[name] == file}
            runs = {name: ("BF16", s, halves if len(s) > 1 else ones) for name, s in held.items()}
            write_safetensors(folder / file, runs)
        config = {
            "model_type": "llama",
            "architectures": ["LlamaForCausalLM"],
            "dtype": "bfloat16",
            "hidden_size": self.hidden,
            "intermediate_size": self.intermediate,
            "num_hidden_layers": self.layers,
            "num_attention_heads": 32,
            "num_key_value_heads": 32 * self.keys // self.hidden,
            "vocab_size": self.vocabulary,
            "max_position_embeddings": 4096,
        }
        bpe = {"type": "BPE", "vocab": {"a": 0, "aa": 1}, "merges": ["a a"]}
        documents: dict[str, object] = {
            "config.json": config,
            "tokenizer.json": {"pre_tokenizer": {"type": "ByteLevel"}, "model": bpe},
        }
        if self.shards > 1:
            documents["model.safetensors.index.json"] = {"metadata": {}, "weight_map": files}
        for name, document in documents.items():
            (folder / name).write_text(json.dumps(document))
        return folder
