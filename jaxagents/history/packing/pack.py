"""`pack_history`: from steps to packed features, in one jitted call."""

import dataclasses
from collections.abc import Iterable
from functools import partial

import jax
import jax.numpy as jnp

from jaxagents._core.arrays import as_arrays, as_fraction, as_real, sum_dtype
from jaxagents._core.checks import check_shape
from jaxagents._core.errors import mistake, require_concrete
from jaxagents._core.masking import mask, spread
from jaxagents._core.meshes import on_any_mesh
from jaxagents._core.methods import Method, check_method
from jaxagents._core.types import Array, ArrayLike, PyTree
from jaxagents.history.packing.features import FEATURES, Feature, PackedHistoryFeatures
from jaxagents.history.packing.order import packed_order
from jaxagents.history.steps import Steps, checked_steps, flags_of
from jaxagents.specs import spec_features
from jaxagents.specs.features import plain_features
from jaxagents.targets.recurrence import Link, solve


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
    """Packs each run of `[T]` or `[T, B]` steps as an episode, in `PackedSequence` order.

    Episodes are sorted by decreasing length, ties by lane and then start, and interleaved. Shapes
    depend on `T` and `B` alone, so it compiles once whatever the lengths.

    Args:
        steps: The experience.
        discount_factor: A scalar in [0, 1], for the returns.
        observation_spec: Encodes observations as `specs.spec_features` does. Without it, every
            leaf is flattened and cast.
        next_values: Shaped like the rewards: the future of an interrupted run, otherwise zero.
        features: Which to compute, out of `batch_sizes`, `observation_features`, `actions`,
            `rewards` and `returns`. By default all.
        device: Where to pack. Host only.
        method: `"sequential"` suits CPUs, `"parallel"` accelerators; `"auto"` picks.

    >>> steps = Steps.from_flat([0] * 6, [0] * 6, [1, 2, 3, 4, 5, 6], lengths=[1, 3, 2])
    >>> history = pack_history(steps, 0.5)
    >>> history.batch_sizes, history.rewards.tolist()
    ([3, 2, 1], [2.0, 5.0, 1.0, 3.0, 6.0, 4.0])
    >>> history.returns.tolist()
    [4.5, 8.0, 1.0, 5.0, 6.0, 4.0]
    """
    check_method(method)
    steps = as_arrays(steps, "steps") if isinstance(steps, Steps) else checked_steps(steps)
    discount = as_fraction(discount_factor, "discount_factor")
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


@partial(jax.jit, static_argnums=(4, 5))
@on_any_mesh
def _pack(
    steps: Steps,
    discount: jax.Array,
    next_values: jax.Array | None,
    spec: PyTree,
    features: tuple[str, ...],
    method: Method,
) -> PackedHistoryFeatures:
    steps, discount = checked_steps(steps), jnp.asarray(discount)
    if discount.ndim:
        fix = "Use jax.vmap for several, or pack ja.discounted_returns for one a step."
        raise ValueError(mistake("discount_factor", "a scalar", f"shape {discount.shape}", fix))
    shape = steps.shape
    if next_values is not None:
        check_shape(next_values, "next_values", steps.reward.shape, "reward")
    if shape[1:] == (1,):  # XLA vectorises along the last axis.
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
    steps: Steps, goes_on: Array, discount: jax.Array, next_values: jax.Array | None, method: Method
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
        return plain_features(packed, 1, "observation")
    encoded = spec_features(spec, packed)
    if encoded.ndim != 2:
        found = f"one that leaves {encoded.ndim - 1} batch axes in the packed observations"
        raise ValueError(mistake("observation_spec", "the spec of one step", found))
    return mask(layout.valid, encoded)
