"""GAE as rlax gives it, and as people write it for a GPU."""

from typing import Any

import jax

DISCOUNT, LAMBDA = 0.99, 0.95


def with_rlax(rewards: Any, discounts: Any, values: Any) -> Any:
    import rlax

    lanes = jax.vmap(rlax.truncated_generalized_advantage_estimation, (1, 1, None, 1), 1)
    advantages = lanes(rewards, discounts, LAMBDA, values)
    return advantages, advantages + values[:-1]


def with_associative_scan(rewards: Any, discounts: Any, values: Any) -> Any:
    def join(later: Any, now: Any) -> Any:
        return now[0] * later[0], now[1] + now[0] * later[1]

    links = (discounts * LAMBDA, rewards + discounts * values[1:] - values[:-1])
    advantages = jax.lax.associative_scan(join, links, reverse=True)[1]
    return advantages, advantages + values[:-1]
