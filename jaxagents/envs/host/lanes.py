"""A host environment as lanes that Python and compiled code step alike.

Each array that passes between the two has a price. So a step gives its `Outcome` as one string of
bytes, its *packet*, which holds the leaves end to end.
"""

import struct
import threading
import traceback
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxagents import specs
from jaxagents._core.arrays import as_arrays
from jaxagents._core.errors import mistake, named_leaves
from jaxagents._core.packets import ByteFormat, to_bytes
from jaxagents._core.types import PyTree
from jaxagents._core.unstable import (
    call_host,
    mapped_in_turn,
    refuse_vmap,
    refusing_jax,
    wait_for_programs,
)
from jaxagents.envs.host.env import HostEnv
from jaxagents.envs.host.interrupts import CTRL_C
from jaxagents.envs.host.results import as_numpy, as_rewards, keep_info, kept_of, snapshot
from jaxagents.envs.outcome import Outcome
from jaxagents.envs.policy import TimeStep, first_timestep

_STALE = (
    "The environment has moved on, and its own state is in no checkpoint. Pass the state that "
    "this collector last returned, or call init, as after an error or a restore. To evaluate, use "
    "a collector and an environment of its own."
)
_FAILED = (
    "A host environment's step failed, as below. If it or its info_fn uses JAX or thread-local "
    "state, call collect outside jit."
)
STAMP = struct.Struct("I")  # A packet begins with the stamp, and goes on with the observation.
# The lanes that last reset each environment, by the environment's identity.
_OWNERS: "weakref.WeakValueDictionary[int, HostLanes]" = weakref.WeakValueDictionary()


def outcome_before(timestep: TimeStep, stamp: Any, has_filler: bool) -> Outcome:
    """A made-up step that leads to `timestep`, so that a state can be sent as a packet too.

    It ends an episode wherever `timestep` is first. As in every packet, `env_state` is the stamp.
    """
    seen, never = timestep.observation, jnp.zeros_like(timestep.is_first)
    results = (seen, timestep.previous_reward, timestep.is_first, never, timestep.info)
    filler = (never, ~timestep.valid) if has_filler else ()
    return Outcome(jnp.asarray(stamp, jnp.uint32), seen, None, *results, *filler)


class HostLanes:
    """Steps a host environment. It accepts only the latest state, which it knows by its stamp.

    Attributes:
        stamp: Counts resets and steps. A state that holds another has been left behind.
        format, packet: The latest packet, and how to read it.
        lock: Held around `resume` and `step`, which XLA may call from several threads.
    """

    def __init__(
        self, env: HostEnv, info_fn: Callable[[Any], PyTree] | None, stamp: int = 0
    ) -> None:
        self.env, self._info_fn, self.stamp = env, info_fn, stamp
        self.format: Any = None
        self._next_filler: Any = None
        self.lock = threading.Lock()
        self._failure = ""  # A step's error, which is lost if a program's results are thrown away.

    def __reduce__(self) -> Any:
        wait_for_programs()  # Or the environment might be copied in mid-step.
        return HostLanes, (self.env, self._info_fn, self.stamp)

    def reset(self, seed: int) -> tuple[TimeStep, int]:
        """Starts an episode in every lane. It leaves all earlier states behind, another's too."""
        wait_for_programs()
        for owner in {self, *(_OWNERS.get(id(part), self) for part in self.env.parts)}:
            with owner.lock:
                owner.stamp = (owner.stamp + 1) % 2**32
        _OWNERS.update({id(part): self for part in self.env.parts})
        with self.lock:
            timestep, self._failure = self._first_timestep(seed), ""
            outcome = outcome_before(timestep, self.stamp, self.env.has_filler)
            self._start_from(ByteFormat.of(outcome), to_bytes(outcome).tobytes())
            return timestep, self.stamp

    def resume(self, format: ByteFormat, packet: bytes) -> bytes:
        """Checks that the state with this `outcome_before` is the latest. Gives its stamp back."""
        stamp = packet[: STAMP.size]
        self.require_latest(*STAMP.unpack(stamp))
        if self.format is None:  # It has just been unpickled.
            self._start_from(format, packet)
        # Another collector's state may have the same stamp, but has another observation.
        if format != self.format or not packet.startswith(self.packet[: self._observation_end]):
            found = "one with another timestep, which is another collector's or was changed"
            raise ValueError(mistake("state", "this collector's latest", found, _STALE))
        return stamp

    def require_latest(self, stamp: int) -> None:
        if stamp == self.stamp:
            return
        found = f"one from before {self._failure}" if self._failure else "another"
        fix = _STALE
        if jax.config.values["jax_debug_nans"]:
            fix = f"If a program met a NaN, jax_debug_nans has run it a second time. {fix}"
        raise ValueError(mistake("state", "this collector's latest", found, fix))

    def step(self, stamp: int, action: Sequence[np.ndarray]) -> bytes:
        """Takes the action with these leaves, and gives the packet."""
        self.require_latest(stamp)
        self.stamp = (stamp + 1) % 2**32  # First, so that an error leaves no state to go on from.
        try:
            arrays = self._results(action)
        except Exception as error:
            self._failure = repr(error)
            raise
        self.packet = STAMP.pack(self.stamp) + b"".join(map(np.ndarray.tobytes, arrays))
        return self.packet

    def _results(self, action: Sequence[np.ndarray]) -> list[np.ndarray]:
        """The leaves of an `Outcome` that follow its stamp."""
        env, like = self.env, self._reward
        observation, successor, reward, *ends, infos = env.step(env.actions.native(action))
        reward = as_rewards(reward, like.shape).astype(like.dtype, copy=False)
        filler: Sequence[np.ndarray] = ()
        if env.has_filler:
            _, self._next_filler = filler = env.filler(self._next_filler, *ends)
        if self._info_fn:
            for lane in (~filler[0]).nonzero()[0].tolist() if filler else range(env.num_envs):
                keep_info(kept_of(self._info_fn, infos(lane)), self._info, self._columns, lane)
        return [*observation, *successor, reward, *ends, *self._columns.values(), *filler]

    def _start_from(self, format: ByteFormat, packet: bytes) -> None:
        self.format, self.packet = format, packet
        first = format.unpack(np.frombuffer(packet, np.uint8).copy())
        self._reward, self._info = first.reward, first.info
        self._next_filler = first.next_filler
        self._columns: dict[str, np.ndarray] = dict(named_leaves(first.info, "info_fn(info)"))
        sizes = (x.nbytes for x in jax.tree.leaves(first.observation))
        self._observation_end = STAMP.size + sum(sizes)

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
        info = as_arrays(jax.tree.map(as_numpy, info), "info")
        info = jax.tree.map(lambda x: np.stack([x] * env.num_envs), info)
        # Copied here, since JAX may read an array later, when the environment has refilled it.
        observation = jax.device_put(env.observations.nest(map(np.array, observation)))
        return first_timestep(observation, action, jnp.zeros(shape, float), info)


class TracedLanes:
    """`HostLanes` for the compiled loop. Their `env_state` is the stamp, which orders the calls."""

    def __init__(self, lanes: HostLanes, outcome: Outcome) -> None:
        """`outcome` is the `outcome_before` the state to go on from."""
        self._lanes, self.action_spec = lanes, lanes.env.action_spec
        self._format, packet = ByteFormat.of(outcome), to_bytes(outcome)
        self._size = len(packet)
        stamp = self._call(partial(lanes.resume, self._format), packet, STAMP.size)
        self.first_state = stamp.view(jnp.uint32)[0]

    @staticmethod
    def keys(key: jax.Array, count: jax.Array) -> tuple[jax.Array, None]:
        if "rbg" in str(key.dtype):  # Under `vmap` it would give other keys than the eager call's.
            return mapped_in_turn(jax.random.fold_in)(key, count), None
        return jax.random.fold_in(key, count), None

    def advance(self, keys: None, stamp: jax.Array, action: PyTree, *_: None) -> Outcome:
        parts = (stamp, [_without_gradient(leaf) for leaf in jax.tree.leaves(action)])
        lanes, request = self._lanes, to_bytes(parts)
        held = bytearray(len(request))
        _, held_action = ByteFormat.of(parts).unpack(np.frombuffer(held, np.uint8))

        def step(request: bytes) -> bytes:
            held[:] = request
            return lanes.step(STAMP.unpack_from(request)[0], held_action)

        return self._format.unpack(self._call(step, request, self._size))

    def _call(self, act: Callable[[bytes], bytes], request: jax.Array, size: int) -> jax.Array:
        """Runs `act(request)` on the host, which gives `size` bytes."""
        lanes = self._lanes
        if jax.typeof(request).sharding.mesh.size > jax.local_device_count():
            fix = "Only one would step. Collect in a jit of its own, with local parameters."
            raise ValueError(mistake("collect", "one process's arrays", "those of several", fix))

        def answer(request: bytes) -> bytes:
            CTRL_C.check()
            with lanes.lock, refusing_jax():
                stamp = lanes.stamp
                try:
                    return act(request)
                except Exception:
                    if lanes.stamp == stamp:  # The state was refused, and no step was tried.
                        raise
                    # JAX passes on the text of this error alone, and not its cause.
                    raise RuntimeError(f"{_FAILED}\n{traceback.format_exc()}") from None

        fix = "Make a collector for each seed or policy, or give one more lanes."
        if_mapped = mistake("collect", "one use of a host environment", "a vmap over it", fix)
        return call_host(answer, refuse_vmap(request, if_mapped), size)


def _without_gradient(action: jax.Array) -> jax.Array:
    return _constant(action) if jnp.issubdtype(action.dtype, jnp.inexact) else action


@jax.custom_jvp
def _constant(action: jax.Array) -> jax.Array:
    return action


@_constant.defjvp
def _under_grad(*_: Any) -> Any:
    fix = "It has none. If that is no loss, have the policy return jax.lax.stop_gradient(action)."
    raise ValueError(mistake("collect", "no gradient through a host environment", "one", fix))
