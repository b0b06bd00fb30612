"""Collecting from Gymnasium's CartPole, eagerly and under `jit`, beside a plain loop."""

from collections.abc import Callable
from typing import Any

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np

import jaxagents as ja
from benchmarks.timing import race, report, seconds

STEPS = 256
# Lanes, how Gymnasium runs them, and the steps in a call.
WORKLOADS = {
    "1 lane": (1, "sync", STEPS),
    "16 lanes": (16, "sync", STEPS),
    "256 lanes": (256, "vector_entry_point", STEPS),
    "one step a call": (1, "sync", 1),
}
to_device = jax.jit(lambda arrays: arrays)


def choose(params: Any, observation: jax.Array, key: jax.Array) -> jax.Array:
    for weights, bias in params[:-1]:
        observation = jnp.tanh(observation @ weights + bias)
    return jax.random.categorical(key, observation @ params[-1][0] + params[-1][1])


def policy(params: Any, timestep: ja.envs.TimeStep, key: jax.Array) -> Any:
    return params, choose(params, timestep.observation, key), None


@jax.jit
def act(params: Any, observation: jax.Array, key: jax.Array) -> Any:
    key, own = jax.random.split(key)  # A raw key, which is quicker to pass than a typed one.
    return choose(params, observation, own), key


def ours(env: Any, params: Any, rows: int, jit: bool) -> Callable[[], Any]:
    collector = ja.envs.make_collector(env)
    state = collector.init(jax.random.key(0))

    def collect(state: Any, params: Any) -> Any:
        return collector.collect(state, policy, params, rows)[::2]

    program = jax.jit(collect) if jit else collect

    def call() -> Any:
        nonlocal state
        for _ in range(STEPS // rows):
            state, steps = program(state, params)
        return steps.terminated

    return call


def by_hand(env: Any, params: Any, rows: int) -> Callable[[], Any]:
    observation, key, shape = env.reset(seed=0)[0], jax.random.PRNGKey(0), (rows, env.num_envs)

    def call() -> Any:
        nonlocal observation, key
        for _ in range(STEPS // rows):
            seen, successors = np.empty((2, *shape, 4), np.float32)
            actions, rewards = np.empty(shape, np.int32), np.empty(shape, np.float32)
            terminated, truncated = np.empty((2, *shape), bool)
            for t in range(rows):
                action, key = act(params, observation, key)
                seen[t], actions[t] = observation, action
                observation, rewards[t], terminated[t], truncated[t], _ = env.step(actions[t])
                successors[t] = observation
            arrays = to_device((seen, actions, rewards, successors, truncated, terminated))
        return arrays[-1]

    return call


def floor(env: Any) -> Callable[[], Any]:
    env.reset(seed=0)
    actions = np.random.default_rng(0).integers(2, size=(STEPS, env.num_envs))
    return lambda: [env.step(action) for action in actions] and None


def main(jit: bool = False) -> None:
    rng = np.random.default_rng(0)
    layers = [
        (rng.normal(0, 0.1, size), np.zeros(size[1])) for size in [(4, 64), (64, 64), (64, 2)]
    ]
    params = jax.device_put(layers)
    for name, (lanes, mode, rows) in WORKLOADS.items():
        envs = [gymnasium.make_vec("CartPole-v1", lanes, mode) for _ in range(3)]
        contenders = {
            "jaxagents": ours(envs[0], params, rows, jit),
            "a plain loop": by_hand(envs[1], params, rows),
        }
        first_call = seconds(contenders["jaxagents"])
        if rows > 1:
            rates = [np.mean([call() for _ in range(8)]) for call in contenders.values()]
            assert 0.7 < rates[0] / rates[1] < 1.4, "both must end episodes at about one rate"
        contenders["floor: the environment"] = floor(envs[2])
        report(f"host-{'jit' if jit else 'step'}, {name}", race(contenders), first_call)
