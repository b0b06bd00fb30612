"""Carrying a policy's state through a compiled loop, and updating its Flax NNX objects in place."""

import dataclasses
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxagents._core.arrays import as_array
from jaxagents._core.checks import same_structure
from jaxagents._core.errors import mistake
from jaxagents._core.optional import is_nnx_type
from jaxagents._core.types import PyTree
from jaxagents.compiling.lifting import holds_nnx, is_nnx, put_back, take_out


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Static:
    """Holds a leaf that no array can stand for, such as an Equinox model's activation."""

    value: Any


class _Split(NamedTuple):
    """A state whose NNX objects travel as one graph, so that what they share stays shared."""

    rest: PyTree
    graph: Any = None
    arrays: Any = None


class Carried:
    """The caller's `policy_state` as flat `leaves`. A program returns only those it changes."""

    def __init__(self, policy_state: PyTree) -> None:
        self.leaves, self.structure = jax.tree_util.tree_flatten(policy_state, is_nnx)
        self._before = None
        if not all(isinstance(leaf, jax.Array) for leaf in self.leaves):
            plain, self._objects = split(policy_state)
            self.hold(own_arrays(plain, "policy_state"))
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
        return _rebuilt(after.rest, self._objects)


def changed_leaves(before: list[Any], after: PyTree) -> dict[int, Any]:
    """Under a trace: the leaves of `after`, by place, that are not those of `before`."""
    pairs = enumerate(zip(before, jax.tree.leaves(after), strict=False))
    return {place: new for place, (old, new) in pairs if new is not old}


def split(policy_state: PyTree, given: Sequence[Any] = ()) -> tuple[PyTree, list[Any]]:
    """The state as a plain pytree, and its NNX objects. Refuses moving or dropping `given`."""
    objects: list[Any] = []
    rest = take_out(policy_state, objects, _is_opaque) if holds_nnx(policy_state) else policy_state
    known = set(map(id, given))
    moved = any(x is not due and id(x) in known for x, due in zip(objects, given, strict=False))
    if given and (moved or len(objects) != len(given)):
        due = "the NNX objects that the policy was given, in their places"
        raise TypeError(mistake("policy_state", due, "others", "They are updated in place."))
    if not all(hasattr(leaf, "dtype") for leaf in jax.tree.leaves(rest)):
        rest = jax.tree.map(_hidden, rest, is_leaf=_is_equinox_layer)
    if not objects:
        return (policy_state if same_structure(rest, policy_state) else _Split(rest)), objects
    from flax import nnx

    return _Split(rest, *nnx.split(objects)), objects


def merge(plain: PyTree) -> tuple[PyTree, list[Any]]:
    """The reverse of `split`, with new objects."""
    if not isinstance(plain, _Split):
        return plain, []
    objects = []
    if plain.graph is not None:
        from flax import nnx

        objects = nnx.merge(plain.graph, plain.arrays, copy=True)
    return _rebuilt(plain.rest, objects), objects


def own_arrays(tree: PyTree, name: str) -> PyTree:
    """`tree`, with checked copies of its NumPy arrays, which a running program would read late."""
    if all(isinstance(leaf, (jax.Array, float)) for leaf in jax.tree.leaves(tree)):
        return tree

    def own(path: Any, leaf: Any) -> Any:
        array = as_array(leaf, name + jax.tree_util.keystr(path))
        return leaf if isinstance(leaf, jax.Array | int | float) else np.array(array)

    return jax.tree.map_with_path(own, tree)


def _hidden(leaf: Any) -> Any:
    if _is_equinox_layer(leaf):  # Its Python numbers and flags are settings, as in `filter_jit`.
        return jax.tree.map(lambda x: x if hasattr(x, "dtype") else _Static(x), leaf)
    return _Static(leaf) if callable(leaf) or isinstance(leaf, str) else leaf


def _is_equinox_layer(node: Any) -> bool:
    return type(node).__module__.startswith("equinox.nn.")


def _rebuilt(rest: PyTree, objects: list[Any]) -> PyTree:
    def is_static(x: Any) -> bool:
        return isinstance(x, _Static)

    shown = jax.tree.map(lambda x: x.value if is_static(x) else x, rest, is_leaf=is_static)
    return put_back(shown, objects)


def _is_opaque(node: Any) -> bool:
    """An `nnx.State` is a plain value, although it holds variables."""
    return is_nnx(node) or is_nnx_type(type(node), "State")
