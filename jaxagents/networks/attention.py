"""Keeping a transformer's attention within each episode."""

import jax
import jax.numpy as jnp

from jaxagents._core.checks import check_shape
from jaxagents._core.eager import compiled
from jaxagents._core.errors import mistake, static_int
from jaxagents._core.flags import checked_flags
from jaxagents._core.types import ArrayLike


@compiled("memory", "window")
def attention_mask(
    is_first: ArrayLike,
    *,
    valid: ArrayLike | None = None,
    memory: int = 0,
    window: int | None = None,
) -> jax.Array:
    """A causal mask that keeps a transformer's attention within each episode.

    A row sees itself and the valid rows before it in its episode. As in `unroll`, an episode goes
    on after an invalid row.

    Args:
        is_first: `[memory + T, B]`. Where an episode starts, even in an invalid row. For runs laid
            end to end, as in `Lanes`, pass `steps.starts`.
        valid: `[memory + T, B]`. An invalid row attends to itself alone, since one that saw
            nothing would average every key. No other row attends to it.
        memory: How many rows in front come from earlier rollouts. They are keys, but not queries.
        window: How many rows back a row sees, counting itself and any invalid ones. By default all.

    Returns:
        `[B, 1, T, memory + T]` booleans, as Flax and `jax.nn.dot_product_attention` expect: the
        axis of size 1 is for heads. Flags without lanes give a mask without the first axis.

    Raises:
        ValueError: The shapes disagree, or a flag is neither 0 nor 1. Traced flags that are not
            booleans are checked through a host callback.

    Examples:
        >>> import jaxagents as ja
        >>> ja.attention_mask([[1], [0], [1], [0]], memory=1)[0, 0].astype(int).tolist()
        [[1, 1, 0, 0], [0, 0, 1, 0], [0, 0, 1, 1]]
    """
    if is_first is None:
        raise TypeError(mistake("is_first", "a flag a row", None, "Pass steps.is_first."))
    # A boolean mask could not show a bad flag as NaN, so traced ones are refused.
    starts, memory = checked_flags(is_first, "is_first"), static_int(memory, "memory")
    if not starts.ndim or len(starts) < memory:
        fix = "Put the flags of the remembered rows in front."
        expected = f"shape [memory + T, B], with memory={memory}"
        raise ValueError(mistake("is_first", expected, starts.shape, fix))
    if valid is not None:
        valid = checked_flags(valid, "valid")
        check_shape(valid, "valid", starts.shape, "is_first")
    reach = len(starts) if window is None else static_int(window, "window", 1, any_size=True)

    def pairs(x: ArrayLike) -> tuple[jax.Array, jax.Array]:
        """Lays out `[memory + T, B]` values twice: along the queries, and along the keys."""
        lanes_first = jnp.moveaxis(jnp.asarray(x), 0, -1)
        return lanes_first[..., None, memory:, None], lanes_first[..., None, None, :]

    now, then = pairs(jax.lax.broadcasted_iota(jnp.int32, starts.shape, 0))
    same_episode = jnp.equal(*pairs(jnp.cumsum(starts, 0, jnp.int32)))
    seen = same_episode & (then < now) & (now - then < min(reach, len(starts)))
    if valid is not None:
        seen &= jnp.logical_and(*pairs(valid))
    return seen | (then == now)
