"""A packed history: its features, and the structure that moves other data in and out of it."""

from __future__ import annotations

import dataclasses
import math
from functools import partial
from typing import Any, Literal, Protocol, get_args, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np

from jaxagents._core.arrays import as_arrays
from jaxagents._core.checks import check_leading, same_structure
from jaxagents._core.errors import is_traced, mistake, require_concrete
from jaxagents._core.moving import put_rows, take_rows
from jaxagents._core.pytrees import STATIC, pytree
from jaxagents._core.types import PyTree, Tree
from jaxagents.history.steps import store_is_first

Feature = Literal["batch_sizes", "observation_features", "actions", "rewards", "returns"]
FEATURES = get_args(Feature)


class FeatureUnavailableError(ValueError, AttributeError):
    """A feature was read that `pack_history(features=...)` left out."""


@runtime_checkable
class PackedHistoryFeaturesView(Protocol):
    """The read accessors of a packed history, for code that also takes other sources."""

    @property
    def discount_factor(self) -> Any: ...
    @property
    def episode_ranges(self) -> list[range]: ...
    @property
    def batch_sizes(self) -> list[int]: ...
    @property
    def batch_sizes_tensor(self) -> jax.Array: ...
    @property
    def observation_features(self) -> jax.Array: ...
    @property
    def actions(self) -> PyTree: ...
    @property
    def rewards(self) -> jax.Array: ...
    @property
    def returns(self) -> jax.Array: ...
    @property
    def device(self) -> Any: ...


@pytree
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class PackedHistoryFeatures:
    """Episodes in packed order: every first step, then every second step, longest episode first.

    Made by `pack_history`. It has `N = T * B` rows; the real ones come first and the rest are zero.

    Attributes:
        discount_factor: As given.
        num_steps: How many rows are real.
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
        """`[N, F]` floats; see `specs.spec_features`."""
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
        """Discounted reward-to-go, like `rewards`."""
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
        """Moves a pytree that leads with the steps' `[T]` or `[T, B]` into the packed `[N]`."""
        self._require_one("pack")
        tree = store_is_first(as_arrays(tree, "tree"))
        check_leading(tree, "tree", self._shape, "the packed steps")
        return take_rows(tree, self._shape, self._source, self.valid)

    def unpack(self, tree: Tree) -> Tree:
        """The reverse of `pack`. Invalid rows come back zero."""
        self._require_one("unpack")
        tree = store_is_first(as_arrays(tree, "tree"))
        check_leading(tree, "tree", self._source.shape, "the packed rows")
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
