"""What is particular to each JAX suite. Its wrappers take effect, or are refused by name."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxagents as ja
from tests.envs.test_suites import KEY, LANES, assert_cartpole_physics, random_policy, step_keys

pytestmark = pytest.mark.lenient
suites = pytest.mark.suites


def run(env, rows, **options):
    collector = ja.envs.make_collector(env, LANES, **options)
    steps = collector.collect(collector.init(KEY), random_policy(collector), None, rows)[2]
    return jax.device_get(steps)


def rewrapped(env):
    """The same environment, with its functions replaced."""
    env = ja.envs.adapt(env)
    return env.replace(reset=functools.partial(env.reset), step=functools.partial(env.step))


class Forwards:
    def __init__(self, env):
        self._env = env

    def __getattr__(self, name):
        return getattr(self._env, name)


def assert_logs_last_returns(steps):
    """The info is the return of the last episode that ended."""
    running, last = np.zeros((2, *steps.reward.shape[1:]))
    ended = steps.terminated | steps.truncated
    assert ended.sum(0).min() >= 2
    for t, lanes in enumerate(ended):
        running += steps.reward[t]
        last[lanes], running[lanes] = running[lanes], 0
        np.testing.assert_allclose(steps.info[t], last, rtol=1e-5)


# gymnax


def cartpole():
    return pytest.importorskip("gymnax").make("CartPole-v1")[0]


def test_gymnax_cartpole_mapped_over_seeds_and_parameters(x64):
    env, params = pytest.importorskip("gymnax").make("CartPole-v1")
    collector = ja.envs.GymnaxCollector(env, 4)
    policy = random_policy(collector)

    def run(key, limit):
        state = collector.init(key, params.replace(max_steps_in_episode=limit))
        return collector.collect(state, policy, None, 100)[2]

    steps = jax.jit(jax.vmap(run))(jax.random.split(KEY), jnp.array([15, 20]))
    assert_cartpole_physics(steps)
    assert jax.vmap(lambda s: s.position.max())(steps).tolist() == [14, 19]


def test_gymnax_wrappers_apply_and_new_parameters_compile_nothing():
    env, params = pytest.importorskip("gymnax").make("Catch-bsuite")
    from gymnax.wrappers.purerl import FlattenObservationWrapper

    collector = ja.envs.GymnaxCollector(FlattenObservationWrapper(env), 2)
    chex.clear_trace_counter()
    policy, state = chex.assert_max_traces(random_policy(collector), 1), collector.init(KEY)
    state, _, steps = collector.collect(state, policy, None, 8)
    chex.assert_shape([steps.observation, steps.next_observation], (8, 2, 50))
    assert not steps.truncated.any()
    ja.specs.validate(collector.observation_spec, steps.observation)
    state = state.replace(env_params=params.replace(max_steps_in_episode=2))
    assert collector.collect(state, policy, None, 8)[2].truncated.any()


def centred(env):
    from gymnax.wrappers.purerl import GymnaxWrapper

    class Centred(GymnaxWrapper):
        def reset(self, key, params):
            observation, state = self._env.reset(key, params)
            return observation, (state, jnp.zeros(4))

        def step(self, key, state, action, params):
            inner, mean = state
            x, inner, *rest, info = self._env.step(jax.random.split(key)[0], inner, action, params)
            info = info | {"final_observation": info["final_observation"] - mean}
            return x - mean, (inner, 0.9 * mean + 0.1 * x), *rest, info

    return Centred(env)


def sticky(env):
    from gymnax.wrappers.purerl import StickyActionWrapper

    return StickyActionWrapper(env, 0.3)


def overridden(env):
    class Doubled(type(env)):
        def step(self, *args):
            observation, state, reward, *rest = super().step(*args)
            return observation, state, 2 * reward, *rest

    return Doubled()


def jitted(env):
    env.step = jax.jit(env.step)
    return env


def nested(env):
    class Nested(type(env)):
        """A wrapper that is an `Environment`, and pays the number of steps so far."""

        def __init__(self):
            self.env = env

        def reset(self, key, params):
            observation, state = self.env.reset(key, params)
            return observation, (state, 0.0)

        def step(self, key, state, action, params):
            observation, inner, _, *rest = self.env.step(key, state[0], action, params)
            return observation, (inner, state[1] + 1), state[1], *rest

    return Nested()


def skipping(env):
    from gymnax.wrappers.purerl import GymnaxWrapper

    class Skipping(GymnaxWrapper):
        def step(self, key, state, action, params):
            keys = jax.random.split(key)
            first = self._env.step(keys[0], state, action, params)
            x, state, reward, *rest = self._env.step(keys[1], first[1], action, params)
            pick = functools.partial(jnp.where, first[3] | first[4])
            return jax.tree.map(pick, first, (x, state, first[2] + reward, *rest))

    return Skipping(env)


@pytest.mark.parametrize("wrap", [jitted, overridden, sticky, centred, nested, skipping])
def test_gymnax_gives_the_steps_of_its_own_loop(wrap):
    env = wrap(cartpole())
    collector = ja.envs.make_collector(env, LANES)
    state = collector.init(KEY)
    steps = jax.device_get(collector.collect(state, random_policy(collector), None, 50)[2])

    def own_step(carry, action):
        keys = step_keys(state.replace(_count=carry[1]))
        step = jax.vmap(lambda *x: env.step(*x, env.default_params))
        observation, env_state, *numbers, info = step(keys, carry[0], action)
        return (env_state, carry[1] + 1), (observation, info["final_observation"], *numbers)

    seen, *due = jax.lax.scan(own_step, (state.env_state, state._count), steps.action)[1]
    found = [steps.next_observation, steps.reward, steps.terminated, steps.truncated]
    chex.assert_trees_all_close((steps.observation[1:], found), (seen[:-1], due), atol=1e-4)
    assert steps.terminated.any()


def test_gymnax_is_the_same_opened_or_lazy_and_its_final_state_is_true():
    steps = run(cartpole(), 50)
    chex.assert_trees_all_close(steps, run(rewrapped(cartpole()), 50, resets="lazy"), atol=1e-5)
    collector = ja.envs.make_collector(sticky(cartpole()), LANES)
    angle = lambda state: state.env_state.theta  # noqa: E731
    film = collector.record(KEY, random_policy(collector), None, angle, max_steps=99)
    assert (abs(film.next_observation[film.terminated]) > 0.2).sum() == LANES


@pytest.mark.parametrize(
    ("inner", "outer", "options"),
    [
        (None, None, {"max_episode_steps": 12}),
        (None, None, {"max_episode_steps": 5, "action_repeat": 3}),
        (None, rewrapped, {}),
        (skipping, None, {"max_episode_steps": 7}),
        (centred, None, {"max_episode_steps": 6, "action_repeat": 2}),
    ],
)
def test_gymnaxs_log_sees_every_episode(inner, outer, options):
    env = inner(cartpole()) if inner else cartpole()
    from gymnax.wrappers import LogWrapper

    env = outer(LogWrapper(env)) if outer else LogWrapper(env)
    assert_logs_last_returns(
        run(env, 99, info_fn=lambda x: x["returned_episode_returns"], **options)
    )


def test_a_restart_shares_no_key_with_a_wrapper():
    env = ja.envs.adapt(cartpole())

    def step(key, *args):
        key, own = jax.random.split(key)
        *results, _, info = env.step(key, *args)
        return *results, jax.random.uniform(own) < 0.2, info

    steps = run(env.replace(step=step), 99)
    assert np.ptp(steps.observation[1:, :, 0][steps.truncated[:-1]]) > 0.08
    for made in (env, sticky(cartpole())):
        collector = ja.envs.make_collector(made, LANES, max_episode_steps=1)
        with jax.debug_key_reuse(True):
            collector.collect(collector.init(jax.random.key(0)), random_policy(collector), None, 2)


def test_a_gymnax_wrappers_attributes_are_current():
    env = cartpole()
    from gymnax.wrappers.purerl import GymnaxWrapper, LogWrapper

    class Scaled(GymnaxWrapper):
        def step(self, *args):
            observation, state, reward, *rest = self._env.step(*args)
            return observation, state, self.scale * reward, *rest

    scaled = Scaled(env)
    scaled.scale = 1.0
    collector = ja.envs.make_collector(LogWrapper(scaled), LANES)
    state, policy = collector.init(KEY), random_policy(collector)
    for scaled.scale in (1.0, 5.0):
        assert (collector.collect(state, policy, None, 1)[2].reward == scaled.scale).all()


def test_what_a_gymnax_override_carries_over_an_end_is_never_dropped():
    class Carries(type(cartpole())):
        def step(self, key, state, *args):
            observation, later, *rest = super().step(key, state, *args)
            return observation, later.replace(x=state.x), *rest

    for env in (Carries(), nested(cartpole())):
        with pytest.raises(TypeError, match=f"{type(env).__name__}.*pass a `restart`"):
            run(rewrapped(env), 1)
    assert (run(rewrapped(overridden(cartpole())), 30).reward == 2).all()


def test_what_gymnax_cannot_be_trusted_with_is_named():
    env = cartpole()
    from gymnax.wrappers.purerl import GymnaxWrapper

    class Shifted(GymnaxWrapper):
        def step(self, *args):
            observation, *rest = self._env.step(*args)
            return observation + 1, *rest

    class Dead(GymnaxWrapper):
        def step_env(self, *args):
            raise NotImplementedError

    with pytest.raises(ValueError, match="final_observation"):
        run(Shifted(env), 1)
    with pytest.raises(TypeError, match=r"Dead\.step_env"):
        run(Dead(env), 1)
    opened = rewrapped(centred(env))
    with pytest.raises(TypeError, match=r"Centred.*pass a `restart`"):
        run(opened, 1)
    afresh = opened.replace(restart=lambda key, _, params: opened.reset(key, params))
    assert run(afresh, 50).terminated.any()


# JaxMARL


def spread(cls=None):
    from jaxmarl.environments import SimpleSpreadMPE

    return (cls or SimpleSpreadMPE)(max_steps=3)


class Bonus(Forwards):
    def step(self, *args):
        seen, state, rewards, dones, info = self._env.step(*args)
        return seen, state, {a: r + 100 for a, r in rewards.items()}, dones, info


class Counting(Forwards):
    """Counts its steps, and allows only the first action at odd ones."""

    def reset(self, key):
        seen, state = self._env.reset(key)
        return seen, (0, state)

    def step(self, key, state, actions):
        seen, inner, rewards, dones, _ = self._env.step(key, state[1], actions)
        return seen, (state[0] + 1, inner), rewards, dones, state[0]

    def get_avail_actions(self, state):
        return {a: (jnp.arange(5) == 0) | (state[0] % 2 == 0) for a in self.agents}


@suites
@pytest.mark.parametrize("limit", [None, 2])
def test_jaxmarls_wrappers_apply_and_outlive_an_episode(limit):
    from jaxmarl.wrappers.baselines import JaxMARLWrapper, LogWrapper

    options = dict(max_episode_steps=limit, info_fn=lambda info: info["returned_episode_returns"])
    steps = run(LogWrapper(Bonus(spread())), 9, **options)
    assert_logs_last_returns(steps)
    assert steps.reward.min() > 50 and not steps.terminated.any()

    counted = run(JaxMARLWrapper(Counting(spread())), 9, **options | {"info_fn": lambda n: n})
    assert counted.info[:, 0].tolist() == list(range(9))
    assert counted.observation["action_mask"][:, 0, 0].sum(-1).tolist() == [5, 1] * 4 + [5]
    np.testing.assert_array_equal(counted.truncated, steps.truncated)
    fresh = [x.observation["observation"][x.is_first] for x in (counted, steps)]
    np.testing.assert_allclose(*fresh, atol=1e-6)


@suites
def test_a_jaxmarl_override_applies_without_its_auto_reset():
    class Shaped(type(spread())):
        def step(self, *args):
            return Bonus(super()).step(*args)

    shaped, plain = run(spread(Shaped), 9), run(spread(), 9)
    chex.assert_trees_all_close(shaped, plain.replace(reward=plain.reward + 100), atol=1e-4)


@suites
def test_an_end_before_mpes_limit_is_a_termination():
    class Goal(type(spread())):
        def step_env(self, *args):
            seen, state, rewards, dones, info = super().step_env(*args)
            return seen, state, rewards, dict.fromkeys(dones, state.step == 2), info

    assert run(spread(Goal), 4).terminated[:, 0].tolist() == [0, 1, 0, 1]


@suites
def test_what_jaxmarl_cannot_be_trusted_with_is_named():
    from jaxmarl.wrappers.baselines import CTRolloutManager, JaxMARLWrapper

    class Resets(JaxMARLWrapper):
        def step(self, key, state, actions):
            *now, rewards, dones, info = self._env.step(key, state, actions)
            pick = functools.partial(jnp.where, dones["__all__"])
            return *jax.tree.map(pick, list(self._env.reset(key)), now), rewards, dones, info

    class Stashed(JaxMARLWrapper):
        def __init__(self, env):
            self._env, self.step = env, env.step

    class Rewinds(type(spread())):
        def step(self, key, state, actions):
            return super().step(key, state, actions, reset_state=state)

    with pytest.raises(TypeError, match="reset_state"):
        run(spread(Rewinds), 1)
    for env in (Resets(spread()), Stashed(spread()), CTRolloutManager(spread(), 2)):
        with pytest.raises(TypeError, match=type(env).__name__):
            run(env, 1)


@suites
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["storm", "storm_2p", "storm_np"])
def test_storm_gives_each_agent_its_own(name):
    import jaxmarl

    game = jaxmarl.make(name)
    env, moves = ja.envs.adapt(game), jnp.array([1, 2])
    state = jax.jit(env.reset)(KEY, None)[0]
    seen = jax.jit(env.step)(KEY, state, moves, None)[1]["observation"]
    due = jax.jit(game.step_env)(KEY, state, (moves[0], moves[1]))[0]
    if name == "storm":
        due = {"observation": due["observations"], "inventory": due["inventory"].T}
    elif name == "storm_2p":
        due = jax.tree.map(lambda *x: jnp.stack(x), *due)
    chex.assert_trees_all_equal(seen, due)


@suites
def test_in_hanabi_the_mover_alone_is_active():
    import jaxmarl

    seen = run(jaxmarl.make("hanabi"), 16).observation
    np.testing.assert_array_equal(seen["active"], seen["action_mask"][..., :-1].any(-1))
    assert (seen["active"].sum(-1) == 1).all()


# Brax and Playground


@suites
def test_brax_lanes_have_their_own_physics():
    from brax import envs

    env = envs.get_environment("inverted_pendulum", backend="spring")
    axes = jax.tree.map(lambda _: None, env.sys).tree_replace({"actuator.gear": 0})
    gears = env.sys.tree_replace({"actuator.gear": jnp.array([[0.0], [100.0]])})
    collector = ja.envs.make_collector(env, 2, env_params_axes=axes)
    steps = collector.collect(collector.init(KEY, gears), random_policy(collector), None, 4)[2]
    speed = abs(steps.next_observation[..., 2])
    assert speed[:, 0].max() < 0.02 < speed[:, 1].max()


def stumble():
    from brax.envs.base import Env, State

    class Stumble(Env):
        """It is done at its third step alone, as a body that falls and bounces."""

        observation_size, action_size, backend = 1, 1, "none"

        def reset(self, rng):
            return State(None, jnp.zeros(1), jnp.zeros(()), jnp.zeros(()), {}, {})

        def step(self, state, action):
            done = (state.obs[0] == 2).astype(float)
            return state.replace(obs=state.obs + 1, reward=jnp.ones(()), done=done)

    return Stumble()


@suites
def test_braxs_repeat_loses_no_end_and_outer_wrappers_see_it_whole():
    from brax.envs.wrappers import training

    class Squared(training.AutoResetWrapper):
        def step(self, state, action):
            state = super().step(state, action)
            return state.replace(reward=state.reward**2)

    timed = training.EpisodeWrapper(training.VmapWrapper(stumble()), 100, 2)
    for env, rewards in [(timed, [2, 1] * 2), (Squared(timed), [4, 1] * 2)]:
        steps = run(env, 4)[:, 0]
        assert steps.next_observation[:, 0].tolist() == [2, 3] * 2
        assert (steps.reward.tolist(), steps.terminated.tolist()) == (rewards, [0, 1] * 2)
    assert run(timed, 3, action_repeat=1).reward[:, 0].tolist() == [1, 1, 1]

    judged = training.EvalWrapper(training.wrap(stumble(), 100))
    first = lambda info: info["eval_metrics"].episode_metrics["reward"]  # noqa: E731
    assert run(judged, 5, info_fn=first, max_episode_steps=2).info[:, 0].tolist() == [1, 2, 2, 2, 2]


@suites
def test_a_brax_wrapper_may_swap_the_model_but_not_stash_a_step():
    from brax.envs.base import Wrapper

    class Paid(type(stumble())):
        sys = 1.0

        def step(self, state, action):
            return super().step(state, action).replace(reward=jnp.float32(self.sys))

    class Swaps(Wrapper):
        def step(self, state, action):
            self.unwrapped.sys, before = 10.0, self.unwrapped.sys
            state, self.unwrapped.sys = self.env.step(state, action), before
            return state

    class Stashed(Wrapper):
        def __init__(self, env):
            self.env, self.step = env, env.step

    assert (run(Swaps(Paid()), 2).reward == 10).all()
    with pytest.raises(TypeError, match="Stashed"):
        run(Stashed(Paid()), 1)


@suites
def test_an_auto_reset_of_ones_own_is_refused():
    import jumanji
    from brax.envs.base import Wrapper
    from gymnax.wrappers.brax import GymnaxToBraxWrapper
    from jumanji.wrappers import AutoResetWrapper

    class Rewinds(Wrapper):
        def step(self, state, action):
            state = self.env.step(state, action)
            return state.replace(obs=jnp.where(state.done, 0, state.obs))

    class Harder(AutoResetWrapper):
        def _auto_reset(self, state, timestep):
            raise NotImplementedError

    for env in (
        Rewinds(stumble()),
        Harder(jumanji.make("Snake-v1")),
        GymnaxToBraxWrapper(cartpole()),
    ):
        with pytest.raises(TypeError, match=type(env).__name__):
            run(env, 1)


@suites
def test_playgrounds_config_holds_and_its_info_outlives_an_episode_only_in_its_wrapper():
    from mujoco_playground import MjxEnv, State, wrapper
    from mujoco_playground._src.dm_control_suite.cartpole import default_config

    class Levels(MjxEnv):
        action_size, xml_path, mj_model, mjx_model = 1, None, None, None

        def reset(self, rng):
            goal = jax.random.uniform(rng)
            return State(goal, goal, jnp.zeros(()), jnp.zeros(()), {}, {"level": 0, "goal": goal})

        def step(self, state, action):
            state.info["level"] += 1
            return state.replace(reward=jnp.ones(()))

    env = Levels(default_config(), {"action_repeat": 2, "episode_length": 3})
    wrap = functools.partial(wrapper.wrap_for_brax_training, env, 3, 2)
    going_on, afresh = [2, 4, 6, 8], [2, 4, 2, 4]
    for made, levels in (env, afresh), (wrap(), going_on), (wrap(full_reset=True), afresh):
        steps = run(made, 4, info_fn=lambda info: info)[:, 0]
        assert (steps.truncated.tolist(), steps.info["level"].tolist()) == ([0, 1] * 2, levels)
        assert steps.info["goal"].tolist() == steps.observation.tolist()
    assert steps.info["AutoResetWrapper_done_count"].tolist() == [0, 1, 1, 2]

    def drawn_level(key, params):
        state, observation = opened.reset(key, params)
        return state.replace(info=state.info | {"level": state.info["goal"]}), observation

    opened = ja.envs.adapt(env)
    steps = run(opened.replace(reset=drawn_level), 4, info_fn=lambda info: info["level"])
    np.testing.assert_allclose((steps.info - steps.observation)[:, 0], afresh, rtol=1e-5)


@suites
@pytest.mark.filterwarnings("ignore")
def test_playground_on_warp_follows_its_own_step_through_a_checkpoint(tmp_path):
    import orbax.checkpoint as ocp
    from mujoco_playground import registry

    env = registry.load("CartpoleBalance")
    collector = ja.envs.make_collector(env, LANES, max_episode_steps=2)
    policy, own = random_policy(collector), jax.jit(jax.vmap(env.step))
    state = collector.init(KEY)
    for t in range(4):
        with ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(tmp_path / str(t), state)
        before = state.env_state
        state, _, row = collector.collect(ja.restore(tmp_path / str(t), state), policy, None, 1)
        due = own(before, row.action[0])
        chex.assert_trees_all_close(
            (row.next_observation[0], row.reward[0]), (due.obs, due.reward), atol=1e-5
        )
        assert (state.env_state.data.time == 0).all() == row.truncated.all() == (t % 2 == 1)


# Clocks that the agent cannot see, and agents who finish


@suites
def test_a_hidden_clock_truncates():
    import jumanji
    import pgx

    steps = run(jumanji.make("PacMan-v1", time_limit=3), 3)
    assert steps.truncated[2].all() and not steps.terminated.any()
    env = ja.envs.adapt(pgx.make("minatar-freeway"))
    late = env.reset(KEY, None)[0].replace(_terminate_timer=jnp.int32(0))
    assert jax.jit(env.step)(KEY, late, 0, None)[3:5] == (False, True)


@suites
def test_jumanji_says_which_agents_have_finished():
    import jumanji

    name = next(x for x in jumanji.registered_environments() if "Connector" in x)
    collector = ja.envs.make_collector(jumanji.make(name), LANES, info_fn=lambda x: x["discount"])
    steps = collector.collect(collector.init(KEY), random_policy(collector), None, 30)[2]
    assert steps.info.shape == steps.reward.shape == (30, LANES, len(collector.agents))
    stuck = ~steps.next_observation.action_mask[..., 1:].any(-1)
    assert stuck.any() and not steps.info[stuck].any() and steps.info.any()


@suites
def test_a_craftax_override_is_reached():
    from craftax.craftax_env import make_craftax_env_from_name as make

    class Bonused(type(make("Craftax-Classic-Symbolic-v1", True))):
        def step(self, *args):
            observation, state, reward, done, info = super().step(*args)
            return observation, state, reward, done, info | {"bonus": 1.0}

    env = ja.envs.adapt(Bonused())
    state = jax.jit(env.reset)(KEY, env.params)[0]
    state, *_, truncated, info = jax.jit(env.step)(
        KEY, state, 0, env.params.replace(max_timesteps=1)
    )
    assert (state.timestep, truncated, info["bonus"]) == (1, True, 1)


@suites
def test_what_an_adapter_cannot_do_is_named():
    import pgx

    with pytest.raises(TypeError, match="num_envs"):
        ja.envs.make_collector(pgx.make("tic_tac_toe"))
    with pytest.raises(TypeError, match="alone, with num_envs"):
        ja.envs.make_collector([pgx.make("tic_tac_toe")])
    with pytest.raises(ValueError, match="env_params"):
        ja.envs.make_collector(pgx.make("tic_tac_toe"), 2).init(KEY, {"size": 4})
