"""Trains rejax's PPO once for each line of input. It runs in an environment of its own."""

import sys

import jax
from rejax import PPO

STEPS = 131_072
algorithm = PPO.create(
    env="CartPole-v1",
    num_envs=16,
    num_steps=128,
    num_epochs=4,
    num_minibatches=4,
    total_timesteps=STEPS,
    eval_freq=STEPS,
    learning_rate=1e-3,
    skip_initial_evaluation=True,
    agent_kwargs={"hidden_layer_sizes": (64, 64), "activation": "tanh"},
)
train = jax.jit(algorithm.replace(eval_callback=lambda *_: None).train)
key = jax.random.PRNGKey(0)
state, _ = train(key)
print(algorithm.eval_callback(algorithm, state, key)[1].mean(), flush=True)
for _ in sys.stdin:
    print(jax.block_until_ready(train(key))[0].global_step, flush=True)
