"""One lane's `reset` and `step` as an environment of many lanes, which restart by themselves."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxagents._core.arrays import as_arrays, as_real
from jaxagents._core.checks import check_like
from jaxagents._core.errors import mistake, named_leaves
from jaxagents._core.flags import as_flags, not_flags, spoil
from jaxagents._core.keys import is_key
from jaxagents._core.types import PyTree
from jaxagents.envs import resets
from jaxagents.envs.resets import Resets

_ONE_LANE = (
    "`step` sees one lane. If env_params hold a value for each lane, say which with "
    "env_params_axes."
)


class Outcome(NamedTuple):
    """A step. `env_state` and `observation` are those to go on from, after any reset."""

    env_state: PyTree
    observation: PyTree
    next_observation: PyTree
    reward: jax.Array
    terminated: jax.Array
    truncated: jax.Array
    info: PyTree


@dataclasses.dataclass(frozen=True, eq=False)
class BatchedEnv:
    """The fields are `Collector`'s arguments, and one more.

    `final_observation` is for a `step` that resets by itself: it finds the successor in `info`.
    """

    reset: Callable[..., Any]
    step: Callable[..., Any]
    num_envs: int
    max_episode_steps: int | None
    info_fn: Callable[[Any], PyTree] | None
    resets: Resets
    env_params_axes: PyTree
    final_observation: Callable[[Any], PyTree] | None

    def start(self, keys: jax.Array, params: PyTree) -> tuple[PyTree, PyTree]:
        """Every lane's first `(env_state, observation)`."""
        leaves, axes, rebuild = self._split(params)
        return jax.vmap(lambda key, own: self.reset(key, rebuild(own)), (0, axes))(keys, leaves)

    def advance(
        self, keys: jax.Array, env_state: PyTree, action: PyTree, elapsed: jax.Array, params: PyTree
    ) -> Outcome:
        """Steps every lane, and restarts those that end. `keys` holds two for each lane."""
        leaves, axes, rebuild = self._split(params)
        kind, words = jax.random.key_impl(keys), jax.random.key_data(keys)[:, 1]

        def step(key: jax.Array, env_state: PyTree, action: PyTree, own: list[Any]) -> Outcome:
            return self._step(key, env_state, action, rebuild(own))

        # The key comes as plain words, which a loop may read again without seeming to reuse it.
        def reset(words: jax.Array, *own: Any) -> PyTree:
            key = jax.random.wrap_key_data(words, impl=kind)
            env_state, observation = self.reset(key, rebuild(own))
            return {"env_state": env_state, "observation": observation}

        lanes = (keys[:, 0], env_state, action)
        out = jax.vmap(step, (0, 0, 0, axes))(*lanes, leaves)
        restarted = (out.terminated | out.truncated) & bool(self.final_observation)
        if self.max_episode_steps is not None:
            out = out._replace(truncated=out.truncated | (elapsed + 1 >= self.max_episode_steps))
        elif self.final_observation:
            return out
        ended = (out.terminated | out.truncated) & ~restarted

        own = [x if axis is None else x[0] for x, axis in zip(leaves, axes, strict=True)]
        program, fresh = jax.make_jaxpr(reset, return_shape=True)(words[0], *own)
        # An rbg key's draws depend on the keys that it is batched with.
        lazy = self.resets != "eager" and "rbg" not in str(kind)
        if lazy and self.resets == "auto":
            lane = jax.eval_shape(partial(jax.tree.map, lambda x: x[0]), lanes)
            lazy = resets.lazy_is_cheaper(program, jax.make_jaxpr(step)(*lane, own))
        now = _in_common_dtypes({name: getattr(out, name) for name in fresh}, fresh)
        now = (resets.lazily if lazy else resets.eagerly)(
            lambda *inputs: jax.tree.map(cast_like, reset(*inputs), now),
            tuple((axis == 0,) for axis in [0, *axes]),
            ended,
            [words, *leaves],
            now,
        )
        successor = jax.tree.map(cast_like, out.next_observation, now["observation"])
        return out._replace(**now, next_observation=successor)

    def _step(self, key: jax.Array, env_state: PyTree, action: PyTree, params: PyTree) -> Outcome:
        result = self.step(key, env_state, action, params)
        if len(result) != 6:
            expected = "(env_state, observation, reward, terminated, truncated, info)"
            raise TypeError(mistake("step", expected, f"{len(result)} values"))
        env_state, observation, reward, terminated, truncated, info = result
        reward = as_real(reward, "the environment's reward")
        flags: Any = as_flags(terminated, "terminated"), as_flags(truncated, "truncated")
        for name, flag in zip(("terminated", "truncated"), flags, strict=True):
            if flag.shape:
                name = f"the environment's {name}"
                raise ValueError(mistake(name, "one flag, of shape ()", flag.shape, _ONE_LANE))
        if reward.shape == (1,):
            expected, fix = "a number, or one for each of several agents", "Return reward[0]."
            raise ValueError(mistake("the environment's reward", expected, "shape (1,)", fix))
        reward = spoil(not_flags(terminated, truncated), jnp.asarray(reward, float))
        successor = self.final_observation(info) if self.final_observation else observation
        info = None if self.info_fn is None else as_arrays(self.info_fn(info), "info")
        out = Outcome(env_state, observation, successor, reward, flags[0], flags[1], info)
        return jax.tree.map(lambda x: cast_like(x, jnp.asarray(x)), out)

    def _split(self, params: PyTree) -> tuple[list[Any], list[Any], Callable[..., PyTree]]:
        """The leaves with any lane axis first, 0 or None for each, and the way back to a tree."""
        tree: Any
        leaves, structure = jax.tree.flatten(params)
        prefix, tree = jax.tree.flatten(self.env_params_axes, lambda axis: axis is None)
        try:
            parts = map(jax.tree.leaves, tree.flatten_up_to(params))
        except (ValueError, TypeError) as error:
            found, fix = f"{error!s:.200}", "Give it as you would give in_axes to jax.vmap."
            raise ValueError(
                mistake("env_params_axes", "a prefix of env_params", found, fix)
            ) from error
        axes = [axis for axis, part in zip(prefix, parts, strict=True) for _ in part]
        for i, (path, x) in enumerate(named_leaves(params, "env_params")):
            if axes[i] is not None:
                shape = jnp.shape(x)
                if not -len(shape) <= axes[i] < len(shape) or shape[axes[i]] != self.num_envs:
                    expected = f"{self.num_envs} lanes along axis {axes[i]}"
                    fix = "Give each lane a value, or mark this leaf None in env_params_axes."
                    raise ValueError(mistake(path, expected, f"shape {shape}", fix))
                leaves[i], axes[i] = jnp.moveaxis(x, axes[i], 0), 0
        return leaves, axes, partial(jax.tree.unflatten, structure)


def _in_common_dtypes(now: PyTree, fresh: PyTree) -> PyTree:
    """`now`, in dtypes that hold a reset's values too. A reset may start a float at the int 0."""
    stepped = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], bool), now)
    check_like(stepped, "step", jax.tree.map(lambda x: x.update(dtype=bool), fresh), "reset")
    with jax.numpy_dtype_promotion("standard"):
        return jax.tree.map(
            lambda x, new: x if is_key(x) else x.astype(jnp.result_type(x, new)), now, fresh
        )


def cast_like(x: Any, like: Any) -> jax.Array:
    """`x` with the dtype of `like`, strongly typed: a weak type in a state traces twice."""
    return x if jnp.issubdtype(like.dtype, jax.dtypes.prng_key) else jnp.asarray(x, like.dtype)
