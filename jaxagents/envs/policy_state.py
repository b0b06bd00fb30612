"""Carrying a policy's state through a compiled loop, and updating its Flax NNX objects in place."""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxagents._core.errors import mistake
from jaxagents._core.optional import is_nnx_type
from jaxagents._core.types import PyTree
from jaxagents.compiling.lifting import holds_nnx, is_nnx, put_back, take_out


class _Split(NamedTuple):
    """A state whose NNX objects travel as one graph, so that what they share stays shared."""

    rest: PyTree
    graph: Any
    arrays: Any


class Carried:
    """The caller's `policy_state` as flat `leaves`. A program returns only those it changes."""

    def __init__(self, policy_state: PyTree) -> None:
        plain, self._objects = split(policy_state)
        self.hold(plain)
        self._before = self.plain if self._objects else None

    def hold(self, plain: PyTree) -> None:
        leaves, self.structure = jax.tree.flatten(plain)
        self.leaves = [x if isinstance(x, jax.Array) else jnp.asarray(x) for x in leaves]

    def update(self, changed: dict[int, jax.Array]) -> None:
        for place, leaf in changed.items():
            self.leaves[place] = leaf

    @property
    def plain(self) -> PyTree:
        return jax.tree.unflatten(self.structure, self.leaves)

    def hand_back(self) -> PyTree:
        """The state to return, with the caller's own NNX objects, which this brings up to date."""
        after = self.plain
        if self._before is None or not isinstance(after, _Split):
            return merge(after)[0]
        from flax import nnx

        # Writing the others too would undo what another thread has learnt meanwhile.
        before = {path: jax.tree.leaves(x) for path, x in nnx.to_flat_state(self._before.arrays)}
        changed = [
            (path, x)
            for path, x in nnx.to_flat_state(after.arrays)
            if path not in before or any(map(operator.is_not, jax.tree.leaves(x), before[path]))
        ]
        nnx.update(self._objects, nnx.from_flat_state(changed))
        return put_back(after.rest, self._objects)


def changed_leaves(before: list[Any], after: PyTree) -> dict[int, Any]:
    """Under a trace: the leaves of `after`, by place, that are not those of `before`."""
    pairs = enumerate(zip(before, jax.tree.leaves(after), strict=False))
    return {place: new for place, (old, new) in pairs if new is not old}


def split(policy_state: PyTree, given: Sequence[Any] = ()) -> tuple[PyTree, list[Any]]:
    """The state as a plain pytree, and its NNX objects. Refuses moving or dropping `given`."""
    objects: list[Any] = []
    if holds_nnx(policy_state):
        rest = take_out(policy_state, objects, _is_opaque)
    known = set(map(id, given))
    moved = any(x is not due and id(x) in known for x, due in zip(objects, given, strict=False))
    if given and (moved or len(objects) != len(given)):
        due = "the NNX objects that the policy was given, in their places"
        raise TypeError(mistake("policy_state", due, "others", "They are updated in place."))
    if not objects:
        return policy_state, objects
    from flax import nnx

    return _Split(rest, *nnx.split(objects)), objects


def merge(plain: PyTree) -> tuple[PyTree, list[Any]]:
    """The reverse of `split`, with new objects."""
    if not isinstance(plain, _Split):
        return plain, []
    from flax import nnx

    objects = nnx.merge(plain.graph, plain.arrays, copy=True)
    return put_back(plain.rest, objects), objects


def _is_opaque(node: Any) -> bool:
    """An `nnx.State` is a plain value, although it holds variables."""
    return is_nnx(node) or is_nnx_type(type(node), "State")
