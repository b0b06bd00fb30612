"""Running a recurrent cell along time, across resets and padding."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from flax import linen

from jaxagents._core.arrays import as_arrays
from jaxagents._core.checks import check_leading, check_like, check_shape, same_structure
from jaxagents._core.devices import first_row, scan
from jaxagents._core.draws import is_key
from jaxagents._core.errors import mistake, named_leaves
from jaxagents._core.flags import as_flags, checked_flags, holds_nan, not_flags, spoil
from jaxagents._core.rows import mask, where
from jaxagents._core.types import ArrayLike, PyTree
from jaxagents.history import PackedHistoryFeatures
from jaxagents.history.fields import as_columns
from jaxagents.history.lanes import fit_into_lanes
from jaxagents.history.steps import from_fields, with_lane_axis

Carry = TypeVar("Carry")
Output = TypeVar("Output")
Cell = Callable[[PyTree, PyTree], tuple[Carry, Output]]


def unroll(
    cell: Cell[Carry, Output],
    carry: PyTree,
    inputs: PyTree,
    *,
    is_first: ArrayLike | None = None,
    initial_carry: PyTree = None,
    valid: ArrayLike | None = None,
) -> tuple[Carry, Output]:
    """Runs a recurrent cell along time, resetting it between episodes and skipping padding.

        carry = initial_carry, in the lanes where is_first[t]
        carry, outputs[t] = cell(carry, inputs[t]), in the lanes where valid[t]

    Outside `jit` it is compiled at every call, so that the cell reads each value as it is now. In a
    loop, `jit` the caller.

    Under a trace, a flag that is neither 0 nor 1 gives NaN. If the carry or the outputs are not all
    floats, it raises through a host callback instead. Boolean flags need neither check.

    Args:
        cell: `cell(carry, x) -> (carry, y)`, which sees one row: all lanes at once. It is a
            function, an NNX module, or a Linen module that is bound or made in a compact method. It
            must not change state of its own.
        carry: The carry before row 0, `[B, ...]`.
        inputs: A pytree of `[T, B, ...]` leaves, or `[T, ...]` with `[T]` flags.
        is_first: `[T, B]`. Swaps in `initial_carry` before that row, valid or not. For runs laid
            end to end, pass `steps.starts`.
        initial_carry: Shaped like `carry`, or like one lane of it. `is_first` needs it.
        valid: `[T, B]`. An invalid row adds nothing to the carry and outputs zero. The cell sees
            zeros there, and must be finite on them for its gradients to be.

    Returns:
        `(carry, outputs)`: the carry after the last row, and `[T, B, ...]` outputs.

    Raises:
        ValueError: The shapes disagree, or the cell gives another kind of carry than it takes.
        TypeError: A Linen cell draws from its own random stream, which would give every row one
            dropout mask. Put `[T, B]` typed keys in `inputs`, and in the cell call
            `module.apply(params, carry, x, rngs={"dropout": keys.ravel()[0]})`.

    Examples:
        >>> import jaxagents as ja
        >>> def total(carry, x):
        ...     return carry + x, carry + x
        >>> ja.unroll(total, 0, [1, 2, 3, 4], is_first=[1, 0, 1, 0], initial_carry=0)[1].tolist()
        [1, 3, 3, 7]
    """
    return _scan(cell, carry, {"inputs": inputs}, is_first, initial_carry, valid)


def unroll_successors(
    cell: Cell[Carry, Output],
    carry: PyTree,
    inputs: PyTree,
    next_inputs: PyTree,
    *,
    is_first: ArrayLike | None = None,
    initial_carry: PyTree = None,
    valid: ArrayLike | None = None,
) -> tuple[Carry, Output, Output]:
    """`unroll`, with the cell's output on each row's successor too: a recurrent critic's bootstrap.

        carry, outputs[t] = cell(carry, inputs[t])
        _, next_outputs[t] = cell(carry, next_inputs[t])

    Args:
        cell: As for `unroll`. It is called twice for each row.
        carry: The carry before row 0, `[B, ...]`.
        inputs: A pytree of `[T, B, ...]` leaves.
        next_inputs: Like `inputs`, from each row's `next_observation`.
        is_first: `[T, B]`. Swaps in `initial_carry` before that row.
        initial_carry: Shaped like `carry`, or like one lane of it.
        valid: `[T, B]`. An invalid row adds nothing to the carry, and both its outputs are zero.

    Returns:
        `(carry, outputs, next_outputs)`.
    """

    def both(carry: PyTree, row: PyTree, next_row: PyTree) -> tuple[PyTree, PyTree]:
        carry, output = cell(carry, row)
        return carry, (output, cell(carry, next_row)[1])

    rows = {"inputs": inputs, "next_inputs": next_inputs}
    carry, (outputs, next_outputs) = _scan(both, carry, rows, is_first, initial_carry, valid)
    return carry, outputs, next_outputs


def unroll_packed(
    cell: Cell[Carry, Output],
    initial_carry: PyTree,
    history: PackedHistoryFeatures,
    inputs: PyTree = None,
    *,
    length: int | None = None,
    num_lanes: int | None = None,
    check: bool = True,
) -> Output:
    """Runs a recurrent cell over each episode of a packed history.

    Args:
        cell: As for `unroll`. It sees a row of lanes.
        initial_carry: The carry that each episode starts from, with no axis of lanes.
        history: From `pack_history`.
        inputs: A pytree of packed `[N, ...]` leaves. By default `history.observation_features`.
        length: If given, the episodes run in lanes of this length, as `to_lanes` lays them.
            Otherwise they run in the lanes that they came from, and `[T]` steps are one lane.
        num_lanes: As for `to_lanes`. It needs `length`.
        check: As for `to_lanes`.

    Returns:
        The cell's outputs in packed order, `[N, ...]`.
    """
    inputs = history.observation_features if inputs is None else inputs
    starts = jnp.arange(len(history.valid)) < history.num_episodes
    inputs, valid, starts = history.unpack((inputs, history.valid, starts))
    never = jnp.zeros_like(valid)
    flags = {"terminated": never, "truncated": never, "valid": valid, "is_first": starts}
    steps = from_fields(flags | {"observation": inputs, "reward": valid})
    if length is None and num_lanes is not None:
        raise ValueError(mistake("length", "a lane's length, to go with num_lanes", None))
    lanes = None if length is None else fit_into_lanes(steps, length, num_lanes, check)
    rows = with_lane_axis(steps) if lanes is None else lanes
    carry = jax.tree.map(
        lambda x: jnp.broadcast_to(x, (rows.valid.shape[1], *x.shape)),
        as_arrays(initial_carry, "initial_carry"),
    )
    flags = {"is_first": rows.is_first, "valid": rows.valid}
    _, outputs = unroll(cell, carry, rows.observation, initial_carry=carry, **flags)
    if lanes is not None:
        return history.pack(lanes.unpack(outputs))
    return history.pack(jax.tree.map(lambda x: x.reshape(valid.shape + x.shape[2:]), outputs))


def _scan(
    cell: Callable[..., Any],
    carry: PyTree,
    inputs: dict[str, PyTree],
    is_first: Any,
    initial_carry: PyTree,
    valid: Any,
) -> tuple[PyTree, PyTree]:
    if is_first is not None and initial_carry is None:
        fix = "Pass the carry that an episode starts from."
        raise ValueError(mistake("initial_carry", "a carry, to go with is_first", None, fix))
    given = {name: x for name, x in (("is_first", is_first), ("valid", valid)) if x is not None}
    flags = {name: as_flags(x, name) for name, x in given.items()}
    inputs = {name: as_columns(tree, name, (-1,)) for name, tree in inputs.items()}
    like, shape = _leading(flags, inputs["inputs"])
    for name, x in flags.items():
        check_shape(x, name, shape, like)
    for name, tree in inputs.items():
        check_leading(tree, name, shape, like)
    carry = as_arrays(carry, "carry")
    check_leading(carry, "carry", shape[1:], f"a row of {like}")
    rows = tuple(inputs.values())

    # A trial call finds the carry's dtypes, and lets a Linen cell make its parameters outside the
    # scan. Its result is not used, so `jit` drops the work. Promotion is standard for it, since
    # the user's carry may be `0` where the cell gives floats.
    blank = jax.tree.map(lambda x: jnp.zeros_like(first_row(x)), rows)
    with _linen_scopes() as scopes, jax.numpy_dtype_promotion("standard"):
        model, _ = cell(carry, *blank)
    carry = _like_carry(carry, "carry", model)
    if "is_first" in flags:
        initial_carry = _like_carry(initial_carry, "initial_carry", carry, lanes=len(shape) - 1)
    wrong = not_flags(is_first, valid)
    if "valid" in flags:
        # Keys are not zeroed: a cell may use the key of an invalid lane for the whole row.
        rows = jax.tree.map(lambda x: x if is_key(x) else mask(flags["valid"], x), rows)

    def step(before: PyTree, row: Any) -> tuple[PyTree, PyTree]:
        xs, is_first, valid, wrong = row
        start = before if is_first is None else where(is_first, initial_carry, before)
        with _no_hidden_draws(scopes):
            after, output = cell(start, *xs)
        return spoil(wrong, (after if valid is None else where(valid, after, start), output))

    carry, outputs = scan(step, carry, (rows, flags.get("is_first"), flags.get("valid"), wrong))
    if wrong is not None and not all(map(holds_nan, jax.tree.leaves((carry, outputs)))):
        # Bad flags turn the results into NaN, but some result cannot hold one: raise instead.
        for name, x in given.items():
            checked_flags(x, name)
    if "valid" in flags:
        check_leading(outputs, "outputs", shape, like)
        outputs = mask(flags["valid"], outputs)
    return carry, outputs


def _leading(flags: dict[str, Any], inputs: PyTree) -> tuple[str, tuple[int, ...]]:
    """The array that sets the leading shape, and that shape."""
    shapes = [(name, x.shape) for name, x in flags.items()]
    shapes += [(path, x.shape[:1]) for path, x in named_leaves(inputs, "inputs")]
    if not shapes or not shapes[0][1]:
        raise ValueError(mistake("inputs", "arrays that lead with time", "none"))
    return shapes[0]


def _like_carry(carry: PyTree, name: str, model: PyTree, lanes: int = 0) -> PyTree:
    """`carry` in the dtypes of `model`, and repeated if it lacks the `lanes` leading axes."""

    def fit(x: Any, like: Any) -> jax.Array:
        with jax.numpy_dtype_promotion("standard"):
            x = jnp.asarray(x, jnp.result_type(x, like))
        return jnp.broadcast_to(x, like.shape) if x.shape == like.shape[lanes:] else x

    carry, model = as_arrays(carry, name), as_arrays(model, "the cell's carry")
    if same_structure(carry, model):
        carry = jax.tree.map(fit, carry, model)
    check_like(carry, name, model, "the cell's carry")
    return carry


@contextlib.contextmanager
def _linen_scopes() -> Iterator[dict[int, Any]]:
    """Gathers the root scopes of the Linen modules that the block calls, by identity."""
    scopes: dict[int, Any] = {}

    def note(method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        if (scope := context.module.scope) is not None:
            scopes[id(scope.root)] = scope.root
        return method(*args, **kwargs)

    with linen.intercept_methods(note):
        yield scopes


@contextlib.contextmanager
def _no_hidden_draws(scopes: dict[int, Any]) -> Iterator[None]:
    """Refuses a block that takes a key from any of these Linen scopes.

    Linen makes a new key by counting calls in Python. A scan traces its cell once, so every row
    would get the same dropout mask.
    """
    before = [_draws(scope.rng_counters) for scope in scopes.values()]
    yield
    if before != [_draws(scope.rng_counters) for scope in scopes.values()]:
        found = "a Linen module that calls make_rng, which would repeat one draw at every row"
        fix = (
            "Put typed keys in the inputs, shaped like the flags, and apply the module inside the "
            "cell: module.apply(params, carry, x, rngs={'dropout': keys.ravel()[0]})."
        )
        raise TypeError(mistake("cell", "one whose randomness is in its inputs", found, fix))


def _draws(counters: Any) -> int:
    """How many keys a scope and its children have given out."""
    return sum(map(_draws, counters.values())) if isinstance(counters, dict) else counters
