"""Data-parallel PPO on CartPole, for one device or many, that resumes from its last checkpoint.

Each device steps its own lanes and computes its own targets. Only gradients and statistics cross
devices. To simulate four devices on a CPU, set JAX_NUM_CPU_DEVICES=4.
"""

import argparse
from functools import partial
from pathlib import Path

import gymnax
import jax
import jax.numpy as jnp
import optax
import orbax.checkpoint as ocp
from flax import linen as nn
from jax.sharding import AxisType, PartitionSpec
from tqdm import trange

import jaxagents as ja

LANES_PER_DEVICE, ROLLOUT, EPOCHS, MINIBATCHES = 16, 128, 4, 4
DISCOUNT, LAMBDA, CLIP, REWARD_SCALE = 0.99, 0.95, 0.2, 0.05
SHARED, SPLIT = PartitionSpec(), PartitionSpec("devices")
head = ja.ActionHead(ja.specs.BoundedTensorSpec((), int, 0, 1))


class Networks(nn.Module):
    @nn.compact
    def __call__(self, x):
        logits, values = (
            nn.Dense(size, kernel_init=nn.initializers.zeros)(nn.tanh(nn.Dense(64)(x)))
            for size in (head.size, 1)
        )
        return head(logits), values[..., 0]


def policy(agent, timestep, key):
    params, moments = agent
    choice, _ = Networks().apply(params, moments.normalize(timestep.observation))
    return agent, choice.sample(key)[0], choice


def loss(params, inputs, action, old_choice, advantages, targets):
    choice, values = Networks().apply(params, inputs)
    ratio = jnp.exp(choice.log_prob(action) - old_choice.log_prob(action))
    gain = jnp.minimum(ratio * advantages, ratio.clip(1 - CLIP, 1 + CLIP) * advantages)
    # Averaging the loss over devices averages its gradient too.
    return jax.lax.pmean((0.5 * (values - targets) ** 2 - gain).mean(), "devices")


def main(checkpoints, seed=0, updates=100, save_every=10):
    env, _ = gymnax.make("CartPole-v1")
    collector = ja.envs.make_collector(env, LANES_PER_DEVICE)
    optimizer = optax.adam(optax.linear_schedule(3e-3, 0, updates * EPOCHS * MINIBATCHES))
    mesh = jax.make_mesh((jax.device_count(),), ("devices",), (AxisType.Auto,))

    def descend(learner, batch):
        params, optimizer_state = learner
        changes, optimizer_state = optimizer.update(jax.grad(loss)(params, *batch), optimizer_state)
        return (optax.apply_updates(params, changes), optimizer_state), None

    # A run is what all devices share, and what each owns, stacked on a leading axis.
    @jax.jit
    @partial(jax.shard_map, mesh=mesh, in_specs=SHARED, out_specs=(SHARED, SPLIT))
    def init(key):
        params_key, key = jax.random.split(key)
        env_key, key = jax.random.split(jax.random.fold_in(key, jax.lax.axis_index("devices")))
        blank = ja.specs.zero_spec_nest(collector.observation_spec)
        params = Networks().init(params_key, blank)
        shared = ((params, optimizer.init(params)), ja.RunningMoments.init(blank))
        own = (collector.init(env_key), ja.EpisodeTracker.init(LANES_PER_DEVICE), key)
        return shared, jax.tree.map(lambda x: jnp.expand_dims(x, 0), own)

    @jax.jit
    @partial(jax.shard_map, mesh=mesh, in_specs=(SHARED, SPLIT), out_specs=((SHARED, SPLIT), SPLIT))
    def update(shared, own):
        (learner, moments), (state, tracker, key) = shared, jax.tree.map(lambda x: x[0], own)
        state, _, steps = collector.collect(state, policy, (learner[0], moments), ROLLOUT)
        inputs, next_inputs = map(moments.normalize, (steps.observation, steps.next_observation))
        advantages, targets = ja.gae(
            REWARD_SCALE * steps.reward,
            values=Networks().apply(learner[0], inputs)[1],
            next_values=Networks().apply(learner[0], next_inputs)[1],
            discount=DISCOUNT,
            lambda_=LAMBDA,
            **steps.ends,
        )
        advantages = ja.standardize(advantages, steps.valid, axis_name="devices")
        rows = (inputs, steps.action, steps.extras, advantages, targets)

        def epoch(learner, key):
            batches = ja.minibatches(key, rows, MINIBATCHES, batch_dims=2)
            return jax.lax.scan(descend, learner, batches)

        keys = jax.random.split(key, 1 + EPOCHS)
        learner, _ = jax.lax.scan(epoch, learner, keys[1:])
        moments = moments.update(steps.observation, axis_name="devices")
        tracker, episodes = tracker.update(steps)
        own = jax.tree.map(lambda x: x[None], (state, tracker, keys[0]))
        return ((learner, moments), own), episodes

    run, done = init(jax.random.key(seed)), 0
    options = ocp.CheckpointManagerOptions(max_to_keep=2, cleanup_tmp_directories=True)
    with ocp.CheckpointManager(Path(checkpoints).resolve(), options=options) as manager:
        if manager.latest_step() is not None:
            done = manager.latest_step()
            run = ja.restore(manager.directory, run)
            print(f"Resumed after update {done}")
        for i in (bar := trange(done + 1, updates + 1, initial=done, total=updates)):
            run, episodes = update(*run)
            if episodes.valid.any():
                bar.set_description(f"return {episodes.mean_return:3.0f}")
            if i % save_every == 0 or i == updates:
                manager.save(i, args=ocp.args.StandardSave(run))

    (params, _), moments = jax.device_get(run[0])
    judge, key = ja.envs.make_collector(env, 100), jax.random.key(seed)
    score = judge.evaluate(key, policy, (params, moments), max_steps=500).mean_return
    print(f"Mean return over 100 evaluation episodes: {score:.1f}")
    return run


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoints", help="a folder; run again with the same one to resume")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--updates", type=int, default=100)
    main(**vars(parser.parse_args()))
