"""`ActionHead` beside the same lines by hand: a policy's draws, and a loss's gradient."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import norm

import jaxagents as ja
from benchmarks.timing import race, report, seconds
from jaxagents.specs import BoundedTensorSpec

ROWS, KEY, SIZES = 4096, jax.random.key(0), np.array([3, 5, 10])
MOVES = ja.ActionHead(BoundedTensorSpec((), np.int32, 0, 17))
KEYS = ja.ActionHead(BoundedTensorSpec((3,), np.int32, 0, SIZES - 1))
JOINTS = ja.ActionHead(BoundedTensorSpec((18,), np.float32, -2, 2), squash=True)


def act(choice: ja.networks.Choice, key: jax.Array) -> Any:
    action, draw = choice.sample(key)
    return action, choice.log_prob(draw)


def score(choice: ja.networks.Choice, draw: Any) -> jax.Array:
    return (choice.log_prob(draw) + choice.entropy()).sum()


def pick(logits: jax.Array, action: jax.Array) -> jax.Array:
    return (jax.nn.log_softmax(logits) * jax.nn.one_hot(action, logits.shape[-1])).sum(-1)


def plain_act(logits: jax.Array, key: jax.Array) -> Any:
    action = jax.random.categorical(key, logits)
    return action, pick(logits, action)


def plain_score(logits: jax.Array, action: jax.Array) -> jax.Array:
    logs = jax.nn.log_softmax(logits)
    return (pick(logits, action) - (jnp.exp(logs) * logs).sum(-1)).sum()


def plain_keys_score(logits: jax.Array, action: jax.Array) -> jax.Array:
    return sum(map(plain_score, jnp.split(logits, SIZES.cumsum()[:-1], -1), action.T))


def plain_greedy(q_values: jax.Array, epsilon: float, key: jax.Array) -> jax.Array:
    best = q_values == q_values.max(-1, keepdims=True)
    chances = (1 - epsilon) * best / best.sum(-1, keepdims=True) + epsilon / q_values.shape[-1]
    return jax.random.categorical(key, jnp.log(chances))


def plain_squashed(mean: jax.Array, log_scale: jax.Array, key: jax.Array) -> Any:
    raw = mean + jnp.exp(log_scale) * jax.random.normal(key, mean.shape)
    slope = 2 * (jnp.log(2.0) - raw - jax.nn.softplus(-2 * raw))
    return 2 * jnp.tanh(raw), (norm.logpdf(raw, mean, jnp.exp(log_scale)) - slope).sum(-1)


def compare(name: str, ours: Callable[..., Any], theirs: Callable[..., Any], *inputs: Any) -> None:
    inputs = jax.device_put(inputs)
    functions = {"jaxagents": ours, "by hand": theirs}
    contenders = {name: partial(jax.jit(f), *inputs) for name, f in functions.items()}
    first_call = seconds(contenders["jaxagents"])
    for found, due in zip(*(jax.tree.leaves(f()) for f in contenders.values()), strict=True):
        np.testing.assert_allclose(found, due, atol=1e-3)
    report(f"heads, {name}", race(contenders), first_call)


def main() -> None:
    rng = np.random.default_rng(0)
    x, log_scale = rng.normal(size=(2, ROWS, 18)).astype(np.float32) / 2
    legal, keys = (
        (rng.random(x.shape) < 0.7) | (np.arange(18) == 0),
        rng.integers(SIZES, size=(ROWS, 3)),
    )
    compare(
        "masked draws",
        lambda x, legal, key: act(MOVES(x, mask=legal), key),
        lambda x, legal, key: plain_act(jnp.where(legal, x, -1e9), key),
        *(x, legal, KEY),
    )
    compare(
        "masked loss",
        jax.grad(lambda x, legal, action: score(MOVES(x, mask=legal), action)),
        jax.grad(lambda x, legal, action: plain_score(jnp.where(legal, x, -1e9), action)),
        *(x, legal, (rng.random(x.shape) * legal).argmax(-1)),
    )
    ours = jax.grad(lambda x, action: score(KEYS(x), action))
    compare("MultiDiscrete loss", ours, jax.grad(plain_keys_score), x, keys)
    compare(
        "epsilon-greedy",
        lambda q, epsilon, key: MOVES.epsilon_greedy(q, epsilon).sample(key)[0],
        plain_greedy,
        *(x, 0.1, KEY),
    )
    compare(
        "squashed draws",
        lambda mean, log_scale, key: act(JOINTS(mean, log_scale=log_scale), key),
        plain_squashed,
        *(x, log_scale, KEY),
    )
