"""What a user's type checker must keep, accept and catch. It is checked, never run.

mypy reports an ignore that is not needed, so each one asserts an error.
"""

from typing import Any, NamedTuple, assert_type

import jax
import jax.numpy as jnp
import numpy as np

import jaxagents as ja


class Agent(NamedTuple):
    weights: jax.Array


def act(agent: Agent, timestep: ja.envs.TimeStep, key: jax.Array) -> tuple[Agent, jax.Array, None]:
    return agent, timestep.replace(info=None).observation, None


def reset(key: jax.Array, params: None) -> tuple[float, float]:
    return 0.0, 0.0


def step(
    key: jax.Array, x: float, action: jax.Array, params: None
) -> tuple[float, float, float, bool, bool, None]:
    return x, x, 1.0, False, False, None


def keeps(key: jax.Array, agent: Agent, spec: ja.specs.Spec) -> None:
    policy: ja.envs.Policy[Agent] = act
    collector = ja.envs.Collector(reset, step, 2, action_spec=spec)
    state, later, steps = collector.collect(collector.init(key), policy, agent, 4)
    assert_type(later, Agent)
    assert_type(state.replace(env_params=1.0), ja.envs.CollectorState)
    assert_type(ja.minibatches(key, agent, 2), Agent)
    assert_type(ja.get_next(ja.dataset_iterator(ja.ArrayDataset(agent, 2)))[1], Agent)
    assert_type(ja.get_next(ja.dataset_iterator([agent]))[1], Agent)
    assert_type(ja.to_lanes(steps, length=4).replace(extras=None), ja.Lanes)
    assert_type(ja.EpisodeTracker.init(2).update(steps)[1], ja.history.Episodes)
    assert_type(ja.ReplayBuffer(8, 2).init(steps), ja.data.ReplayState)
    assert_type(ja.RunningMoments.init(0.0).replace(count=3), ja.RunningMoments)


def keeps_batches(key: jax.Array, steps: ja.Steps, x: np.ndarray, flag: bool) -> None:
    assert_type(ja.minibatches(key, steps, 2), ja.Steps)
    assert_type(ja.minibatches(key, steps, 2, batch_dims=2), ja.Steps)
    assert_type(ja.minibatches(key, {"a": steps.reward}, 2, batch_dims=2), dict[str, jax.Array])
    assert_type(ja.minibatches(key, x, 2), jax.Array)
    assert_type(
        ja.minibatches(key, {"a": np.arange(4), "b": jnp.arange(4)}, 2), dict[str, jax.Array]
    )
    assert_type(ja.ArrayDataset(x, 2, shuffle_key=key), ja.ArrayDataset[jax.Array])
    assert_type(ja.ArrayDataset({"a": np.arange(4)}, 2), ja.ArrayDataset[dict[str, jax.Array]])
    assert_type(ja.ArrayDataset(steps, 2, drop_remainder=flag), ja.ArrayDataset[Any])
    assert_type(ja.get_next(ja.dataset_iterator(ja.ArrayDataset(steps, 2)))[1], ja.Steps)
    padded = ja.ArrayDataset(steps, 2, drop_remainder=False)
    assert_type(ja.get_next(ja.dataset_iterator(padded))[1], tuple[ja.Steps, jax.Array])
    assert_type(
        ja.dataset_iterator(ja.data.stream_minari("a-v0", capacity=8)),
        ja.data.DatasetIterator[ja.Steps],
    )
    assert_type(ja.dataset_iterator([x]), ja.data.DatasetIterator[jax.Array])
    assert_type(ja.dataset_iterator(range(3)), ja.data.DatasetIterator[jax.Array])
    ja.data.to_minari(
        steps,
        "a-v0",
        observation_spec=None,
        action_spec=None,
        data_format="csv",  # type: ignore[arg-type]
    )


def stacks(state: ja.envs.CollectorState, steps: ja.Steps) -> None:
    stack = ja.FrameStack(4, pad="edge")
    frames = stack.push(stack.init(state.timestep), state.timestep)
    assert_type(stack.apply(frames, steps), ja.Steps)
    stack.init(state)  # type: ignore[arg-type]
    ja.FrameStack(4, pad="reset")  # type: ignore[arg-type]


def chooses(key: jax.Array, spec: ja.specs.Spec, x: np.ndarray) -> None:
    head = ja.ActionHead({"a": spec}, squash=True)
    assert_type(head.size + head.num_scales, int)
    choice = assert_type(head(x, log_scale=-1.0, mask=None), ja.networks.Choice)
    action, _ = choice.sample(key)
    assert_type(choice.log_prob(head.draw_of(action)), jax.Array)
    assert_type(choice.entropy(), jax.Array)
    assert_type(choice.kl(head.epsilon_greedy(x, 0.1)), jax.Array)
    choice.sample()  # type: ignore[call-arg]
    choice.kl(head)  # type: ignore[arg-type]
    head(x, 0.0)  # type: ignore[call-arg]


def accepts(steps: ja.Steps) -> None:
    ja.Steps([0, 1], None, [[1.0], [2]], np.zeros((2, 1), bool))
    ja.discounted_returns([1, 1], discount=0.5, terminated=jnp.zeros(2), truncated=None)
    ja.pack_history(steps, np.float32(0.9), features=["returns", "actions"])


def takes_ends(steps: ja.Steps, x: jax.Array) -> None:
    assert_type(steps.ends["truncated"], jax.Array)
    ja.discounted_returns(x, discount=0.9, **steps.ends)
    ja.lambda_returns(x, next_values=x, discount=0.9, lambda_=0.9, **steps.ends)
    ja.n_step_returns(x, next_values=x, discount=0.9, n=3, **steps.ends)
    ja.gae(x, values=x, next_values=x, discount=0.9, lambda_=0.9, active=x, **steps.ends)
    ja.vtrace(x, values=x, next_values=x, ratios=x, discount=0.9, **steps.ends)
    ja.retrace(x, q_values=x, next_values=x, ratios=x, discount=0.9, **steps.ends)
    ja.discounted_returns(x, **steps.ends)  # type: ignore[call-arg]
    steps.ends["done"]  # type: ignore[typeddict-item]


def catches(steps: ja.Steps, spec: ja.specs.Spec) -> None:
    env = ja.envs.Env(reset, step, spec).replace(step=step)
    made = assert_type(ja.envs.make_collector(env, 2), ja.envs.BaseCollector)
    assert_type(made.init(jax.random.key(0)), ja.envs.CollectorState)
    ja.envs.Collector(step, step, 2, action_spec=spec)  # type: ignore[arg-type]
    ja.envs.Collector(reset, reset, 2, action_spec=spec)  # type: ignore[arg-type]
    steps.replace(rewards=steps.reward)  # type: ignore[call-arg]
    ja.pack_history(steps, 0.9, features=["return"])  # type: ignore[list-item]
    ja.pack_history(steps, 0.9, method="fast")  # type: ignore[arg-type]
    ja.discounted_returns(steps, discount=1, terminated=[0], truncated=None)  # type: ignore[arg-type]
    ja.discounted_returns([1], discount=1, terminated=None, truncated=None)  # type: ignore[arg-type]
    ja.masked_mean(steps.reward, None)  # type: ignore[arg-type]
