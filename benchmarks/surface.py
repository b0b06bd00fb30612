"""Every public array function: eagerly and under `jit`, from JAX and NumPy, small and large.

An eager call may cost three times its jitted time, plus 0.2 ms. Pass names to time only those:
`python -m benchmarks.surface minibatches Steps.flatten`.
"""

import inspect
import sys
from collections.abc import Callable
from functools import cache
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxagents as ja
from benchmarks.timing import race, seconds
from jaxagents import specs

SIZES = {"small": (24, 6), "large": (192, 320)}
SPEC = specs.BoundedTensorSpec((12,), np.float32, -3, 3)
ACTIONS = specs.BoundedTensorSpec((), np.int32, 0, 11)
HEAD = ja.ActionHead([specs.BoundedTensorSpec((2,), np.int32, 0, 4), specs.TensorSpec((2,))])
GREEDY = ja.ActionHead(ACTIONS)
STACK, SQUASH = ja.FrameStack(4), ja.BatchSquash(2)
OWNERS = [ja, specs, ja.Steps, ja.Lanes, ja.PackedHistoryFeatures, ja.history.Episodes]
OWNERS += [ja.RunningMoments, ja.EpisodeTracker, ja.ReturnScaler, ja.FrameStack, ja.BatchSquash]
OWNERS += [ja.ReplayBuffer, ja.data.ReplaySample, ja.data.Transitions, ja.envs.Evaluation]
OWNERS += [ja.ActionHead, ja.networks.Choice]
# These are host only, read a field or a shape, or make a first state once. Collectors and
# `HostReplay` have benchmarks of their own.
NOT_TIMED = """
    restore function_in_tf1 dataset_iterator specs.from_dm_env specs.from_gymnasium specs.from_spec
    specs.from_gymnax specs.is_bounded specs.is_continuous specs.is_discrete specs.is_spec
    specs.map_specs specs.outer_rank specs.to_dm_env specs.to_gymnasium specs.to_gymnax
    specs.validate Steps.shape Steps.from_flat Steps.episode Steps.table RunningMoments.count
    RunningMoments.mean RunningMoments.variance RunningMoments.replace RunningMoments.init
    EpisodeTracker.init ReturnScaler.init ReplayBuffer.init PackedHistoryFeatures.trim
    PackedHistoryFeatures.actions PackedHistoryFeatures.rewards PackedHistoryFeatures.returns
    PackedHistoryFeatures.observation_features PackedHistoryFeatures.batch_sizes
    PackedHistoryFeatures.batch_sizes_tensor PackedHistoryFeatures.episode_ranges
    PackedHistoryFeatures.device PackedHistoryFeatures.discount_factor
    PackedHistoryFeatures.features PackedHistoryFeatures.num_episodes
    PackedHistoryFeatures.num_steps PackedHistoryFeatures.valid Lanes.segment_ids
"""


@cache
def inputs(length: int, width: int) -> SimpleNamespace:
    """Whatever a call's parameters may name."""
    rng, key = np.random.default_rng(0), jax.random.key(0)
    x = jnp.asarray(rng.normal(size=(length + 1, width, 12)), jnp.float32)
    ended, cut, hole = jnp.asarray(rng.random((3, length, width)) < 0.03)
    v, buffer = abs(x[1:, :, 0]), replay_for(length * width, width)
    options = {"next_observation": x[1:], "valid": ~hole, "extras": v}
    steps = ja.Steps(x[:-1], (v > 1).astype(int), v, ended, cut, **options)
    now = ja.envs.TimeStep(x[0], ended[0], ~hole[0], None, None, None)
    state, tracker = buffer.load(steps), ja.EpisodeTracker.init(width)
    history, lanes = ja.pack_history(steps, 0.9), lay_out(steps)
    return SimpleNamespace(
        **{"x": x[:-1], "v": v, "flags": ended, "valid": ~hole, "key": key, "steps": steps},
        **{"now": now, "frames": STACK.init(now), "history": history, "lanes": lanes},
        **{"state": state, "tracker": tracker, "scaler": ja.ReturnScaler.init(width)},
        allowed=x[:-1] < x[:-1].max(-1, keepdims=True),
        choice=HEAD(x[:-1]),
        draw=HEAD(x[:-1]).sample(key)[1],
        action=HEAD(x[:-1]).mode(),
        moments=ja.RunningMoments.init(x[0, 0]),
        episodes=tracker.update(steps)[1],
        evaluation=ja.envs.Evaluation(v, v, ended, None),
        flat=x[:-1].reshape(-1, 12),
        few=[steps[:, lane] for lane in range(4)],
        iterator=ja.dataset_iterator(ja.ArrayDataset(x[0], 2, shuffle_key=key, repeat=True)),
        sample=buffer.sample(state, key, num_windows=width, length=8),
        batch=buffer.sample_transitions(state, key, width, discount=0.9),
    )


@cache
def replay_for(rows: int, width: int) -> ja.ReplayBuffer:
    return ja.ReplayBuffer(rows, width, priority_exponent=0.6)


def buffer(state: Any) -> ja.ReplayBuffer:
    return replay_for(state.rows * len(state.marks), len(state.marks))


def lay_out(steps: ja.Steps) -> ja.Lanes:
    return ja.to_lanes(steps, length=steps.shape[0], num_lanes=steps.shape[1], check=False)


def cell(carry: jax.Array, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    return (jnp.tanh(carry + x),) * 2


@jax.jit
def critic(x: jax.Array) -> jax.Array:
    return jnp.tanh(x).sum(-1)


def target(function: Callable[..., Any], *arrays: str, **options: Any) -> Callable[..., Any]:
    def call(v: Any, flags: Any) -> Any:
        given = dict.fromkeys(("next_values", *arrays), v) | options
        return function(v, discount=0.9, terminated=flags, truncated=None, **given)

    return call


CALLS: dict[str, Callable[..., Any]] = {
    "discounted_returns": target(ja.discounted_returns),
    "lambda_returns": target(ja.lambda_returns, lambda_=0.9),
    "n_step_returns": target(ja.n_step_returns, n=3),
    "gae": target(ja.gae, "values", lambda_=0.9),
    "vtrace": target(ja.vtrace, "values", "ratios"),
    "retrace": target(ja.retrace, "q_values", "ratios"),
    "successor_values": lambda steps, v: ja.successor_values(critic, steps, v),
    "ActionHead": lambda x: HEAD(x, log_scale=-1.0),
    "ActionHead, masked": lambda x, allowed: GREEDY(x, mask=allowed),
    "ActionHead.epsilon_greedy": lambda x: GREEDY.epsilon_greedy(x, 0.1),
    "ActionHead.draw_of": lambda action: HEAD.draw_of(action),
    "Choice.sample": lambda choice, key: choice.sample(key),
    "Choice.mode": lambda choice: choice.mode(),
    "Choice.log_prob": lambda choice, draw: choice.log_prob(draw),
    "Choice.entropy": lambda choice: choice.entropy(),
    "Choice.kl": lambda choice: choice.kl(choice),
    "masked_mean": lambda x, valid: ja.masked_mean(x, valid),
    "standardize": lambda v, valid: ja.standardize(v, valid),
    "RunningMoments.update": lambda moments, x, valid: moments.update(x, valid),
    "RunningMoments.normalize": lambda moments, x: moments.normalize(x, clip=5.0),
    "EpisodeTracker.update": lambda tracker, steps: tracker.update(steps),
    "ReturnScaler.update": lambda scaler, steps: scaler.update(steps, 0.9),
    "Episodes.mean_return": lambda episodes: episodes.mean_return,
    "Evaluation.mean_return": lambda evaluation: evaluation.mean_return,
    "Steps": lambda x, v, flags: ja.Steps(x, None, v, flags),
    "Steps[a:b]": lambda steps: steps[2:20],
    "Steps[:, lanes]": lambda steps: steps[:, np.array([3, 1])],
    "Steps.replace": lambda steps, v: steps.replace(reward=v),
    "Steps.is_first": lambda steps: steps.is_first,
    "Steps.interrupted": lambda steps: steps.interrupted,
    "Steps.ends": lambda steps: steps.ends,
    "Steps.starts": lambda steps: steps.starts,
    "Steps.position": lambda steps: steps.position,
    "Steps.episode_index": lambda steps: steps.episode_index,
    "Steps.flatten": lambda steps: steps.flatten(),
    "Steps.with_successors": lambda steps: steps.replace(next_observation=None).with_successors(),
    "Steps.from_episodes": lambda few: ja.Steps.from_episodes(few),
    "pack_history": lambda steps: ja.pack_history(steps, 0.9),
    "PackedHistoryFeatures.pack": lambda history, x: history.pack(x),
    "PackedHistoryFeatures.unpack": lambda history, flat: history.unpack(flat),
    "to_lanes": lay_out,
    "Lanes.replace": lambda lanes, v: lanes.replace(reward=v),
    "Lanes.pack": lambda lanes, x: lanes.pack(x),
    "Lanes.unpack": lambda lanes, x: lanes.unpack(x),
    "sample_windows": lambda key, steps: ja.sample_windows(key, steps, num_windows=40, length=8),
    "n_step_transition": lambda sample: ja.n_step_transition(sample.steps, 0.9),
    "minibatches": lambda key, steps: ja.minibatches(key, steps, 4, batch_dims=2),
    "get_next": lambda iterator: ja.get_next(iterator)[1],
    "has_next": lambda iterator: ja.has_next(iterator),
    "unroll": lambda now, x, valid: ja.unroll(cell, now.observation, x, valid=valid),
    "unroll_successors": lambda now, x: ja.unroll_successors(cell, now.observation, x, x),
    "unroll_packed": lambda history: ja.unroll_packed(cell, np.zeros(12, np.float32), history),
    "attention_mask": lambda flags, valid: ja.attention_mask(flags, valid=valid),
    "FrameStack.init": lambda now: STACK.init(now),
    "FrameStack.push": lambda frames, now: STACK.push(frames, now),
    "FrameStack.apply": lambda frames, steps: STACK.apply(frames, steps),
    "flatten_batch": lambda steps: ja.flatten_batch(steps, 2),
    "unflatten_batch": lambda flat: ja.unflatten_batch(flat, (4, len(flat) // 4)),
    "BatchSquash.flatten": lambda x: SQUASH.flatten(x),
    "BatchSquash.unflatten": lambda flat: SQUASH.unflatten(flat, (4, len(flat) // 4)),
    "ReplayBuffer.load": lambda state, steps: buffer(state).load(steps),
    "ReplayBuffer.add": lambda state, steps: buffer(state).add(state, steps),
    "ReplayBuffer.size": lambda state: buffer(state).size(state),
    "ReplayBuffer.can_sample": lambda state: buffer(state).can_sample(state, 9),
    "ReplayBuffer.to_steps": lambda state: buffer(state).to_steps(state),
    "ReplayBuffer.sample": lambda state, key: buffer(state).sample(
        state, key, num_windows=40, length=8
    ),
    "ReplayBuffer.windows": lambda state: buffer(state).windows(state, np.arange(40), length=8),
    "ReplayBuffer.sample_transitions": lambda state, key: buffer(state).sample_transitions(
        state, key, 40, discount=0.9, n=3
    ),
    "ReplayBuffer.sample_future": lambda state, key, batch: buffer(state).sample_future(
        state, key, batch.indices, horizon=9
    ),
    "ReplayBuffer.set_priorities": lambda state, batch: buffer(state).set_priorities(
        state, batch.indices, batch.reward
    ),
    "ReplayBuffer.set_extras": lambda state, sample: buffer(state).set_extras(
        state, sample.indices, sample.steps.reward
    ),
    "ReplaySample.importance_weights": lambda sample: sample.importance_weights(0.5),
    "Transitions.importance_weights": lambda batch: batch.importance_weights(0.5),
    "specs.clip": lambda x: specs.clip(SPEC, x),
    "specs.contains": lambda x: specs.contains(SPEC, x),
    "specs.scale_to_unit": lambda x: specs.scale_to_unit(SPEC, x),
    "specs.scale_from_unit": lambda x: specs.scale_from_unit(SPEC, x),
    "specs.spec_features": lambda x: specs.spec_features(SPEC, x),
    "specs.sample_masked": lambda allowed, key: specs.sample_masked(
        ACTIONS, allowed, key, check=False
    ),
    "specs.sample_spec_nest": lambda key, v: specs.sample_spec_nest(SPEC, key, v.shape),
    "specs.zero_spec_nest": lambda v: specs.zero_spec_nest(SPEC, v.shape),
}


def missing() -> set[str]:
    """The public functions, methods and properties that are neither timed nor excused."""
    names = set()
    for owner in OWNERS:
        prefix = "" if owner is ja else f"{owner.__name__.rpartition('.')[2]}."
        for name in getattr(owner, "__all__", vars(owner)):
            member = getattr(owner, name)
            is_called = inspect.isroutine(member) or isinstance(member, property)
            if is_called and not name.startswith("_"):
                names.add(prefix + name)
    return names - CALLS.keys() - set(NOT_TIMED.split())


def times_of(call: Callable[..., Any], size: tuple[int, int]) -> dict[str, float]:
    """In milliseconds. The first call is the eager one, with any compiling that it needs."""
    given = [getattr(inputs(*size), name) for name in inspect.signature(call).parameters]
    on_host = jax.tree.map(lambda x: x if x is inputs(*size).key else np.array(x), given)
    jitted = jax.jit(call)
    contenders = {
        "eager": lambda: call(*given),
        "jit": lambda: jitted(*given),
        "NumPy eager": lambda: call(*on_host),
        "NumPy jit": lambda: jitted(*on_host),
    }
    jax.clear_caches()
    first = seconds(contenders["eager"])
    times = race(contenders, rounds=3, burst=0.02) | {"first call": first}
    return {name: 1e3 * x for name, x in times.items()}


def main(names: list[str] | None = None) -> None:
    assert not missing(), f"Add these to CALLS: {sorted(missing())}"
    print("| Call, in ms | Size | Eager | jit | NumPy eager | NumPy jit | First call | Of budget |")
    print("|---|---|---|---|---|---|---|---|")
    over = []
    for name in names or CALLS:
        for label, size in SIZES.items():
            times = times_of(CALLS[name], size)
            share = max(times[f"{x}eager"] / (3 * times[f"{x}jit"] + 0.2) for x in ("", "NumPy "))
            figures = " | ".join(f"{x:.3g}" if x < 100 else f"{x:.0f}" for x in times.values())
            print(f"| {name} | {label} | {figures} | {share:.0%} |", flush=True)
            over += [f"{name} ({label})"] * (share > 1)
    print(f"\nsurface: {len(over)} eager calls are over their budget: {', '.join(over) or 'none'}")


if __name__ == "__main__":
    main(sys.argv[1:])
