"""A host environment inside compiled programs, and all that can go wrong there."""

import copy
import gc
import os
import pickle
import signal
import subprocess
import sys
import textwrap
import threading
import time
import weakref
from functools import partial

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jaxagents as ja
from tests.envs.ways import WAYS, collect, compiled

gymnasium = pytest.importorskip("gymnasium")
KEY, Failure = jax.random.key(0), jax.errors.JaxRuntimeError
traced_ways = pytest.mark.parametrize("way", WAYS[1:])


class Counter(gymnasium.Env):
    """Shows how many steps it has taken, so that a lost or repeated one is plain to see."""

    observation_space = gymnasium.spaces.Box(0, np.inf, ())
    action_space = gymnasium.spaces.Box(-9, 9, ())

    def __init__(self, on_step=None):
        self.on_step, self.t = on_step, 0

    def reset(self, seed=None, options=None):
        self.t = 0
        return np.float32(0), {}

    def step(self, action):
        self.t += 1
        if self.on_step:
            self.on_step(self.t)
        return np.float32(self.t), float(action), False, False, {}


def still(state, timestep, key):
    return state, jnp.zeros(len(timestep.valid)), None


def scaled(weight, timestep, key):
    return weight, weight * timestep.observation, None


def started(env=None, **options):
    env = env or Counter()
    collector = ja.envs.make_collector(env, **options)
    return env, collector, collector.init(KEY)


def seen(steps):
    return steps.observation.ravel().tolist()


@traced_ways
@pytest.mark.lenient
@pytest.mark.parametrize("mode", ["list", "NextStep", "SameStep", "Disabled"])
def test_the_two_calls_take_turns_and_give_the_same_steps(way, mode):
    def make():
        one = partial(gymnasium.make, "CartPole-v1", max_episode_steps=18)
        if mode == "list":
            return started([one(), one()], action_repeat=2, max_episode_steps=8)[1:]
        return started(gymnasium.vector.SyncVectorEnv([one] * 2, autoreset_mode=mode))[1:]

    def policy(calls, timestep, key):
        assert timestep.env_state is None
        return calls + 1, jax.random.randint(key, (2,), 0, 2), timestep

    collector, state = make()
    end, _, whole = collector.collect(state, policy, 0, 60)
    assert whole.terminated.any() and whole.truncated.any()
    (collector, state), calls, parts = make(), 0, []
    traced = compiled(way, lambda state, calls: collector.collect(state, policy, calls, 5))
    for _ in range(6):
        state, calls, first = traced(state, calls)
        state, calls, second = collector.collect(state, policy, calls, 5)
        parts += [first, second]
    assert calls == 60
    chex.assert_trees_all_equal(jax.tree.map(lambda *x: jnp.concatenate(x), *parts), whole)
    chex.assert_trees_all_equal(state.timestep, end.timestep)


@traced_ways
def test_every_dtype_crosses_whole(way, x64):
    values = {
        "bool": np.array([True, False, True]),
        "uint8": np.uint8([[255], [1], [7]]),
        "int16": np.int16(-300),
        "float16": np.float16([0.1, -np.inf]),
        "empty": np.zeros((0, 2), np.float32),
        "int64": np.int64(-(2**40) if x64 else -5),
        "float64": np.float64([1 + 2**-40 * x64, np.nan]),
    }

    class Echo(gymnasium.Env):
        observation_space = action_space = gymnasium.spaces.Dict(
            {name: gymnasium.spaces.Box(0, 1, x.shape, x.dtype) for name, x in values.items()}
        )

        def reset(self, seed=None, options=None):
            return values, values

        def step(self, action):
            np.testing.assert_equal(action, values)
            return action, 0.0, False, False, action

    def echo(_, timestep, key):
        return None, timestep.observation, None

    _, collector, state = started(Echo(), info_fn=lambda info: info)
    steps = collect(way, collector, state, echo, None, 2)[2]
    for tree in (steps.action, steps.next_observation, steps.info):
        np.testing.assert_equal(jax.tree.map(lambda x: np.asarray(x)[1, 0], tree), values)


@traced_ways
def test_it_runs_in_every_kind_of_control_flow_and_traces_once(way):
    env, collector, state = started()

    def two(state):
        state, _, steps = collector.collect(state, still, None, 2)
        return state, steps

    chex.clear_trace_counter()

    @partial(compiled, way, donate_argnums=0)
    @chex.assert_max_traces(n=1)
    def program(state, limit, once_more):
        state, steps = jax.lax.scan(lambda state, _: two(state), state, length=3)
        state = jax.lax.while_loop(
            lambda state: state.timestep.observation[0] < limit, lambda x: two(x)[0], state
        )
        return jax.lax.cond(once_more, lambda x: two(x)[0], lambda x: x, state), steps

    state, steps = program(state, 9.0, False)
    assert seen(steps) == [0, 1, 2, 3, 4, 5] and env.t == 10
    state, steps = program(two(state)[0], 0.0, True)
    assert seen(steps) == [12, 13, 14, 15, 16, 17] and env.t == 20


@traced_ways
def test_steps_whose_results_are_thrown_away_are_taken_and_only_when_the_program_runs(way):
    env, collector, state = started()

    def program():  # Nothing in it is a tracer.
        collector.collect(state, still, None, 3)

    jax.make_jaxpr(program)()
    assert env.t == 0
    compiled(way, program)()
    with pytest.raises(ValueError, match="moved on"):
        collector.collect(state, still, None, 1)
    assert env.t == 3


@traced_ways
def test_a_stale_state_is_refused_and_takes_no_step(way):
    env, collector, old = started()
    three = compiled(way, lambda state: collector.collect(state, still, None, 3))
    new = collector.collect(old, still, None, 1)[0]
    with pytest.raises(Failure, match="moved on"):
        three(old)
    # Another collector's, which has counted as far.
    other = Counter(lambda t: setattr(other, "t", 50))
    _, second, foreign = started(other)
    with pytest.raises(Failure, match="moved on"):
        three(second.collect(foreign, still, None, 1)[0])
    assert env.t == 1 and seen(three(new)[2]) == [1, 2, 3]


@traced_ways
@pytest.mark.parametrize("use", ["side by side", "in a loop"])
def test_a_state_that_one_program_uses_twice_is_refused(way, use):
    env, collector, state = started()

    def program(state):
        def once(*_):
            return None, collector.collect(state, still, None, 3)[2]

        return [once(), once()] if use == "side by side" else jax.lax.scan(once, None, length=2)

    with pytest.raises(Failure, match="moved on"):
        compiled(way, program)(state)
    assert seen(collector.collect(collector.init(KEY), still, None, 2)[2]) == [0, 1] and env.t == 2


@traced_ways
def test_two_collectors_share_a_program(way):
    (_, one, first), (_, other, second) = started(), started([Counter(), Counter()])

    def step(states, _):
        a, b = one.collect(states[0], still, None, 2), other.collect(states[1], still, None, 1)
        return (a[0], b[0]), (a[2], b[2])

    _, (a, b) = compiled(way, partial(jax.lax.scan, step, length=3))((first, second))
    assert seen(a) == [0, 1, 2, 3, 4, 5] and seen(b) == [0, 0, 1, 1, 2, 2]


def fail(t):
    raise OSError("The arm is stuck")


_on_import = threading.local()
_on_import.arm = "left"
_double = jax.jit(lambda x: 2 * x)


@traced_ways
@pytest.mark.parametrize(
    ("act", "message"),
    [(fail, "OSError: The arm is stuck"), (_double, r"(?s)call collect outside jit.*no_execution")],
)
def test_an_environments_error_arrives_and_init_recovers(way, act, message):
    _double(3)  # So that it is compiled already.
    env, collector, state = started(Counter(lambda t: t == 3 and act(t)))
    five = compiled(way, lambda state: collector.collect(state, still, None, 5))
    with pytest.raises(Failure, match=message):
        five(state)
    assert env.t == 3
    with pytest.raises(ValueError, match=r"(?s)from before .*Error.*call init"):
        collector.collect(state, still, None, 1)
    env.on_step = None
    assert seen(five(collector.init(KEY))[2]) == [0, 1, 2, 3, 4]


def test_the_eager_call_stays_on_the_callers_thread_where_jax_may_be_used():
    threads = set()
    _, collector, state = started(Counter(lambda t: threads.add((_on_import.arm, int(_double(1))))))
    collector.collect(state, still, None, 3)
    assert threads == {("left", 2)}


@pytest.mark.parametrize("vector", [False, True])
def test_an_environment_that_draws_is_refused_under_a_trace_alone(vector):
    env = Counter()
    env.render_mode = "human"
    _, collector, state = started(gymnasium.vector.SyncVectorEnv([lambda: env]) if vector else env)
    with pytest.raises(ValueError, match=r"render_mode='human'.*outside jit"):
        collect("by copy", collector, state, still, None, 1)
    assert collector.steps_spec(state, still, None).shape == (1, 1)
    assert seen(collector.collect(state, still, None, 2)[2]) == [0, 1]


def late(state):
    """`state`, and a zero from a program that is still running, for which another must wait."""

    @jax.jit
    def work(x):
        return jnp.minimum(jax.lax.fori_loop(0, 20, lambda _, x: jnp.tanh(x @ x), x)[0, 0], 0)

    return state, work(jnp.ones((400, 400)))


@pytest.mark.parametrize("devices", [1, 4], ids=["in place", "by copy"])
def test_a_jitted_call_returns_only_when_its_steps_have_been_taken(devices, monkeypatch):
    monkeypatch.setattr(jax, "local_device_count", lambda: devices)
    env, collector, state = started(Counter(lambda t: time.sleep(0.002)))
    program = jax.jit(lambda state, weight: collector.collect(state, scaled, weight, 20))
    for calls in (1, 2, 3):
        state = program(*late(state))[0]
        assert env.t == 20 * calls


def test_keys_in_the_extras_compile_nothing_for_each_length(monkeypatch):
    def policy(state, timestep, key):
        return *still(state, timestep, key)[:2], (key[None], jax.random.key_data(key)[None])

    _, collector, state = started()
    monkeypatch.delattr(jnp, "stack")
    keys, data = collector.collect(state, policy, None, 5)[2].extras
    chex.assert_trees_all_equal(jax.random.key_data(keys), data)


@pytest.mark.parametrize("then", ["init", "collect", "collect from before", "a rival's init"])
def test_what_follows_a_running_program_waits_for_it(then):
    env, collector, state = started(Counter(lambda t: time.sleep(0.002)))
    program = jax.jit(lambda state, weight: collector.collect(state, scaled, weight, 20))
    state = program(*late(state))[0]
    after, _, steps = program(*late(state))
    if then == "collect":
        assert seen(collector.collect(after, still, None, 2)[2]) == [40, 41]
    elif then == "collect from before":
        with pytest.raises(ValueError, match="moved on"):
            collector.collect(state, still, None, 1)
    else:
        (collector if then == "init" else ja.envs.make_collector(env)).init(KEY)
        assert env.t == 0
    assert seen(steps) == list(range(20, 40))


def test_an_eager_call_does_not_overtake_a_program_on_another_device():
    _, collector, state = started()
    program = jax.jit(lambda state, weight: collector.collect(state, scaled, weight, 20)[2])
    collector.collect(state, still, None, 1)
    for _ in range(2):  # The second time, nothing is left to compile.
        state = collector.init(KEY)
        with jax.default_device(jax.devices("cpu")[1]):
            steps = program(*late(jax.device_put(state, jax.devices("cpu")[1])))
        with pytest.raises(ValueError, match="moved on"):
            collector.collect(state, still, None, 1)
        assert seen(steps) == list(range(20))


@traced_ways
def test_an_init_on_another_thread_stops_a_program(way):
    under_way = threading.Event()
    env, collector, state = started(Counter(lambda t: (under_way.set(), time.sleep(0.001))))
    fresh = []
    rival = threading.Thread(
        target=lambda: under_way.wait(60) and fresh.append(collector.init(KEY))
    )
    rival.start()
    with pytest.raises(Failure, match="moved on"):
        collect(way, collector, state, still, None, 50_000)
    rival.join()
    assert env.t == 0 and seen(collector.collect(fresh[0], still, None, 2)[2]) == [0, 1]


@traced_ways
def test_a_program_outlives_its_collector_and_then_frees_the_environment(way):
    env, collector, state = started()
    held, alive = [collector], (weakref.ref(collector), weakref.ref(env))
    program = compiled(way, lambda state: held[0].collect(state, still, None, 2))
    state = program(state)[0]
    del env, collector, held[:]
    gc.collect()
    assert alive[0]() is None and seen(program(state)[2]) == [2, 3]
    del program
    gc.collect()
    assert alive[1]() is None


def test_a_pickled_collector_goes_on_under_jit():
    _, collector, state = started(gymnasium.make_vec("CartPole-v1", 2, max_episode_steps=3))

    def push(_, timestep, key):
        return None, jnp.ones(2, int), None

    state = collect("in place", collector, state, push, None, 3)[0]
    assert not state.timestep.valid.any()
    copy = pickle.loads(pickle.dumps((collector, state)))
    due = collector.collect(state, push, None, 5)[2]
    chex.assert_trees_all_equal(collect("in place", *copy, push, None, 5)[2], due)


def test_a_copy_and_a_trace_wait_for_a_running_program():
    class Agent:
        @ja.function_in_tf1
        def learn(self, x):
            time.sleep(0.05)
            return x + 1

    agent = Agent()
    agent.env, collector, state = started(Counter(lambda t: time.sleep(0.005)))
    program = jax.jit(lambda state, weight: collector.collect(state, scaled, weight, 20)[0])
    state = program(*late(jax.block_until_ready(program(*late(state)))))
    assert agent.learn(1) == 2
    twin, state = copy.deepcopy((collector, program(*late(state))))
    steps = twin.collect(state, still, None, 1)[2]
    assert (steps.observation.item(), steps.next_observation.item()) == (60, 61)


def test_an_error_that_was_dealt_with_does_not_come_back():
    _, collector, state = started(Counter(fail))
    program = jax.jit(lambda state, weight: collector.collect(state, scaled, weight, 1))
    for _ in range(2):  # Only the second call is quick enough to start before its input is ready.
        with pytest.raises(Failure, match="stuck"):
            jax.block_until_ready(program(*late(state)))
        state = collector.init(KEY)
        jax.effects_barrier()


@pytest.mark.parametrize("kind", ["threefry2x32", "rbg", "unsafe_rbg"])
def test_both_calls_agree_for_any_key_and_an_edited_state(kind):
    def policy(_, timestep, key):
        return None, jax.random.uniform(key, (1,)) + timestep.previous_action, key[None]

    def play(way):
        collector = ja.envs.make_collector(Counter())
        state = collector.init(jax.random.key(0, impl=kind))
        state = state.replace(timestep=state.timestep.replace(previous_action=jnp.ones(1)))
        steps = collect(way, collector, state, policy, None, 3)[2]
        return steps.action, jax.random.key_data(steps.extras)

    chex.assert_trees_all_close(play("in place"), play("eager"))


def test_an_agent_that_holds_its_collector_compiles_once():
    class Agent:
        def __init__(self):
            self.env, self.collector, _ = started()

        @ja.function_in_tf1
        def play(self, state):
            traces.append(1)
            return self.collector.collect(state, still, None, 2)

    agent, traces = Agent(), []
    state = agent.collector.init(KEY)
    for _ in range(3):
        state, _, steps = agent.play(state)
    assert seen(steps) == [4, 5] and len(traces) == 1


def test_what_would_step_it_several_times_at_once_is_refused():
    env, collector, state = started()

    def play(weight):
        return collector.collect(state, scaled, weight, 2)[2].reward

    for mapped in (jax.vmap(play), jax.jit(jax.vmap(jax.jit(play)))):
        with pytest.raises(ValueError, match="a vmap over it"):
            mapped(jnp.ones(2))
    with pytest.raises(ValueError, match="a vmap over it"):
        jax.vmap(lambda x: collector.collect(x, still, None, 1))(
            jax.tree.map(lambda x: x[None], state)
        )
    mesh = jax.make_mesh((2,), ("x",), devices=jax.devices("cpu")[:2])
    with pytest.raises(ValueError, match="a shard_map"):
        jax.shard_map(play, mesh=mesh, in_specs=PartitionSpec(), out_specs=PartitionSpec())(1.0)
    assert env.t == 0 and play(3.0).ravel().tolist() == [0, 3]


@pytest.mark.parametrize("verb", ["init", "evaluate", "record"])
def test_the_other_verbs_are_host_only(verb):
    env, collector, state = started()
    state = collector.collect(state, still, None, 1)[0]
    arguments = {"init": (), "evaluate": (still, None), "record": (still, None, id)}[verb]
    options = {} if verb == "init" else {"max_steps": 2}
    with pytest.raises(TypeError, match="host only"):
        jax.jit(lambda: getattr(collector, verb)(KEY, *arguments, **options))()
    assert env.t == 1


def test_a_gradient_reaches_the_extras_but_is_refused_through_the_environment():
    env, collector, state = started()
    with pytest.raises(ValueError, match=r"no gradient through.*stop_gradient"):
        jax.grad(lambda w: collector.collect(state, scaled, w, 3)[2].reward.sum())(1.0)

    def policy(weight, timestep, key):
        action = weight * timestep.observation
        return weight, jax.lax.stop_gradient(action), action

    state = collector.init(KEY)
    slope = jax.grad(lambda w: collector.collect(state, policy, w, 4)[2].extras.sum())(1.0)
    assert slope == 0 + 1 + 2 + 3 and env.t == 4


@pytest.mark.usefixtures("on_cpu")
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_program_on_several_devices_takes_each_step_once(kind):
    env, collector, state = started()
    mesh = jax.make_mesh((2,), ("x",), (kind,), devices=jax.devices("cpu")[:2])
    weight = jax.device_put(2.0, NamedSharding(mesh, PartitionSpec()))
    steps = jax.jit(lambda state, w: collector.collect(state, scaled, w, 3)[2])(state, weight)
    assert steps.reward.ravel().tolist() == [0, 2, 4] and env.t == 3


@pytest.mark.usefixtures("on_cpu")
@pytest.mark.parametrize("devices", [1, 4])
def test_only_a_lone_cpu_gets_the_experimental_callback(devices, monkeypatch):
    monkeypatch.setattr(jax, "local_device_count", lambda: devices)
    _, collector, state = started()
    text = jax.jit(lambda state: collector.collect(state, still, None, 2)).lower(state).as_text()
    assert ("xla_buffer_python" in text) == (devices == 1)


def script(body, devices=1):
    """Runs it as a user's program: in a process of its own."""
    head = """
        import os, resource, signal, threading, time
        import gymnasium, jax, jax.numpy as jnp, numpy as np
        import jaxagents as ja

        class Counter(gymnasium.Env):
            observation_space = action_space = gymnasium.spaces.Box(-np.inf, np.inf, ())
            def reset(self, seed=None, options=None):
                self.t = 0
                return np.float32(0), {}
            def step(self, action):
                self.t += 1
                return np.float32(self.t), 1.0, False, False, {}

        def policy(w, timestep, key):  # With a large `w`, XLA moves the loop to its own threads.
            return jnp.tanh(w @ w), w[0, :1], None

        collector, KEY = ja.envs.make_collector(env := Counter()), jax.random.key(0)

        @jax.jit
        def run(state, w, rounds):
            def round(_, carry):
                return collector.collect(carry[0], policy, carry[1], 20)[:2]
            return jax.lax.fori_loop(0, rounds, round, (state, w))[0]
    """
    code = textwrap.dedent(head) + textwrap.dedent(body)
    # A test runner in the background may ignore the signal, which its children would inherit.
    code = f"import signal; signal.signal({signal.SIGINT}, signal.default_int_handler)\n{code}"
    env = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)}
    done = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, timeout=280)
    assert done.returncode == 0, done.stderr.decode()[-3000:]


@pytest.mark.slow
def test_ctrl_c_stops_the_loop_wherever_it_runs_and_init_recovers():
    script("""
        def press():
            os.kill(os.getpid(), signal.SIGINT)

        slow = jax.jit(lambda x, w: w + (x @ x @ x)[0, 0])
        for size in (2, 400):
            for is_ready in (True, False):
                w, x = jnp.ones((size, size)), jnp.zeros((600, 600))
                state = jax.block_until_ready(run(collector.init(KEY), slow(x, w), 1))
                threading.Timer(0.3, press).start()
                try:
                    try:
                        jax.block_until_ready(run(state, w if is_ready else slow(x, w), 10**9))
                    except jax.errors.JaxRuntimeError as error:
                        assert "KeyboardInterrupt" in str(error)
                except KeyboardInterrupt:
                    jax.tree.leaves(state)  # As saving it would.
                run(collector.init(KEY), w, 2).timestep.observation.block_until_ready()
                assert env.t == 40

        def lasts_a_second(state):
            env.step = lambda action: (time.sleep(0.05), Counter.step(env, action))[1]
            return jax.block_until_ready(run(state, w, 1))

        # One that was dealt with earlier, or that the user handles, stops nothing.
        state = collector.init(KEY)
        try:
            press(), time.sleep(1)
        except KeyboardInterrupt:
            state = lasts_a_second(state)
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
        signal.signal(signal.SIGINT, lambda *_: None)
        threading.Timer(0.1, press).start()
        lasts_a_second(state)
        assert env.t == 40

        # A program that a finished thread has left running does not abort the exit.
        del env.step
        state, x = collector.init(KEY), jnp.zeros((600, 600))
        worker = threading.Thread(target=lambda: run(state, slow(x, w), 50))
        worker.start()
        worker.join()
        time.sleep(0.3)
    """)


@pytest.mark.slow
def test_one_ctrl_c_raises_once_and_spoils_nothing():
    script("""
        def step(action):
            if env.t == 5:
                os.kill(os.getpid(), signal.SIGINT)
            time.sleep(0.002)
            return Counter.step(env, action)

        slow = jax.jit(lambda x, w: w + (x @ x @ x)[0, 0])
        for size in (2, 400):
            for is_ready in (True, False):
                for rounds in (1, 10**9):
                    w, x = jnp.ones((size, size)), jnp.zeros((600, 600))
                    state = run(collector.init(KEY), slow(x, w), 0)
                    env.step = step
                    try:
                        state = run(state, w if is_ready else slow(x, w), rounds)
                        time.sleep(1)
                    except (KeyboardInterrupt, jax.errors.JaxRuntimeError) as error:
                        assert "KeyboardInterrupt" in repr(error)
                        taken = env.t
                        time.sleep(0.1)
                        jax.effects_barrier()
                        assert env.t == taken and w.any() and state.timestep.valid.all()
                    else:
                        raise AssertionError
                    del env.step
    """)


@pytest.mark.slow
def test_large_frames_reach_a_program_on_as_many_devices_as_cores():
    script(
        """
        if hasattr(os, "sched_setaffinity"):
            os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
        frame = np.ones((256, 256), np.float32)
        env.observation_space = gymnasium.spaces.Box(0, 1, frame.shape)
        env.reset, env.step = lambda seed: (frame, {}), lambda _: (frame, 0, False, False, {})
        collector = ja.envs.make_collector(env)
        mesh = jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Auto,))
        state, w = collector.init(KEY), jax.device_put(jnp.eye(2), jax.NamedSharding(mesh, jax.P()))
        for _ in range(30):
            state = run(state, w, 1)
    """,
        devices=2,
    )


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads its memory from Linux's proc")
def test_a_million_steps_take_no_more_memory():
    script("""
        state, w, sizes = collector.init(KEY), jnp.ones((2, 2)), []
        for _ in range(100):
            state = jax.block_until_ready(run(state, w, 500))
            with open("/proc/self/statm") as file:
                sizes.append(int(file.read().split()[1]) * resource.getpagesize())
        assert env.t == 10**6 == state.timestep.observation[0]
        assert sizes[-1] - sizes[9] < 2e6, sizes
    """)
