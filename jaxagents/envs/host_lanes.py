"""A host environment as lanes that Python and compiled code step alike.

Each array that passes between the two costs about as much as a small environment's step. So all
that a step gives is kept in one array of bytes, its *packet*.
"""

import contextlib
import math
import threading
import traceback
import weakref
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxagents import specs
from jaxagents._core.arrays import as_arrays
from jaxagents._core.errors import mistake, named_leaves
from jaxagents._core.types import PyTree
from jaxagents._core.unstable import call_host
from jaxagents.envs.host_env import HostEnv, as_rewards, keep_info, kept_of, snapshot
from jaxagents.envs.interrupts import CTRL_C
from jaxagents.envs.outcome import Outcome
from jaxagents.envs.policy import TimeStep, first_timestep

_STALE = (
    "The environment has moved on, and its own state is in no checkpoint. Pass the state that "
    "this collector last returned, or call init, as after an error or a restore. To evaluate, use "
    "a collector and an environment of its own."
)
_ON_THREADS = (
    "That came from a host environment's step. Under jit, it and its info_fn can neither call JAX "
    "nor rely on which thread they run on. If they need to, call collect outside jit."
)
_STAMP_SIZE = 4  # A packet begins with the stamp, and goes on with the observation.
# The lanes that last reset each environment, by the environment's identity.
_OWNERS: "weakref.WeakValueDictionary[int, HostLanes]" = weakref.WeakValueDictionary()


class Packet(NamedTuple):
    """A step's outcome, whose `env_state` is the stamp, and the action that led to it."""

    outcome: Outcome
    action: PyTree

    @classmethod
    def before(cls, timestep: TimeStep, stamp: Any, has_filler: bool) -> "Packet":
        """That of a step which would lead to `timestep`."""
        seen, never = timestep.observation, jnp.zeros_like(timestep.is_first)
        results = (seen, timestep.previous_reward, timestep.is_first, never, timestep.info)
        filler = (~never, timestep.valid) if has_filler else ()
        stamp = jnp.asarray(stamp, jnp.uint32)
        return cls(Outcome(stamp, seen, None, *results, *filler), timestep.previous_action)

    def timestep(self) -> TimeStep:
        return self.outcome.timestep(self.action)


class ByteFormat(NamedTuple):
    """The arrays of a tree, which `pack` lays end to end as bytes."""

    structure: Any
    leaves: tuple[tuple[tuple[int, ...], Any], ...]  # Shapes and dtypes.

    @classmethod
    def of(cls, tree: PyTree) -> "ByteFormat":
        leaves, structure = jax.tree.flatten(tree)
        return cls(structure, tuple((x.shape, x.dtype) for x in leaves))

    def unpack(self, data: Any) -> PyTree:
        """The tree in the last axis of `data`. Of a NumPy array, it gives views."""
        leaves, end = [], 0
        for shape, dtype in self.leaves:
            start, end = end, end + math.prod(shape) * dtype.itemsize
            leaves.append(data[..., start:end].view(dtype).reshape(data.shape[:-1] + shape))
        return self.structure.unflatten(leaves)


@jax.jit
def pack(tree: PyTree) -> jax.Array:
    return jnp.concatenate([x.ravel().view(jnp.uint8) for x in jax.tree.leaves(tree)])


class HostLanes:
    """Steps an environment, for the one state that stands where it does.

    Attributes:
        stamp: Counts resets and steps. A state that holds another has been left behind.
        format, data, packet: The latest packet's format, its bytes, and views of those.
        timestep: The last that an eager call gave. While its stamp holds, `packet` leads to it.
    """

    def __init__(
        self, env: HostEnv, info_fn: Callable[[Any], PyTree] | None, stamp: int = 0
    ) -> None:
        self.env, self._info_fn, self.stamp = env, info_fn, stamp
        self.format: Any = None
        self.timestep: Any = None
        self.lock = threading.Lock()
        self.failure = ""  # A program's error, which is lost if its results are thrown away.

    def __reduce__(self) -> Any:
        return HostLanes, (self.env, self._info_fn, self.stamp)

    def reset(self, seed: int) -> tuple[TimeStep, int]:
        """Starts an episode in every lane. It leaves all earlier states behind, another's too."""
        wait_for_programs()
        for owner in {self, *(_OWNERS.get(id(part), self) for part in self.env.parts)}:
            with owner.lock:
                owner.stamp = (owner.stamp + 1) % 2**32
        _OWNERS.update({id(part): self for part in self.env.parts})
        with self.lock:
            timestep, self.failure = self._first_timestep(seed), ""
            packet = Packet.before(timestep, self.stamp, self.env.has_filler)
            self._hold(ByteFormat.of(packet), np.asarray(pack(packet)))
            return timestep, self.stamp

    def go_on_from(self, timestep: TimeStep, stamp: int) -> None:
        """`resume`, for an eager call."""
        self._require_latest(stamp)
        if timestep is not self.timestep:
            packet = Packet.before(timestep, stamp, self.env.has_filler)
            data = np.asarray(pack(packet))
            with self.lock:
                self.resume(ByteFormat.of(packet), data)

    def resume(self, format: ByteFormat, data: np.ndarray) -> None:
        """Goes on from the packet `before` a state's timestep, if that state is the latest."""
        self._require_latest(data[:_STAMP_SIZE].view(np.uint32).item())
        if self.format is None:  # It has just been unpickled.
            return self._hold(format, data)
        # Another collector's state may have the same stamp, but has another observation.
        seen = slice(_STAMP_SIZE, _STAMP_SIZE + sum(x.nbytes for x in self._observation))
        if format != self.format or not np.array_equal(data[seen], self.data[seen]):
            raise self._stale()
        self.data[:], self.timestep = data, None

    def step(self, stamp: int, action: Iterable[Any]) -> None:
        """Takes the action with these leaves, and writes the next packet. Hold the `lock`."""
        self._require_latest(stamp)
        env, out = self.env, self.packet.outcome
        for held, leaf in zip(self._action, action, strict=True):
            held[...] = leaf
        self.stamp = (stamp + 1) % 2**32  # First, so that an error leaves no state to go on from.
        results = env.step(env.actions.native(self._action))
        observation, successor, reward, terminated, truncated, infos = results
        for held, leaf in zip(self._observations, observation + successor, strict=True):
            held[...] = leaf
        out.reward[...] = as_rewards(reward, out.reward.shape)
        out.terminated[...], out.truncated[...] = terminated, truncated
        if env.has_filler:
            out.valid[...], out.next_valid[...] = env.filler(out.next_valid, out.ended)
        if self._info_fn:
            for lane in out.valid.nonzero()[0].tolist() if env.has_filler else range(env.num_envs):
                keep_info(kept_of(self._info_fn, infos(lane)), out.info, self._info, lane)
        out.env_state[...] = self.stamp

    def _hold(self, format: ByteFormat, data: np.ndarray) -> None:
        self.format, self.data, self.timestep = format, data.copy(), None
        self.packet: Any = format.unpack(self.data)
        out, self._action = self.packet.outcome, jax.tree.leaves(self.packet.action)
        self._observation = jax.tree.leaves(out.observation)
        self._observations = self._observation + jax.tree.leaves(out.next_observation)
        self._info = list(named_leaves(out.info, "info_fn(info)"))

    def _first_timestep(self, seed: int) -> TimeStep:
        env, info_fn = self.env, self._info_fn
        action = specs.zero_spec_nest(env.action_spec, (env.num_envs,))
        observation, infos = env.reset(seed)
        shape = (env.num_envs, *[len(env.agents)] * (len(env.agents) > 1))
        info, needs_step = None, env.declares_reward_axes
        try:
            info = snapshot(info_fn(infos(0))) if info_fn else None
        except KeyError:
            needs_step = True
        if needs_step:  # Only a step tells the reward's shape, which a wrapper may have changed.
            legal = env.actions.native(jax.tree.leaves(specs.clip(env.action_spec, action)))
            _, _, rewards, _, _, infos = env.step(legal)
            shape = (env.num_envs, *as_rewards(rewards).shape[1:])
            info = snapshot(kept_of(info_fn, infos(0))) if info_fn else None
            observation, _ = env.reset(seed)
        info = jax.tree.map(lambda x: np.stack([x] * env.num_envs), as_arrays(info, "info"))
        # Copied here, since JAX may read an array later, when the environment has refilled it.
        observation = jax.device_put(env.observations.nest(map(np.array, observation)))
        return first_timestep(observation, action, jnp.zeros(shape, float), info)

    def _require_latest(self, stamp: int) -> None:
        if stamp != self.stamp:
            raise self._stale()

    def _stale(self) -> ValueError:
        found = f"one from before {self.failure}" if self.failure else "another"
        return ValueError(mistake("state", "this collector's latest", found, _STALE))


class TracedLanes:
    """`HostLanes` for the compiled loop. Their `env_state` is the stamp, which orders the calls."""

    def __init__(self, lanes: HostLanes, timestep: TimeStep, stamp: Any) -> None:
        self._lanes, self.action_spec = lanes, lanes.env.action_spec
        packet = Packet.before(timestep, stamp, lanes.env.has_filler)
        self._format, data = ByteFormat.of(packet), pack(packet)
        self._size = len(data)
        stamp = self._call(partial(lanes.resume, self._format), data, _STAMP_SIZE)
        self.first_state = stamp.view(jnp.uint32)[0]

    @staticmethod
    def keys(key: jax.Array, count: jax.Array) -> tuple[jax.Array, None]:
        return jax.random.fold_in(key, count), None

    def shown(self, env_state: jax.Array) -> None:
        return None

    def advance(self, keys: None, stamp: jax.Array, action: PyTree, *_: None) -> Outcome:
        request = (stamp, [_without_gradient(leaf) for leaf in jax.tree.leaves(action)])
        lanes, data = self._lanes, pack(request)
        held = np.empty(len(data), np.uint8)
        held_stamp, held_action = ByteFormat.of(request).unpack(held)

        def step(data: np.ndarray) -> None:
            held[:] = data
            lanes.step(held_stamp.item(), held_action)

        return self._format.unpack(self._call(step, data, self._size)).outcome

    def _call(self, act: Callable[[np.ndarray], None], data: jax.Array, size: int) -> jax.Array:
        """Runs `act(data)` on the host, and gives the first `size` bytes of the packet."""
        lanes = self._lanes
        if jax.typeof(data).sharding.mesh.size > jax.local_device_count():
            fix = "Only one would step. Collect in a jit of its own, with local parameters."
            raise ValueError(mistake("collect", "one process's arrays", "those of several", fix))

        def answer(data: np.ndarray, reply: np.ndarray) -> None:
            CTRL_C.check()
            # A call to JAX might wait for the very program that waits for it.
            with lanes.lock, jax.no_execution(True):
                stamp = lanes.stamp
                try:
                    act(data)
                except Exception as error:
                    if lanes.stamp == stamp:  # The state was refused, and no step was tried.
                        raise
                    lanes.failure = repr(error)
                    # JAX passes on the text of this error alone, and not its cause.
                    raise RuntimeError(f"{traceback.format_exc()}\n{_ON_THREADS}") from None
                reply[:] = lanes.data[:size]

        return call_host(answer, _unmapped(data), size)


def wait_for_programs() -> None:
    """Lets this thread's compiled programs take the steps that they still have to."""
    with contextlib.suppress(jax.errors.JaxRuntimeError):  # That belongs to a program's results.
        jax.effects_barrier()


@jax.custom_batching.custom_vmap
def _unmapped(data: jax.Array) -> jax.Array:
    return data


@_unmapped.def_vmap
def _under_vmap(*_: Any) -> Any:
    fix = "Make a collector for each seed or policy, or give one more lanes."
    raise ValueError(mistake("collect", "one use of a host environment", "a vmap over it", fix))


def _without_gradient(action: jax.Array) -> jax.Array:
    return _constant(action) if jnp.issubdtype(action.dtype, jnp.inexact) else action


@jax.custom_jvp
def _constant(action: jax.Array) -> jax.Array:
    return action


@_constant.defjvp
def _under_grad(*_: Any) -> Any:
    fix = "It has none. If that is no loss, have the policy return jax.lax.stop_gradient(action)."
    raise ValueError(mistake("collect", "no gradient through a host environment", "one", fix))
