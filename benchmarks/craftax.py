"""Collecting from Craftax-Classic, beside the pooled resets of Craftax's own baselines."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from craftax.craftax_env import make_craftax_env_from_name

import jaxagents as ja
from benchmarks.timing import race, report, seconds

LANES, ROLLOUT, LANES_PER_RESET, SEEDS = 64, 64, 16, 8
KEY = jax.random.key(0)


def random_actions(key: jax.Array) -> jax.Array:
    return jax.random.randint(key, (LANES,), 0, 17)


def policy(_: None, timestep: ja.envs.TimeStep, key: jax.Array) -> Any:
    return None, random_actions(key), None


def by_hand(env: Any, pooled: bool, carry: Any, key: jax.Array) -> Any:
    """A scan that keeps no final observation. Lanes that end share a few resets, or get none."""
    params = env.default_params

    def step(carry: Any, key: jax.Array) -> Any:
        action_key, step_key, reset_key = jax.random.split(key, 3)
        action, keys = random_actions(action_key), jax.random.split(step_key, LANES)
        *now, reward, done, _ = jax.vmap(partial(env.step, params=params))(keys, carry[1], action)
        if pooled:
            keys = jax.random.split(reset_key, LANES // LANES_PER_RESET)
            pool, place = (
                jax.vmap(partial(env.reset, params=params))(keys),
                done.cumsum() % len(keys),
            )
            now = jax.tree.map(
                lambda new, old: jax.vmap(jnp.where)(done, new[place], old), list(pool), now
            )
        return tuple(now), (carry[0], action, reward, done)

    return jax.lax.scan(step, carry, jax.random.split(key, ROLLOUT))


def ours(collector: ja.envs.Collector, state: Any) -> Callable[[], Any]:
    return lambda: collector.collect(state, policy, None, ROLLOUT)


def restart(env: ja.envs.Env, key: jax.Array, ended: Any, params: Any) -> Any:
    """A whole reset, which also reads the state that ended: achievements are earned only once."""
    state, observation = env.reset(key, params)
    return state.replace(achievements=ended.achievements), observation


def main() -> None:
    env = make_craftax_env_from_name("Craftax-Classic-Symbolic-v1", auto_reset=False)
    collector = ja.envs.make_collector(env, LANES)
    state = collector.init(KEY)
    first_call = seconds(ours(collector, state))
    for _ in range(8):  # Until episodes end at their usual rate.
        state = ours(collector, state)()[0]
    steps, start = ours(collector, state)()[2], (state.timestep.observation, state.env_state)
    pooled, floor = (partial(jax.jit(partial(by_hand, env, x)), start, KEY) for x in (True, False))
    rates = float(steps.terminated.mean()), float(pooled()[1][3].mean())
    assert 0.5 < rates[0] / rates[1] < 2, "both must end episodes at about one rate"
    contenders = {"jaxagents": ours(collector, state), "pooled resets": pooled}
    report("craftax", race(contenders | {"floor: no resets": floor}), first_call)
    print(f"    {rates[0]:.1%} of steps end an episode")

    opened = ja.envs.adapt(env)
    carrying = ja.envs.make_collector(opened.replace(restart=partial(restart, opened)), LANES)
    first_call = seconds(ours(carrying, state))
    report("craftax, restart", race(contenders | {"jaxagents": ours(carrying, state)}), first_call)

    seeds = jax.vmap(lambda key: state.replace(key=key))(jax.random.split(KEY, SEEDS))
    mapped = jax.jit(jax.vmap(lambda state: ours(collector, state)()))
    jax.block_until_ready(mapped(seeds))
    times = race({"one": ours(collector, state), "mapped": lambda: mapped(seeds)}, 3)
    print(f"craftax, {SEEDS} vmapped seeds: {times['mapped'] / times['one']:.1f}x the time of one")
