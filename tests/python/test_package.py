"""The Python package, on real models."""

import copy
import subprocess
import sys

import pytest
import timm
import torch
from safetensors.torch import load_file, save_file
from stable_baselines3 import DQN, PPO, SAC
from torch import nn
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoTokenizer

import quantd
from harness import MINILM, ROOT, model_folder

RESNET = "timm/resnet18.a1_in1k"
SCHEMES = [{"scheme": f"int{bits}"} for bits in (2, 3, 4, 5, 6, 8)]
SCHEMES += [{"scheme": name} for name in ("ternary", "fp8", "fp8_block", "nvfp4", "mxfp4", "mxfp8")]
SCHEMES += [
    {"scheme": "int5", "symmetric": False, "group_size": 40},
    {"scheme": "custom", "custom": {"value": "q4s", "block": [2, 4], "packed_axis": 1}},
    {"scheme": "custom", "custom": {"value": "e2m1", "block": "tensor", "store": "native"}},
]


@pytest.fixture
def client(server):
    with quantd.Client(server.url) as connected:
        yield connected


def small_network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(140, 200), nn.LayerNorm(200), nn.Linear(200, 136))


def saved(model, folder):
    torch.save(model.state_dict(), folder / "model.pt")
    return folder / "model.pt"


@pytest.mark.parametrize("options", SCHEMES, ids=str)
def test_each_scheme_gives_the_servers_own_floats(server, client, tmp_path, options):
    rules = [{"match": "0.weight", "scheme": options["scheme"]}]
    job = client.quantize(
        saved(small_network(), tmp_path), tmp_path / "out", rules=rules, **options
    )
    plain = server.download(server.run(job.fields["output_checkpoint_id"], scheme="f32"), tmp_path)
    expected = small_network()
    expected.load_state_dict(load_file(plain / "model.safetensors"))
    torch.testing.assert_close(
        quantd.state_dict(tmp_path / "out"), expected.state_dict(), rtol=0, atol=0
    )
    model, tokens = (
        quantd.load_into(small_network(), tmp_path / "out"),
        torch.tensor([[3, 139], [0, 3]]),
    )
    torch.testing.assert_close(model(tokens), expected(tokens))
    torch.testing.assert_close(copy.deepcopy(model).double()(tokens), expected.double()(tokens))
    assert quantd.weight_bytes(model) < 0.3 * quantd.weight_bytes(small_network())


def test_resnet18_keeps_its_answers_in_int8_and_int4_is_found_out(client, tmp_path):
    original = timm.create_model("resnet18").eval()
    original.load_state_dict(load_file(model_folder(RESNET) / "model.safetensors"))
    coarse = torch.randn(24, 3, 7, 7, generator=torch.Generator().manual_seed(0))
    images = nn.functional.interpolate(coarse, size=128, mode="bicubic").split(8)
    jobs = {
        each: client.quantize(model_folder(RESNET), tmp_path / each, scheme=each)
        for each in ("int8", "int4")
    }
    fine, rough = (quantd.measure_drift(original, tmp_path / each, images) for each in jobs)
    model = quantd.load_into(timm.create_model("resnet18").eval(), tmp_path / "int8")
    print(fine, rough, quantd.weight_bytes(model) / quantd.weight_bytes(original))
    before, after = (each(torch.cat(images)).detach() for each in (original, model))
    assert fine.relative_error == pytest.approx(
        float((after - before).norm() / before.norm()), rel=1e-3
    )
    assert fine.top1_agreement > 0.85
    assert rough.relative_error > 5 * fine.relative_error
    assert quantd.weight_bytes(model) <= 0.3 * quantd.weight_bytes(original)
    assert ["measure_drift" in str(job.warnings) for job in jobs.values()] == [False, True]


def test_minilm_gives_its_embeddings_from_shards(client, tmp_path):
    source = model_folder(MINILM)
    client.quantize(source, tmp_path, max_shard_bytes=8 << 20)
    original = AutoModel.from_pretrained(source)
    model = quantd.load_into(
        AutoModel.from_config(AutoConfig.from_pretrained(tmp_path)), tmp_path
    ).eval()
    texts = ["A cat sits on the mat.", "Interest rates rose again in March."]
    batch = AutoTokenizer.from_pretrained(tmp_path)(texts, padding=True, return_tensors="pt")
    before, after = (each(**batch).last_hidden_state.mean(1) for each in (original, model))
    print(quantd.weight_bytes(model) / quantd.weight_bytes(original))
    assert torch.cosine_similarity(before, after).min() > 0.999
    assert 0 < quantd.measure_drift(original, tmp_path, [batch]).relative_error < 0.05
    assert quantd.weight_bytes(model) <= 0.3 * quantd.weight_bytes(original)


def test_a_tied_head_shares_the_embeddings_codes(client, tmp_path):
    sizes = dict(hidden_size=64, intermediate_size=64, num_hidden_layers=1, num_attention_heads=2)
    config = AutoConfig.for_model("llama", vocab_size=4096, tie_word_embeddings=True, **sizes)
    original = AutoModelForCausalLM.from_config(config)
    original.save_pretrained(tmp_path / "model")
    client.quantize(tmp_path / "model", tmp_path / "out")
    model, tokens = (
        quantd.load_into(AutoModelForCausalLM.from_config(config), tmp_path / "out"),
        torch.arange(9)[None],
    )
    torch.testing.assert_close(model(tokens).logits, original(tokens).logits, atol=0.03, rtol=0)
    assert quantd.weight_bytes(model) <= 0.3 * quantd.weight_bytes(original)


@pytest.mark.parametrize(
    ("algorithm", "task", "settings", "share"),
    [
        (SAC, "Pendulum-v1", {"buffer_size": 100}, 0.3),
        # In layers of 64, the biases and the scales count for much.
        (PPO, "Pendulum-v1", {"use_sde": True}, 0.32),
        (DQN, "CartPole-v1", {"buffer_size": 100}, 0.3),
    ],
)
def test_an_agents_zip_comes_out_as_a_policy(client, tmp_path, algorithm, task, settings, share):
    agent = algorithm("MlpPolicy", task, seed=0, **settings)
    if algorithm is DQN:
        # Untrained, it always takes the same action. Now the two are worth each other's opposite.
        last = agent.q_net.q_net[-1].weight.data
        last[0] -= last[0].mean()
        last[1] = -last[0]
    agent.save(tmp_path / "agent")
    client.quantize(tmp_path / "agent.zip", tmp_path / "out")
    policy = quantd.load_policy(tmp_path / "out")
    seen = 10 * torch.randn(200, *agent.observation_space.shape).numpy()
    before, after = (each.predict(seen, deterministic=True)[0] for each in (agent, policy))
    print(quantd.weight_bytes(policy) / quantd.weight_bytes(agent.policy))
    assert abs(after - before).mean() < 0.05 * before.std()
    assert quantd.weight_bytes(policy) <= share * quantd.weight_bytes(agent.policy)


def test_a_model_that_does_not_fit_is_left_alone(client, tmp_path):
    client.quantize(saved(small_network(), tmp_path), tmp_path / "out")
    longer = small_network().append(nn.Linear(136, 2))
    with pytest.raises(ValueError, match=r"2 are not in the result, such as 3\.weight"):
        quantd.load_into(longer, tmp_path / "out")
    assert torch.equal(longer[0].weight, small_network()[0].weight)
    quantd.load_into(longer, tmp_path / "out", strict=False)
    with pytest.raises(ValueError, match="have other shapes"):
        quantd.load_into(nn.Sequential(nn.Embedding(140, 8)), tmp_path / "out", strict=False)


def test_refusals_failures_and_missed_limits_are_raised(client, tmp_path):
    save_file({"fc.weight": torch.full((8, 64), torch.nan)}, tmp_path / "nan.safetensors")
    source = saved(small_network(), tmp_path)
    for model, options, words in [
        (source, {"scheme": "int7"}, "invalid_option"),
        (tmp_path / "nan.safetensors", {}, "NaN"),
        (source, {"limits": {"min_sqnr_db": 90}}, "min_sqnr_db"),
    ]:
        with pytest.raises(quantd.QuantdError, match=words):
            client.quantize(model, tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_a_download_waits_for_its_job_and_replaces_nothing(client, tmp_path):
    source = saved(small_network(), tmp_path)
    job = client.submit(source, cache=False)
    assert quantd.state_dict(client.download(job, tmp_path / "out"))
    for folder in (tmp_path, tmp_path / "out", source):
        with pytest.raises(FileExistsError):
            client.quantize(source, folder, scheme="int4")
    assert sorted(path.name for path in tmp_path.rglob("*")) == [
        "model.pt",
        "model.safetensors",
        "out",
    ]


def test_it_installs_and_runs_outside_the_checkout(keyed, tmp_path):
    server, key = keyed
    pip = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "--quiet",
        "--no-deps",
        "--target",
        tmp_path / "site",
    ]
    subprocess.run([*pip, ROOT / "python"], check=True)
    script = f"""
import quantd
quantd.Client({server.url!r}, {key!r}).quantize({str(saved(small_network(), tmp_path))!r}, "out")
print(quantd.__file__, *quantd.state_dict("out"))
"""
    said = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path / "site", text=True)
    assert said.split()[0] == str(tmp_path / "site/quantd/__init__.py")
    assert set(said.split()[1:]) == small_network().state_dict().keys()
    assert (tmp_path / "site/quantd/py.typed").exists()
