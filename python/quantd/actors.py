"""A Stable-Baselines3 policy as a plain module, which acts as `predict` does when deterministic."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space, preprocess_obs
from torch import Tensor, nn

OBSERVATION = "observation"


def require_raw_or_normalized(agent: Any, vec_normalize: Any) -> None:
    """Nothing in an observation tells whether it has been normalized, so the caller has to say."""
    wrapper = None if isinstance(agent, nn.Module) else agent.get_vec_normalize_env()
    if vec_normalize is None and wrapper is not None and wrapper.norm_obs:
        raise ValueError(
            "the agent's observations go through VecNormalize; for a model that takes raw ones, "
            "pass vec_normalize=agent.get_vec_normalize_env(), and for one that takes normalized "
            "ones, pass agent.policy in place of the agent"
        )


def named(observations: Any) -> dict[str, Any]:
    return dict(observations) if isinstance(observations, Mapping) else {OBSERVATION: observations}


class Preparation(nn.Module):
    """What happens to one array of an observation before the policy sees it."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, name: str, space: Any, rows: Tensor, vec_normalize: Any) -> None:
        super().__init__()
        shape = tuple(rows.shape[1:])
        self.is_transposed = shape != space.shape
        is_image = is_image_space(space) and (*shape[-1:], *shape[:-1]) == space.shape
        if self.is_transposed and not is_image:
            raise ValueError(
                f"{name} has the shape {list(rows.shape)}, but the policy needs a row of shape "
                f"{list(space.shape)} for each sample"
            )
        self.limit = None
        if vec_normalize is not None and vec_normalize.norm_obs:
            moments = vec_normalize.obs_rms
            moments = moments.get(name) if isinstance(moments, dict) else moments
            if moments is not None:
                deviation = np.sqrt(moments.var + vec_normalize.epsilon)
                self.register_buffer("mean", torch.tensor(moments.mean).float())
                self.register_buffer("deviation", torch.tensor(deviation).float())
                self.limit = float(vec_normalize.clip_obs)

    def forward(self, rows: Tensor) -> Tensor:
        if self.limit is not None:
            rows = ((rows.float() - self.mean) / self.deviation).clamp(-self.limit, self.limit)
        return rows.permute(0, 3, 1, 2) if self.is_transposed else rows


class Actor(nn.Module):
    """Returns `action`, and for discrete actions the scores whose largest is the decision."""

    low: Tensor
    high: Tensor

    def __init__(self, policy: Any, observations: Mapping[str, Tensor], vec_normalize: Any) -> None:
        super().__init__()
        is_known = any(hasattr(policy, part) for part in ("q_net", "action_net", "actor"))
        if not is_known or hasattr(policy, "lstm_actor"):
            raise TypeError(
                f"a {type(policy).__name__} cannot be exported as an agent; "
                "pass a module of your own that calls its layers"
            )
        self.policy = policy
        self.vec_normalize = vec_normalize
        self.is_dict = isinstance(policy.observation_space, spaces.Dict)
        self.spaces = named(policy.observation_space)
        if observations.keys() != self.spaces.keys():
            raise ValueError(
                f"the inputs hold {sorted(observations)}, "
                f"but the policy observes {sorted(self.spaces)}"
            )
        self.preparations = nn.ModuleList(
            Preparation(name, space, observations[name], vec_normalize)
            for name, space in self.spaces.items()
        )
        if isinstance(policy.action_space, spaces.Box):
            self.register_buffer("low", torch.tensor(policy.action_space.low).float())
            self.register_buffer("high", torch.tensor(policy.action_space.high).float())

    def forward(self, **observations: Tensor) -> dict[str, Tensor]:
        steps = zip(self.spaces, self.preparations, strict=True)
        prepared = {name: prepare(observations[name]) for name, prepare in steps}
        seen = prepared if self.is_dict else prepared[OBSERVATION]
        policy = self.policy
        if hasattr(policy, "q_net"):
            values = policy.q_net(seen)
            return {"action": values.argmax(1), "q_values": values}
        if hasattr(policy, "action_net"):
            scaled = preprocess_obs(seen, policy.observation_space, policy.normalize_images)
            latent = policy.mlp_extractor.forward_actor(policy.pi_features_extractor(scaled))
            return self._decide(policy.action_net(latent))
        if hasattr(policy.actor, "get_action_dist_params"):
            return self._decide(policy.actor.get_action_dist_params(seen)[0])
        return {"action": self._unscale(policy.actor(seen))}

    def _decide(self, head: Tensor) -> dict[str, Tensor]:
        space = self.policy.action_space
        if isinstance(space, spaces.Discrete):
            return {"action": head.argmax(1), "logits": head}
        if isinstance(space, spaces.MultiDiscrete):
            parts = torch.split(head, space.nvec.flatten().tolist(), 1)
            action = torch.stack([part.argmax(1) for part in parts], 1).reshape(-1, *space.shape)
            return {"action": action} | {f"logits_{at}": part for at, part in enumerate(parts)}
        if isinstance(space, spaces.MultiBinary):
            # With a logit for "off" beside each logit for "on", the larger one is the decision.
            logits = torch.stack([torch.zeros_like(head), head], 2)
            return {"action": logits.argmax(2), "logits": logits}
        if self.policy.squash_output:
            return {"action": self._unscale(head.tanh())}
        return {"action": head.reshape(-1, *space.shape).maximum(self.low).minimum(self.high)}

    def _unscale(self, squashed: Tensor) -> Tensor:
        shares = (squashed.reshape(-1, *self.low.shape) + 1) / 2
        return self.low + shares * (self.high - self.low)

    def predicted(self, observations: Mapping[str, Tensor]) -> Tensor:
        """Returns the actions of the policy's own `predict`, which a subclass may have changed."""
        arrays = {name: rows.numpy() for name, rows in observations.items()}
        seen = arrays if self.is_dict else arrays[OBSERVATION]
        if self.vec_normalize is not None:
            seen = self.vec_normalize.normalize_obs(seen)
        return torch.from_numpy(self.policy.predict(seen, deterministic=True)[0])
