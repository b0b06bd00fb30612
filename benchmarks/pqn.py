"""An update of the PQN example, beside a hand-written one with one `done` flag and its network."""

from functools import partial
from typing import Any

import gymnax
import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.timing import race, report, seconds
from examples import pqn
from examples.pqn import DISCOUNT, EPOCHS, LAMBDA, LANES, MINIBATCHES, ROLLOUT

ENV, PARAMS = gymnax.make("Breakout-MinAtar")
UPDATES, EPSILON, KEY = 30, 0.2, jax.random.key(0)


def ours(learner: Any, state: Any, key: jax.Array) -> Any:
    learner, state, steps = pqn.update(learner, state, EPSILON, key)
    return learner, state, steps.reward.mean()


def by_hand(learner: Any, state: Any, key: jax.Array) -> Any:
    def act(state: Any, key: jax.Array) -> Any:
        (seen, inner), (coin_key, move_key, env_key) = state, jax.random.split(key, 3)
        q = pqn.q_values(learner.params, seen)
        any_move = jax.random.randint(move_key, (LANES,), 0, q.shape[-1])
        action = jnp.where(jax.random.uniform(coin_key, (LANES,)) < EPSILON, any_move, q.argmax(-1))
        step = jax.vmap(partial(ENV.step, params=PARAMS))
        *state, reward, fell, timed_out, _ = step(jax.random.split(env_key, LANES), inner, action)
        return tuple(state), (seen, action, reward, fell | timed_out, q.max(-1))

    def look_back(later: jax.Array, row: Any) -> Any:
        reward, done, value = row
        target = reward + DISCOUNT * jnp.where(done, 0, later)
        return LAMBDA * target + (1 - LAMBDA) * value, target

    def descend(learner: Any, batch: Any) -> Any:
        return learner.apply_gradients(grads=jax.grad(pqn.loss)(learner.params, *batch)), None

    def epoch(learner: Any, key: jax.Array) -> Any:
        order = jax.random.permutation(key, ROLLOUT * LANES).reshape(MINIBATCHES, -1)
        batches = [x.reshape(-1, *x.shape[2:])[order] for x in (seen, action, targets)]
        return jax.lax.scan(descend, learner, batches)

    keys = jax.random.split(key, ROLLOUT + EPOCHS)
    state, (seen, action, reward, done, values) = jax.lax.scan(act, state, keys[:ROLLOUT])
    last = pqn.q_values(learner.params, state[0]).max(-1)
    _, targets = jax.lax.scan(look_back, last, (reward, done, values), reverse=True)
    return jax.lax.scan(epoch, learner, keys[ROLLOUT:])[0], state, reward.mean()


def main() -> None:
    reset = jax.vmap(partial(ENV.reset, params=PARAMS))
    starts = {"jaxagents": (ours, pqn.collector.init(KEY))}
    starts["by hand"] = by_hand, reset(jax.random.split(KEY, LANES))
    contenders, first_calls = {}, []
    for name, (function, state) in starts.items():
        update, run, rewards = jax.jit(function), (pqn.first_learner(KEY, UPDATES), state), []
        first_calls.append(seconds(partial(update, *run, KEY)))
        for key in jax.random.split(KEY, UPDATES):
            *run, reward = update(*run, key)
            rewards.append(reward)
        assert np.mean(rewards[-3:]) > 1.3 * rewards[0], f"{name} must learn"
        contenders[name] = partial(update, *run, KEY)
    report("pqn", race(contenders, rounds=15), first_calls[0])
