"""An actor-critic learns pgx's tic-tac-toe against itself, and then meets a random player.

One network plays both sides, and values each position for the player to move.
"""

import argparse

import jax
import jax.numpy as jnp
import optax
import pgx
from flax import linen as nn
from tqdm import trange

import jaxagents as ja

LANES, ROLLOUT, GAMES = 256, 8, 2000
head = ja.ActionHead(ja.specs.BoundedTensorSpec((), int, 0, 8))


class Network(nn.Module):
    @nn.compact
    def __call__(self, seen):
        x = seen["observation"].reshape(*seen["action_mask"].shape[:-1], -1).astype(float)
        x = nn.relu(nn.Dense(128)(nn.relu(nn.Dense(128)(x))))
        logits = nn.Dense(head.size, kernel_init=nn.initializers.zeros)(x)
        return head(logits, mask=seen["action_mask"]), nn.Dense(1)(x)[..., 0]


def policy(params, timestep, key):
    choice, _ = Network().apply(params, timestep.observation)
    return params, *choice.sample(key)


def against_random(params, timestep, key):
    """Player 0 takes its best move, and player 1 any legal one. pgx draws who starts."""
    seen = timestep.observation
    best = Network().apply(params, seen)[0].mode()
    random, _ = head(jnp.zeros((GAMES, head.size)), mask=seen["action_mask"]).sample(key)
    return params, jnp.where(seen["active"][:, 0], best, random), None


def loss(params, steps):
    choice, values = Network().apply(params, steps.observation)
    mover, next_mover = steps.observation["active"], steps.next_observation["active"]
    advantages, targets = ja.gae(
        (steps.reward * mover).sum(-1),
        values=values,
        next_values=Network().apply(params, steps.next_observation)[1],
        # What is good for the next mover is bad for this one, unless they are the same.
        discount=jnp.where((mover == next_mover).all(-1), 1.0, -1.0),
        lambda_=0.8,
        **steps.ends,
    )
    gain = choice.log_prob(steps.extras) * advantages + 0.2 * choice.entropy()
    return ((values - targets) ** 2 - gain).mean()


def main(seed=0, updates=2000):
    env, optimizer = pgx.make("tic_tac_toe"), optax.adam(3e-3)
    collector, judge = (ja.envs.make_collector(env, lanes) for lanes in (LANES, GAMES))

    @jax.jit
    def update(params, optimizer_state, state):
        state, _, steps = collector.collect(state, policy, params, ROLLOUT)
        changes, optimizer_state = optimizer.update(jax.grad(loss)(params, steps), optimizer_state)
        return optax.apply_updates(params, changes), optimizer_state, state

    params_key, env_key, judge_key = jax.random.split(jax.random.key(seed), 3)
    state = collector.init(env_key)
    params = Network().init(params_key, state.timestep.observation)
    run = params, optimizer.init(params), state
    for _ in trange(updates):
        run = jax.block_until_ready(update(*run))

    outcomes = judge.evaluate(judge_key, against_random, run[0], max_steps=9).returns[..., 0]
    won, lost = float((outcomes > 0).mean()), float((outcomes < 0).mean())
    print(f"Of {GAMES} games against a random player, it won {won:.1%} and lost {lost:.1%}")
    return won, lost


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    main(**vars(parser.parse_args()))
