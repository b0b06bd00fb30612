"""`pack_history` and its result: episodes in the order of PyTorch's `PackedSequence`."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable
from functools import partial
from typing import Any, Literal, Protocol, get_args, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np

from jaxagents._core.arrays import as_arrays, as_real, sum_dtype
from jaxagents._core.checks import check_shape, same_structure
from jaxagents._core.devices import Method, check_method, on_any_mesh
from jaxagents._core.eager import jit
from jaxagents._core.errors import is_traced, mistake, require_concrete
from jaxagents._core.pytrees import STATIC, pytree
from jaxagents._core.rows import mask, put_rows, spread, take_rows
from jaxagents._core.types import Array, ArrayLike, PyTree, Tree
from jaxagents.history.packed_order import packed_order
from jaxagents.history.steps import Steps, checked_steps, flags_of, movable
from jaxagents.history.windows import as_discount
from jaxagents.specs.features import plain_features, spec_features
from jaxagents.targets.recurrence import Link, solve

Feature = Literal["batch_sizes", "observation_features", "actions", "rewards", "returns"]
FEATURES = get_args(Feature)


class FeatureUnavailableError(ValueError, AttributeError):
    """A feature was read that `pack_history(features=...)` left out.

    It is both a `ValueError` and an `AttributeError`, so `hasattr` works on features.
    """


@runtime_checkable
class PackedHistoryFeaturesView(Protocol):
    """A `Protocol` for packed histories, so that a source of your own can stand in for one.

    Each member means what it does in `PackedHistoryFeatures`.
    """

    @property
    def discount_factor(self) -> Any:
        """The discount of the returns."""

    @property
    def episode_ranges(self) -> list[range]:
        """Each episode's rows before packing, longest episode first."""

    @property
    def batch_sizes(self) -> list[int]:
        """How many episodes reach each step."""

    @property
    def batch_sizes_tensor(self) -> jax.Array:
        """The batch sizes as an array, which may have trailing zeros."""

    @property
    def observation_features(self) -> jax.Array:
        """`[N, F]` floats, in packed order."""

    @property
    def actions(self) -> PyTree:
        """`[N, ...]` actions, in packed order."""

    @property
    def rewards(self) -> jax.Array:
        """`[N, ...]` rewards, in packed order."""

    @property
    def returns(self) -> jax.Array:
        """`[N, ...]` discounted returns, in packed order."""

    @property
    def device(self) -> Any:
        """Where the arrays live."""


@pytree
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class PackedHistoryFeatures:
    """Episodes in packed order: every first step, then every second step, longest episode first.

    It is an immutable pytree, made by `pack_history`. It has `N = T * B` rows, of which the first
    `num_steps` are real and the rest zero. Reading a feature that is not among its `features`
    raises `FeatureUnavailableError`.

    `==` compares the `discount_factor`, the episodes and the real rows, and is host only. Under a
    trace, whatever is host only raises a `TypeError` that names the traceable way.

    Attributes:
        discount_factor: The discount of the returns, as a scalar array.
        num_steps: How many rows are real, as a scalar array.
        features: The names of the features that it holds.
    """

    discount_factor: jax.Array
    num_steps: jax.Array
    _source: jax.Array
    _batch_sizes: jax.Array
    _values: dict[str, PyTree]
    features: tuple[str, ...] = dataclasses.field(metadata=STATIC)
    _shape: tuple[int, ...] = dataclasses.field(metadata=STATIC)

    @property
    def observation_features(self) -> jax.Array:
        """`[N, F]` float32, or float64 under x64: each observation as one vector."""
        return self._values[self._require_feature("observation_features")]

    @property
    def actions(self) -> PyTree:
        """The action pytree, `[N, ...]`, with its dtypes."""
        return self._values[self._require_feature("actions")]

    @property
    def rewards(self) -> jax.Array:
        """`[N, ...]` float32, with any further axes that the reward has."""
        return self._values[self._require_feature("rewards")]

    @property
    def returns(self) -> jax.Array:
        """The discounted sum of the rewards still to come, shaped like `rewards`."""
        return self._values[self._require_feature("returns")]

    @property
    def batch_sizes_tensor(self) -> jax.Array:
        """`[T]` integers: how many episodes reach each step, with trailing zeros."""
        self._require_feature("batch_sizes")
        return self._batch_sizes

    @property
    def batch_sizes(self) -> list[int]:
        """How many episodes reach each step. Host only."""
        self._require_feature("batch_sizes")
        return self._host_sizes("batch_sizes", "Use batch_sizes_tensor.").tolist()

    @property
    def episode_ranges(self) -> list[range]:
        """Each episode's rows in `steps.flatten()`, in packing order. Host only."""
        sizes = self._host_sizes("episode_ranges", "Use pack(tree) and unpack(tree).")
        ranks = np.arange(int(self.num_episodes))
        lengths = np.searchsorted(-sizes, -ranks)
        time, lane = np.divmod(np.asarray(self._source)[ranks], math.prod(self._shape[1:]))
        starts = lane * self._shape[0] + time
        return list(map(range, starts.tolist(), (starts + lengths).tolist()))

    @property
    def valid(self) -> jax.Array:
        """`[N]` booleans: which rows are real."""
        rows = jax.lax.broadcasted_iota(jnp.int32, self._source.shape, self._source.ndim - 1)
        return rows < jnp.expand_dims(self.num_steps, -1)

    @property
    def num_episodes(self) -> jax.Array:
        """How many runs it holds."""
        return self._batch_sizes[..., :1].sum(-1)

    @property
    def device(self) -> Any:
        """Where the arrays live. Host only."""
        require_concrete(self._source, "device", "Compiled code runs where its inputs are.")
        return jnp.asarray(self._source).device

    def pack(self, tree: Tree) -> Tree:
        """Moves per-step values into packed order.

        Args:
            tree: A pytree that leads with the original steps' `[T]` or `[T, B]`.

        Returns:
            `[N, ...]` leaves, with zeros after the real rows.
        """
        self._require_one("pack")
        tree = movable(tree, self._shape, "the packed steps")
        return take_rows(tree, self._shape, self._source, self.valid)

    def unpack(self, tree: Tree) -> Tree:
        """The reverse of `pack`.

        Args:
            tree: A pytree of packed `[N, ...]` leaves.

        Returns:
            Leaves in the original layout, with zeros in the invalid rows.
        """
        self._require_one("unpack")
        tree = movable(tree, self._source.shape, "the packed rows")
        return put_rows(tree, self._shape, self._source, self.valid)

    def trim(self) -> PackedHistoryFeatures:
        """The same history with its real rows alone, and no trailing batch sizes. Host only."""
        sizes = self._host_sizes("trim", "Mask with history.valid.")
        source, values = jax.tree.map(lambda x: x[: sizes.sum()], (self._source, self._values))
        sizes_tensor = self._batch_sizes[: len(sizes)]
        return dataclasses.replace(self, _source=source, _values=values, _batch_sizes=sizes_tensor)

    def __eq__(self, other: object) -> bool:
        """Compares the discount, the episodes and the real rows of each feature. Host only."""
        if not isinstance(other, PackedHistoryFeatures):
            return NotImplemented
        require_concrete((self, other), "==", "Compare features with jnp.array_equal.")
        if (self.features, self.episode_ranges) != (other.features, other.episode_ranges):
            return False
        ours, theirs = ((np.float32(x.discount_factor), x.trim()._values) for x in (self, other))
        equal = partial(np.array_equal, equal_nan=True)
        return same_structure(ours, theirs) and jax.tree.all(jax.tree.map(equal, ours, theirs))

    def __repr__(self) -> str:
        parts = [f"rows={np.shape(self._source)}", f"features={self.features}"]
        if isinstance(self.num_steps, jax.Array) and not is_traced(self):
            counts = f"num_episodes={self.num_episodes}, num_steps={self.num_steps}"
            parts = [counts, f"discount_factor={np.asarray(self.discount_factor)!s}", *parts]
        return f"PackedHistoryFeatures({', '.join(parts)})"

    def _require_feature(self, name: str) -> str:
        if name not in self.features:
            fix = f"Add {name!r} to pack_history(features=...)."
            raise FeatureUnavailableError(mistake(name, "a packed feature", self.features, fix))
        return name

    def _require_one(self, subject: str) -> None:
        if self._source.ndim != 1:
            found = f"a batch of shape {self._source.shape[:-1]}"
            fix = "Use jax.vmap, or pick one: jax.tree.map(lambda x: x[i], history)."
            raise ValueError(mistake(subject, "one history", found, fix))

    def _host_sizes(self, subject: str, fix: str) -> np.ndarray:
        require_concrete(self._batch_sizes, subject, fix)
        self._require_one(subject)
        sizes = np.asarray(self._batch_sizes)
        return sizes[sizes > 0]


def pack_history(
    steps: Steps,
    discount_factor: ArrayLike,
    *,
    observation_spec: PyTree = None,
    next_values: ArrayLike | None = None,
    features: Feature | Iterable[Feature] | None = None,
    device: jax.Device | jax.sharding.Sharding | None = None,
    method: Method = "auto",
) -> PackedHistoryFeatures:
    """Packs each run of the steps as an episode, in the order of PyTorch's `PackedSequence`.

    Episodes are sorted by decreasing length, with ties by lane and then by start. Step `p` of the
    episode ranked `r` lands in this row:

        sum(batch_sizes[:p]) + r

    Shapes depend on `T` and `B` alone, so it compiles once whatever the lengths. It works under
    `jit`, `vmap`, `grad` and `shard_map`.

    Args:
        steps: `[T]` or `[T, B]`.
        discount_factor: A scalar in [0, 1], for the returns.
        observation_spec: Encodes observations as `specs.spec_features` does under a trace, so a
            value outside its one-hot bounds gives NaN. Without it, each leaf is flattened and cast.
        next_values: Shaped like the rewards. The future of an interrupted run, read at its last
            row. Without it, no run has a future.
        features: Which to compute, out of `"batch_sizes"`, `"observation_features"`, `"actions"`,
            `"rewards"` and `"returns"`. By default all.
        device: The device or sharding to pack on. Host only.
        method: `"sequential"` suits CPUs, and orders the runs by a counting sort. `"parallel"`
            suits accelerators, and uses one stable sort. `"auto"` picks by the platform.

    Raises:
        ValueError: The discount is out of range, a feature is unknown, or `next_values` or the
            spec does not fit the steps.

    Examples:
        >>> import jaxagents as ja
        >>> steps = ja.Steps.from_flat([0] * 6, [0] * 6, [1, 2, 3, 4, 5, 6], lengths=[1, 3, 2])
        >>> history = ja.pack_history(steps, 0.5)
        >>> history.batch_sizes, history.rewards.tolist()
        ([3, 2, 1], [2.0, 5.0, 1.0, 3.0, 6.0, 4.0])
        >>> history.returns.tolist()
        [4.5, 8.0, 1.0, 5.0, 6.0, 4.0]
    """
    check_method(method)
    steps = as_arrays(steps, "steps") if isinstance(steps, Steps) else checked_steps(steps)
    discount = as_discount(discount_factor, "discount_factor")
    future = None if next_values is None else as_real(next_values, "next_values")
    inputs = (steps, discount, future)
    if device is not None:
        require_concrete(inputs, "device=", "Leave it out, and place the jitted call's inputs.")
        inputs = jax.device_put(inputs, device)
    return _pack(*inputs, observation_spec, _names(features), method)


def _names(features: Iterable[str] | None) -> tuple[str, ...]:
    if features is None:
        return FEATURES
    names = {features} if isinstance(features, str) else set(features)
    if unknown := names - set(FEATURES):
        raise ValueError(mistake("features", f"names out of {FEATURES}", unknown))
    return tuple(name for name in FEATURES if name in names)


@partial(jit, static_argnums=(4, 5))
@on_any_mesh
def _pack(
    steps: Steps,
    discount: jax.Array,
    next_values: Array | None,
    spec: PyTree,
    features: tuple[str, ...],
    method: Method,
) -> PackedHistoryFeatures:
    steps, discount = checked_steps(steps), jnp.asarray(discount)
    shape = steps.shape
    if next_values is not None:
        check_shape(next_values, "next_values", steps.reward.shape, "reward")
    if shape[1:] == (1,):  # XLA vectorises the last axis, so drop it if its size is 1.
        steps = jax.tree.map(lambda x: x[:, 0], steps)
    goes_on = flags_of(steps).goes_on
    source, sizes, num_steps = packed_order(steps.valid, goes_on, method)
    layout = PackedHistoryFeatures(
        discount, num_steps, source, sizes.astype(int), {}, features, steps.shape
    )

    values = {}
    if "observation_features" in features:
        values["observation_features"] = _encode(layout, steps.observation, spec)
    if "actions" in features:
        values["actions"] = layout.pack(steps.action)
    if "rewards" in features:
        values["rewards"] = layout.pack(steps.reward).astype(jnp.float32)
    if "returns" in features:
        returns = _returns(steps, goes_on, discount, next_values, method)
        values["returns"] = layout.pack(returns).astype(jnp.float32)
    return dataclasses.replace(layout, _values=values, _shape=shape)


def _returns(
    steps: Steps, goes_on: Array, discount: jax.Array, next_values: Array | None, method: Method
) -> jax.Array:
    """Invalid rows may hold anything here: no valid row reads them, and packing drops them."""
    dtype = sum_dtype(steps.reward)
    term, discount = steps.reward.astype(dtype), discount.astype(dtype)
    if next_values is not None:
        term += discount * mask(steps.interrupted, next_values.reshape(term.shape).astype(dtype))
    return solve(Link(term, discount, spread(jnp.asarray(goes_on), term.shape)), method)


def _encode(layout: PackedHistoryFeatures, observation: PyTree, spec: PyTree) -> jax.Array:
    # Gathered before they are encoded, since a one-hot or a cast only makes rows wider.
    packed = layout.pack(observation)
    if not jax.tree.leaves(packed):
        return jnp.zeros((len(layout.valid), 0), float)
    if spec is None:
        return plain_features(packed)
    encoded = spec_features(spec, packed)
    if encoded.ndim != 2:
        found = f"one that leaves {encoded.ndim - 1} batch axes in the packed observations"
        raise ValueError(mistake("observation_spec", "the spec of one step", found))
    return mask(layout.valid, encoded)
