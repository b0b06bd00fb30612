"""Recurrent PPO on CartPole with its velocities hidden, so that balancing needs memory."""

import argparse

import gymnax
import jax
import jax.numpy as jnp
import optax
from flax import linen as nn
from tqdm import tqdm

import jaxagents as ja

LANES, ROLLOUT, EPOCHS, MINIBATCHES, HIDDEN = 64, 32, 4, 4, 32
DISCOUNT, LAMBDA, CLIP, REWARD_SCALE = 0.99, 0.95, 0.2, 0.05
head = ja.ActionHead(ja.specs.BoundedTensorSpec((), int, 0, 1))


class Cell(nn.Module):
    """One step of the actor and the critic, which share a memory."""

    memory: bool

    @nn.compact
    def __call__(self, carry, observation):
        positions = observation[..., ::2] * jnp.array([1.0, 10.0])
        x = nn.tanh(nn.Dense(HIDDEN)(positions))
        carry, remembered = nn.GRUCell(HIDDEN)(carry * self.memory, x)
        x = jnp.concatenate([x, remembered], -1)
        logits = nn.Dense(2, kernel_init=nn.initializers.zeros)(nn.tanh(nn.Dense(HIDDEN)(x)))
        return carry, (head(logits), nn.Dense(1)(nn.tanh(nn.Dense(HIDDEN)(x)))[..., 0])


def build(env, updates, memory):
    """The agent, as three functions: `init`, `update` and `policy`."""
    collector, cell, blank = ja.envs.make_collector(env, LANES), Cell(memory), jnp.zeros(HIDDEN)
    rate = optax.linear_schedule(3e-3, 0, updates * EPOCHS * MINIBATCHES)
    optimizer = optax.chain(optax.clip_by_global_norm(0.5), optax.adam(rate))

    def policy(agent, timestep, key):
        params, carry = agent
        carry = jnp.where(timestep.is_first[:, None], blank, carry)
        after, (choice, _) = cell.apply(params, carry, timestep.observation)
        return (params, after), choice.sample(key)[0], choice

    def loss(params, carry, steps, advantages, targets):
        _, (choice, values) = ja.unroll(
            cell.bind(params),
            carry,
            steps.observation,
            is_first=steps.is_first,
            initial_carry=blank,
        )
        ratio = jnp.exp(choice.log_prob(steps.action) - steps.extras.log_prob(steps.action))
        gain = jnp.minimum(ratio * advantages, ratio.clip(1 - CLIP, 1 + CLIP) * advantages)
        return (0.5 * (values - targets) ** 2 - gain - 0.003 * choice.entropy()).mean()

    def descend(learner, batch):
        params, optimizer_state = learner
        changes, optimizer_state = optimizer.update(jax.grad(loss)(params, *batch), optimizer_state)
        return (optax.apply_updates(params, changes), optimizer_state), None

    @jax.jit
    def update(learner, carry, state, tracker, key):
        state, (params, next_carry), steps = collector.collect(
            state, policy, (learner[0], carry), ROLLOUT
        )
        # A successor is valued with the memory of its own episode, even where the next row resets.
        _, (_, values), (_, next_values) = ja.unroll_successors(
            cell.bind(params),
            carry,
            steps.observation,
            steps.next_observation,
            is_first=steps.is_first,
            initial_carry=blank,
        )
        advantages, targets = ja.gae(
            REWARD_SCALE * steps.reward,
            values=values,
            next_values=next_values,
            discount=DISCOUNT,
            lambda_=LAMBDA,
            **steps.ends,
        )
        rows = (carry, steps, ja.standardize(advantages, steps.valid), targets)

        def epoch(learner, key):  # Whole lanes are shuffled, to keep time in order.
            batches = ja.minibatches(key, rows, MINIBATCHES, axis=(0, 1, 1, 1))
            return jax.lax.scan(descend, learner, batches)

        learner, _ = jax.lax.scan(epoch, learner, jax.random.split(key, EPOCHS))
        return learner, next_carry, state, *tracker.update(steps)

    def init(params_key, env_key):
        params = cell.init(params_key, blank, ja.specs.zero_spec_nest(collector.observation_spec))
        learner, carry = (params, optimizer.init(params)), jnp.zeros((LANES, HIDDEN))
        return learner, carry, collector.init(env_key), ja.EpisodeTracker.init(LANES)

    return init, update, policy


def main(seed=0, updates=400, memory=True):
    env, _ = gymnax.make("CartPole-v1")
    init, update, policy = build(env, updates, memory)
    params_key, env_key, judge_key, *keys = jax.random.split(jax.random.key(seed), 3 + updates)
    learner, carry, state, tracker = init(params_key, env_key)
    for key in (bar := tqdm(keys)):
        learner, carry, state, tracker, episodes = update(learner, carry, state, tracker, key)
        if episodes.valid.any():
            bar.set_description(f"return {episodes.mean_return:3.0f}")

    judge, agent = ja.envs.make_collector(env, 100), (learner[0], jnp.zeros((100, HIDDEN)))
    score = judge.evaluate(judge_key, policy, agent, max_steps=500).mean_return
    print(f"Mean return over 100 evaluation episodes: {score:.1f}")
    return float(score)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--no-memory", dest="memory", action="store_false")
    main(**vars(parser.parse_args()))
