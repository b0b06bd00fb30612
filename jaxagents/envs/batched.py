"""An `Env` as an environment of many lanes, which restart by themselves.

A lane that ends begins again in one of two ways:

- Usually the collector calls `env.restart`. An adapter's is a `Restart`, which resets and then puts
  back what a suite's wrappers keep. Its key is the one that the suite itself would have reset with,
  if the step noted that in `RESET_KEYS`.
- Some wrappers expect the environment inside them to reset within `step`. Their `WrappedStep` has
  `resets_inside`, and the collector lets it do so, unless the user has replaced a function.
"""

import dataclasses
from collections.abc import Callable, Sized
from functools import cached_property, partial
from itertools import compress
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxagents._core.arrays import as_arrays, as_real
from jaxagents._core.checks import check_like
from jaxagents._core.devices import scan
from jaxagents._core.draws import is_key
from jaxagents._core.errors import mistake, named_leaves
from jaxagents._core.flags import as_flags, not_flags, spoil
from jaxagents._core.rows import mask, where
from jaxagents._core.types import PyTree
from jaxagents.compiling.programs import Watched
from jaxagents.envs import resets
from jaxagents.envs.env import RESET_KEYS, Env, Restart, WrappedStep
from jaxagents.envs.outcome import Outcome
from jaxagents.envs.resets import Resets

_STEP = "(env_state, observation, reward, terminated, truncated, info)"
_ONE_LANE = (
    "`step` sees one lane. If env_params hold a value for each lane, say which with "
    "env_params_axes."
)


class _Params(NamedTuple):
    """`env_params` as leaves with any lane axis first, 0 or None for each, and the way back."""

    leaves: list[Any]
    axes: list[Any]
    rebuild: Callable[..., PyTree]


class _Functions(NamedTuple):
    step: Callable[..., Any]
    restart: Callable[..., Any]


@dataclasses.dataclass(frozen=True, eq=False)
class BatchedEnv:
    """The fields are `Collector`'s arguments. `watched` notes the values that they name."""

    env: Env
    num_envs: int
    max_episode_steps: int | None
    action_repeat: int
    info_fn: Callable[[Any], PyTree] | None
    resets: Resets
    env_params_axes: PyTree
    watched: Watched
    _reset_keys: list[Any] = dataclasses.field(default_factory=list, init=False)

    @property
    def action_spec(self) -> PyTree:
        return self.env.action_spec

    def keys(self, key: jax.Array, count: jax.Array) -> tuple[jax.Array, jax.Array]:
        policy_key, env_key = jax.random.split(jax.random.fold_in(key, count))
        return policy_key, jax.random.split(env_key, (self.num_envs, 2))

    def start(self, keys: jax.Array, params: PyTree) -> tuple[PyTree, PyTree]:
        """Every lane's first `(env_state, observation)`."""
        leaves, axes, rebuild = self._split(params)
        with self.watched.tracing(params):
            reset = jax.vmap(lambda key, own: self.env.reset(key, rebuild(own)), (0, axes))
            return _pair(reset(keys, leaves), "reset")

    def advance(
        self, keys: jax.Array, env_state: PyTree, action: PyTree, elapsed: jax.Array, params: PyTree
    ) -> Outcome:
        """Steps every lane, and restarts those that end. `keys` holds two for each lane."""
        own = self._split(params)
        at_limit = None if self.max_episode_steps is None else elapsed + 1 >= self.max_episode_steps

        def step(keys: Any, env_state: Any, action: Any, at_limit: Any, leaves: Any) -> Outcome:
            return self._step(keys, env_state, action, at_limit, own.rebuild(leaves))

        def step_all(keys: jax.Array, env_state: PyTree, at_limit: Any) -> Outcome:
            return jax.vmap(step, (0, 0, 0, 0, own.axes))(
                keys, env_state, action, at_limit, own.leaves
            )

        def one_step() -> Any:
            leaves = [x if axis is None else x[0] for x, axis in zip(*own[:2], strict=True)]
            return jax.make_jaxpr(step)(*_one_lane((keys, env_state, action, at_limit)), leaves)

        # The step is watched apart from the restart, which may put back a number that it moved.
        with self.watched.tracing((env_state, params)):
            if self.action_repeat == 1:
                out = step_all(keys, env_state, at_limit)
            else:
                out = _repeated(step_all, self.action_repeat, keys, env_state, at_limit)
        restart_keys = self._restart_keys(keys, out.ended)
        if at_limit is not None:
            out = out._replace(truncated=out.truncated | at_limit)
        with self.watched.tracing():
            return out if self._resets_inside else self._restarted(out, restart_keys, own, one_step)

    @cached_property
    def _functions(self) -> _Functions:
        """They are jitted if lazy resets or a repeat would trace them several times."""
        restart, own = partial(self.env.restart), self.env.step
        if isinstance(own, WrappedStep) and self._resets_inside:
            own = own.step

        def step(key: jax.Array, *args: Any) -> Any:
            token = RESET_KEYS.set(noted := list[Any]())
            try:
                return own(key, *args)
            finally:
                RESET_KEYS.reset(token)
                self._reset_keys[:] = [part for given, part in noted if given is key]

        once = self.resets == "eager" and self.action_repeat == 1
        return _Functions(step, restart) if once else _Functions(jax.jit(step), jax.jit(restart))

    @property
    def _resets_inside(self) -> bool:
        """Whether the suite's wrappers reset within `step`. Replacing a function ends that."""
        step, restart = self.env.step, self.env.restart
        is_adapters = isinstance(step, WrappedStep) and isinstance(restart, Restart)
        return is_adapters and getattr(step, "resets_inside", None) is restart.reset

    def _restart_keys(self, keys: jax.Array, own_end: jax.Array) -> jax.Array:
        if not self._reset_keys or self.action_repeat > 1:
            return _key(keys, 1)
        own = jax.vmap(self._reset_keys[0])(_key(keys, 0))
        return own if self.max_episode_steps is None else jnp.where(own_end, own, _key(keys, 1))

    def _step(
        self, keys: Any, before: PyTree, action: PyTree, at_limit: Any, params: PyTree
    ) -> Outcome:
        # A copy of the containers, which a step may edit.
        result = self._functions.step(
            _key(keys, 0), jax.tree.map(lambda x: x, before), action, params
        )
        if not isinstance(result, tuple | list) or len(result) != 6:
            found = f"{len(result)} values" if isinstance(result, Sized) else repr(result)
            raise TypeError(mistake("step", _STEP, found))
        env_state, observation, reward, terminated, truncated, info = result
        reward = as_real(reward, "the environment's reward")
        if reward.dtype == bool and jnp.issubdtype(jnp.result_type(terminated), jnp.floating):
            raise TypeError(mistake("step", _STEP, "a flag and then a float", "Swap those two."))
        flags: Any = as_flags(terminated, "terminated"), as_flags(truncated, "truncated")
        for name, flag in zip(("terminated", "truncated"), flags, strict=True):
            if flag.shape:
                name = f"the environment's {name}"
                raise ValueError(mistake(name, "one flag, of shape ()", flag.shape, _ONE_LANE))
        if reward.shape == (1,):
            expected, fix = "a number, or one for each of several agents", "Return reward[0]."
            raise ValueError(mistake("the environment's reward", expected, "shape (1,)", fix))
        reward = spoil(not_flags(terminated, truncated), jnp.asarray(reward, float))

        later = env_state, observation
        if isinstance(self.env.step, WrappedStep) and (at_limit is not None or self._resets_inside):
            # XLA shares the environment's work between the two calls.
            at_limit = None if at_limit is None else at_limit & ~(flags[0] | flags[1])
            key, reset_key = _key(keys, 0), _key(keys, 1) if self._resets_inside else None
            *later, _, _, _, info = self.env.step.step(
                key, before, action, params, at_limit, reset_key
            )
        info = None if self.info_fn is None else as_arrays(self.info_fn(info), "info")
        out = Outcome(later[0], later[1], env_state, observation, reward, flags[0], flags[1], info)
        return jax.tree.map(lambda x: cast_like(x, jnp.asarray(x)), out)

    def _restarted(self, out: Outcome, keys: jax.Array, params: _Params, one_step: Any) -> Outcome:
        """`out`, where each lane that ended has begun another episode."""
        kind, words = jax.random.key_impl(keys), jax.random.key_data(keys)
        leaves, structure = jax.tree.flatten(out.env_state)
        state_axes = [0 if has else None for has in _has_lanes(out.env_state)]
        inputs, axes = [words, *leaves, *params.leaves], [0, *state_axes, *params.axes]

        # It takes the key's raw data, since JAX's check for reused keys refuses one in a loop.
        def restart(words: jax.Array, *rest: Any) -> PyTree:
            key = jax.random.wrap_key_data(words, impl=kind)
            ended, own = jax.tree.unflatten(structure, rest[: len(leaves)]), rest[len(leaves) :]
            env_state, observation = _pair(
                self._functions.restart(key, ended, params.rebuild(own)), name
            )
            return {"env_state": env_state, "observation": observation}

        name = "reset" if isinstance(self.env.restart, Restart) else "restart"
        lane = [x if axis is None else x[0] for x, axis in zip(inputs, axes, strict=True)]
        program, fresh = jax.make_jaxpr(restart, return_shape=True)(*lane)
        # An rbg key's draws depend on the keys that it is batched with.
        lazy = self.resets != "eager" and "rbg" not in str(kind)
        lazy = lazy and not resets.may_hang(inputs, self.resets)
        if lazy and self.resets == "auto":
            lazy = resets.lazy_is_cheaper(program, one_step())
        now = _in_common_dtypes({field: getattr(out, field) for field in fresh}, fresh, name)
        changed = (resets.lazily if lazy else resets.eagerly)(
            lambda *inputs: _lane_leaves(jax.tree.map(cast_like, restart(*inputs), now), now),
            tuple((axis == 0,) for axis in axes),
            out.ended,
            inputs,
            _lane_leaves(now, now),
        )
        now = _with_lane_leaves(now, changed)
        successor = jax.tree.map(cast_like, out.next_observation, now["observation"])
        return out._replace(**now, next_observation=successor)

    def _split(self, params: PyTree) -> _Params:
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
        return _Params(leaves, axes, partial(jax.tree.unflatten, structure))


def _key(keys: jax.Array, which: int) -> jax.Array:
    """The step's key (0) or the restart's (1), cloned so that JAX sees no reuse in reading both."""
    return jax.random.clone(keys)[..., which]


def _repeated(
    step: Callable[..., Outcome], times: int, keys: jax.Array, start: PyTree, at_limit: Any
) -> Outcome:
    """Steps each lane `times` times, or until it ends, and sums its rewards."""

    def again(so_far: Outcome, index: jax.Array) -> tuple[Outcome, None]:
        going = ~so_far.ended
        own_keys = jax.vmap(jax.vmap(lambda key: jax.random.fold_in(key, index)))(keys)
        # A step past the end might give a NaN, which would reach the gradient.
        env_state = _where_lanes(going, so_far.env_state, start)
        out = step(
            own_keys, env_state, None if at_limit is None else at_limit & (index == times - 1)
        )
        out = out._replace(reward=so_far.reward + mask(going, out.reward))
        return _where_lanes(going, jax.tree.map(cast_like, out, so_far), so_far), None

    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(step, keys, start, at_limit))
    check_like(blank.env_state, "step", start, "reset", dtypes=False)
    start = jax.tree.map(cast_like, start, blank.env_state)
    return scan(again, blank._replace(env_state=start), jnp.arange(times))[0]


def _one_lane(tree: PyTree) -> PyTree:
    """The shapes that a function sees under `vmap`."""
    seen = []

    def note(lane: PyTree) -> None:
        seen.append(jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), lane))

    jax.eval_shape(jax.vmap(note), tree)
    return seen[0]


def _has_lanes(tree: PyTree) -> list[bool]:
    """For each leaf. MuJoCo Warp's states also hold arrays that all lanes share."""
    if not jax.tree.leaves(tree):
        return []
    pairs = zip(*map(jax.tree.leaves, (tree, _one_lane(tree))), strict=True)
    return [x.ndim > lane.ndim for x, lane in pairs]


def _lane_leaves(tree: PyTree, like: PyTree) -> list[Any]:
    return list(compress(jax.tree.leaves(tree), _has_lanes(like)))


def _with_lane_leaves(tree: PyTree, new: list[Any]) -> PyTree:
    (leaves, structure), fresh = jax.tree.flatten(tree), iter(new)
    pairs = zip(leaves, _has_lanes(tree), strict=True)
    return jax.tree.unflatten(structure, [next(fresh) if has else x for x, has in pairs])


def _where_lanes(flags: jax.Array, chosen: PyTree, otherwise: PyTree) -> PyTree:
    """`where`, but shared arrays are `chosen`'s."""
    both = (_lane_leaves(tree, chosen) for tree in (chosen, otherwise))
    return _with_lane_leaves(chosen, where(flags, *both))


def _pair(result: Any, name: str) -> Any:
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise TypeError(mistake(name, "(env_state, observation)", f"{result!s:.100}"))
    return result


def _in_common_dtypes(now: PyTree, fresh: PyTree, name: str) -> PyTree:
    """`now`, in dtypes that hold a reset's values too. A reset may start a float at the int 0."""
    check_like(_one_lane(now), "step", fresh, name, dtypes=False)
    with jax.numpy_dtype_promotion("standard"):
        return jax.tree.map(
            lambda x, new: x if is_key(x) else x.astype(jnp.result_type(x, new)), now, fresh
        )


def cast_like(x: Any, like: Any) -> jax.Array:
    """`x` with the dtype of `like`, strongly typed: a weak type in a state traces twice."""
    return x if jnp.issubdtype(like.dtype, jax.dtypes.prng_key) else jnp.asarray(x, like.dtype)
