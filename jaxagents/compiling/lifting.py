"""Taking Flax NNX objects through `jax.jit`, and writing back only what changed.

`nnx.jit` writes every variable back, which a closed-over module forbids under `vmap` or `grad`.
Lifting an object means passing its arrays in as arguments, and tracing a copy built from them.

`update_context`, `split_context` and `merge_context` are Flax's documented way to write a
transform. Their `flatten`, `unflatten`, `ref_index` and `index_ref` are not documented. They number
the objects during the one walk that a call needs anyway; `nnx.iter_graph` would be a second walk.

NNX is imported only once one of its objects is met; `is_nnx_type` says why.
"""

import contextlib
import dataclasses
import functools
import operator
import sys
import weakref
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

import jax

from jaxagents._core.errors import named_leaves
from jaxagents._core.optional import is_nnx_type
from jaxagents._core.types import PyTree

State = tuple[Any, list[Any]]  # a graph's structure, and its arrays

# The methods that `function_in_tf1` has made. A module may safely store one that is bound to
# itself, since under a trace it acts on the module's copy.
COMPILED_METHODS: weakref.WeakSet[Callable[..., Any]] = weakref.WeakSet()

_TAG = "jaxagents.function_in_tf1"
_COPIES: ContextVar[dict[int, Any]] = ContextVar("copies")


@functools.lru_cache(maxsize=1024)
def _is_nnx_type(cls: Any) -> bool:
    return is_nnx_type(cls, "Pytree", "Variable")


def is_nnx(value: Any) -> bool:
    """Whether `value` is a module, an optimiser, a variable or the like."""
    return _is_nnx_type(type(value))  # type: ignore[arg-type]


def holds_nnx(tree: PyTree) -> bool:
    """Whether any part of `tree` is an NNX object. Before NNX is loaded, none can be."""
    return "flax.nnx" in sys.modules and any(map(is_nnx, jax.tree.leaves(tree, is_leaf=is_nnx)))


def has_state(node: Any) -> bool:
    """Whether an NNX object holds any array."""
    from flax import nnx

    return bool(jax.tree.leaves(nnx.state([node])))


def traced_copy(node: Any) -> Any:
    """The copy that stands for `node` in the trace under way, or else `node` itself."""
    copies = _COPIES.get({})
    while id(node) in copies:
        node = copies[id(node)]
    return node


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Placeholder:
    """Marks the place of an NNX object that travels apart from its tree."""

    index: int


def take_out(tree: PyTree, objects: list[Any], is_leaf: Callable[[Any], bool] = is_nnx) -> PyTree:
    """Moves the NNX objects in `tree` to the end of `objects`."""

    def take(leaf: Any) -> Any:
        if not is_nnx(leaf):
            return leaf
        objects.append(traced_copy(leaf))
        return _Placeholder(len(objects) - 1)

    return jax.tree.map(take, tree, is_leaf=is_leaf)


def put_back(tree: PyTree, objects: list[Any]) -> PyTree:
    """The reverse of `take_out`."""
    return jax.tree.map(
        lambda leaf: objects[leaf.index] if isinstance(leaf, _Placeholder) else leaf,
        tree,
        is_leaf=lambda leaf: isinstance(leaf, _Placeholder),
    )


class _Snapshot:
    """A tree's leaves, to tell later whether any was replaced. NNX objects count as leaves."""

    structure: Any

    def __init__(self, tree: PyTree) -> None:
        self.leaves, self.structure = jax.tree.flatten(tree, is_leaf=is_nnx)

    def differs(self, tree: PyTree) -> bool:
        now = _Snapshot(tree)
        return now.structure != self.structure or any(map(operator.is_not, now.leaves, self.leaves))


def _attributes(node: Any) -> dict[str, Any]:
    return node.get_metadata() if is_nnx_type(type(node), "Variable") else vars(node)


def _mark_arrays_as_data(node: Any) -> None:
    """Marks attributes that hold tracers, which would leak if Flax took them for static."""
    from flax import nnx

    if isinstance(node, nnx.Pytree):
        for name, value in list(vars(node).items()):
            if any(isinstance(leaf, jax.core.Tracer) for leaf in _Snapshot(value).leaves):
                setattr(node, name, nnx.data(value))


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False)
class _Metadata:
    items: dict[str, Any]


class _Changes(NamedTuple):
    """What a trace did to the copies. Variables go by their index in `Originals.nodes`.

    Attributes:
        values: The new value of each variable that changed.
        metadata: The metadata of each variable in `graph`, which Flax does not write back.
        graph: The NNX objects in the result, then those whose attributes changed.
    """

    values: dict[int, Any]
    metadata: dict[int, _Metadata]
    graph: State


@dataclasses.dataclass
class Originals:
    """The caller's own objects, for the length of one call."""

    owner: Any
    arguments: tuple[PyTree, PyTree]
    nodes: list[Any]

    def named_arguments(self) -> list[tuple[str, Any]]:
        """The NNX objects among the arguments, with their paths."""
        args, kwargs = self.arguments
        leaves = *named_leaves(args, "args", is_nnx), *named_leaves(kwargs, "kwargs", is_nnx)
        return [(path, traced_copy(leaf)) for path, leaf in leaves if is_nnx(leaf)]

    def run_on_copies(
        self, state: State, run: Callable[..., Any], args: PyTree, kwargs: PyTree
    ) -> tuple[PyTree, _Changes]:
        """Traces `run(owner, args, kwargs)` on copies of the objects, and notes what it changes."""
        from flax import nnx

        with nnx.merge_context(_TAG, True) as merging:
            owner, objects = merging.unflatten(*state)
            copies = [merging.index_ref[i] for i in range(len(self.nodes))]
        variables = {i: copy for i, copy in enumerate(copies) if isinstance(copy, nnx.Variable)}
        values = {i: _Snapshot(variable.get_raw_value()) for i, variable in variables.items()}
        attributes = [(copy, _Snapshot(_attributes(copy))) for copy in copies if is_nnx(copy)]

        stand_ins = {
            id(node): copy for node, copy in zip(self.nodes, copies, strict=True) if is_nnx(node)
        }
        token = _COPIES.set(_COPIES.get({}) | stand_ins)
        try:
            result = run(self.owner if owner is None else owner, *put_back((args, kwargs), objects))
            outputs: list[Any] = []
            result = take_out(result, outputs)
        finally:
            _COPIES.reset(token)

        rebuilt = [copy for copy, before in attributes if before.differs(_attributes(copy))]
        for node in rebuilt:
            _mark_arrays_as_data(node)
        with nnx.split_context(_TAG) as splitting:
            graph = splitting.flatten(outputs + rebuilt, with_paths=False)
        in_graph = {id(node) for _, node in nnx.iter_graph(outputs + rebuilt, graph=True)}
        metadata = {
            i: _Metadata(variable.get_metadata())
            for i, variable in variables.items()
            if id(variable) in in_graph
        }
        after = {i: variable.get_raw_value() for i, variable in variables.items()}
        changed = {i: value for i, value in after.items() if values[i].differs(value)}
        return result, _Changes(changed, metadata, graph)

    def write_back(self, result: PyTree, changes: _Changes) -> PyTree:
        """Updates the caller's objects, and returns the function's own result."""
        from flax import nnx

        # An outer transform may forbid the update. Variables are written first, so that it raises
        # before Flax has begun to rebuild any module.
        for index, metadata in changes.metadata.items():
            self.nodes[index].set_metadata(dict(metadata.items))
        for index, value in changes.values.items():
            self.nodes[index].set_raw_value(value)
        with nnx.merge_context(_TAG, False) as merging:
            outputs = merging.unflatten(*changes.graph)
        return put_back(result, outputs) if outputs else result


@contextlib.contextmanager
def lifted(owner: Any, args: Any, kwargs: Any) -> Iterator[tuple[Originals, State, Any, Any]]:
    """Splits the NNX objects off a call as one graph, so that what they share stays shared."""
    from flax import nnx

    owner = traced_copy(owner)
    objects: list[Any] = []
    bare_args, bare_kwargs = take_out((args, kwargs), objects)
    with nnx.update_context(_TAG):
        with nnx.split_context(_TAG) as splitting:
            graph = (owner if is_nnx(owner) else None, objects)
            state = splitting.flatten(graph, with_paths=False)
            nodes = list(splitting.ref_index)
        yield Originals(owner, (args, kwargs), nodes), state, bare_args, bare_kwargs
