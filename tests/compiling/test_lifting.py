import copy
import functools
import types

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import errors

from jaxagents.utils.common import function_in_tf1
from tests.oracles import import_nnx

nnx = import_nnx()


class Agent(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.network = nnx.Sequential(
            nnx.Linear(3, 4, rngs=rngs),
            nnx.BatchNorm(4, rngs=rngs),
            nnx.Dropout(0.1, rngs=rngs),
            nnx.Linear(4, 1, rngs=rngs),
        )
        self.optimizer = nnx.Optimizer(self.network, optax.sgd(0.05, 0.5), wrt=nnx.Param)

    def train(self, x, y):
        loss, grads = nnx.value_and_grad(lambda net: jnp.mean((net(x) - y) ** 2))(self.network)
        self.optimizer.update(self.network, grads)
        return loss


class Counter(nnx.Module):
    def __init__(self, start=0.0):
        self.count = nnx.Variable(jnp.float32(start))

    def add(self, amount=1):
        self.count[...] += amount
        return self.count[...]

    @function_in_tf1
    def scale(self, x):
        return self.count[...] * x

    @function_in_tf1(static_argnums=0)
    def add_length(self, text):
        return self.add(len(text))

    __call__ = add


def test_an_agent_trains_as_it_does_under_flax_s_own_jit():
    x = np.random.default_rng(0).normal(size=(16, 3)).astype(np.float32)
    y = x.sum(1, keepdims=True)
    agent, twin, oracle = Agent(), Agent(), nnx.jit(Agent.train)
    train = function_in_tf1()(agent.train)
    losses = [train(x, y) for _ in range(6)]
    chex.assert_trees_all_close(losses, [oracle(twin, x, y) for _ in range(6)], rtol=1e-4)
    numbers = nnx.Not(nnx.RngKey)
    chex.assert_trees_all_close(nnx.state(agent, numbers), nnx.state(twin, numbers), atol=1e-5)
    assert losses[-1] < losses[0] / 2
    assert agent.optimizer.step[...] == 6


def test_state_is_read_afresh_with_one_trace_for_all_instances(x64):
    traces = []

    class Traced(Counter):
        @function_in_tf1()
        def step(self):
            traces.append(1)
            return self.add()

    first, second = Traced(), Traced(10)
    assert [first.step(), first.step(), second.step(), Traced.step(first)] == [1, 2, 11, 3]
    first.count[...] = jnp.float32(100)
    assert first.step() == 101
    assert len(traces) == 1


def test_numbers_skip_self_and_match_names():
    counter = Counter()
    assert [counter.add_length("abc"), counter.add_length(text="de")] == [3, 5]


def test_a_callable_module_is_its_own_owner():
    counter = Counter()
    call = function_in_tf1(counter)
    assert [call(), call(2), counter.count[...]] == [1, 3, 3]


def test_arguments_are_updated_wherever_they_are_and_stay_shared():
    @function_in_tf1
    def bump(nest, *, variable):
        nest["a"].add(1)
        nest["b"][0].add(10)
        variable[...] += 100
        return nest["a"], Counter(7)

    counter = Counter()
    for expected in (111, 222):
        same, new = bump({"a": counter, "b": [counter]}, variable=counter.count)
        assert same is counter
        assert (counter.count[...], new.add()) == (expected, 8)


def test_a_read_only_method_works_under_transforms():
    counter, x = Counter(2), jnp.arange(3.0)
    chex.assert_trees_all_close(jax.vmap(counter.scale)(x), 2 * x)
    chex.assert_trees_all_close(jax.lax.map(counter.scale, x), 2 * x)
    assert jax.grad(counter.scale)(1.0) == 2
    assert (
        nnx.grad(lambda c: c.scale(5.0), argnums=nnx.DiffState(0, True))(counter)["count"][...] == 5
    )


def test_a_read_only_owner_may_change_its_argument_under_a_transform():
    class Teacher(Counter):
        @function_in_tf1
        def teach(self, pupil):
            pupil.note = self.count[...] + pupil.add()

    def lesson(start):
        pupil = Counter(start)
        teacher.teach(pupil)
        return pupil.note

    teacher = Teacher(10)
    assert jax.vmap(lesson)(jnp.arange(2.0)).tolist() == [11, 12]


@pytest.mark.parametrize("change", [Counter.add, lambda c, x: setattr(c, "last", x)])
def test_an_update_under_a_foreign_transform_fails_and_spoils_nothing(change):
    counter = Counter(1)
    with pytest.raises(errors.TraceContextError):
        jax.vmap(lambda x: function_in_tf1(change)(counter, x))(jnp.ones(2))
    assert counter.add() == 2


@pytest.mark.parametrize("pytree", [True, False])
def test_attributes_are_written_back(pytree):
    class Busy(nnx.Module, pytree=pytree):
        def __init__(self):
            self.array, self.calls, self.doomed = jnp.zeros(2), 0, 1
            self.pair = nnx.data((jnp.zeros(()), jnp.ones(())))
            self.left, self.right = Counter(1), Counter(2)

        @function_in_tf1
        def step(self):
            self.array += 1
            self.calls += 1
            self.pair = (self.pair[0] + 2, self.pair[1])
            self.left, self.right = self.right, self.left
            self.seen = nnx.Intermediate(self.array.sum())
            self.left.count.set_metadata(tag="left")
            vars(self).pop("doomed", None)

    busy = Busy()
    left, right = busy.left, busy.right
    for _ in range(3):
        busy.step()
    assert (busy.array.tolist(), busy.calls, busy.pair[0]) == ([3, 3], 3, 6)
    assert busy.seen[...] == 6
    assert busy.left is right and busy.right is left
    assert left.count.tag == "left" and not hasattr(busy, "doomed")


def test_a_list_of_the_module_can_grow():
    counter = Counter()
    counter.history = nnx.List()
    record = function_in_tf1(lambda c: c.history.append(c.add()))
    for _ in range(3):
        record(counter)
    assert list(counter.history) == [1, 2, 3]


def test_eval_mode_is_seen():
    dropout = nnx.Dropout(0.5, rngs=nnx.Rngs(0))
    call, x = function_in_tf1(dropout), jnp.ones(64)
    assert (call(x) != call(x)).any()
    dropout.eval()
    chex.assert_trees_all_equal(call(x), x)


def test_compiled_methods_stored_on_the_module_can_call_each_other():
    class Stored(Counter):
        def __init__(self):
            super().__init__()
            self.fast_add = function_in_tf1()(self.add)
            self.twice = function_in_tf1()(self._twice)

        def _twice(self):
            self.fast_add()
            return self.scale(self.fast_add())

    stored = Stored()
    assert [stored.twice(), stored.twice(), stored.fast_add()] == [4, 16, 5]


def test_a_copy_has_its_own_state():
    counter = Counter(1)
    twin = copy.deepcopy(counter)
    assert [twin.add_length("ab"), counter.count[...]] == [3, 1]


def test_donation_spares_the_module():
    counter, x = Counter(2), jnp.ones(3)
    result = function_in_tf1(donate_argnums=(0, 1))(lambda c, x: c.scale(x))(counter, x)
    assert x.is_deleted() and result.tolist() == [2, 2, 2] and counter.add() == 3


def test_a_static_list_is_guarded():
    class Logging(Counter):
        @function_in_tf1
        def step(self):
            self.log.append(self.add())

    module = Logging()
    module.log = []
    with pytest.raises(TypeError, match=r"self\.log: expected no change"):
        module.step()
    assert module.count[...] == 0


def test_settings_that_are_edited_in_place_are_read_again():
    class Settings:
        rate, unread = 1.0, 0

    class Scaled(Counter):
        def __init__(self):
            super().__init__()
            self.settings, self.rates = Settings(), [1.0]
            self.parts = (types.SimpleNamespace(rate=1.0),)

        @function_in_tf1
        @chex.assert_max_traces(4)
        def step(self):
            self.add()
            return self.settings.rate * self.rates[0] * self.parts[0].rate

    model = Scaled()
    model.step()
    model.settings.unread = 1
    assert model.step() == 1
    model.settings.rate = 2.0
    assert model.step() == 2
    model.rates[0] = 3.0
    assert model.step() == 6
    model.parts[0].rate = 5.0
    assert model.step() == 30
    assert model.count[...] == 5


def test_weights_that_would_go_stale_are_refused():
    class Holder:
        def __init__(self, held):
            self.held = held

        def act(self, x):
            return x

    counter = Counter()
    for held, path in [
        (counter, r"self\.held"),
        ({"nets": [counter]}, r"self\.held\['nets'\]\[0\]"),
        (Holder(counter.count), r"self\.held\.held"),
        (counter.scale, r"self\.held\.__self__"),
    ]:
        with pytest.raises(TypeError, match=path + ": .*go stale.*nnx.Module"):
            function_in_tf1(Holder(held).act)(1.0)
    with pytest.raises(TypeError, match=r"partial\.args\[0\]: .*go stale"):
        function_in_tf1(functools.partial(lambda c, x: c.scale(x), counter))(1.0)
    counter.helper = Holder(Counter())
    with pytest.raises(TypeError, match=r"self\.helper\.held: .*go stale"):
        counter.scale(1.0)
