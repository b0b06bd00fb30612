"""Action heads: from a network's outputs to a distribution over any nest of actions."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxagents._core.arrays import as_arrays, as_bounded, as_real, sum_dtype
from jaxagents._core.checks import check_like, check_shape
from jaxagents._core.draws import as_key
from jaxagents._core.eager import jit
from jaxagents._core.errors import mistake, named_leaves
from jaxagents._core.flags import as_flags, not_flags, spoil
from jaxagents._core.pytrees import STATIC, pytree
from jaxagents._core.rows import spread
from jaxagents._core.types import ArrayLike, PyTree
from jaxagents.specs import BoundedTensorSpec, bounds, clip, nests
from jaxagents.specs.sampling import read_mask


@jax.tree_util.register_static
@dataclasses.dataclass(unsafe_hash=True)
class ActionHead:
    """Turns a network's outputs into a distribution over actions, whatever their spec.

    The head has no weights. Its outputs follow the spec's leaves in JAX's order, and each leaf's
    entries in C order. Entries are independent.

    - A discrete entry takes a logit for each of its values, upwards from its minimum.
    - A continuous entry takes a mean, and is normal in *units* in which its bounds are -1 and 1,
      or in its own unless both are finite. It is then clipped to its bounds.

    Args:
        action_spec: Any nest of specs of integers, booleans and floats, for one lane. With one
            agent's spec, the agents are a batch axis, and each has figures of its own.
        squash: Puts continuous entries through `tanh`, in the place of clipping them.

    Attributes:
        size: How many outputs the network must give.
        num_scales: How many entries are continuous.

    Raises:
        ValueError: The nest is empty, `squash` meets an entry without two finite bounds, or a
            discrete leaf is too large: its entries times its most values are over 2**24.

    Examples:
        >>> gear, pedal = BoundedTensorSpec((), int, 1, 3), BoundedTensorSpec((), float, 0, 10)
        >>> head = ActionHead({"gear": gear, "pedal": pedal})
        >>> head.size, head.num_scales
        (4, 1)
        >>> choice = head([0.0, 1.0, 2.0, 0.5], mask={"gear": [1, 1, 0], "pedal": None})
        >>> jax.tree.map(lambda x: x.item(), choice.mode())
        {'gear': 2, 'pedal': 7.5}
        >>> action, draw = choice.sample(jax.random.key(0))
        >>> choice.log_prob(draw).shape
        ()
    """

    size: int
    num_scales: int
    _key: Any  # Equal heads share their compiled programs.

    def __init__(self, action_spec: PyTree, *, squash: bool = False) -> None:
        self._leaves: list[Any] = [
            _Categorical(path, spec) if bounds.is_whole(spec.dtype) else _Normal(path, spec, squash)
            for path, spec in nests.named_specs(action_spec, "action_spec")
        ]
        if not self._leaves:
            raise ValueError(mistake("action_spec", "at least one spec", action_spec))
        self._nest: Any = jax.tree.structure(action_spec, nests.is_spec)
        self._spec = jax.tree.unflatten(self._nest, [leaf.spec for leaf in self._leaves])
        self._key = jax.tree.structure(action_spec), bool(squash)
        self.size = sum(leaf.size for leaf in self._leaves)
        self.num_scales = sum(leaf.num_scales for leaf in self._leaves)

    def __call__(
        self, outputs: ArrayLike, *, log_scale: ArrayLike = 0.0, mask: PyTree = None
    ) -> "Choice":
        """The distribution that these outputs stand for, in float32 at least.

        Args:
            outputs: `[..., size]` logits and means.
            log_scale: The log of each continuous entry's deviation, in its units. It broadcasts
                to `[..., num_scales]`.
            mask: What `specs.sample_masked` takes or a collector gives, with the outputs' batch
                axes or none. A masked value is never drawn, and its output reaches nothing, even
                as a NaN. An entry that is allowed nothing takes its minimum, and adds 0 to every
                figure. A traced flag that is neither 0 nor 1 makes the figures NaN.

        Raises:
            ValueError: An argument has another shape, or a concrete flag is neither 0 nor 1.
        """
        arrays = as_real(outputs, "outputs"), as_real(log_scale, "log_scale")
        return self._choice(*arrays, _checked(mask))

    def epsilon_greedy(
        self, q_values: ArrayLike, epsilon: ArrayLike, *, mask: PyTree = None
    ) -> "Choice":
        """Each entry takes its best legal value or, with chance `epsilon`, any legal one.

            p(a) = epsilon / legal values + (1 - epsilon) / best values, if `a` is one of the best

        Args:
            q_values: `[..., size]`, laid out as logits are. They get no gradient.
            epsilon: One number, or one for each row: `[...]`. A traced one is clipped to [0, 1].
            mask: As for calling the head.

        Returns:
            A choice whose `mode` is the first of the best values, whatever `epsilon` is.

        Raises:
            ValueError: The spec has a continuous leaf, an argument has another shape, or a
                concrete `epsilon` is outside [0, 1].

        Examples:
            >>> head = ActionHead(BoundedTensorSpec((), int, 0, 3))
            >>> choice = head.epsilon_greedy([5.0, 5.0, 1.0, 9.0], 0.3, mask=[1, 1, 1, 0])
            >>> [round(math.exp(choice.log_prob(action)), 2) for action in range(4)]
            [0.45, 0.45, 0.1, 0.0]
        """
        if any(isinstance(leaf, _Normal) for leaf in self._leaves):
            raise ValueError(mistake("epsilon_greedy", "a discrete action_spec", self._spec))
        epsilon = as_bounded(epsilon, "epsilon", 0, 1, "It is the chance of a random action.")
        return self._greedy(as_real(q_values, "q_values"), epsilon, _checked(mask))

    def draw_of(self, action: PyTree) -> PyTree:
        """The draw that gives this action, so that `log_prob` can score recorded ones.

        With `squash`, an action at or beyond a bound counts as just inside it, so its draw is
        finite. Without, an action at a bound gives the draw at that bound.

        Args:
            action: Nested like the spec, with any batch axes.

        Examples:
            >>> head = ActionHead(BoundedTensorSpec((), float, 0, 8), squash=True)
            >>> jnp.isfinite(head(jnp.zeros((2, 1))).log_prob(head.draw_of([4.0, 8.0]))).tolist()
            [True, True]
        """
        return self._draw_of(as_arrays(action, "action"))

    @jit
    def _choice(self, outputs: Any, log_scale: Any, mask: PyTree) -> "Choice":
        parts, shape = self._split(outputs, "outputs", mask), (*outputs.shape[:-1], self.num_scales)
        try:
            log_scale = jnp.broadcast_to(log_scale, shape)
        except ValueError:
            due = f"a shape that broadcasts to {shape}, whose last axis is head.num_scales"
            raise ValueError(mistake("log_scale", due, log_scale.shape)) from None
        pairs = zip(parts, _cut(log_scale, [x.num_scales for x in self._leaves]), strict=True)
        return Choice(self, [leaf.parameters(x, legal, scale) for (leaf, x, legal), scale in pairs])

    @jit
    def _greedy(self, q_values: Any, epsilon: Any, mask: PyTree) -> "Choice":
        parts = self._split(q_values, "q_values", mask)
        if jnp.ndim(epsilon):
            check_shape(epsilon, "epsilon", q_values.shape[:-1], "the rows of q_values")
        return Choice(self, [leaf.greedy(x, legal, epsilon) for leaf, x, legal in parts])

    @jit
    def _draw_of(self, action: PyTree) -> PyTree:
        pairs = zip(self._leaves, nests.beside(self._spec, action, "action"), strict=True)
        nests.at_path("action", nests.outer_rank, self._spec, action)  # Checks the shapes.
        return self._nest.unflatten(leaf.draw_of(as_real(x, path)) for leaf, (path, _, x) in pairs)

    def _split(self, outputs: Any, name: str, mask: PyTree) -> list[Any]:
        """Each leaf with its own outputs, and its own mask or None."""
        if outputs.shape[-1:] != (self.size,):
            fix = "Give the network's last layer head.size outputs."
            raise ValueError(mistake(name, f"shape [..., {self.size}]", outputs.shape, fix))
        outputs = outputs.astype(sum_dtype(outputs))
        for flags in jax.tree.leaves(mask):
            outputs = spoil(not_flags(flags), outputs)
        masks = read_mask(self._spec, mask, check=False)
        masks = nests.beside(self._spec, masks, "mask")
        for path, spec, x in masks:
            if np.ndim(x) > len(spec.shape) + 1:
                check_shape(x, path, (*outputs.shape[:-1], *spec.shape, x.shape[-1]), name)
        parts = _cut(outputs, [leaf.size for leaf in self._leaves])
        return list(zip(self._leaves, parts, [x for *_, x in masks], strict=True))


@pytree
@dataclasses.dataclass(frozen=True)
class Choice:
    """A distribution over actions for each of `[...]` rows, as an `ActionHead` gives it.

    An *action* is what the environment takes: it has the spec's nest, dtypes and bounds. A *draw*
    is what the loss needs, from before any clipping or squashing. A discrete leaf is its own draw.
    A continuous one's is `{"raw": x}`, so that an action given in its place can be refused.

    Each figure is `[...]`, summed over the entries. Densities are in the head's units. A choice is
    a pytree whose arrays all lead with `[...]`, so it can be kept in the extras, and sliced.

    Examples:
        >>> head = ActionHead(BoundedTensorSpec((2,), int, 0, 1))
        >>> even, forced = head(jnp.zeros(4)), head(jnp.zeros(4), mask=[[1, 0], [1, 1]])
        >>> [round(x.item() / math.log(2), 3) for x in (even.entropy(), forced.kl(even))]
        [2.0, 1.0]
    """

    _head: ActionHead = dataclasses.field(metadata=STATIC)
    _parameters: list[Any]

    @jit
    def sample(self, key: jax.Array) -> tuple[PyTree, PyTree]:
        """`(action, draw)` for every row. A policy may end `return params, *choice.sample(key)`.

        A continuous draw is `mean + exp(log_scale) * noise`, so gradients pass through it.
        """
        pairs = [leaf.pick(x, key) for leaf, x, key in self._beside(self._keys(key))]
        actions, draws = map(self._head._nest.unflatten, zip(*pairs, strict=True))
        return actions, draws

    @jit
    def mode(self) -> PyTree:
        """The action of the likeliest draw: each entry's first best value, or its mean's action."""
        return self._head._nest.unflatten(leaf.pick(x, None)[0] for leaf, x in self._beside())

    def log_prob(self, draw: PyTree) -> jax.Array:
        """The log of the draw's chance or density; `-inf` for a masked value or one out of bounds.

        With `squash` it is the density of `tanh(x)`, which stays finite where that rounds to 1:

            log N(x; mean, scale) - log(1 - tanh(x) ** 2)

        Args:
            draw: From `sample` or `head.draw_of`, with the choice's batch axes.

        Raises:
            TypeError: It holds a continuous action, or floats for a discrete leaf.
            ValueError: It has another shape.
        """
        return self._log_prob(as_arrays(draw, "draw"))

    @jit
    def entropy(self, key: jax.Array | None = None) -> jax.Array:
        """`-E[log_prob(draw)]`. It is exact, and needs no key, unless entries are squashed.

        Their entropy is the normal's plus `E[log(1 - tanh(x) ** 2)]`, estimated from one draw.

        Raises:
            TypeError: Entries are squashed, and there is no key.
        """
        keys = [None] * len(self._parameters) if key is None else self._keys(key)
        return self._sum(leaf.entropy(x, key) for leaf, x, key in self._beside(keys))

    @jit
    def kl(self, other: "Choice") -> jax.Array:
        """`E[self.log_prob(draw) - other.log_prob(draw)]` over this choice's draws, exactly.

        It is infinite where `other` masks a value that this choice may take.

        Raises:
            ValueError: `other` is not a choice of an equal head, with the same batch axes.
        """
        check_like(other, "other", self, "this choice")
        return self._sum(leaf.kl(x, theirs) for leaf, x, theirs in self._beside(other._parameters))

    @jit
    def _log_prob(self, draw: PyTree) -> jax.Array:
        parts = self._beside(nests.beside(self._head._spec, draw, "draw"))
        return self._sum(leaf.log_prob(x, own, path) for leaf, x, (path, _, own) in parts)

    def _sum(self, figures: Iterator[Any]) -> Any:
        """Adds up a figure for each entry of each leaf."""
        return sum(x.sum(range(-len(leaf.spec.shape), 0)) for leaf, _, x in self._beside(figures))

    def _beside(self, *others: Any) -> Iterator[Any]:
        return zip(self._head._leaves, self._parameters, *others, strict=True)

    def _keys(self, key: jax.Array) -> Any:
        """One for each leaf. Splitting takes time, so a lone leaf gets the key itself."""
        key, count = as_key(key, "key"), len(self._parameters)
        return jax.random.split(key, count) if count > 1 else [key]


class _Categorical:
    """A discrete leaf. Its parameters are `[..., *shape, most values]` logits, -inf if illegal."""

    def __init__(self, path: str, spec: Any) -> None:
        shape, ends = nests.array_shape(spec, (), path), bounds.bounds_of(spec, spec.dtype, path)
        # Masks are read against bounded integers, so that is what booleans count as.
        self.spec = BoundedTensorSpec(shape, np.int8 if spec.dtype == bool else spec.dtype, *ends)
        counts: Any = self.spec.num_values
        if (width := int(counts.max(initial=1))) * counts.size > 2**24:
            fix = "Each value needs a logit. Narrow its bounds, or make it continuous."
            raise ValueError(mistake(path, "at most 2**24 values to list", spec, fix))
        self.exists, self.dtype = np.arange(width) < counts[..., None], spec.dtype
        self.size, self.num_scales = int(counts.sum()), 0

    def parameters(self, outputs: Any, mask: Any, _: Any = None) -> jax.Array:
        if not self.exists.all():  # Each entry is padded with copies of its last logit.
            outputs = outputs[..., self.exists.cumsum() - 1]
        logits = outputs.reshape(outputs.shape[:-1] + self.exists.shape)
        return jnp.where(self.exists if mask is None else mask, logits, -jnp.inf)

    def greedy(self, q_values: Any, mask: Any, epsilon: Any) -> jax.Array:
        q = self.parameters(q_values, mask)
        legal = jnp.broadcast_to(self.exists if mask is None else mask, q.shape)
        best = q == q.max(-1, keepdims=True)
        count, ties = (jnp.maximum(x.sum(-1, q.dtype, keepdims=True), 1) for x in (legal, best))
        # A traced schedule may run past zero, and a NaN logit would be drawn every time.
        epsilon = spread(jnp.asarray(epsilon, q.dtype).clip(0, 1), ties.shape)
        # The logits are those of the chances times `count`. The best keep a lead of one rounding
        # error, so that they are the mode even where epsilon is 1.
        lead = jnp.maximum(1 - epsilon, jnp.finfo(q.dtype).eps) * count / ties
        logits = jnp.where(best, jnp.log(epsilon + lead), jnp.log(epsilon))
        return jnp.where(legal & ~jnp.isnan(q), logits, q)  # A NaN stays in sight.

    def draw_of(self, action: Any) -> jax.Array:
        return action

    def pick(self, logits: Any, key: Any) -> Any:
        column = logits.argmax(-1) if key is None else jax.random.categorical(key, logits)
        return ((column + self._minimum(column)).astype(bounds.canonical(self.dtype)),) * 2

    def log_prob(self, logits: Any, draw: Any, path: str) -> jax.Array:
        if not bounds.is_whole((draw := as_real(draw, path)).dtype):
            raise TypeError(mistake(path, "integers", draw.dtype, "Cast a recorded action."))
        check_shape(draw, path, logits.shape[:-1], "the choice's actions")
        column, width = draw.astype(int) - self._minimum(draw), logits.shape[-1]
        logits, total, idle = _shifted(logits)
        found = logits.sum(-1, where=jax.nn.one_hot(column, width, dtype=bool)) - jnp.log(total)
        return jnp.where(idle, 0, jnp.where((column < 0) | (column >= width), -jnp.inf, found))

    def entropy(self, logits: Any, key: Any) -> jax.Array:
        logits, total, _ = _shifted(logits)
        return jnp.log(total) - _weighted(logits, logits) / total

    def kl(self, logits: Any, theirs: Any) -> jax.Array:
        (p, p_total, p_idle), (q, q_total, q_idle) = _shifted(logits), _shifted(theirs)
        mean_gap = _weighted(p, jnp.where(q_idle[..., None], 0, p - q)) / p_total
        return jnp.where(p_idle | q_idle, 0, mean_gap + jnp.log(q_total / p_total))

    def _minimum(self, like: Any) -> jax.Array:
        dtype, ends = bounds.canonical(self.spec.dtype), (self.spec.minimum, self.spec.maximum)
        low, _ = (bounds.exact(end, dtype, "the bounds of action_spec") for end in ends)
        return jnp.full_like(like, low.astype(bounds.canonical(int)), int)


class _Normal:
    """A continuous leaf. Its parameters are the mean and the log scale, `[..., *shape]` each."""

    def __init__(self, path: str, spec: Any, squash: bool) -> None:
        if not nests.is_continuous(spec):
            raise TypeError(mistake(path, "integers, booleans or real floats", spec))
        ends = [bounds.widen(end) for end in bounds.bounds_of(spec, spec.dtype, path)]
        # Suites write the largest float for a bound that is not there.
        finite = np.maximum(*map(abs, ends)) < min(bounds.dtype_range(spec.dtype)[1], 1e37)
        if squash and not finite.all():
            fix = "Give it the bounds that its values really have, or leave out squash."
            raise ValueError(mistake(path, "finite bounds to squash into", spec, fix))
        low, high = np.where(finite, ends[0], -1), np.where(finite, ends[1], 1)
        self.centre, self.radius = (high + low) / 2, (high - low) / 2
        self.size = self.num_scales = math.prod(nests.array_shape(spec, (), path))
        self.spec, self.squash = spec, squash

    def parameters(self, mean: Any, mask: None, log_scale: Any) -> Any:
        shape = mean.shape[:-1] + self.spec.shape
        return mean.reshape(shape), log_scale.astype(mean.dtype).reshape(shape)

    def draw_of(self, action: Any) -> Any:
        x, radius = action.astype(sum_dtype(action)), np.where(self.radius, self.radius, np.inf)
        x = (x - jnp.full_like(x, self.centre)) / jnp.full_like(x, radius)
        return {"raw": jnp.arctanh(x.clip(2**-23 - 1, 1 - 2**-23)) if self.squash else x}

    def pick(self, parameters: Any, key: Any) -> Any:
        x, log_scale = parameters
        if key is not None:
            x = x + jnp.exp(log_scale) * jax.random.normal(key, x.shape, x.dtype)
        offset = jnp.full_like(x, self.radius) * (jnp.tanh(x) if self.squash else x)
        return clip(self.spec, jnp.full_like(x, self.centre) + offset), {"raw": x}

    def log_prob(self, parameters: Any, draw: Any, path: str) -> jax.Array:
        if not isinstance(draw, dict) or draw.keys() != {"raw"}:
            fix = "Keep the second result of sample, or convert an action with head.draw_of."
            raise TypeError(mistake(path, "a draw", "a continuous action", fix))
        (mean, log_scale), x = parameters, draw["raw"]
        check_shape(x, path, mean.shape, "the choice's actions")
        x = x.astype(mean.dtype)
        logs = -0.5 * (((x - mean) * jnp.exp(-log_scale)) ** 2 + math.log(math.tau)) - log_scale
        return logs - _log_slope(x) if self.squash else logs

    def entropy(self, parameters: Any, key: Any) -> jax.Array:
        each = parameters[1] + 0.5 * math.log(math.tau * math.e)
        if not self.squash:
            return each
        _, draw = self.pick(parameters, as_key(key, "the key of a squashed entropy"))
        return each + _log_slope(draw["raw"])

    def kl(self, parameters: Any, theirs: Any) -> jax.Array:
        """That of the normals, which `tanh` leaves as it is."""
        shift, wider = (own - other for own, other in zip(parameters, theirs, strict=True))
        return 0.5 * (jnp.expm1(2 * wider) + (shift * jnp.exp(-theirs[1])) ** 2) - wider


def _shifted(logits: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Logits whose largest is 0, the sum of their `exp`, and which entries are *idle*.

    An idle entry is allowed nothing. Its logits stay -inf, and its sum counts as 1.
    """
    top = jax.lax.stop_gradient(logits).max(-1, keepdims=True, initial=jnp.finfo(logits.dtype).min)
    total = jnp.exp(logits - top).sum(-1)
    return logits - top, jnp.where(total == 0, 1, total), total == 0


def _weighted(logits: jax.Array, x: jax.Array) -> jax.Array:
    """The sum of `exp(logits) * x`, where a weight of zero hides even an infinity."""
    return (jnp.exp(logits) * jnp.where(jnp.exp(logits) == 0, 0, x)).sum(-1)


def _log_slope(x: jax.Array) -> jax.Array:
    """`log(1 - tanh(x) ** 2)`, which is `-2 * log(cosh(x))`."""
    return 2 * (math.log(2) - jnp.logaddexp(x, -x))


def _cut(x: jax.Array, sizes: list[int]) -> list[jax.Array]:
    return jnp.split(x, np.cumsum(sizes[:-1]), -1)


def _checked(mask: PyTree) -> PyTree:
    """Refuses concrete numbers that are not flags, which `jit` would hide."""
    for path, flags in named_leaves(mask, "mask"):
        as_flags(flags, path)
    return mask
