"""A policy that is called from the host at every step, where each argument and result costs."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxagents._core.types import PyTree
from jaxagents.envs.policy import Policy, act, next_timestep


class Actor:
    """Holds a policy's state as a flat list, and gets back only the leaves that change."""

    def __init__(self, policy: Policy, policy_state: PyTree, action_spec: PyTree, key: Any) -> None:
        self._words, kind = _words_of(key)
        self._settings = (policy, jax.tree.structure(action_spec), kind)
        self._hold(policy_state)

    @property
    def policy_state(self) -> PyTree:
        return jax.tree.unflatten(self._structure, self._leaves)

    def __call__(self, count: int, timestep: tuple[Any, ...]) -> tuple[PyTree, PyTree]:
        """`(action, extras)` at step `count`. `timestep` is the arguments of `next_timestep`."""
        words = np.array([*self._words, count % 2**32], np.uint32)
        changed, rebuilt, action, extras = self._act(self._leaves, words, timestep)
        for place, leaf in changed.items():
            self._leaves[place] = leaf
        if rebuilt:
            self._hold(*rebuilt)
        return action, extras

    def _hold(self, policy_state: PyTree) -> None:
        leaves, self._structure = jax.tree.flatten(policy_state)
        self._leaves = [x if isinstance(x, jax.Array) else jnp.asarray(x) for x in leaves]
        self._act = _compiled(self._structure, *self._settings)


_last_key: list[Any] = [(None,)]


def _words_of(key: jax.Array) -> tuple[list[int], Any]:
    """A key's data and kind. Reading them takes as long as a step, so the last are kept."""
    if (last := _last_key[0])[0] is not key:
        last = _last_key[0] = key, jax.random.key_data(key).tolist(), jax.random.key_impl(key)
    return last[1:]


@functools.lru_cache(maxsize=256)
def _compiled(structure: Any, policy: Policy, spec: Any, kind: Any) -> Callable[..., Any]:
    @jax.jit
    def call(leaves: list[Any], words: jax.Array, timestep: tuple[Any, ...]) -> Any:
        key = jax.random.fold_in(jax.random.wrap_key_data(words[:-1], impl=kind), words[-1])
        before = structure.unflatten(leaves)
        after, *chosen = act(policy, before, next_timestep(*timestep), key, spec.unflatten([]))
        new, new_structure = jax.tree.flatten(after)
        if new_structure != structure:
            return {}, (after,), *chosen
        return {i: x for i, x in enumerate(new) if x is not leaves[i]}, (), *chosen

    return call
