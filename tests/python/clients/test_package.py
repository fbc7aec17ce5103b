"""The Python package, on real models."""

import base64
import copy
import dataclasses
import json
import math
import pickle
import random
import subprocess
import sys

import gymnasium
import numpy as np
import pytest
import timm
import torch
from gymnasium import spaces
from safetensors.torch import load_file, save_file
from stable_baselines3 import A2C, DQN, PPO, SAC, TD3
from stable_baselines3.common.policies import ActorCriticPolicy
from torch import nn
from torch.distributions import Categorical, Normal
from torch.nn.utils import parametrizations, prune
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoTokenizer

import quantd
from support.harness import MINILM, ROOT, model_folder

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
    assert 0 < quantd.measure_drift(original, tmp_path / "out", [tokens]).relative_error < 0.05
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
    with pytest.warns(UserWarning, match=r"keep their values, such as 3\.weight"):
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


@pytest.fixture
def result_of(client, tmp_path):
    def quantize(model, **options):
        client.quantize(saved(model, tmp_path), tmp_path / "out", **options)
        return tmp_path / "out"

    return quantize


class Wrapped(nn.Linear):
    """A layer whose input goes through `first`, and whose output goes through `last`."""

    def __init__(self, first=torch.clone, last=torch.clone):
        torch.manual_seed(0)
        super().__init__(64, 64)
        self.first = first
        self.last = last

    def forward(self, batch):
        return self.last(super().forward(self.first(batch)))


@dataclasses.dataclass
class Answer:
    scores: torch.Tensor
    label: str = "same"


def rows():
    return torch.randn(32, 64, generator=torch.Generator().manual_seed(1))


def masked(value):
    return lambda scores: torch.cat([scores, torch.full((32, 1), value)], 1)


@pytest.mark.parametrize(
    ("model", "same_as"),
    [
        (Wrapped(first=lambda batch: batch.mul_(2)), Wrapped(first=lambda batch: batch * 2)),
        (Wrapped(last=Answer), Wrapped()),
        (Wrapped(last=torch.Tensor.tolist), Wrapped(last=torch.flatten)),
        (Wrapped(last=lambda y: Categorical(logits=y)), Wrapped(last=lambda y: y.softmax(-1))),
        (Wrapped(last=lambda y: Normal(y, 1e-9)), Wrapped()),
        (Wrapped(last=lambda y: y * 1j), Wrapped(last=torch.flatten)),
        (Wrapped(last=torch.empty(32, 64, dtype=torch.float64).copy_), Wrapped()),
        (Wrapped(last=masked(math.nan)), Wrapped()),
        (Wrapped(last=masked(-math.inf)), Wrapped()),
        (Wrapped(last=masked(torch.finfo().min)), Wrapped()),
    ],
)
def test_drift_does_not_depend_on_how_numbers_go_in_and_out(result_of, model, same_as):
    result, batch = result_of(model, scheme="int4"), rows().requires_grad_() * 1
    drift = quantd.measure_drift(model, result, [batch])
    before, after = same_as(rows()), quantd.load_into(same_as, result)(rows())
    errors, agrees = (after - before).detach(), before.argmax(-1) == after.argmax(-1)
    assert drift.relative_error == pytest.approx((errors.norm() / before.norm()).item(), rel=1e-4)
    assert drift.max_abs_error == pytest.approx(errors.abs().max().item(), rel=1e-4)
    assert drift.top1_agreement == (agrees.float().mean().item() if before.ndim > 1 else None)
    assert torch.equal(batch, rows())


@pytest.mark.parametrize("draw", [lambda: torch.rand(()), np.random.rand, lambda: random.random()])
def test_a_model_that_samples_draws_the_same_numbers_in_both_runs(result_of, draw):
    model = Wrapped(last=lambda y: y + draw())
    result = result_of(model)

    def seed():
        for generator in (torch.manual_seed, np.random.seed, random.seed):
            generator(5)

    seed()
    assert 0 < quantd.measure_drift(model, result, [rows(), rows()]).relative_error < 0.01
    following = draw()
    seed()
    assert following == draw()


def test_drift_that_cannot_be_measured_raises(result_of):
    result, generator = result_of(Wrapped(), scheme="int2"), np.random.default_rng(0)
    for last, words in [
        (lambda y: y + 10 * generator.random(), "does not agree with itself"),
        (lambda y: y * math.nan, "no finite numbers"),
        (lambda y: y[y > 0.5], "is of shape"),
        (lambda y: Answer(y, f"{y.sum()}"), "label"),
        (lambda y: (y, object()), "cannot be compared"),
    ]:
        with pytest.raises((ValueError, TypeError), match=words):
            quantd.measure_drift(Wrapped(last=last), result, [rows()])
    model = Wrapped()
    with pytest.raises(ValueError, match="in place of its copy"):
        quantd.measure_drift(model, result, [rows()], lambda _, batch: model(batch))
    assert torch.equal(model(rows()), Wrapped()(rows()))


def test_a_result_that_turns_to_nan_drifts_without_bound(result_of):
    exact = Wrapped()(rows()).detach()
    model = Wrapped(last=lambda y: y.where(y == exact, math.nan))
    assert quantd.measure_drift(model, result_of(model), [rows()]) == quantd.Drift(
        math.inf, math.inf, 0
    )


def pair():
    return nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64))


@pytest.mark.parametrize("scheme", ["int8", "f32"])
@pytest.mark.parametrize("tie", [lambda weight: weight, nn.Parameter, lambda w: nn.Parameter(w.T)])
def test_an_untied_result_unties_the_model(result_of, scheme, tie):
    result, model, expected = result_of(pair(), scheme=scheme), pair(), pair()
    model[1].weight = tie(model[0].weight)
    expected.load_state_dict(quantd.state_dict(result))
    torch.testing.assert_close(quantd.load_into(model, result)(rows()), expected(rows()))


def test_a_layer_that_is_used_twice_takes_no_untied_result(result_of):
    layer = nn.Linear(64, 64)
    with pytest.raises(ValueError, match="cannot be untied"):
        quantd.load_into(nn.Sequential(layer, layer), result_of(pair()))


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "change",
    [
        parametrizations.weight_norm,
        parametrizations.spectral_norm,
        nn.utils.weight_norm,
        lambda layer: prune.identity(layer, "weight"),
    ],
)
def test_a_reparametrized_layer_takes_only_its_own_form(client, result_of, tmp_path, change):
    def changed():
        model = pair()
        change(model[0])
        return model.eval()

    original = changed()
    result = result_of(original, scheme="f32")
    torch.testing.assert_close(quantd.load_into(changed(), result)(rows()), original(rows()))
    client.quantize(saved(pair(), tmp_path), tmp_path / "plain")
    for model, other in [(pair(), result), (changed(), tmp_path / "plain")]:
        with pytest.raises(ValueError, match="have another form"):
            quantd.load_into(model, other, strict=False)


@pytest.mark.parametrize("strict", [True, False])
def test_a_second_result_is_refused(result_of, strict):
    result = result_of(pair())
    with pytest.raises(ValueError, match="already quantized"):
        quantd.load_into(quantd.load_into(pair(), result), result, strict=strict)


class Task(gymnasium.Env):
    def __init__(self, observation_space, action_space):
        self.observation_space = observation_space
        self.action_space = action_space


VECTOR = spaces.Box(-3, 3, (8,))
IMAGE = spaces.Box(0, 255, (36, 36, 3), np.uint8)
# The bounds of a large space are cut short in the readable part of an agent's settings.
WIDE = spaces.Box(-np.arange(1, 1201) / 7, np.arange(1, 1201) / 3, dtype=np.float64)
TRANSPOSED = spaces.Box(-np.arange(24.0).reshape(2, 3, 4).transpose(2, 0, 1), 1, dtype=np.float64)
UNSORTED = spaces.Dict([("z", VECTOR), ("image", IMAGE), ("a", spaces.Discrete(4))])
GELU = {"activation_fn": nn.GELU, "net_arch": [np.int64(32)], "optimizer_class": torch.optim.SGD}


@pytest.mark.parametrize(
    ("algorithm", "kind", "seen", "actions", "settings"),
    [
        (PPO, "Mlp", WIDE, WIDE, {"use_sde": True, "learning_rate": lambda left: left}),
        (PPO, "Mlp", spaces.Discrete(9), spaces.MultiDiscrete([3, 4]), {"policy_kwargs": GELU}),
        (PPO, "MultiInput", UNSORTED, spaces.Discrete(3), {}),
        (A2C, "Mlp", spaces.MultiDiscrete([3, 4]), spaces.MultiBinary(5), {}),
        (A2C, "Cnn", IMAGE, VECTOR, {}),
        (SAC, "Mlp", VECTOR, WIDE, {"buffer_size": 1, "use_sde": True}),
        (TD3, "Mlp", TRANSPOSED, VECTOR, {"buffer_size": 1}),
        (TD3, "MultiInput", UNSORTED, VECTOR, {"buffer_size": 1}),
        (DQN, "Mlp", spaces.MultiBinary([2, 3]), spaces.Discrete(5), {"buffer_size": 1}),
        (DQN, "Cnn", IMAGE, spaces.Discrete(5), {"buffer_size": 1}),
    ],
)
def test_a_policy_acts_as_stable_baselines3s_own(
    client, tmp_path, algorithm, kind, seen, actions, settings
):
    algorithm(f"{kind}Policy", Task(seen, actions), seed=0, **settings).save(tmp_path / "agent")
    client.quantize(tmp_path / "agent.zip", tmp_path / "out", scheme="f32")
    policy, agent = quantd.load_policy(tmp_path / "out"), algorithm.load(tmp_path / "agent")
    assert policy.observation_space == agent.observation_space
    assert policy.action_space == agent.action_space
    for observation in (seen.sample() for _ in range(10)):
        ours, theirs = (each.predict(observation, deterministic=True) for each in (policy, agent))
        np.testing.assert_array_equal(ours[0], theirs[0])


def test_an_agents_own_classes_are_refused_until_they_are_passed(client, tmp_path):
    class Own(ActorCriticPolicy):
        pass

    settings = {"activation_fn": lambda: nn.LeakyReLU(0.5), "net_arch": [16]}
    agent = PPO(Own, Task(VECTOR, VECTOR), policy_kwargs=settings)
    agent.save(tmp_path / "agent")
    client.quantize(tmp_path / "agent.zip", tmp_path / "out", scheme="f32")
    with pytest.raises(ValueError, match=r"class Own.*policy_class=\.\.\."):
        quantd.load_policy(tmp_path / "out")
    with pytest.raises(ValueError, match=r"a function.*policy_kwargs=\{'activation_fn'"):
        quantd.load_policy(tmp_path / "out", policy_class=Own)
    given = {"activation_fn": settings["activation_fn"]}
    policy = quantd.load_policy(tmp_path / "out", policy_class=Own, policy_kwargs=given)
    ours, theirs = (each.predict(np.ones(8), deterministic=True)[0] for each in (policy, agent))
    np.testing.assert_array_equal(ours, theirs)


def test_no_setting_of_an_agent_runs_code(client, tmp_path):
    class Marker:
        def __reduce__(self):
            return (tmp_path / "marker").touch, ()

    PPO("MlpPolicy", Task(VECTOR, VECTOR)).save(tmp_path / "agent")
    client.quantize(tmp_path / "agent.zip", tmp_path / "out")
    data = json.loads((tmp_path / "out/data").read_text())

    def load_with(key, value):
        pickled = {":serialized:": base64.b64encode(pickle.dumps(value)).decode()}
        (tmp_path / "out/data").write_text(json.dumps(data | {key: pickled}))
        return quantd.load_policy(tmp_path / "out")

    load_with("_last_obs", Marker())
    load_with("policy_kwargs", {"optimizer_class": Marker()})
    for key, value in [
        ("policy_class", Marker()),
        ("policy_class", nn.ReLU),
        ("observation_space", Marker()),
        ("action_space", Marker()),
        ("policy_kwargs", Marker()),
        ("policy_kwargs", {"net_arch": [Marker()]}),
        ("policy_kwargs", {"activation_fn": print}),
        ("policy_kwargs", {"net_arch": np.array([Marker()])}),
    ]:
        with pytest.raises(ValueError, match=key):
            load_with(key, value)
    assert not (tmp_path / "marker").exists()
    pickle.loads(pickle.dumps(Marker()))
    assert (tmp_path / "marker").exists()
