"""Encoders, vision and speech models load right in transformers, or are refused."""

import subprocess

import numpy as np
import pytest
import torch
import transformers

from quantd import state_dict
from support.command_line import RefusedError, distance, loaded, loading, quantize
from support.harness import MINILM, model_folder
from support.models.other_models import OTHERS, model_class, other_model, outputs

MIXES = {
    "int8": ["--scheme", "int8"],
    "fp8": ["--scheme", "fp8", "--activations", "none"],
    "mixed": ["--scheme", "int4", "--rule", "*.0.*=int8"],
}
REFUSED = {kind: {"int8", "mixed"} for kind in ("modernbert", "mt5", "t5", "umt5")}
ENCODER_DECODERS = ["bart", "m2m_100", "marian", "mbart", "pegasus", "whisper"]
REFUSED |= {kind: {"mixed"} for kind in ["beit", "vit", *ENCODER_DECODERS]} | {"dinov2": set(MIXES)}
SENTENCES = [
    "A warm and clever film, well worth the evening.",
    "The plot drags, and the jokes fall flat.",
    "Trains to the coast leave every hour.",
    "I would gladly watch it again.",
]


@pytest.mark.parametrize("kind", OTHERS)
def test_a_tiny_model_gives_our_outputs_or_is_refused(tmp_path, kind):
    other_model(kind).save_pretrained(tmp_path / "input")
    for name, flags in MIXES.items():
        arguments = [tmp_path / "input", tmp_path / name, "--runtime", "transformers", *flags]
        if name in REFUSED.get(kind, ()):
            with pytest.raises(RefusedError, match=f"`{kind}` model"):
                quantize(*arguments)
            continue
        assert "transformers" in loading(quantize(*arguments))
        quantize(tmp_path / name, tmp_path / f"{name}-plain", "--scheme", "bf16")
        results = (loaded(model_class(kind), tmp_path / part) for part in (name, f"{name}-plain"))
        assert distance(*(outputs(kind, model) for model in results)) < 0.01


@pytest.mark.parametrize("kind", ["bart", "marian", "whisper"])
def test_an_encoder_runs_before_the_whole_model_as_generate_has_it(tmp_path, kind):
    original = other_model(kind)
    original.save_pretrained(tmp_path / "input")
    quantize(tmp_path / "input", tmp_path / "out", "--runtime", "transformers")
    given = OTHERS[kind][2][original.main_input_name]
    given = given.bfloat16() if given.is_floating_point() else given
    with torch.no_grad():
        models = (loaded(model_class(kind), tmp_path / "out"), original)
        assert distance(*(model.get_encoder()(given)[0].float() for model in models)) < 0.05


def in_int8(name, tmp_path):
    quantize(model_folder(name), tmp_path / "out", "--runtime", "transformers")
    return str(model_folder(name)), str(tmp_path / "out")


def test_minilm_embeds_as_before_in_sentence_transformers(tmp_path):
    from sentence_transformers import SentenceTransformer

    folders = in_int8(MINILM, tmp_path)
    before, after = (SentenceTransformer(folder).encode(SENTENCES) for folder in folders)
    assert (before * after).sum(1).min() > 0.999


def test_distilbert_classifies_as_before(tmp_path):
    folders = in_int8("distilbert/distilbert-base-uncased-finetuned-sst-2-english", tmp_path)
    before, after = (transformers.pipeline("text-classification", f)(SENTENCES) for f in folders)
    assert after == [
        answer | {"score": pytest.approx(answer["score"], abs=0.02)} for answer in before
    ]


@torch.no_grad()
def test_vit_classifies_as_before(tmp_path):
    steps = torch.arange(224.0)
    stripes = [
        (steps[:, None] * down + steps * across).sin() for down, across in [(0, 0.3), (0.2, 0.2)]
    ]
    images = torch.stack(stripes)[:, None].expand(-1, 3, -1, -1)
    folders = in_int8("google/vit-base-patch16-224", tmp_path)
    models = (loaded(transformers.AutoModelForImageClassification, folder) for folder in folders)
    before, after = (model(images).logits for model in models)
    assert after.argmax(1).tolist() == before.argmax(1).tolist()
    assert distance(after, before) < 0.05


def test_whisper_transcribes_as_before(tmp_path):
    speech = subprocess.check_output(["espeak-ng", "--stdout", "-s", "130", SENTENCES[3]])
    samples = np.frombuffer(speech[44:], np.int16) / 32768
    audio = np.interp(np.arange(0, len(samples), 22050 / 16000), np.arange(len(samples)), samples)
    folders = in_int8("openai/whisper-tiny", tmp_path)
    task = "automatic-speech-recognition"
    before, after = (transformers.pipeline(task, folder)(audio)["text"] for folder in folders)
    assert "gladly" in before
    assert after == before


def test_t5_is_refused_with_two_ways_that_work(tmp_path):
    folder, model_class = model_folder("google-t5/t5-small"), transformers.AutoModelForSeq2SeqLM
    with pytest.raises(RefusedError, match=r"scheme=fp8.*runtime=pytorch"):
        quantize(folder, tmp_path / "out", "--runtime", "transformers")
    quantize(folder, tmp_path / "fp8", "--runtime", "transformers", "--scheme", "fp8")
    quantize(folder, tmp_path / "own", "--runtime", "pytorch")
    own = model_class.from_config(transformers.AutoConfig.from_pretrained(tmp_path / "own")).eval()
    own.load_state_dict(state_dict(tmp_path / "own/model.safetensors"), strict=False)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    asked = tokenizer("translate English to German: The house is old.", return_tensors="pt")
    for model in (loaded(model_class, folder), loaded(model_class, tmp_path / "fp8"), own):
        answer = model.generate(**asked, max_new_tokens=12)[0]
        assert tokenizer.decode(answer, skip_special_tokens=True) == "Das Haus ist alt."
