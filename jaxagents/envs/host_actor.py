"""A policy that is called from the host at every step, where each argument and result costs."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxagents._core.types import PyTree
from jaxagents.compiling.programs import Source
from jaxagents.envs.policy import act, next_timestep
from jaxagents.envs.policy_state import Carried, changed_leaves


class Actor:
    """Calls a policy step by step. `compiled` is what `compile_policy` made of it."""

    def __init__(self, compiled: Callable[..., Any], policy_state: PyTree, key: Any) -> None:
        self.state, self._compiled = Carried(policy_state), compiled
        self._words, self._kind = _words_of(key)
        self._act = compiled(self.state.structure, self._kind)

    def __call__(self, count: int, timestep: tuple[Any, ...]) -> tuple[PyTree, PyTree]:
        """`(action, extras)` at step `count`. `timestep` is the arguments of `next_timestep`."""
        words = np.array([*self._words, count % 2**32], np.uint32)
        changed, rebuilt, action, extras = self._act(self.state.leaves, words, timestep)
        self.state.update(changed)
        if rebuilt:
            self.state.hold(*rebuilt)
            self._act = self._compiled(self.state.structure, self._kind)
        return action, extras


_last_key: list[Any] = [(None,)]


def _words_of(key: jax.Array) -> tuple[list[int], Any]:
    """A key's data and kind. Reading them takes as long as a step, so the last are kept."""
    if (last := _last_key[0])[0] is not key:
        with jax.ensure_compile_time_eval():  # `steps_spec` calls this under a trace.
            words = jax.random.key_data(key).tolist()
        last = _last_key[0] = key, words, jax.random.key_impl(key)
    return last[1:]


def compile_policy(action_spec: PyTree, policy: Source) -> Callable[..., Any]:
    """Gives a jitted step for each structure of the policy's state, and each kind of key."""

    def step(structure: Any, kind: Any, leaves: list[Any], words: jax.Array, timestep: Any) -> Any:
        key = jax.random.fold_in(jax.random.wrap_key_data(words[:-1], impl=kind), words[-1])
        before = structure.unflatten(leaves)
        after, *chosen = act(policy, before, next_timestep(*timestep), key, action_spec)
        if jax.tree.structure(after) != structure:
            return {}, (after,), *chosen
        return changed_leaves(leaves, after), (), *chosen

    return functools.lru_cache(32)(lambda *static: jax.jit(functools.partial(step, *static)))
