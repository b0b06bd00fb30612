"""Lazy resets beside eager ones, in a plain JAX environment whose reset generates a cave."""

from functools import partial
from typing import Any

import chex
import jax
import jax.numpy as jnp

import jaxagents as ja
from benchmarks.timing import race, report, seconds

LANES, ROLLOUT, SIDE, SMOOTHINGS, VIEW, END = 256, 64, 32, 8, 5, 0.01
MOVES = ((0, 1), (1, 0), (0, -1), (-1, 0))
KEY = jax.random.key(0)


def observe(walls: jax.Array, place: jax.Array) -> jax.Array:
    rows, columns = (place[:, None] + jnp.arange(VIEW) - VIEW // 2) % SIDE
    return walls[rows[:, None], columns]


def reset(key: jax.Array, params: None) -> Any:
    """From noise, each cell repeatedly becomes what most of the nine around it are."""

    def smooth(_: int, walls: jax.Array) -> jax.Array:
        count = walls.astype(jnp.int8)
        for axis in (0, 1):
            count += jnp.roll(count, 1, axis) + jnp.roll(count, -1, axis)
        return count > 4

    walls = jax.lax.fori_loop(0, SMOOTHINGS, smooth, jax.random.bernoulli(key, 0.45, (SIDE, SIDE)))
    place = jnp.stack(jnp.unravel_index(walls.argmin(), walls.shape))
    return (walls, place), observe(walls, place)


def step(key: jax.Array, state: Any, action: jax.Array, params: None) -> Any:
    walls, place = state
    ahead = (place + jnp.array(MOVES)[action]) % SIDE
    free = ~walls[ahead[0], ahead[1]]
    place, ends = jnp.where(free, ahead, place), jax.random.bernoulli(key, END)
    return (walls, place), observe(walls, place), free.astype(float), ends, False, {}


def policy(_: None, timestep: ja.envs.TimeStep, key: jax.Array) -> Any:
    return None, jax.random.randint(key, (LANES,), 0, len(MOVES)), None


def collecting(resets: str) -> partial[Any]:
    spec = ja.specs.BoundedTensorSpec((), jnp.int32, 0, len(MOVES) - 1)
    collector = ja.envs.Collector(reset, step, LANES, action_spec=spec, resets=resets)
    collect = jax.jit(lambda state: collector.collect(state, policy, None, ROLLOUT))
    return partial(collect, collector.init(KEY))


def main() -> None:
    ways = {name: collecting(name) for name in ("lazy", "eager", "auto")}
    first_call = seconds(ways["lazy"])
    steps = [way()[2] for way in ways.values()]
    assert steps[0].terminated.any(), "some lanes must be reset"
    chex.assert_trees_all_equal(*steps)
    # "auto" compiles one of the other two programs, so it needs no timing of its own.
    programs = {name: way.func.lower(*way.args).as_text() for name, way in ways.items()}
    (choice,) = (name for name in ("lazy", "eager") if programs[name] == programs["auto"])
    report("resets", race({"jaxagents": ways["lazy"], "eager resets": ways["eager"]}), first_call)
    print(f'    {steps[0].terminated.mean():.1%} of steps end an episode; "auto" picks {choice}')
