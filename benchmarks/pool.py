"""Collecting from EnvPool's Pong under `jit`, beside the pool's own XLA step."""

from collections.abc import Callable
from typing import Any

import envpool
import jax
import jax.numpy as jnp
import numpy as np

import jaxagents as ja
from benchmarks.timing import race, report, seconds

LANES, STEPS, KEY = 16, 128, jax.random.key(0)


def choose(weights: jax.Array, frames: jax.Array, key: jax.Array) -> jax.Array:
    pixels = frames[:, :, ::4, ::4].reshape(LANES, -1) / 255
    return jax.random.categorical(key, pixels @ weights)


def ours(env: Any, weights: jax.Array) -> Callable[[], Any]:
    def policy(weights: jax.Array, timestep: ja.envs.TimeStep, key: jax.Array) -> Any:
        return weights, choose(weights, timestep.observation, key), None

    collector = ja.envs.make_collector(env)
    state = collector.init(KEY)
    collect = jax.jit(lambda state, weights: collector.collect(state, policy, weights, STEPS))

    def call() -> Any:
        nonlocal state
        state, _, steps = collect(state, weights)
        return steps.observation, steps.action, steps.reward, steps.next_observation

    return call


def own_step(env: Any, weights: jax.Array) -> Callable[[], Any]:
    handle, _, _, step = env.xla()
    carry = handle, jnp.asarray(env.reset()[0]), jnp.uint32(0)

    @jax.jit
    def collect(carry: Any, weights: jax.Array) -> Any:
        def one(carry: Any, _: None) -> Any:
            handle, seen, count = carry
            # The keys of our collector, so that both play the same games.
            key = jax.random.fold_in(jax.random.split(KEY)[0], count)
            action = choose(weights, seen, key)
            handle, (later, reward, *ends, _) = step(handle, action)
            return (handle, later, count + 1), (seen, action, reward, later, ends)

        return jax.lax.scan(one, carry, length=STEPS)

    def call() -> Any:
        nonlocal carry
        carry, rows = collect(carry, weights)
        return rows[:4]

    return call


def floor(env: Any) -> Callable[[], Any]:
    env.reset()
    actions = np.random.default_rng(0).integers(6, size=(STEPS, LANES), dtype=np.int32)
    return lambda: all(env.step(action) for action in actions)


def main() -> None:
    pools = [envpool.make_gymnasium("Pong-v5", num_envs=LANES, seed=0) for _ in range(3)]
    weights = jax.random.normal(KEY, (4 * 21 * 21, 6)) / 100
    contenders = {"jaxagents": ours(pools[0], weights), "its XLA step": own_step(pools[1], weights)}
    first_call = seconds(contenders["jaxagents"])
    contenders["its XLA step"]()
    for found, due in zip(*(call() for call in contenders.values()), strict=True):
        np.testing.assert_array_equal(found, due)
    report("pool", race(contenders | {"floor: the environment": floor(pools[2])}), first_call)
