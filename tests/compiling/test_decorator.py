import collections
import concurrent.futures
import copy
import dataclasses
import functools
import gc
import inspect
import logging
import tracemalloc
import types
import typing
import weakref

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxagents import Steps, data
from jaxagents.utils import eager_utils
from jaxagents.utils.common import function_in_tf1


class Scaler:
    def __init__(self, factor):
        self.factor = factor

    @function_in_tf1
    def scale(self, x):
        return self.factor * x

    @function_in_tf1(static_argnums=1)
    def tile(self, x, count):
        return jnp.tile(self.scale(x), count)

    @staticmethod
    @function_in_tf1
    def negate(x):
        return -x

    @classmethod
    @function_in_tf1
    def name_length(cls, x):
        return x * len(cls.__name__)


@pytest.mark.parametrize("decorator", [function_in_tf1, function_in_tf1()])
def test_a_function_is_traced_once_and_keeps_its_face(decorator, x64):
    traces = []

    @decorator
    def double(x, y=0):
        """Doubles."""
        traces.append(isinstance(x, jax.core.Tracer))
        return 2 * x + y

    assert [double(1.0), double(2.0), traces] == [2, 4, [True]]
    assert (double.__name__, double.__doc__) == ("double", "Doubles.")
    assert list(inspect.signature(double).parameters) == ["x", "y"]
    assert jax.vmap(jax.grad(double))(jnp.ones(2)).tolist() == [2, 2]


@pytest.mark.parametrize(
    "options", [{"static_argnums": 1}, {"static_argnums": [-1]}, {"static_argnames": "count"}]
)
def test_static_options(options):
    tile = function_in_tf1(**options)(lambda x, count: jnp.tile(x, count))
    assert tile(jnp.ones(1), 3).shape == (3,)


def test_sharding_and_donation_options():
    sharding = jnp.ones(1).sharding
    options = {"in_shardings": (sharding, None), "out_shardings": sharding, "donate_argnums": 1}
    kept, donated = jnp.ones(2), jnp.ones(2)
    assert function_in_tf1(**options)(lambda a, b: a + b)(kept, donated).tolist() == [2, 2]
    assert donated.is_deleted() and not kept.is_deleted()


def test_callables_of_other_kinds():
    for function in (jnp.negative, jax.jit(lambda x: -x), functools.partial(jnp.multiply, -1)):
        assert function_in_tf1(function)(2) == -2
    dense = nn.Dense(2)
    params = function_in_tf1(dense.init)(jax.random.key(0), jnp.ones(3))
    chex.assert_trees_all_close(
        function_in_tf1(dense.apply)(params, jnp.ones(3)), dense.apply(params, jnp.ones(3))
    )


def test_each_owner_is_read_as_it_is_now():
    two, three = Scaler(2), Scaler(3)
    assert [two.scale(1), three.scale(1), Scaler.scale(three, 2)] == [2, 3, 6]
    assert two.tile(jnp.ones(1), 2).tolist() == two.tile(jnp.ones(1), count=2).tolist() == [2, 2]
    assert [two.negate(1), two.name_length(1)] == [-1, 6]
    two.factor = 5
    assert [two.scale(1), copy.copy(two).scale(1), three.scale(1)] == [5, 5, 3]
    assert two.tile(jnp.ones(1), 2).tolist() == [5, 5]


def test_a_closure_is_current_and_one_that_keeps_changing_is_named_once():
    scale = function_in_tf1(lambda x: factor * x)
    with pytest.warns(UserWarning, match="factor keeps changing") as caught:
        for factor in range(8):
            assert scale(1) == factor
    assert len(caught) == 1


def test_a_draw_that_would_be_frozen_is_refused():
    rng = np.random.default_rng(0)
    with pytest.raises(TypeError, match="rng: expected no change"):
        function_in_tf1(lambda x: x + rng.normal())(1.0)


def test_owners_are_not_kept_alive_nor_confused():
    for factor in range(4):
        scaler = Scaler(factor)
        assert scaler.scale(1) == factor
        reference = weakref.ref(scaler)
        del scaler
    gc.collect()
    assert reference() is None


def test_owners_without_weak_references():
    class Pair(typing.NamedTuple):
        factor: int

        @function_in_tf1
        def scale(self, x):
            return self.factor * x

    assert [jax.eval_shape(Pair(np.ones(n)).scale, 1.0).shape for n in range(35)] == [
        (n,) for n in range(35)
    ]


@dataclasses.dataclass(slots=True)
class Slotted:
    count: int = 0


class Stateful:
    shared: typing.ClassVar = []

    def __init__(self):
        self.count, self.log, self.seen = 0, [1], {1}
        self.table = {"inner": collections.Counter(a=2)}
        self.recent = collections.deque([1, 2], maxlen=2)
        self.nested = types.SimpleNamespace(slotted=Slotted())
        self.array = np.zeros(2)

    def run(self, change, x):
        change(self, x)


@pytest.mark.parametrize(
    ("change", "path"),
    [
        (lambda s, x: setattr(s, "count", s.count + x), "self.count"),
        (lambda s, x: setattr(s, "new", x), "self.new"),
        (lambda s, x: delattr(s, "count"), "self.count"),
        (lambda s, x: s.log.append(x), "self.log"),
        (lambda s, x: s.shared.append(x), "self.shared"),
        (lambda s, x: s.seen.add(2), "self.seen"),
        (lambda s, x: s.recent.append(x), "self.recent"),
        (lambda s, x: s.table["inner"].update("a"), "self.table['inner']"),
        (lambda s, x: setattr(s.nested.slotted, "count", x), "self.nested.slotted.count"),
        (lambda s, x: s.array.fill(1), "self.array"),
    ],
)
def test_a_change_to_the_owner_is_refused(change, path, monkeypatch):
    monkeypatch.setattr(Stateful, "shared", [])
    with pytest.raises(TypeError, match=r"nnx\.Module.*return it") as error:
        function_in_tf1(static_argnums=0)(Stateful().run)(change, 1.0)
    assert str(error.value).startswith(path + ":")


@pytest.mark.parametrize("columns", [slice(None), slice(None, None, 2)])
def test_one_number_in_a_large_array_is_noticed_without_a_copy(columns):
    owner = Stateful()
    owner.array = np.zeros((2000, 2000))[:, columns]
    run = function_in_tf1(static_argnums=0)(owner.run)
    run(lambda *_: None, 1.0)
    tracemalloc.start()
    with pytest.raises(TypeError, match=r"self\.array:"):
        run(lambda s, x: s.array[1234:1235, 567].fill(1), 1.0)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < owner.array.nbytes / 4 and owner.array.sum() == 1


def test_another_thread_may_add_to_a_replay_meanwhile():
    row = Steps(np.zeros((1, 3)), None, np.ones(1), np.zeros(1, bool))
    owner = Stateful()
    owner.replay = data.HostReplay(data.ReplayBuffer(8, 1), row)

    def meanwhile(owner, x):
        with concurrent.futures.ThreadPoolExecutor() as pool:
            pool.submit(owner.replay.add, row).result()

    function_in_tf1(static_argnums=0)(owner.run)(meanwhile, 1.0)
    assert owner.replay.to_steps().valid.sum() == 1


def test_a_class_from_exec_is_guarded():
    names = {}
    exec("class Tally:\n    def step(self): self.calls = 1", names)
    with pytest.raises(TypeError, match=r"self\.calls"):
        function_in_tf1(names["Tally"]().step)()


def test_a_static_argument_that_is_edited_in_place_is_read_again():
    class Settings:
        rate = 1.0

    scale = function_in_tf1(static_argnums=0)(lambda settings, x: settings.rate * x)
    settings = Settings()
    assert scale(settings, 3.0) == 3
    settings.rate = 2.0
    assert scale(settings, 3.0) == 6


def test_a_static_argument_is_guarded():
    owner = Stateful()
    with pytest.raises(TypeError, match=r"args\[0\]\.log"):
        function_in_tf1(lambda s, x: s.log.append(x), static_argnums=0)(owner, 1.0)


def test_loggers_cycles_and_linen_modules_are_no_changes():
    class Agent:
        def __init__(self):
            self.logger, self.me, self.nans = logging.getLogger("agent"), self, np.full(2, np.nan)
            self.network = nn.Sequential([nn.Dense(2), nn.relu])

        def act(self, x):
            self.logger.debug("tracing")
            return self.network.apply(self.network.init(jax.random.key(0), x), x)

    assert function_in_tf1(Agent().act)(jnp.ones(3)).shape == (2,)


@pytest.mark.parametrize(
    ("args", "options", "message"),
    [
        ((), {"autograph": False}, r"TensorFlow's autograph.*jax\.lax\.cond"),
        ((), {"input_signature": []}, "ShapeDtypeStruct"),
        ((), {"jit_compile": True}, "always compiles"),
        ((), {"reduce_retracing": True}, "once for each shape"),
        ((3,), {}, "expected one function, found 3"),
        ((lambda x: x,), {"static_argnum": 0}, "static_argnum"),
    ],
)
def test_bad_options(args, options, message):
    with pytest.raises(TypeError, match=message):
        function_in_tf1(*args, **options)


def test_tf_agents_loop():
    iterator = eager_utils.dataset_iterator(data.ArrayDataset(np.arange(4), 2))
    step = function_in_tf1(eager_utils.get_next)
    iterator, first = step(iterator)
    assert [first.tolist(), step(iterator)[1].tolist()] == [[0, 1], [2, 3]]
