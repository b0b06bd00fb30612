"""The arrays of one rollout on the host: made in advance, and filled a step at a time."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxagents._core.arrays import as_array, as_real
from jaxagents._core.casts import cast
from jaxagents._core.checks import check_like, check_shape, same_structure
from jaxagents._core.errors import mistake, named_leaves
from jaxagents._core.types import PyTree
from jaxagents.envs.host_env import HostEnv, Infos, shapes_of
from jaxagents.envs.policy import TimeStep
from jaxagents.history.fields import Fields

_REWARD = "the environment's reward"


class Rollout:
    """Arrays of what a policy sees have one row more, which is where the next rollout starts."""

    def __init__(
        self, env: HostEnv, info_fn: Callable[[Any], PyTree] | None, start: TimeStep, rows: int
    ) -> None:
        self._env, self._info_fn, self._row = env, info_fn, 0
        # Each array costs time to make and to move, so those that are alike are kept as one.
        self._observations = env.observations.empty(2, rows + 1)  # And their successors.
        self._action = env.actions.empty(rows)
        self._reward = np.empty((rows, *start.previous_reward.shape), start.previous_reward.dtype)
        self._flags = np.empty((4, rows + 1, env.num_envs), bool)
        self._terminated, self._truncated, self._is_first, self._valid = self._flags
        self._is_first[0], self._valid[...] = start.is_first, True
        self._valid[0] = start.valid
        for pair, leaf in zip(self._observations, jax.tree.leaves(start.observation), strict=True):
            pair[0, 0] = leaf
        self._extras: list[PyTree] = []
        self._infos: list[PyTree] = []
        self._first_info = start.info

    def step(self, action: PyTree, extras: PyTree) -> None:
        """Steps the environment, and fills the next row."""
        env, t = self._env, self._row
        for column, leaf in zip(self._action, jax.tree.leaves(action), strict=True):
            column[t] = leaf
        taken = [column[t] for column in self._action]
        result = env.step(env.actions.native(taken))
        observation, successor, reward, terminated, truncated, infos = result
        if not t or self._reward.ndim > 2:  # There, a wrong shape might be broadcast.
            self._check_reward(reward)
        try:
            self._reward[t] = reward
        except ValueError:
            self._check_reward(reward)
            raise
        self._terminated[t], self._truncated[t] = terminated, truncated
        for pair, seen, later in zip(self._observations, observation, successor, strict=True):
            pair[0, t + 1], pair[1, t] = seen, later

        valid, ended = self._valid[t], self._terminated[t] | self._truncated[t]
        if env.has_filler:
            self._is_first[t + 1], self._valid[t + 1] = ~valid, ~(ended & valid)
            env.revise_filler(self._is_first, self._valid, ended, t)
        else:
            self._is_first[t + 1] = ended
        info = self._kept(infos, valid) if self._info_fn else None
        self._extras.append(extras)
        self._infos.append(info)
        seen = env.observations.nest([pair[0, t + 1] for pair in self._observations])
        # The arguments of `next_timestep`, whose masking costs nothing unless a policy needs it.
        before = (env.actions.nest(taken), self._reward[t], info)
        self.timestep = (seen, self._is_first[t + 1], self._valid[t + 1], *before)
        self._row += 1

    def finish(self) -> tuple[TimeStep, tuple[Any, ...]]:
        """Where the lanes now stand, and the arguments of `fields`."""
        env, valid = self._env, self._valid[:-1]
        if env.has_filler and not valid.all():
            successors = [pair[1] for pair in self._observations]
            for column in (self._reward, self._terminated, self._truncated, *successors):
                column[: len(valid)][~valid] = 0
        nests = (env.observations.nest(self._observations), env.actions.nest(self._action))
        arrays = (*nests, self._reward, self._flags, _stacked(self._extras), _stacked(self._infos))
        # Copies, so that the state neither shares the rollout's memory nor keeps it alive.
        timestep = TimeStep(*jax.tree.map(np.ndarray.copy, self.timestep))
        if timestep.is_first.any():
            before = (timestep.previous_action, timestep.previous_reward, timestep.info)
            for leaf in jax.tree.leaves(before):
                leaf[timestep.is_first] = 0
        return timestep, arrays

    def _check_reward(self, reward: Any) -> None:
        if (found := reward_shape(reward)) != (due := self._reward.shape[1:]):
            fix = "Give one number a lane, or declare several in a reward_space or reward_spec."
            raise ValueError(mistake(_REWARD, f"shape {due} over its lanes", found, fix))

    def _kept(self, infos: Infos, valid: np.ndarray) -> PyTree:
        """What `info_fn` keeps of each lane, in the shapes and dtypes that it first gave."""
        assert self._info_fn is not None  # For mypy.
        like = "its result on a reset's info"
        kept = jax.tree.map(np.zeros_like, self._first_info)
        columns = list(named_leaves(kept, "info_fn(info)"))
        for lane in np.flatnonzero(valid).tolist():
            own = kept_of(self._info_fn, infos(lane))
            if not same_structure(own, kept):
                check_like(own, "info_fn(info)", kept, like)
            leaves = jax.tree.leaves(own)
            for (path, column), leaf in zip(columns, leaves, strict=True):
                leaf = np.asarray(as_array(leaf, path))
                check_shape(leaf, path, column.shape[1:], like)
                column[lane] = cast(leaf, column.dtype, path, f"Make {like} a float too.")
        return kept


def reward_shape(reward: Any) -> tuple[int, ...]:
    """The shape of all lanes' rewards."""
    try:
        array = np.asarray(reward)
    except ValueError as error:
        raise ValueError(mistake(_REWARD, "one shape in all lanes", shapes_of(reward))) from error
    if array.dtype.kind not in "biuf":
        as_real(array, _REWARD)
    if array.shape[1:] == (1,):
        due = "a number, or several"
        raise ValueError(mistake(_REWARD, due, "shape (1,) in a lane", "Return reward[0]."))
    return array.shape


def kept_of(info_fn: Callable[[Any], PyTree], info: Any) -> PyTree:
    """`info_fn(info)`, for the info of a step."""
    try:
        return info_fn(info)
    except KeyError as error:
        found = f"no {error} in an info with the keys {list(info)}"
        fix = f"Give a default for the steps that lack it: info.get({error}, 0.0)."
        raise ValueError(mistake("info_fn", "keys that every step has", found, fix)) from error


def fields(
    observations: PyTree, action: PyTree, reward: Any, flags: Any, extras: PyTree, info: PyTree
) -> Fields:
    """The fields of a rollout's steps, from NumPy or JAX arrays alike."""
    names = ("terminated", "truncated", "is_first", "valid")
    return dict(zip(names, flags[:, :-1], strict=True)) | dict(
        observation=jax.tree.map(lambda pair: pair[0, :-1], observations),
        next_observation=jax.tree.map(lambda pair: pair[1, :-1], observations),
        action=action,
        reward=reward,
        extras=extras,
        info=info,
    )


def _stacked(rows: list[PyTree]) -> PyTree:
    return None if rows[0] is None else jax.tree.map(lambda *x: np.array(x), *rows)
