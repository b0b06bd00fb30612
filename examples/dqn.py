"""n-step double DQN with prioritised replay, on gymnax's CartPole."""

import argparse
from functools import partial

import gymnax
import jax
import jax.numpy as jnp
import optax
from flax import linen as nn
from tqdm import trange

import jaxagents as ja

LANES, BATCH, N_STEP, STEPS_PER_ROUND = 16, 128, 5, 500
DISCOUNT, REWARD_SCALE = 0.99, 0.1

collector = ja.envs.make_collector(gymnax.make("CartPole-v1")[0], LANES)
head = ja.ActionHead(collector.action_spec)
network = nn.Sequential([nn.Dense(64), nn.relu, nn.Dense(64), nn.relu, nn.Dense(head.size)])


def q_values(params, observation):
    return network.apply(params, observation * jnp.array([1.0, 1.0, 10.0, 1.0]))


def pick(values, action):
    return (values * nn.one_hot(action, head.size)).sum(-1)


def policy(agent, timestep, key):
    params, epsilon = agent
    action, _ = head.epsilon_greedy(q_values(params, timestep.observation), epsilon).sample(key)
    return agent, action, None


def loss(params, target_params, batch):
    successor = batch.next_observation
    future = pick(q_values(target_params, successor), q_values(params, successor).argmax(-1))
    now = pick(q_values(params, batch.observation), batch.action)
    # The batch's discount is zero after a fall, but not at a time limit.
    errors = REWARD_SCALE * batch.reward + batch.discount * future - now
    return ja.masked_mean(batch.importance_weights(0.5) * errors**2, batch.valid), errors


def main(seed=0, rounds=40):
    buffer = ja.ReplayBuffer(400_000, LANES, priority_exponent=0.6)
    optimizer = optax.adam(optax.linear_schedule(1e-3, 0, rounds * STEPS_PER_ROUND))

    def step(epsilon, run, key):
        params, target_params, optimizer_state, state, replay, tracker = run
        state, _, steps = collector.collect(state, policy, (params, epsilon), 1)
        replay = buffer.add(replay, steps)
        batch = buffer.sample_transitions(replay, key, BATCH, discount=DISCOUNT, n=N_STEP)
        grads, errors = jax.grad(loss, has_aux=True)(params, target_params, batch)
        replay = buffer.set_priorities(replay, batch.indices, abs(errors) + 1e-3)
        changes, optimizer_state = optimizer.update(grads, optimizer_state)
        params = optax.apply_updates(params, changes)
        target_params = optax.incremental_update(params, target_params, 0.01)
        tracker, episodes = tracker.update(steps)
        return (params, target_params, optimizer_state, state, replay, tracker), episodes

    @partial(jax.jit, donate_argnums=0)  # Donated, so that the buffer is updated in place.
    def train(run, epsilon, key):
        return jax.lax.scan(partial(step, epsilon), run, jax.random.split(key, STEPS_PER_ROUND))

    params_key, env_key, judge_key, *keys = jax.random.split(jax.random.key(seed), 3 + rounds)
    params = network.init(params_key, ja.specs.zero_spec_nest(collector.observation_spec))
    state, tracker = collector.init(env_key), ja.EpisodeTracker.init(LANES)
    replay = buffer.init(collector.steps_spec(state, policy, (params, 1.0)))
    run = (params, jax.tree.map(jnp.copy, params), optimizer.init(params), state, replay, tracker)
    for i in (bar := trange(rounds)):
        run, episodes = train(run, max(0.1, 1 - 5 * i / rounds), keys[i])
        if episodes.valid.any():
            bar.set_description(f"return {episodes.mean_return:3.0f}")

    greedy = (run[0], 0.0)
    score = collector.evaluate(judge_key, policy, greedy, max_steps=500, num_envs=100).mean_return
    print(f"Mean return over 100 evaluation episodes: {score:.1f}")
    return float(score)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    main(**vars(parser.parse_args()))
