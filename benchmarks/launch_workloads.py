"""What the `launches` benchmark compiles: each traceable public function, and its budget."""

from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

import flashbax
import gymnasium
import gymnax
import jax
import jax.numpy as jnp
import numpy as np

import jaxagents as ja
from benchmarks.recurrences import with_associative_scan, with_rlax
from examples import ppo_gymnax
from jaxagents import specs

ROWS, LANES, KEY = 256, 1024, jax.random.key(0)
SPEC = specs.BoundedTensorSpec((16,), np.float32, -1, 1)
ACTIONS = specs.BoundedTensorSpec((), np.int32, 0, 15)
STACK = ja.FrameStack(4)
MOVES, JOINTS = ja.ActionHead(ACTIONS), ja.ActionHead(SPEC, squash=True)


class Call(NamedTuple):
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    holds: bool = False  # The first argument is a buffer or a data set, which must not be copied.
    donate: tuple[int, ...] = ()


class Workload(NamedTuple):
    name: str
    call: Callable[[int], Call]  # From the number of rows.
    budget: int | str | None  # Launches, or the peer to match. A peer itself has none.
    waits: int = 0
    sequential: bool = False  # By nature, so that its launches may grow with the rows.
    grows: bool = True  # False where the number of rows is fixed.


def blank(rows: int, lanes: int = LANES) -> ja.Steps:
    def build() -> ja.Steps:
        x, r, flag = jnp.zeros((rows, lanes, 16)), *jnp.zeros((2, rows, lanes))
        flags = dict.fromkeys(("truncated", "valid", "is_first"), flag > 0)
        return ja.Steps(
            x, r.astype(int), r, flag > 0, next_observation=x, extras=(r, r, r), **flags
        )

    return jax.eval_shape(build)


def on_steps(function: Callable[..., Any], *makers: Callable[..., Any]) -> Callable[[int], Call]:
    """`function(steps, *states)`. Each state is made from the steps, outside of the count."""

    def call(rows: int) -> Call:
        steps = blank(rows)
        return Call(function, (steps, *(jax.eval_shape(make, steps) for make in makers)))

    return call


def key(_: Any) -> jax.Array:
    return KEY


def target(function: Callable[..., Any], *arrays: str, **options: Any) -> Callable[[int], Call]:
    def call(steps: ja.Steps) -> Any:
        given = dict(zip(("next_values", *arrays), steps.extras, strict=False))
        if "active" in given:
            given["active"] = steps.is_first
        flags = {"terminated": steps.terminated, "truncated": steps.truncated}
        return function(steps.reward, discount=0.99, **flags, **given, **options)

    return on_steps(call)


def peer_gae(function: Callable[..., Any]) -> Callable[[int], Call]:
    def call(rows: int) -> Call:
        rewards, values = (jax.ShapeDtypeStruct((rows + i, LANES), np.float32) for i in (0, 1))
        return Call(function, (rewards, rewards, values))

    return call


def packed(steps: ja.Steps) -> ja.PackedHistoryFeatures:
    return ja.pack_history(steps, 0.99)


def laid_out(steps: ja.Steps) -> ja.Lanes:
    return ja.to_lanes(steps, length=ROWS, num_lanes=steps.reward.size // ROWS, check=False)


def moments(steps: ja.Steps) -> ja.RunningMoments:
    return ja.RunningMoments.init(steps.observation[0, 0])


def cell(carry: jax.Array, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    return (jnp.tanh(carry + x),) * 2


def unrolled(function: Callable[..., Any], *inputs: str) -> Callable[[int], Call]:
    def call(steps: ja.Steps) -> Any:
        options = {"is_first": steps.is_first, "initial_carry": jnp.zeros(16)}
        return function(cell, steps.observation[0], *(getattr(steps, x) for x in inputs), **options)

    return on_steps(call)


def plain_unroll(cell: Any, carry: Any, inputs: Any, is_first: Any, initial_carry: Any) -> Any:
    def step(carry: Any, row: Any) -> Any:
        return cell(jnp.where(row[1][:, None], initial_carry, carry), row[0])

    return jax.lax.scan(step, carry, (inputs, is_first))


def first_timestep(steps: ja.Steps) -> ja.envs.TimeStep:
    seen = steps.observation[0], steps.is_first[0], steps.valid[0]
    return ja.envs.TimeStep(*seen, steps.action[0], steps.reward[0], None)


def frames(steps: ja.Steps) -> jax.Array:
    return STACK.init(first_timestep(steps))


def stacks(steps: ja.Steps, frames: jax.Array) -> Any:
    """Without the other fields, each of which `jit` would copy on its way out."""
    return attrgetter("observation", "next_observation")(STACK.apply(frames, steps))


def iterator(steps: ja.Steps) -> Any:
    rows, _ = ja.flatten_batch(steps.observation, 2)
    return ja.dataset_iterator(ja.ArrayDataset(rows, 256, shuffle_key=KEY, repeat=True))


def next_batch(rows: int) -> Call:
    state = jax.eval_shape(iterator, blank(rows))
    return Call(lambda x: (ja.get_next(x), ja.has_next(x)), (state,), True, (0,))


def spec_functions(steps: ja.Steps, key: jax.Array) -> Any:
    x = steps.observation
    return (
        (specs.contains(SPEC, x), specs.spec_features(SPEC, x), specs.clip(SPEC, x)),
        (specs.scale_to_unit(SPEC, x), specs.scale_from_unit(SPEC, x)),
        specs.sample_masked(ACTIONS, x > 0, key, check=False),
        specs.sample_spec_nest(SPEC, key, steps.shape),
    )


def policy(_: None, timestep: ja.envs.TimeStep, key: jax.Array) -> Any:
    return None, jax.random.categorical(key, timestep.observation[:, :2]), None


def cartpole(resets: str = "eager") -> ja.envs.Collector:
    env, params = gymnax.make("CartPole-v1")
    if resets == "eager":
        return ja.envs.GymnaxCollector(env, LANES)

    def step(key: jax.Array, state: Any, action: jax.Array, _: None) -> Any:
        observation, state, reward, done, info = env.step_env(key, state, action, params)
        return state, observation, reward, done, False, info

    def reset(key: jax.Array, _: None) -> Any:
        return env.reset_env(key, params)[::-1]

    return ja.envs.Collector(reset, step, LANES, action_spec=ACTIONS, resets="lazy")


def collect(resets: str, rows: int) -> Call:
    collector = cartpole(resets)
    state = jax.eval_shape(collector.init, KEY)
    return Call(lambda state: collector.collect(state, policy, None, rows), (state,))


def collect_from_host(rows: int) -> Call:
    collector = ja.envs.make_collector(gymnasium.make_vec("CartPole-v1", LANES))
    return Call(lambda state: collector.collect(state, policy, None, rows), (collector.init(KEY),))


def plain_scan(rows: int) -> Call:
    env, params = gymnax.make("CartPole-v1")

    def step(carry: Any, _: None) -> Any:
        key, action_key, env_key = jax.random.split(carry[0], 3)
        action = jax.random.categorical(action_key, carry[1][:, :2])
        lanes = jax.vmap(partial(env.step, params=params))
        *now, reward, ended, cut, info = lanes(jax.random.split(env_key, LANES), carry[2], action)
        return (key, *now), (carry[1], action, reward, ended, cut, info["final_observation"])

    start = jax.eval_shape(
        jax.vmap(partial(env.reset, params=params)), jax.random.split(KEY, LANES)
    )
    return Call(lambda carry: jax.lax.scan(step, carry, length=rows), ((KEY, *start),))


def evaluate(rows: int) -> Call:
    return Call(
        partial(cartpole().evaluate, policy=policy, policy_state=None, max_steps=rows), (KEY,)
    )


def ppo(rows: int) -> Call:
    env, _ = gymnax.make("CartPole-v1")
    return Call(lambda key: ppo_gymnax.train(key, env, 1), (KEY,))


def windows(steps: ja.Steps, key: jax.Array) -> ja.Steps:
    return ja.sample_windows(key, steps, num_windows=256, length=16)


def replay(verb: Callable[..., Any], drop: Any = (), **options: Any) -> Callable[[int], Call]:
    """`verb(buffer, state, row, key, indices)`, which gives the state back to be donated."""

    def call(rows: int) -> Call:
        buffer = ja.ReplayBuffer(4 * rows * LANES, LANES, **options)
        row = jax.eval_shape(lambda row: row.replace(**dict.fromkeys(drop)), blank(1))
        state = jax.eval_shape(buffer.init, row)
        drawn = jax.eval_shape(partial(buffer.sample, num_windows=256, length=16), state, KEY)
        return Call(partial(verb, buffer), (state, row, KEY, drawn.indices), True, (0,))

    return call


def add_and_sample(buffer: Any, state: Any, row: Any, key: Any, _: Any) -> Any:
    state = buffer.add(state, row)
    return state, buffer.sample(state, key, num_windows=256, length=16).steps


def add_and_transitions(buffer: Any, state: Any, row: Any, key: Any, _: Any) -> Any:
    state = buffer.add(state, row)
    return state, buffer.sample_transitions(state, key, 256, discount=0.99, n=3, stack=4)


def write_back(buffer: Any, state: Any, row: Any, key: Any, indices: Any) -> Any:
    state = buffer.set_priorities(state, indices, row.reward[0, :256])
    return buffer.set_extras(state, indices, (row.observation[0, :256].T,) * 3)


def goals(buffer: Any, state: Any, row: Any, key: Any, indices: Any) -> Any:
    sizes = buffer.size(state), buffer.can_sample(state)
    return state, sizes, buffer.sample_future(state, key, indices, horizon=50)


def stacked_goals(buffer: Any, state: Any, row: Any, key: Any, indices: Any) -> Any:
    options = {"horizon": 1000, "discount": 0.99, "clip": True, "stack": 4}
    return state, buffer.sample_future(state, key, indices, **options)


def add_some_and_chunks(buffer: Any, state: Any, row: Any, key: Any, _: Any) -> Any:
    state = buffer.add(state, row[:, :256], lanes=np.arange(256))
    return state, buffer.windows(state, row.action[0, :256], length=16, pad="edge").steps


def flashbax_add_and_sample(rows: int) -> Call:
    buffer = flashbax.make_trajectory_buffer(LANES, 256, 16, 1, 16, max_length_time_axis=4 * rows)
    fields = attrgetter("observation", "action", "reward", "terminated", "truncated")(blank(1))
    row = [jnp.zeros((LANES, 1, *x.shape[2:]), x.dtype) for x in fields]
    state = jax.eval_shape(buffer.init, jax.tree.map(lambda x: x[0, 0], row))

    def call(state: Any, row: Any, key: jax.Array) -> Any:
        state = buffer.add(state, row)
        return state, buffer.sample(state, key)

    return Call(call, (state, row, KEY), True, (0,))


def successors(steps: ja.Steps) -> jax.Array:
    return ja.successor_values(lambda seen: seen.sum(-1), steps, steps.reward)


def moves(steps: ja.Steps) -> ja.networks.Choice:
    return MOVES(steps.observation, mask=steps.next_observation > 0)


def joints(steps: ja.Steps) -> ja.networks.Choice:
    return JOINTS(steps.observation, log_scale=steps.next_observation)


def acting(make: Callable[..., ja.networks.Choice]) -> Callable[[int], Call]:
    def call(steps: ja.Steps, key: jax.Array) -> Any:
        action, draw = (choice := make(steps)).sample(key)
        return action, choice.log_prob(draw), choice.mode()

    return on_steps(call, key)


def judging(make: Callable[..., ja.networks.Choice]) -> Callable[[int], Call]:
    def call(steps: ja.Steps, other: ja.networks.Choice, key: jax.Array) -> Any:
        return make(steps).entropy(key), make(steps).kl(other)

    return on_steps(call, make, key)


def tracker(_: Any) -> ja.EpisodeTracker:
    return ja.EpisodeTracker.init(LANES)


def scaler(_: Any) -> ja.ReturnScaler:
    return ja.ReturnScaler.init(LANES)


def there_and_back(steps: ja.Steps, layout: Any) -> Any:
    return layout.pack(steps.reward), layout.unpack(layout.valid)


def loaded(steps: ja.Steps) -> ja.Steps:
    buffer = ja.ReplayBuffer(steps.reward.size, LANES)
    return buffer.to_steps(buffer.load(steps))


SHARED = {"share_observations": True, "priority_exponent": 0.6}
W = Workload
WORKLOADS = [
    W("gae", target(ja.gae, "values", lambda_=0.95), 6),
    W("lax.associative_scan", peer_gae(with_associative_scan), None),
    W("rlax", peer_gae(with_rlax), None),
    W("gae, with active", target(ja.gae, "values", "active", lambda_=0.95), 6),
    W("discounted_returns", target(ja.discounted_returns), 6),
    W("lambda_returns", target(ja.lambda_returns, lambda_=0.95), 6),
    W("n_step_returns", target(ja.n_step_returns, n=5), 2),
    W("vtrace", target(ja.vtrace, "values", "ratios"), 8),
    W("retrace", target(ja.retrace, "q_values", "ratios"), 8),
    W("EpisodeTracker.update", on_steps(lambda s, x: x.update(s), tracker), 12),
    W("ReturnScaler.update", on_steps(lambda s, x: x.update(s, 0.99), scaler), 20),
    W("moments.update", on_steps(lambda s, x: x.update(s.observation, s.valid), moments), 15),
    W("moments.normalize", on_steps(lambda s, x: x.normalize(s.observation, clip=5), moments), 2),
    W("masked_mean", on_steps(lambda s: ja.masked_mean(s.reward, s.valid)), 5),
    W("standardize", on_steps(lambda s: ja.standardize(s.reward, s.valid)), 10),
    W("starts, position", on_steps(lambda s: (s.starts, s.interrupted, s.position)), 4),
    W("steps.episode_index", on_steps(lambda s: s.episode_index), 8),
    W("steps.ends", on_steps(lambda s: s.ends), 4),
    W("steps.flatten", on_steps(ja.Steps.flatten), 10),
    W(
        "with_successors",
        on_steps(lambda s: s.replace(next_observation=None).with_successors()),
        12,
    ),
    W("pack_history", on_steps(packed), 25),
    W("history.pack, unpack", on_steps(there_and_back, packed), 3),
    W("to_lanes", on_steps(laid_out), 520),
    W("lanes.pack, unpack", on_steps(there_and_back, laid_out), 4),
    W("unroll", unrolled(ja.unroll, "observation"), "a plain recurrent scan", sequential=True),
    W("a plain recurrent scan", unrolled(plain_unroll, "observation"), None),
    W(
        "unroll_successors",
        unrolled(ja.unroll_successors, "observation", "next_observation"),
        4 * ROWS + 10,
        sequential=True,
    ),
    W(
        "unroll_packed",
        on_steps(lambda _, x: ja.unroll_packed(cell, jnp.zeros(16), x), packed),
        3 * ROWS + 15,
        sequential=True,
    ),
    W("successor_values, for each chunk", on_steps(successors), 32, waits=1),
    W("discrete head: sample, log_prob, mode", acting(moves), 8),
    W("discrete head: entropy, kl", judging(moves), 5),
    W("squashed head: sample, log_prob, mode", acting(joints), 7),
    W("squashed head: entropy, kl", judging(joints), 6),
    W("epsilon-greedy: the same", acting(lambda s: MOVES.epsilon_greedy(s.observation, 0.1)), 10),
    W("head.draw_of", on_steps(lambda s: JOINTS.draw_of(s.observation)), 1),
    W("attention_mask", on_steps(lambda s: ja.attention_mask(s.is_first, valid=s.valid)), 4),
    W("FrameStack.init", on_steps(frames), 1),
    W("FrameStack.push", on_steps(lambda s, x: STACK.push(x, first_timestep(s)), frames), 1),
    W("FrameStack.apply", on_steps(stacks, frames), 12),
    W("flatten_batch", on_steps(lambda s: ja.unflatten_batch(*ja.flatten_batch(-s.reward, 2))), 1),
    W("minibatches", on_steps(lambda s, k: ja.minibatches(k, s.flatten().observation, 8), key), 8),
    W("dataset_iterator", on_steps(iterator), 10),
    W("get_next, has_next", next_batch, 14, waits=1),  # To shuffle anew where an epoch ends.
    W("specs, seven functions", on_steps(spec_functions, key), 14),
    W("sample_windows", on_steps(windows, key), 16),
    W("n_step_transition", on_steps(lambda s: ja.n_step_transition(s[:5], 0.99)), 4),
    W("replay: add, sample", replay(add_and_sample, drop=("next_observation", "extras")), 22),
    W("flashbax", flashbax_add_and_sample, None),
    W("replay: add, sample, by priority", replay(add_and_sample, priority_exponent=0.6), 40),
    W("replay: add, sample_transitions", replay(add_and_transitions), 30),
    W("replay: the same, shared and by priority", replay(add_and_transitions, **SHARED), 44),
    W("replay: set_priorities, set_extras", replay(write_back, **SHARED), 24),
    W("replay: sample_future, size", replay(goals, **SHARED), 14),
    W("replay: sample_future, far and stacked", replay(stacked_goals, **SHARED), 14),
    W("replay: add to some lanes, windows", replay(add_some_and_chunks), 30),
    W("replay: load, to_steps", on_steps(loaded), 18),
    W("collect", partial(collect, "eager"), "a plain collection scan", sequential=True),
    W("a plain collection scan", plain_scan, None),
    W("collect, lazy resets", partial(collect, "lazy"), 36 * ROWS, 2 * ROWS, sequential=True),
    W("collect, from the host", collect_from_host, 20 * ROWS, ROWS + 1, sequential=True),
    W("evaluate, for each step", evaluate, 22, waits=1),
    W("a whole PPO update", ppo, 3000, grows=False),
]
