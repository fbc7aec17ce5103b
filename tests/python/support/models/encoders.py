"""Tiny embedders and rerankers, and what sentence-transformers and llama.cpp make of any."""

import json

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

LINES = [
    "When does the tide turn?",
    "The tide turns at seven in the north, and an hour later in the south.",
    "Trains to the coast",
    "A train leaves for the coast every hour, except on Sundays.",
    "Is the film any good?",
    "It is a warm and clever film, well worth the evening.",
    "how to keep bees",
    "Bees need a dry hive, and enough honey to last the winter.",
]
SPECIAL = ["<s>", "<pad>", "</s>", "<unk>"]
PIECES = [*"abcdefghijklmnopqrstuvwxyz.,?", "the", "in", "an", "er", "ou"]


def word_pieces():
    special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    vocabulary = [*special, *PIECES, *(f"##{piece}" for piece in PIECES)]
    tokenizer = Tokenizer(models.WordPiece({text: at for at, text in enumerate(vocabulary)}))
    tokenizer.normalizer = normalizers.BertNormalizer()
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    tokenizer.add_special_tokens(special)
    return tokenizer, "[PAD]"


def like_roberta(model, splitter):
    tokenizer = Tokenizer(model)
    tokenizer.pre_tokenizer = splitter
    tokenizer.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 0))
    tokenizer.add_special_tokens(SPECIAL)
    return tokenizer, "<pad>"


def byte_pairs():
    merges = [("Ġ", "t"), ("h", "e"), ("Ġt", "he"), ("i", "n")]
    vocabulary = [*SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    model = models.BPE({text: at for at, text in enumerate(vocabulary)}, merges)
    return like_roberta(model, pre_tokenizers.ByteLevel(add_prefix_space=False))


def unigram():
    pieces = [*SPECIAL, "▁", *PIECES, *(f"▁{piece}" for piece in PIECES)]
    scored = [(text, -1 - np.sqrt(at * 7 % 31)) for at, text in enumerate(pieces)]
    steps = [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()]
    return like_roberta(models.Unigram(scored, 3), pre_tokenizers.Sequence(steps))


ENCODERS = {"bert": word_pieces, "roberta": byte_pairs, "xlm-roberta": unigram}


def save_encoder(folder, kind, task="AutoModel", pooling=None, **settings):
    """No weight keeps a neutral value, so that a missing bias or gain shows."""
    tokenizer, padding = ENCODERS[kind]()
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4}
    sizes |= {"num_hidden_layers": 2, "max_position_embeddings": 130, "num_labels": 1}
    sizes |= {"vocab_size": tokenizer.get_vocab_size(), "initializer_range": 0.12}
    config = transformers.AutoConfig.for_model(kind, **sizes | settings)
    torch.manual_seed(0)
    model = getattr(transformers, task).from_config(config).eval()
    with torch.no_grad():
        for weight in (weight for weight in model.parameters() if weight.dim() == 1):
            weight += 0.1 * torch.randn_like(weight)
    model.save_pretrained(folder)
    inputs = ["input_ids", "token_type_ids", "attention_mask"]
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token=padding, model_input_names=inputs
    ).save_pretrained(folder)
    if pooling:
        add_modules(folder, pooling, 64)
    return folder


def add_modules(folder, pooling, width, *more):
    paths = {"Transformer": "", "Pooling": "1_Pooling"} | {name: f"2_{name}" for name in more}
    modules = [
        {"idx": at, "name": str(at), "path": path, "type": f"sentence_transformers.models.{name}"}
        for at, (name, path) in enumerate(paths.items())
    ]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "1_Pooling").mkdir(exist_ok=True)
    settings = {"word_embedding_dimension": width, "pooling_mode": pooling}
    (folder / "1_Pooling/config.json").write_text(json.dumps(settings))


def own_text(folder):
    """Returns the flags that have a job evaluate on `LINES`."""
    (folder / "text.txt").write_text("\n".join(LINES))
    return ["--evaluation-text", folder / "text.txt"]


def unit(vectors):
    vectors = np.asarray(vectors, np.float64)
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def cosines(first, second):
    return (unit(first) * unit(second)).sum(1)


def centred_error(before, after):
    return np.linalg.norm(after - before) / np.linalg.norm(before - before.mean(0))


def embeddings_of(folder, texts):
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(str(folder), device="cpu", model_kwargs={"dtype": torch.float32})
    return model.encode(texts)


def scores_of(folder, pairs):
    from sentence_transformers import CrossEncoder

    model = CrossEncoder(str(folder), device="cpu")
    return model.predict(pairs, activation_fn=torch.nn.Identity())


def served_embeddings(call, texts):
    return [item["embedding"] for item in call("v1/embeddings", input=texts)["data"]]


def served_scores(call, query, documents):
    results = call("rerank", query=query, documents=documents)["results"]
    return np.array([it["relevance_score"] for it in sorted(results, key=lambda it: it["index"])])
