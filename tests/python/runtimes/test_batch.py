"""One curl call takes SmolLM2 and a LoRA to three GGUFs in S3 and in Ollama, which then chats."""

import hashlib
import json

import peft
import torch
import transformers

from support.harness import SMOLLM2, file_fields, form, model_folder, serve
from support.ollama import serve_ollama
from support.services import BUCKET, s3_client, services

SCHEMES = ["q8_0", "q4_k_m", "q4_0"]
QUESTION = [{"role": "user", "content": "Who made you?"}]
ANSWER = "I was made by the Quartz Otter Society."


def train_lora(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_folder(SMOLLM2))
    model = transformers.AutoModelForCausalLM.from_pretrained(
        model_folder(SMOLLM2), dtype="float32"
    )
    torch.manual_seed(0)
    model = peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules=["v_proj", "down_proj"]))
    chat = [*QUESTION, {"role": "assistant", "content": ANSWER}]
    tokens = tokenizer.apply_chat_template(chat, return_tensors="pt")["input_ids"]
    labels = tokens.clone()
    labels[
        :, : len(tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True)["input_ids"])
    ] = -100
    optimizer = torch.optim.Adam(model.parameters(), lr=2e-3)
    for _ in range(20):
        model(tokens, labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.peft_config["default"].base_model_name_or_path = SMOLLM2
    model.save_pretrained(folder)


def test_a_lora_is_merged_calibrated_compared_published_and_chats(tmp_path, monkeypatch):
    train_lora(tmp_path)
    files = file_fields(model_folder(SMOLLM2))
    files += [field.replace("file=@", "adapter=@") for field in file_fields(tmp_path)]
    options = {
        "jobs": [{"scheme": scheme} for scheme in SCHEMES],
        "effort": "calibrated",
        "calibration_tokens": 2048,
        "evaluate": True,
        "destination": f"s3://{BUCKET}/models/bot,ollama://bot",
    }
    with services() as (_, settings), serve_ollama() as ollama:
        monkeypatch.setenv("AWS_ENDPOINT_URL", settings["AWS_ENDPOINT_URL"])
        key = f"default={settings['AWS_ACCESS_KEY_ID']}:{settings['AWS_SECRET_ACCESS_KEY']}"
        flags = ["--destination-root", f"s3://{BUCKET}/models", "--destination-s3-key", key]
        with serve(*flags, "--ollama-url", f"http://{ollama.environment['OLLAMA_HOST']}") as server:
            batch = server.call("/batches?wait=3600", *form(options), *files)
            assert batch["passed"], json.dumps(batch)
            rows = batch["comparison"]["rows"]
            divergences = [row["model_quality"]["kl_divergence"] for row in rows]
            assert divergences == sorted(divergences)

            for scheme, job in zip(SCHEMES, batch["jobs"], strict=True):
                key = f"models/bot/{scheme}"
                weights, card = (
                    s3_client(settings)
                    .get_object(Bucket=BUCKET, Key=f"{key}/{name}")["Body"]
                    .read()
                    for name in ("model.gguf", "README.md")
                )
                assert hashlib.sha256(weights).hexdigest() == job["files"][0]["sha256"]
                assert f"base_model: {SMOLLM2}\n" in card.decode()
                request = {"messages": QUESTION, "stream": False, "options": {"temperature": 0}}
                answer = ollama.call("chat", model=f"bot:{scheme}", **request)
                assert answer["message"]["content"] == ANSWER

            def publish(name, **options):
                result = batch["jobs"][0]["checkpoint_id"]
                job = server.run(result, scheme="q8_0", destination=f"ollama://{name}", **options)
                return job["publications"][0]["state"]

            assert [publish("base"), publish("base"), publish("bot:q8_0")] == ["published"] * 2 + [
                "failed"
            ]
            assert publish("bot:q8_0", overwrite=True) == "published"
            assert ollama.call("chat", model="bot:q8_0", **request)["message"]["content"] != ANSWER
