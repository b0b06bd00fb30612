"""Making our classes pytrees, for JAX and for Flax's serialisation."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
from flax import serialization

C = TypeVar("C", bound=type)

STATIC = {"static": True}


def one_level(node: Any) -> tuple[list[tuple[Any, Any]], Any]:
    """A node's (key, child) pairs, and the structure that rebuilds it from such children."""
    pairs, structure = jax.tree.flatten_with_path(node, is_leaf=lambda child: child is not node)
    return [(path[0], child) for path, child in pairs if path], structure


def named_children(node: Any) -> dict[str, Any]:
    """A node's children, by the names that checkpoints give them."""
    return {jax.tree_util.keystr((key,), simple=True): x for key, x in one_level(node)[0]}


def serializable(cls: C, upgrade: Callable[[Any, Any], Any] = lambda saved, _: saved) -> C:
    """Has Flax save a registered pytree's children by name. The rest comes from the target.

    `upgrade` is given the saved children and the target, before they are restored.
    """

    def save(node: Any) -> dict[str, Any]:
        return serialization.to_state_dict(named_children(node))

    def restore(node: Any, state: dict[str, Any]) -> Any:
        state = serialization.to_state_dict(upgrade(state, node))
        children = serialization.from_state_dict(named_children(node), state)
        return one_level(node)[1].unflatten(children.values())

    serialization.register_serialization_state(cls, save, restore, override=True)
    return cls


def pytree(cls: C) -> C:
    """Registers a dataclass, or a class that says how to take it apart.

    Such a class has `_flatten() -> (children, static)`, a class method `_unflatten(static,
    children)`, and `_child_names`. Checkpoints hold those names. Paths show them as attributes,
    unless `_child_key` names another type of key.
    """
    kind: Any = cls
    if not hasattr(kind, "_flatten"):
        return serializable(jax.tree_util.register_dataclass(cls))

    def flatten_with_keys(node: Any) -> tuple[list[Any], Any]:
        children, static = node._flatten()
        keys = map(getattr(cls, "_child_key", jax.tree_util.GetAttrKey), node._child_names)
        return list(zip(keys, children, strict=True)), static

    jax.tree_util.register_pytree_with_keys(cls, flatten_with_keys, kind._unflatten, kind._flatten)
    return serializable(cls)
