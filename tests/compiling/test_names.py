"""What a function names is current, what it does not compiles nothing, and a draw is refused.

Each case is run as a policy and as a `function_in_tf1`, and is compared with plain Python.
"""

import argparse
import collections
import dataclasses
import functools
import itertools
import sys
import types
import typing

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import struct
from flax.training.train_state import TrainState

import jaxagents as ja
from tests.oracles import import_nnx

KEY = jax.random.key(0)
TORQUE = 1.0
ENV = ja.envs.Env(
    lambda *_: (0, 0), lambda *_: (0, 0, 0.0, False, False, {}), ja.specs.TensorSpec(())
)


@pytest.fixture
def run():
    collector = ja.envs.make_collector(ENV, 1)
    return collector, collector.init(KEY)


def compiled(read):
    """`read` under `function_in_tf1`, and a list with an item for each trace."""
    traces = []

    def counted():
        traces.append(None)
        return read()

    return ja.function_in_tf1(counted), traces


def as_policy(read, run):
    def policy(*_):
        return None, jnp.full(1, read(), float), None

    return lambda: run[0].collect(run[1], policy, None, 1)[2].action.item()


def keywords(**settings):
    return settings["rate"]


def by_parameters(rate, gain):
    return rate * gain


@dataclasses.dataclass
class Settings:
    rate: float = 1.0
    train_rate: float = 1.0
    step: int = 0

    def __init__(self):
        self.rate, self.train_rate, self.step = 1.0, 1.0, 0

    @staticmethod
    def one():
        return 1.0


def changing(holder, read, name="rate"):
    """A case: what to compile, and the change after which it gives another result."""
    is_item = isinstance(holder, dict | list | np.ndarray)
    return read, functools.partial(holder.__setitem__ if is_item else holder.__setattr__, name, 2.0)


def through_vars():
    args = argparse.Namespace(rate=1.0, gain=1.0)
    return changing(args, lambda: args.gain * sum(vars(args).values()))


def through_a_helper_that_takes_all():
    config, total = {"rate": 1.0, "gain": 1.0}, lambda own: sum(own.values())
    return changing(config, lambda: config["gain"] * total(config))


def through_keywords():
    args = Settings()
    return changing(args, lambda: keywords(**dataclasses.asdict(args)))


def through_parameters():
    config = {"rate": 1.0, "gain": 1.0}
    return changing(config, lambda: config["gain"] * by_parameters(**config))


def by_a_computed_attribute():
    args, phase = Settings(), "train"
    return changing(args, lambda: args.rate * getattr(args, f"{phase}_rate"), "train_rate")


def by_a_computed_key():
    config, layer = {"gain": 1.0, "scale1": 1.0}, 1
    return changing(config, lambda: config["gain"] * config[f"scale{layer}"], "scale1")


def by_a_key_in_a_variable():
    config, name = {"gain": 1.0, "rate": 1.0}, "rate"
    return changing(config, lambda: config["gain"] * config[name])


def by_a_key_that_comes_later():
    config = {"gain": 1.0}
    return changing(config, lambda: config["gain"] * config.get("rate", 1.0))


def by_an_attribute_that_comes_later():
    args = Settings()
    return changing(args, lambda: getattr(args, "boost", 1.0), "boost")


def by_a_stored_method():
    get = (config := {"rate": 1.0}).get
    return changing(config, lambda: get("rate"))


def in_a_config_dict():
    config = pytest.importorskip("ml_collections").ConfigDict({"agent": {"rate": 1.0}})
    return changing(config.agent, lambda: (lambda own: own.agent.get("rate"))(config))


def on_a_function():
    def holder(): ...

    holder.rate = 1.0
    return changing(holder, lambda: holder.rate)


def in_a_long_list():
    schedule = [1.0] * 1000
    return changing(schedule, lambda: schedule[700], 700)


def under_a_view_that_cannot_be_written():
    view = (weights := np.ones(3))[1:]
    view.flags.writeable = False
    return changing(weights, lambda: view[0], 1)


def in_weights_that_a_library_reads():
    variables = {"gain": {"x": 1.0}, "params": {"kernel": jnp.ones((1, 1)), "bias": jnp.zeros(1)}}

    def change():
        variables["params"]["bias"] += 1

    return lambda: variables["gain"]["x"] * nn.Dense(1).apply(variables, jnp.ones(1))[0], change


def in_an_nnx_state():
    nnx = import_nnx()
    graph, state = nnx.split(nnx.Linear(1, 1, rngs=nnx.Rngs(0)))
    change = functools.partial(state["bias"].set_value, jnp.ones(1))
    return lambda: nnx.merge(graph, state)(jnp.zeros(1))[0], change


def through_an_operator():
    class Schedule:
        rate = 1.0

        def __rmul__(self, other):
            return other * self.rate

    schedule = Schedule()
    return changing(schedule, lambda: 3 * schedule)


def in_code_that_is_replaced():
    def read():
        return 1.0

    return read, lambda: setattr(read, "__code__", (lambda: 2.0).__code__)


def in_a_method_that_is_replaced():
    class Agent:
        def rate(self):
            return 1.0

    agent = Agent()
    return lambda: agent.rate(), lambda: setattr(Agent, "rate", lambda _: 2.0)


@pytest.mark.filterwarnings("ignore:policy is compiled again")  # The cases share its code.
@pytest.mark.parametrize(
    "case",
    [
        through_vars,
        through_a_helper_that_takes_all,
        through_keywords,
        through_parameters,
        by_a_computed_attribute,
        by_a_computed_key,
        by_a_key_in_a_variable,
        by_a_key_that_comes_later,
        by_an_attribute_that_comes_later,
        by_a_stored_method,
        in_a_config_dict,
        on_a_function,
        in_a_long_list,
        under_a_view_that_cannot_be_written,
        in_weights_that_a_library_reads,
        in_an_nnx_state,
        through_an_operator,
        in_code_that_is_replaced,
        in_a_method_that_is_replaced,
    ],
)
def test_a_change_is_noticed(case, run):
    read, change = case()
    calls, first = (compiled(read)[0], as_policy(read, run)), read()
    assert [call() for call in calls] == [first] * 2
    change()
    assert read() != first and [call() for call in calls] == [read()] * 2


@pytest.mark.slow  # It empties JAX's caches.
@pytest.mark.lenient
@pytest.mark.filterwarnings("ignore:policy is compiled again")
@pytest.mark.parametrize("programs", [1, 2])
def test_a_64_bit_array_that_is_edited_is_current(programs, run):
    weights, other = np.ones(1), jax.jit(lambda x: x + 1)
    calls = [as_policy(lambda: jnp.ones(1) * weights, run) for _ in range(programs)]
    for weights[0] in (1.0, 2.0, 3.0):
        other(0)
        assert [call() for call in calls] == [weights[0]] * programs
        assert other._cache_size() == 1 or programs > 1


@pytest.mark.slow
@pytest.mark.lenient
def test_a_new_policy_reads_an_edited_64_bit_array_anew(run):
    weights, calls = np.ones(1), []
    for weights[0] in (1.0, 2.0):
        calls.append(as_policy(lambda: jnp.ones(1) * weights, run))
        assert calls[-1]() == weights[0]


def test_a_module_that_is_imported_inside_is_followed(monkeypatch):
    def read():
        from my_settings import rate

        return rate

    monkeypatch.setitem(sys.modules, "my_settings", settings := types.ModuleType("my_settings"))
    call, _ = compiled(read)
    for settings.rate in (1.0, 2.0):
        assert call() == settings.rate


@pytest.mark.parametrize("mode", ["r", "r+"])
def test_a_memory_map_that_another_writes_to_is_current(mode, tmp_path):
    writer = np.memmap(tmp_path / "weights", np.float32, "w+", shape=2)
    weights = np.memmap(tmp_path / "weights", np.float32, mode)
    call, _ = compiled(lambda: float(weights[1]))
    for writer[1] in (1.0, 2.0):
        assert call() == writer[1]


class Tuple(typing.NamedTuple):
    weight: float

    def act(self):
        return self.weight * TORQUE


class Linen(nn.Module):
    @nn.compact
    def __call__(self):
        return TORQUE


@struct.dataclass
class Applied:
    act: typing.Callable = struct.field(pytree_node=False)


def nnx_module():
    class Module(import_nnx().Module):
        def act(self):
            return TORQUE

    return Module()


@pytest.mark.parametrize(
    "make",
    [lambda: Tuple(1.0), lambda: Applied(functools.partial(Linen().apply, {})), nnx_module],
    ids=["method", "static field", "nnx"],
)
def test_the_code_in_a_state_or_an_argument_is_followed(make, run, monkeypatch):
    def policy(agent, *_):
        return agent, jnp.full(1, agent.act()), None

    agent, call = make(), ja.function_in_tf1(lambda agent: agent.act())
    for torque in (1.0, 2.0):
        monkeypatch.setitem(globals(), "TORQUE", torque)
        assert call(agent) == run[0].collect(run[1], policy, agent, 1)[2].action == torque


def beside_counters():
    args, config = Settings(), {"agent": {"gain": 1.0, "update": 0}, "losses": []}

    def go_on(count):
        args.step = config["agent"]["update"] = config["best"] = count
        config["losses"].append(jnp.float32(count))

    def read():
        gain = getattr(jnp, "abs")(config["agent"]["gain"])  # noqa: B009
        return optax.sgd(1.0).update(args.rate * Settings.one() * gain, ((), ()))[0]

    return read, go_on


def in_a_partial():
    config = {"gain": 1.0}
    return functools.partial(lambda own: own["gain"], config), lambda n: config.update(step=n)


def of_a_train_state():
    def go_on(count):
        nonlocal state
        state = state.replace(step=count, params=jnp.full(2, count))

    state = TrainState.create(apply_fn=jnp.exp, params=jnp.zeros(2), tx=optax.sgd(1.0))
    return lambda: jax.tree.map(state.apply_fn, 0.0), go_on


def with_a_callbacks_log():
    log = collections.deque()

    def read():
        jax.debug.callback(lambda x: log.append(x), 1.0)
        return 1.0

    return read, lambda count: count % 2 or log.clear()


@pytest.mark.parametrize(
    "case", [beside_counters, in_a_partial, of_a_train_state, with_a_callbacks_log]
)
def test_an_ordinary_script_compiles_once(case):
    read, go_on = case()
    call, traces = compiled(read)
    for count in range(1, 5):
        call()
        go_on(count)
    assert len(traces) == 1


def test_a_global_that_shares_an_attributes_name_compiles_nothing(monkeypatch):
    args = Settings()
    call, traces = compiled(lambda: args.rate)
    for count in range(3):
        monkeypatch.setitem(globals(), "rate", count)
        assert call() == 1
    assert len(traces) == 1


def of_a_space(make):
    env = (gymnasium := pytest.importorskip("gymnasium")).make("Pendulum-v1")
    env.action_space = make(gymnasium.spaces)
    return lambda: jax.tree.leaves(env.action_space.sample())[0]


def of_an_inner_import():
    import random

    return random.random()


def of_an_iterator(schedule):
    return lambda: next(schedule)


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (lambda: of_a_space(lambda spaces: spaces.Discrete(2)), "env.action_space"),
        (lambda: of_a_space(lambda spaces: spaces.Dict(a=spaces.Discrete(2))), "env.action_space"),
        (lambda: of_an_inner_import, "random"),
        (lambda: of_an_iterator(itertools.cycle([1, 2])), "schedule"),
        (lambda: of_an_iterator(x for x in range(9)), "schedule"),
        (lambda: functools.partial(lambda own: own.pop(), [1.0] * 99), "args"),
    ],
)
def test_a_draw_that_would_be_frozen_is_refused(make, name, run):
    for call in (compiled(make())[0], as_policy(make(), run)):
        with pytest.raises(TypeError, match=f"{name}.*: expected no change"):
            call()


def test_a_callback_may_read_an_iterator():
    count = itertools.count()
    shape = jax.ShapeDtypeStruct((), np.int32)
    call, _ = compiled(lambda: jax.experimental.io_callback(lambda: np.int32(next(count)), shape))
    assert [call(), call()] == [0, 1]


def test_a_clock_on_self_is_refused_though_the_reset_puts_it_back():
    class Corridor:
        def reset(self, *_):
            self.clock = 0
            return 0, 0

        def step(self, *_):
            self.clock += 1
            return 0, 0, 0.0, False, self.clock >= 5, {}

    env = ENV.replace(reset=(corridor := Corridor()).reset, step=corridor.step)
    with pytest.raises(TypeError, match=r"clock: expected no change"):
        ja.envs.make_collector(env, 1).init(KEY)


def test_dropout_in_a_closure_is_refused_with_the_cure(run):
    nnx = import_nnx()
    dropout = nnx.Dropout(0.5, rngs=nnx.Rngs(0))
    with pytest.raises(TypeError, match="Pass the module as the policy's state"):
        as_policy(lambda: dropout(jnp.ones(())), run)()
