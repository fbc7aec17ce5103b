"""Released encoders of text, pictures and speech. Some go through each of torch's exporters."""

import shutil
from pathlib import Path
from typing import Any

import timm
import transformers
from huggingface_hub import hf_hub_download
from torch import Tensor, nn
from torchvision.transforms.v2 import Normalize

from benches.onnx.exporting import export, save_inputs
from benches.onnx.inputs import crops, sentences, speech

TOKENS = 32
TEXT_SAMPLES = 352
UNSEEN_TEXTS = 128


class FirstOutput(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, inputs: Tensor) -> Any:
        return self.model(inputs)[0]


class TextEncoder(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Any:
        return self.model(input_ids=input_ids, attention_mask=attention_mask)[0]


def tokenized(name: str, **settings: bool) -> dict[str, Any]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    texts = sentences()[: TEXT_SAMPLES + UNSEEN_TEXTS]
    sizes = {"max_length": TOKENS, "truncation": True, "padding": "max_length"}
    return dict(tokenizer(texts, return_tensors="np", **sizes, **settings))


def minilm(folder: Path) -> None:
    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    shutil.copyfile(path, folder / "model.onnx")
    arrays = tokenized("sentence-transformers/all-MiniLM-L6-v2", return_token_type_ids=True)
    save_inputs(folder, arrays, TEXT_SAMPLES)


def text_encoder(name: str, folder: Path, *, dynamo: bool) -> None:
    arrays = tokenized(name, return_token_type_ids=False)
    model = TextEncoder(transformers.AutoModel.from_pretrained(name))
    export(model, folder, arrays, "last_hidden_state", dynamo=dynamo)
    save_inputs(folder, arrays, TEXT_SAMPLES)


def e5_small(folder: Path) -> None:
    text_encoder("intfloat/e5-small-v2", folder, dynamo=True)


def distilbert(folder: Path) -> None:
    text_encoder("distilbert/distilbert-base-uncased", folder, dynamo=False)


def mpnet(folder: Path) -> None:
    text_encoder("sentence-transformers/all-mpnet-base-v2", folder, dynamo=False)


def resnet18(folder: Path) -> None:
    model: Any = timm.create_model("resnet18.a1_in1k", pretrained=True)
    normalize = Normalize(model.pretrained_cfg["mean"], model.pretrained_cfg["std"])
    arrays = {"pixel_values": crops((128, 256), normalize)}
    export(model, folder, arrays, "logits", dynamo=False)
    save_inputs(folder, arrays, 128)


def vit(folder: Path) -> None:
    model = transformers.ViTForImageClassification.from_pretrained("google/vit-base-patch16-224")
    arrays = {"pixel_values": crops((24, 16), Normalize([0.5] * 3, [0.5] * 3))}
    export(FirstOutput(model), folder, arrays, "logits", dynamo=True)
    save_inputs(folder, arrays, 24)


def whisper_encoder(folder: Path) -> None:
    name = "openai/whisper-tiny"
    extractor = transformers.WhisperFeatureExtractor.from_pretrained(name)
    arrays = dict(extractor(speech(12), sampling_rate=16000, return_tensors="np"))
    model = FirstOutput(transformers.WhisperModel.from_pretrained(name).encoder)
    export(model, folder, arrays, "last_hidden_state", dynamo=False)
    save_inputs(folder, arrays, 8)
