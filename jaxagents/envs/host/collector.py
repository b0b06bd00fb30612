"""`HostCollector`: steps from an environment that runs on the host, eagerly or under a trace."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, lru_cache, partial
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxagents._core.arrays import as_arrays
from jaxagents._core.checks import check_like
from jaxagents._core.draws import is_key
from jaxagents._core.errors import is_traced, mistake
from jaxagents._core.packets import ByteFormat, to_bytes
from jaxagents._core.pytrees import pytree
from jaxagents._core.rows import mask
from jaxagents._core.types import PyTree
from jaxagents._core.unstable import in_shard_map, is_tracing, wait_for_programs
from jaxagents.compiling.programs import Programs, Watched
from jaxagents.envs import compiled_loop, evaluation
from jaxagents.envs.base import BaseCollector, CollectorState
from jaxagents.envs.evaluation import Evaluation
from jaxagents.envs.host.env import EnvList, HostEnv, refuse_drawing
from jaxagents.envs.host.interrupts import CTRL_C
from jaxagents.envs.host.lanes import HostLanes, TracedLanes, outcome_before
from jaxagents.envs.outcome import Outcome, steps_from
from jaxagents.envs.policy import Policy, TimeStep, act, policy_programs
from jaxagents.envs.policy_state import Carried, changed_leaves, split
from jaxagents.history.fields import Fields
from jaxagents.history.steps import Steps


@pytree
@dataclasses.dataclass(frozen=True)
class HostState(CollectorState):
    """Single-use, since the environment's own state is hidden in it and moves on."""

    env_state: None = dataclasses.field(default=None, init=False)
    env_params: None = dataclasses.field(default=None, init=False)
    _elapsed: None = dataclasses.field(default=None, init=False, repr=False)
    _stamp: Any  # Equals `HostLanes.stamp` while this is the latest state.

    _child_names: ClassVar[Any] = ["timestep", "key", "_count", "_stamp"]

    def replace(self, /, **changes: Any) -> Self:
        for name in ("env_state", "env_params"):
            _require_none(changes.pop(name, None), name)
        return dataclasses.replace(self, **changes)

    def _flatten(self) -> tuple[list[Any], None]:
        CTRL_C.forget()  # A state is flattened whenever a program is about to start from it.
        return [self.timestep, self.key, self._count, self._stamp], None

    @classmethod
    def _unflatten(cls, _: None, children: Sequence[Any]) -> Self:
        # A state is unflattened as a program returns it, so this is where that call can wait.
        if isinstance(stamp := children[-1], jax.Array) and not is_traced(stamp):
            CTRL_C.wait_for(stamp)
        return cls(*children)


class HostCollector(BaseCollector):
    """Collects from an environment that runs on the host. Only `collect` can be traced."""

    def __init__(self, env: HostEnv, info_fn: Callable[[Any], PyTree] | None) -> None:
        self._lanes = HostLanes(env, info_fn)
        self.num_envs, self.agents, self.action_spec = env.num_envs, env.agents, env.action_spec

    @property
    def observation_spec(self) -> PyTree:
        """One lane's observation."""
        return self._lanes.env.observation_spec

    def _start(self, key: jax.Array, env_params: PyTree, lanes: int) -> HostState:
        if is_tracing():
            subject = "A host collector's init, evaluate or record is host only"
            fix = "Call it outside, and trace collect alone."
            raise TypeError(mistake(subject, "eager code", "a trace", fix))
        check_lanes(lanes, self.num_envs)
        _require_none(env_params, "env_params")
        key, seed_key = jax.random.split(key)
        seed = int(jax.random.randint(seed_key, (), 0, 2**30, "int32"))
        timestep, stamp = self._lanes.reset(seed)
        return HostState(timestep, key, np.uint32(0), np.uint32(stamp))

    def _collect(
        self, state: CollectorState, policy: Policy, carried: Carried, num_steps: int
    ) -> tuple[HostState, Steps]:
        """Under a trace, the compiled loop calls back for each step."""
        if not isinstance(state, HostState):
            due = "that of a host collector's init or collect"
            raise ValueError(mistake("state", due, type(state).__name__))
        with self._programs.of(policy, (state.key, carried.leaves)) as played:
            if not is_tracing():
                return played.eager(state, carried, num_steps)
            if in_shard_map():
                found, fix = "a shard_map", "Collect outside it, and shard the steps."
                raise ValueError(mistake("collect", "one use of a host environment", found, fix))
            refuse_drawing(self._lanes.env)
            CTRL_C.start()
            later, changed, steps = played.compiled(state, carried.plain, num_steps)
        carried.update(changed)
        return later, steps

    def _evaluate(
        self, state: HostState, policy: Policy, carried: Carried, episodes: int, max_steps: int
    ) -> Evaluation:
        so_far = evaluation.no_episodes(jax.device_get(state.timestep), episodes)
        with self._programs.of(policy, None) as played:
            rows = played.rows(state, carried)
            while evaluation.playing(so_far, max_steps).any():
                so_far = evaluation.with_step(so_far, next(rows), max_steps)
        return jax.device_put(so_far.result())

    def _record(
        self, start: Any, policy: Policy, carried: Carried, view: Any, max_steps: int
    ) -> Steps:
        if not isinstance(env := self._lanes.env, EnvList):
            fix = "A vector hides its lanes. Make a collector from a list: [make(), make()]."
            raise ValueError(mistake("record", "single environments", "a vector", fix))
        state = start()
        playing, rows = np.ones(self.num_envs, bool), list[Fields]()
        views: list[list[PyTree]] = [[] for _ in playing]

        def look() -> None:
            for lane in np.flatnonzero(playing):
                views[lane].append(_viewed(view, env.given[lane]))

        look()
        env.watch = look
        try:
            with self._programs.of(policy, None) as loops:
                played = loops.rows(state, carried)
                # Lanes that have ended play on unseen, as they do in `evaluate`.
                while playing.any() and len(rows) < max_steps:
                    row = next(played) | {"valid": playing, "is_first": playing & (not rows)}
                    rows.append(mask(playing, row | {"next_observation": None}))
                    playing &= ~(row["terminated"] | row["truncated"])
        finally:
            del env.watch
        columns = jax.tree.map(lambda *x: _padded(x, max_steps), *rows)
        columns["observation"] = _film([own[:-1] for own in views], max_steps)
        columns["next_observation"] = _film([own[1:] for own in views], max_steps)
        return Steps._unchecked(jax.device_put(columns))

    def steps_spec(self, state: CollectorState, policy: Policy, policy_state: PyTree) -> Steps:
        """It takes no step, so it works too where `collect` cannot be traced."""
        with self._programs.of(policy, (state.key, policy_state)) as played:
            return played.compiled.eval_shape(state, split(policy_state)[0], 1)[2]

    @cached_property
    def _programs(self) -> "Programs[_HostLoops]":
        return policy_programs(partial(_HostLoops, self._lanes))


class _HostLoops:
    """The two loops over one environment with one policy.

    The eager one appends the action's bytes to each packet, since the next timestep has a
    `previous_action`. Its `format` is that of the two together.
    """

    def __init__(self, lanes: HostLanes, policy: Watched) -> None:
        self._lanes = lanes
        self.compiled = jax.jit(partial(_compiled, lanes, policy), static_argnums=2)
        one_act = partial(_act, policy, lanes.env.action_spec)
        self._act = lru_cache(32)(lambda *static: jax.jit(partial(one_act, *static)))
        # The last state's packet and key are cached: making them costs as much as several steps.
        self._timestep: TimeStep | None = None
        self._key: jax.Array | None = None
        self._packet = b""
        self.format: Any = None

    def eager(self, state: HostState, carried: Carried, num_steps: int) -> tuple[HostState, Steps]:
        played, extras = self.play(state, carried), []
        rows = np.empty((num_steps + 1, len(self._packet)), np.uint8)
        rows[0].data[:] = packet = self._packet
        for row in rows[1:]:
            packet, own = next(played)
            row.data[:] = packet
            extras.append(own)
        stacked = None if extras[0] is None else jax.tree.map(_stacked, *extras)
        timestep, steps = _rollout(self.format, rows, stacked)
        self._timestep, self._packet = timestep, packet
        count, stamp = ((int(x) + num_steps) % 2**32 for x in (state._count, state._stamp))
        return HostState(timestep, state.key, np.uint32(count), np.uint32(stamp)), steps

    def rows(self, state: HostState, carried: Carried) -> Iterator[Fields]:
        """Rows without end, as NumPy arrays."""
        for packet, extras in self.play(state, carried):
            outcome, action = self.format.unpack(np.frombuffer(packet, np.uint8))
            yield outcome.results() | {"action": action, "extras": jax.device_get(extras)}

    def play(self, state: HostState, carried: Carried) -> Iterator[tuple[bytes, PyTree]]:
        """Each `next` takes a step on this thread, and gives its packet and the policy's extras."""
        wait_for_programs()
        lanes, timestep, stamp = self._lanes, state.timestep, int(state._stamp)
        lanes.require_latest(stamp)
        if timestep is not self._timestep:
            outcome = outcome_before(timestep, stamp, lanes.env.has_filler)
            parts = outcome, timestep.previous_action
            packet = to_bytes(parts).tobytes()
            with lanes.lock:
                lanes.resume(ByteFormat.of(outcome), packet)
            self._timestep, self._packet, self.format = timestep, packet, ByteFormat.of(parts)
        if state.key is not self._key:
            self._words = jax.random.key_data(state.key).tolist()
            self._key, self._kind = state.key, jax.random.key_impl(state.key)
        return self._steps(int(state._count), stamp, carried)

    def _steps(self, count: int, stamp: int, carried: Carried) -> Iterator[tuple[bytes, PyTree]]:
        lanes, packet, program = self._lanes, self._packet, None
        while True:
            program = program or self._act(self.format, self._kind, carried.structure)
            words = np.array([*self._words, count % 2**32], np.uint32)
            seen = np.frombuffer(packet, np.uint8)
            changed, rebuilt, action, extras = program(carried.leaves, words, seen)
            carried.update(changed)
            if rebuilt:
                carried.hold(*rebuilt)
                program = None
            action = list(map(np.asarray, action))
            with lanes.lock:
                packet = b"".join([lanes.step(stamp, action), *map(np.ndarray.tobytes, action)])
                count, stamp = count + 1, lanes.stamp
            yield packet, extras


def _stacked(*rows: jax.Array) -> Any:
    """In NumPy, since JAX would compile a program with an argument for each row."""
    if not is_key(rows[0]):
        return np.array(rows)
    data: Any = np.array([jax.random.key_data(key) for key in rows])
    return jax.random.wrap_key_data(data, impl=jax.random.key_impl(rows[0]))


def _compiled(
    lanes: HostLanes, policy: Watched, state: HostState, policy_state: PyTree, num_steps: int
) -> tuple[HostState, dict[int, jax.Array], Steps]:
    outcome = outcome_before(state.timestep, state._stamp, lanes.env.has_filler)
    env, timestep = TracedLanes(lanes, outcome), outcome.timestep(state.timestep.previous_action)
    count = jnp.asarray(state._count, jnp.uint32)
    start = CollectorState(env.first_state, None, timestep, state.key, count, None)
    end, changed, steps = compiled_loop.collect(env, policy, start, policy_state, num_steps)
    return HostState(end.timestep, end.key, end._count, end.env_state), changed, steps


def _act(
    policy: Watched,
    action_spec: PyTree,
    format: ByteFormat,
    kind: Any,
    structure: Any,
    leaves: list[Any],
    words: jax.Array,
    packet: jax.Array,
) -> Any:
    """The policy's part of an eager step. `words` are the key's data, and then the step's count."""
    key, _ = TracedLanes.keys(jax.random.wrap_key_data(words[:-1], impl=kind), words[-1])
    timestep = Outcome.timestep(*format.unpack(packet))
    after, action, extras = act(policy, structure.unflatten(leaves), timestep, key, action_spec)
    if jax.tree.structure(after) != structure:
        return {}, (after,), jax.tree.leaves(action), extras
    return changed_leaves(leaves, after), (), jax.tree.leaves(action), extras


@partial(jax.jit, static_argnums=0)
def _rollout(format: ByteFormat, packets: jax.Array, extras: PyTree) -> tuple[TimeStep, Steps]:
    """Where the lanes end, and their steps. The first packet is the one before those."""
    start, end = (Outcome.timestep(*format.unpack(packets[row])) for row in (0, -1))
    (before, _), (outcome, action) = format.unpack(packets[:-1]), format.unpack(packets[1:])
    own = {"observation": before.observation, "action": action, "extras": extras}
    return end, steps_from(start, outcome.results() | own)


def check_lanes(num_envs: int | None, lanes: int) -> None:
    if num_envs not in (None, lanes):
        fix = "On the host each lane is an environment of its own: pass a list or a vector of them."
        raise ValueError(mistake("num_envs", f"None or {lanes}", num_envs, fix))


def _require_none(value: PyTree, name: str) -> None:
    if value is not None:
        fix = "An environment on the host holds its own state, and takes its settings when made."
        raise ValueError(mistake(name, None, type(value).__name__, fix))


def _viewed(view: Callable[[Any], PyTree], env: Any) -> PyTree:
    if (seen := view(env)) is None:
        fix = "To get pictures from render(), make the environment with render_mode='rgb_array'."
        raise TypeError(mistake("view(env)", "arrays", None, fix))
    return jax.tree.map(np.array, as_arrays(seen, "view(env)"))  # It may draw into one buffer.


def _padded(rows: Sequence[Any], length: int) -> np.ndarray:
    stacked = np.stack(rows)
    return np.pad(stacked, [(0, length - len(rows))] + [(0, 0)] * (stacked.ndim - 1))


def _film(views: list[list[PyTree]], length: int) -> PyTree:
    """Each lane's views as `[length, lanes]` arrays, which are zero after its last."""
    every = [seen for own in views for seen in own]
    for seen in every:  # Dtypes may differ: a reset may start a float at the int 0.
        check_like(seen, "view(env)", every[0], "its first result", dtypes=False)

    def film(*leaves: np.ndarray) -> np.ndarray:
        dtype = jax.dtypes.canonicalize_dtype(np.result_type(*{x.dtype for x in leaves}))
        frames, rest = np.zeros((length, len(views), *leaves[0].shape), dtype), iter(leaves)
        for lane, own in enumerate(views):
            for row in range(len(own)):
                frames[row, lane] = next(rest)
        return frames

    return jax.tree.map(film, *every)
