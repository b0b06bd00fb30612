"""Records a scripted CartPole expert as a Minari data set, and clones it in chunks of actions."""

import argparse
import os
import tempfile
from unittest import mock

import gymnax
import jax
import jax.numpy as jnp
import optax
from flax import nnx

import jaxagents as ja

DATASET, TIME_LIMIT, ROLLOUT, BATCH = "cartpole/expert-v0", 500, 128, 256
CHUNK, PLAYED = 4, 2  # The student plans four actions, and plans again after two.


def expert(state, timestep, key):
    """Pushes the cart under the falling pole, with a slight pull back to the centre."""
    lean = timestep.observation @ jnp.array([0.05, 0.2, 1.0, 0.5])
    return state, (lean > 0).astype(int), None


def record(collector, key, rollouts):
    state = collector.init(key)
    specs = {"observation_spec": collector.observation_spec, "action_spec": collector.action_spec}
    with ja.data.MinariWriter(DATASET, **specs) as writer:
        for _ in range(rollouts):
            state, _, steps = collector.collect(state, expert, None, ROLLOUT)
            writer.add(steps)
    print(f"Recorded {writer.num_episodes} episodes, and dropped {writer.num_dropped} unfinished.")


def split(steps, key):
    """Holds out a fifth of the episodes. Neighbouring rows are too alike to split by row."""
    count = int(steps.starts.sum())
    held_out = (jax.random.permutation(key, count) < max(count // 5, 1))[steps.episode_index]
    return steps.replace(valid=steps.valid & ~held_out), steps.replace(valid=steps.valid & held_out)


class Student(nnx.Module):
    def __init__(self, moments, width, num_actions, rngs):
        self.moments = nnx.data(moments)
        self.hidden = nnx.Linear(width, 128, rngs=rngs)
        self.output = nnx.LinearGeneral(128, (CHUNK, num_actions), rngs=rngs)

    def __call__(self, observation):
        """Logits for the next actions: `[B, CHUNK, num_actions]`."""
        return self.output(nnx.tanh(self.hidden(self.moments.normalize(observation))))


def clone(steps, seed=0, epochs=30, num_actions=2):
    """Fits a network to the actions in `[N]` steps. Returns it and its validation loss."""
    rngs, example = nnx.Rngs(seed), steps.observation[0]
    training, validation = split(steps, rngs())
    buffer = ja.ReplayBuffer(len(steps.reward), 1)
    seen, unseen = buffer.load(training), buffer.load(validation)
    rows, unseen_rows = (jnp.arange(buffer.size(state)) for state in (seen, unseen))

    moments = ja.RunningMoments.init(example).update(training.observation, training.valid)
    graph, params, rest = nnx.split(
        Student(moments, len(example), num_actions, rngs), nnx.Param, ...
    )
    batches = len(rows) // BATCH
    optimizer = optax.adam(optax.linear_schedule(1e-2, 0, epochs * batches))

    def loss(params, state, rows):
        chunks = buffer.windows(state, rows, length=CHUNK, pad="edge").steps
        logits = nnx.merge(graph, params, rest)(chunks.observation[0]).swapaxes(0, 1)
        surprise = optax.softmax_cross_entropy_with_integer_labels(logits, chunks.action)
        return ja.masked_mean(surprise, chunks.valid)

    @jax.jit
    def epoch(params, optimizer_state, seen, unseen, key):
        def update(carry, rows):
            params, optimizer_state = carry
            gradient = jax.grad(loss)(params, seen, rows)
            changes, optimizer_state = optimizer.update(gradient, optimizer_state)
            return (optax.apply_updates(params, changes), optimizer_state), None

        order = jax.random.permutation(key, rows)[: batches * BATCH].reshape(batches, BATCH)
        (params, optimizer_state), _ = jax.lax.scan(update, (params, optimizer_state), order)
        return params, optimizer_state, loss(params, unseen, unseen_rows)

    optimizer_state = optimizer.init(params)
    for number in range(1, epochs + 1):
        params, optimizer_state, error = epoch(params, optimizer_state, seen, unseen, rngs())
        if number % 10 == 0 or number == epochs:
            print(f"Epoch {number}: validation loss {error:.3f}")
    return nnx.merge(graph, params, rest), float(error)


def evaluate(collector, student, key, episodes):
    def play(state, timestep, key):
        student, plan, age = state
        age = jnp.where(timestep.is_first, 0, age % PLAYED)
        plan = jnp.where(age[:, None] == 0, student(timestep.observation).argmax(-1), plan)
        return (student, plan, age + 1), plan[jnp.arange(episodes), age], None

    start = student, jnp.zeros((episodes, CHUNK), int), jnp.zeros(episodes, int)
    result = collector.evaluate(key, play, start, max_steps=TIME_LIMIT, num_envs=episodes)
    return float(result.mean_return)


def main(seed=0, lanes=32, rollouts=10, epochs=30, episodes=100):
    record_key, evaluate_key = jax.random.split(jax.random.key(seed))
    collector = ja.envs.make_collector(gymnax.make("CartPole-v1")[0], lanes)
    # Minari keeps its data sets where this variable says, which is put back afterwards.
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, MINARI_DATASETS_PATH=folder),
    ):
        record(collector, record_key, rollouts)
        steps = ja.data.from_minari(DATASET)

    student, validation_loss = clone(steps, seed, epochs)
    score = evaluate(collector, student, evaluate_key, episodes)
    print(f"Mean return over {episodes} evaluation episodes: {score:.1f}")
    return validation_loss, score


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    main(**vars(parser.parse_args()))
