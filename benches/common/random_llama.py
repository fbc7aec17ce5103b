"""BF16 checkpoints with random weights, shaped like Llama or, with experts, like Qwen3."""

import json
import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer, models, pre_tokenizers

from support.harness import write_safetensors


def numbers_as_words(count: int, folder: Path) -> None:
    """Gives a model a tokenizer under which a text can spell out any tokens."""
    tokenizer = Tokenizer(models.WordLevel({str(word): word for word in range(count)}, "0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))


@dataclass
class RandomLlama:
    layers: int
    hidden: int = 4096
    intermediate: int = 14336
    keys: int = 1024
    vocabulary: int = 32000
    shards: int = 1
    heads: int = 32
    queries: int | None = None
    experts: int = 0

    def shapes(self) -> dict[str, list[int]]:
        hidden, intermediate = self.hidden, self.intermediate
        queries = self.queries or hidden
        layer = {
            "input_layernorm": [hidden],
            "post_attention_layernorm": [hidden],
            "self_attn.q_proj": [queries, hidden],
            "self_attn.k_proj": [self.keys, hidden],
            "self_attn.v_proj": [self.keys, hidden],
            "self_attn.o_proj": [hidden, queries],
        }
        for mlp in [f"mlp.experts.{number}" for number in range(self.experts)] or ["mlp"]:
            layer[f"{mlp}.gate_proj"] = layer[f"{mlp}.up_proj"] = [intermediate, hidden]
            layer[f"{mlp}.down_proj"] = [hidden, intermediate]
        if self.experts:
            layer["mlp.gate"] = [self.experts, hidden]
            layer["self_attn.q_norm"] = layer["self_attn.k_norm"] = [queries // self.heads]
        shapes = {"model.embed_tokens": [self.vocabulary, hidden]}
        for number in range(self.layers):
            shapes |= {f"model.layers.{number}.{name}": shape for name, shape in layer.items()}
        shapes |= {"model.norm": [hidden], "lm_head": [self.vocabulary, hidden]}
        return {f"{name}.weight": shape for name, shape in shapes.items()}

    def config(self) -> dict[str, object]:
        head_dim = (self.queries or self.hidden) // self.heads
        dense = {"model_type": "llama", "architectures": ["LlamaForCausalLM"]}
        sparse = {
            "model_type": "qwen3_moe",
            "architectures": ["Qwen3MoeForCausalLM"],
            "moe_intermediate_size": self.intermediate,
            "num_experts": self.experts,
            "num_experts_per_tok": 8,
            "norm_topk_prob": True,
        }
        return {
            **(sparse if self.experts else dense),
            "dtype": "bfloat16",
            "hidden_size": self.hidden,
            "intermediate_size": self.intermediate,
            "num_hidden_layers": self.layers,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.keys // head_dim,
            "head_dim": head_dim,
            "vocab_size": self.vocabulary,
            "max_position_embeddings": 4096,
        }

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
            # The safetensors library sorts a file's tensors too.
            held = {name: shapes[name] for name in sorted(shapes) if files[name] == file}
            runs = {name: ("BF16", s, halves if len(s) > 1 else ones) for name, s in held.items()}
            write_safetensors(folder / file, runs)
        unused = {f"<{token}>": token for token in range(2, self.vocabulary)}
        bpe = {"type": "BPE", "vocab": {"a": 0, "aa": 1} | unused, "merges": ["a a"]}
        documents: dict[str, object] = {
            "config.json": self.config(),
            "tokenizer.json": {"pre_tokenizer": {"type": "ByteLevel"}, "model": bpe},
        }
        if self.shards > 1:
            documents["model.safetensors.index.json"] = {"metadata": {}, "weight_map": files}
        for name, document in documents.items():
            (folder / name).write_text(json.dumps(document))
        return folder
