"""A collector compiles the policy unasked, so that must never show in the steps."""

import argparse
import collections
import dataclasses
import functools
import gc
import pickle
import random
import types
import weakref

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import struct

import jaxagents as ja
from tests.oracles import import_nnx

KEY = jax.random.key(0)
RATE = 1.0


def reset(key, params):
    return 0, 0.0


def step(key, t, action, params):
    return t + 1, 0.0, RATE, t == 1, False, {}


class Run:
    def __init__(self, kind="jax"):
        if kind == "jax":
            spec = ja.specs.BoundedTensorSpec((), np.int32, 0, 1)
            self.collector = ja.envs.Collector(reset, step, 1, action_spec=spec)
        else:
            env = pytest.importorskip("gymnasium").make("CartPole-v1").unwrapped
            self.collector = ja.envs.make_collector(env)
        self.state = self.collector.init(KEY)

    def __call__(self, policy, policy_state=None):
        """The policy's extras at two steps."""
        self.state, self.policy_state, steps = self.collector.collect(
            self.state, policy, policy_state, 2
        )
        return np.asarray(steps.extras)[:, 0].tolist()


@pytest.fixture(params=["jax", "host"])
def run(request):
    return Run(request.param)


def show(value, state=None):
    return state, jnp.zeros(1, jnp.int32), jnp.asarray(value, float)[None]


def rate():
    return RATE


class Net(nn.Module):
    @nn.compact
    def __call__(self):
        return rate()


class Base:
    def act(self, *_):
        return show(self.value)


@struct.dataclass
class Weights:
    value: dict


@dataclasses.dataclass(slots=True)
class Slotted:
    value: float

    def __call__(self, *_):
        return show(self.value)


def hides(method):
    return lambda *args: method(*args)


class Agent(Base):
    value = 1.0

    def __init__(self):
        self.nested = {"all": [types.SimpleNamespace(value=1.0)]}

    def act(self, *args):
        return super().act(*args)

    @property
    def doubled(self):
        return 2 * self.value

    def by_property(self, *_):
        return show(self.doubled / 2)

    def by_helper(self, *_):
        return show(value_of(self))

    def by_getattr(self, *_):
        return show(getattr(self, "value", None))

    def by_nest(self, *_):
        return show(sum(each.value for each in self.nested["all"]))

    def by_inner_function(self, *_):
        return show(jax.lax.cond(True, lambda: self.value, lambda: 0.0))

    @hides
    def decorated(self, *_):
        return show(self.value)

    @functools.partial(jax.jit, static_argnums=0)
    def jitted(self, *_):
        return show(self.value)


def value_of(holder):
    return holder.value


GLOBAL_READERS = {
    "itself": lambda *_: show(RATE),
    "helper": lambda *_: show(rate()),
    "branch": lambda *_: show(jax.lax.cond(True, rate, rate)),
    "jitted": jax.jit(lambda *_: show(RATE)),
    "linen": lambda *_: show(Net().apply({})),
    "linen apply": functools.partial(lambda apply, *_: show(apply({})), Net().apply),
}


@pytest.mark.parametrize("name", GLOBAL_READERS)
def test_a_global_is_current(name, monkeypatch):
    run, policy = Run(), GLOBAL_READERS[name]
    assert run(policy) == [1, 1]
    monkeypatch.setitem(globals(), "RATE", 2.0)
    assert run(policy) == [2, 2]


@pytest.mark.parametrize(
    "name",
    [
        "act",
        "by_property",
        "by_helper",
        "by_getattr",
        "by_nest",
        "by_inner_function",
        "decorated",
        "jitted",
    ],
)
def test_self_is_current(name):
    run, agent = Run(), Agent()
    assert run(getattr(agent, name)) == [1, 1]
    agent.value = agent.nested["all"][0].value = 2.0
    assert run(getattr(agent, name)) == [2, 2]


@pytest.mark.parametrize(
    ("holder", "read", "change"),
    [
        ({"w": jnp.ones(())}, lambda x: x["w"], lambda x: x.update(w=jnp.full((), 2.0))),
        ({"a": 1}, lambda x: sum(x.values()), lambda x: x.update(b=1)),
        ([1], sum, lambda x: x.append(1)),
        ({0}, len, lambda x: x.add(1)),
        (collections.deque([1], 1), lambda x: x[-1], lambda x: x.append(2)),
        (np.ones(3), lambda x: x[0], lambda x: x.fill(2)),
        (argparse.Namespace(value=1), value_of, lambda x: setattr(x, "value", 2)),
        (Slotted(1), value_of, lambda x: setattr(x, "value", 2)),
        (Weights({"w": 1}), lambda x: jax.tree.leaves(x)[0], lambda x: x.value.update(w=2)),
    ],
)
def test_what_is_edited_in_place_is_current(holder, read, change):
    run = Run()
    policies = [
        lambda *_: show(read(holder)),
        lambda *_, own=holder: show(read(own)),
        functools.partial(lambda *_, given: show(read(given)), given=holder),
    ]
    assert [run(policy)[0] for policy in policies] == [1, 1, 1]
    change(holder)
    assert [run(policy)[0] for policy in policies] == [2, 2, 2]


def test_a_value_that_only_says_where_to_write_is_current(run):
    def policy(*_):
        parts = [0, 0]
        parts[slot] = 1
        return show(parts[0])

    slot = 0
    assert run(policy) == [1, 1]
    slot = 1
    assert run(policy) == [0, 0]


def test_a_rebound_variable_reaches_every_method(run):
    def policy(*_):
        return None, jnp.zeros(1, jnp.int32), value

    value = jnp.zeros((1, 2))
    assert run(policy) == [[0, 0]] * 2
    value = jnp.ones(1)
    assert run.collector.steps_spec(run.state, policy, None).extras.shape == (1, 1)
    assert run(policy) == [1, 1]


def test_the_environments_own_code_is_current_too(monkeypatch):
    collector, policy = Run().collector, Agent().act
    for reward in (1.0, 3.0):
        monkeypatch.setitem(globals(), "RATE", reward)
        assert collector.evaluate(KEY, policy, None, max_steps=2).mean_return == 2 * reward


def test_what_the_policy_does_not_read_compiles_nothing(run):
    class Busy(Agent):
        @functools.cached_property
        def table(self):
            return np.ones(2)

        def act(self, *_):
            log.append(1)
            return show(self.table[0] * config["rate"] * weights.value["w"] * value_of(self))

    agent, log = Busy(), []
    for count in range(3):
        config, weights = {"rate": float("2"), "step": count}, Weights({"w": 3, "step": count})
        agent.nested = count
        assert run(agent.act) == [6, 6]
    assert len(log) == 1


class Restless:
    def __init__(self):
        self.epsilon, self.memory, self.rng = 1.0, None, np.random.default_rng(0)

    def decays(self, *_):
        self.epsilon *= 0.5
        return show(self.epsilon)

    def remembers(self, _, timestep, key):
        self.memory = timestep.is_first if self.memory is None else self.memory
        return show(0)

    def draws(self, *_):
        return show(self.rng.random())


@pytest.mark.parametrize(
    ("policy", "name"),
    [
        (Restless().decays, "self.epsilon"),
        (Restless().remembers, "self.memory"),
        (Restless().draws, "self.rng"),
        (lambda *_: show(np.random.rand()), "np.random"),
        (lambda *_: show(random.random()), "random"),
    ],
)
def test_what_would_happen_only_once_is_refused(policy, name):
    with pytest.raises(TypeError, match=f"{name}: expected no change.*policy_state"):
        Run()(policy)


def test_a_policy_that_is_made_anew_gets_one_warning_and_is_not_kept(run):
    made = []
    with pytest.warns(UserWarning, match="made anew") as caught:
        for value in range(6):
            policy = functools.partial(lambda *_, value: show(value), value=value)
            made.append(weakref.ref(policy))
            assert run(policy) == [value] * 2
    assert len(caught) == 1 and caught[0].filename == __file__
    assert [each() for each in made] == [None] * 5 + [policy]


def test_a_league_and_equal_copies_get_no_warning():
    @dataclasses.dataclass(frozen=True)
    class Fixed:
        value: float

        def __call__(self, *_):
            return show(self.value)

    run, league = Run(), [Agent() for _ in range(5)]
    assert [run(agent.act)[0] + run(Fixed(2))[0] for agent in league] == [3] * 5


def test_an_agent_is_freed_while_the_collector_lives(run):
    agent = Agent()
    agent.nested["all"][0].owner = agent
    assert run(agent.by_nest) == run(agent.by_helper) == [1, 1]
    alive = weakref.ref(agent)
    del agent
    gc.collect()
    assert alive() is None


def test_a_collector_that_has_run_can_be_pickled(run):
    assert run(Slotted(3)) == pickle.loads(pickle.dumps(run))(Slotted(3)) == [3, 3]


def test_a_state_that_is_edited_in_place_comes_back_changed(run):
    def policy(state, *_):
        state["count"] += 1
        return show(state["count"], state)

    weights = jnp.ones(3)
    assert run(policy, {"count": 0, "weights": weights}) == [1, 2]
    assert run.policy_state["count"] == 2 and run.policy_state["weights"] is weights


def test_nnx_objects_are_updated_in_place_and_stay_shared(run):
    nnx = import_nnx()

    def policy(state, *_):
        state["count"][...] += 1
        state["model"].total += 10
        return show(state["model"].count[...] + state["model"](jnp.ones(30)), state)

    model = nnx.Dropout(0.5, rngs=nnx.Rngs(0))
    model.count, model.weight = nnx.Variable(jnp.zeros(())), nnx.Param(jnp.ones(()))
    model.total = jnp.zeros(())
    state, weight = {"model": model, "count": model.count}, model.weight.get_raw_value()
    seen = np.array(run(policy, state) + run(policy, state))
    assert (
        seen.min(1).tolist() == [1, 2, 3, 4]
        and len(np.unique(seen - seen.min(1)[:, None], axis=0)) == 4
    )
    assert run.policy_state["model"] is model and (model.count[...], model.total) == (4, 40)
    assert model.weight.get_raw_value() is weight
    run.collector.evaluate(KEY, policy, state, max_steps=500)
    assert model.count[...] == 4


def test_a_policy_whose_weights_would_go_stale_is_refused():
    nnx = import_nnx()

    class Agent(nnx.Module):
        def __init__(self):
            self.size = nnx.Param(jnp.ones(()))

        def act(self, timestep, key):
            return show(self.size[...], self)

    run, agent = Run(), Agent()

    class Trainer:
        def __init__(self):
            self.agent = agent

        def act(self, _, timestep, key):
            return self.agent.act(timestep, key)

    wrapped = (
        functools.partial(agent.act),
        functools.partial(Agent.act, self=agent),
        jax.jit(agent.act),
    )
    for policy in (agent.act, *wrapped, Trainer().act):
        with pytest.raises(TypeError, match="policy_state"):
            run(policy)
    for size in (1, 5):
        agent.size[...] = jnp.asarray(size, float)
        assert run(Agent.act, agent) == [size] * 2


def test_nnx_under_the_users_own_transforms():
    nnx = import_nnx()

    def counts(count, *_):
        count[...] += 1
        return show(count[...], count)

    def extras(policy, state):
        return run.collector.collect(run.state, policy, state, 2)[2].extras[:, 0]

    run, count = Run(), nnx.Variable(jnp.zeros(()))
    assert nnx.jit(functools.partial(extras, counts))(count).tolist() == [1, 2]
    assert jax.jit(lambda: extras(lambda x, *_: show(x[...], x), count))().tolist() == [2, 2]
    plain = nnx.State({"count": count})
    assert run(lambda s, *_: show(counts(s["count"])[2][0], s), plain) == [3, 4]
    assert (count[...], run.policy_state["count"][...]) == (2, 4)
    with pytest.raises(TypeError, match="in their places"):
        run(lambda pair, *_: show(0, pair[::-1]), (count, nnx.Variable(jnp.ones(()))))


def test_an_nnx_module_in_a_closure_is_current():
    nnx = import_nnx()

    def policy(*_):
        return show(model(jnp.ones(1))[0])

    layer = nnx.Linear(1, 1, kernel_init=nn.initializers.ones, rngs=nnx.Rngs(0))
    run, model = Run(), nnx.Sequential(layer)
    assert run(policy) == [1, 1]
    layer.bias[...] += 1
    assert run(policy) == [2, 2]
