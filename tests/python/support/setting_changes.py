"""Other values for each of a model's settings, and what transformers computes with them."""

import torch
from transformers import AutoConfig
from transformers.initialization import no_init_weights

from support.models.families import model_class

OTHER_WORDS = {"silu": "relu2", "relu2": "silu", "gelu_pytorch_tanh": "silu", "nope": "rope"}
# These steer generation, training or what a call returns.
IRRELEVANT = ("_token_id", "dropout", "_range", "_coef", "use_cache", "output_router_logits")


def other_values(value):
    match value:
        case bool():
            return [not value]
        case int():
            return [value // 2 or 2]
        case float():
            return [value * 1000 if value < 1e-3 else value / 2, *([0.5] if value == 0 else [])]
        case str():
            return [OTHER_WORDS.get(value, "silu")]
        case list():
            return [value[::-1]] if value != value[::-1] else []
        case None:
            return [8, 0.5, True]
    return []


def changes(settings):
    """Each is a setting's name, and all the settings with another value for that one."""
    for key, value in settings.items():
        if isinstance(value, dict):
            yield from ((name, settings | {key: inner}) for name, inner in changes(value))
        elif key != "model_type" and not key.endswith(IRRELEVANT):
            yield from ((key, settings | {key: other}) for other in other_values(value))


def changed_configs(config):
    """Changes each of the language model's settings in turn, and yields the whole configuration."""
    for key, settings in changes(config.get("text_config", config)):
        yield key, config | {"text_config": settings} if "text_config" in config else settings


def changed_model(folder, weights, measure):
    """None if transformers cannot run these weights with the folder's configuration."""
    try:
        config = AutoConfig.from_pretrained(folder)
        with no_init_weights():
            model = model_class(config).from_config(
                config,
                dtype=torch.float32,
                attn_implementation="eager",
                experts_implementation="eager",
            )
        model.load_state_dict(weights)
        return measure(model.eval())
    # transformers has no one type for what it refuses.
    except Exception:
        return None
