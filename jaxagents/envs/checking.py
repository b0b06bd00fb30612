"""`check`: playing an environment at random, to find what is wrong with it before training."""

import inspect
from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxagents import specs
from jaxagents._core.draws import is_key
from jaxagents._core.errors import mistake, named_leaves, warn
from jaxagents._core.types import PyTree
from jaxagents.envs.host.env import all_layers
from jaxagents.envs.making import is_host, make_collector
from jaxagents.envs.policy import TimeStep
from jaxagents.envs.suites.common import is_a
from jaxagents.history import Steps
from jaxagents.specs import bounds
from jaxagents.specs.nests import beside

_LANES = 8
_ENOUGH = 4  # Fewer episodes than this may be alike by chance.


def check(
    env: Any, *, num_envs: int | None = None, num_steps: int = 1024, key: jax.Array | None = None
) -> Steps:
    """Plays random legal actions, reports what is wrong, and returns the steps. Host only.

    It warns of what is probably wrong, with the likely cause: every episode starts alike, none
    ends, all terminate at one length, all but the first end at once, or the final observations are
    the next starts. A sound environment gets no word.

    It plays twice, to see that one key gives one rollout. That is left out where it need not hold:
    on an accelerator, in EnvPool, and in a dm_env environment that is not dm_control's.

    Args:
        env: Whatever `make_collector` takes. One on the host is reset. Actions keep to an
            `action_mask` in its observation.
        num_envs: How many lanes of a JAX environment to run; by default 8.
        num_steps: How many steps to take in each.
        key: By default, `jax.random.key(0)`.

    Returns:
        The `[num_steps, num_envs]` steps.

    Raises:
        ValueError: An observation does not fit its declared spec or bounds, an observation or a
            reward is not finite, or one key gives two rollouts. It names the leaf, lane and step.

    Examples:
        >>> import gymnasium
        >>> import jaxagents as ja
        >>> ja.envs.check(gymnasium.make("CartPole-v1"), num_steps=200).shape
        (200, 1)
    """
    on_host = is_host(env)
    collector: Any = make_collector(env, _LANES if num_envs is None and not on_host else num_envs)
    key = jax.random.key(0) if key is None else key
    policy = partial(_play_at_random, collector.action_spec)

    def play() -> tuple[PyTree, Steps]:
        state = collector.init(key)
        return state.env_state, collector.collect(state, policy, None, num_steps)[2]

    first_state, steps = play()
    declared = collector.observation_spec if on_host else collector._env.observation_spec
    for name in ("observation", "next_observation", "reward"):
        for path, leaf in named_leaves(getattr(steps, name), name):
            if jnp.issubdtype(leaf.dtype, jnp.inexact):
                _require(np.isfinite(leaf), steps, path, leaf, "a finite number", "")
        if declared is not None and name != "reward":
            _require_declared(declared, steps, name)
    core = all_layers(env[0] if isinstance(env, list | tuple) else env)[-1]
    if _can_be_repeated(core):
        fix = "Draw only from the key or, on the host, from a generator that reset's seed sets."
        again = map(_numbers, jax.tree.leaves(play()[1]))
        for (path, leaf), other in zip(named_leaves(steps, "steps"), again, strict=True):
            _require(_numbers(leaf) == other, steps, path, other, "the same from one key", fix)
    for found, cause in _doubts(steps, first_state, _is_published(core)):
        warn(f"envs.check: {found}. {cause}")
    return steps


def _play_at_random(spec: PyTree, _: None, timestep: TimeStep, key: jax.Array) -> Any:
    seen, lanes = timestep.observation, timestep.valid.shape
    mask = seen.get("action_mask") if isinstance(seen, dict) else getattr(seen, "action_mask", None)
    if mask is None:
        action = specs.sample_spec_nest(spec, key, lanes)
    elif _is_joint(spec, mask):
        flat = jax.random.categorical(key, jnp.where(mask, 0.0, -jnp.inf).reshape(*lanes, -1))
        action = jnp.stack(jnp.unravel_index(flat, mask.shape[1:]), -1)
        action = (action + jnp.full_like(action, spec.minimum)).astype(spec.dtype)
    else:
        action = specs.sample_masked(spec, mask, key, check=False)

    def moderate(leaf: Any, x: jax.Array) -> jax.Array:
        """A draw from all the floats, where there are no bounds, would blow any physics up."""
        if not specs.is_continuous(leaf):
            return x
        return jnp.where(abs(x) > 1e4, specs.clip(leaf, jax.random.normal(key, x.shape)), x)

    return None, specs.map_specs(moderate, spec, action), None


def _is_joint(spec: PyTree, mask: Any) -> bool:
    """Whether there is a flag for each combination of entries, as in some of Jumanji's games.

    For two entries of 2 and n values, that is also the shape of the usual mask, which comes first.
    """
    is_vector = specs.is_bounded(spec) and specs.is_discrete(spec) and len(spec.shape) == 1
    shape = getattr(mask, "shape", ())[1:]
    return is_vector and shape == tuple(spec.num_values) and shape != (len(shape), max(shape))


def _require_declared(declared: PyTree, steps: Steps, name: str) -> None:
    fix = "Correct the environment, or the spec or space that it declares."
    for path, spec, leaf in beside(declared, getattr(steps, name), name):
        due, found = (bounds.canonical(spec.dtype), spec.shape), (leaf.dtype, leaf.shape[2:])
        if due != found:
            expected, given = (f"{dtype}{list(shape)}" for dtype, shape in (due, found))
            raise ValueError(mistake(f"{path} in every lane and step", expected, given, fix))
        if specs.is_bounded(spec):
            inside = bounds.within(spec, leaf, path)
            if specs.is_continuous(spec):  # Rounding may overshoot a bound.
                inside |= jnp.isclose(leaf, specs.clip(spec, leaf), rtol=1e-6, atol=1e-6)
            span = f"a value from {bounds.show(spec.minimum)} to {bounds.show(spec.maximum)}"
            _require(inside, steps, path, leaf, span, fix)


def _require(right: Any, steps: Steps, path: str, leaf: Any, due: str, fix: str) -> None:
    """Names the earliest valid place that is not `right`."""
    wrong = ~np.asarray(right)
    wrong[~np.asarray(steps.valid)] = False
    if wrong.any():
        step, lane, *entry = place = np.argwhere(wrong)[0].tolist()
        subject = f"{path}{entry or ''} in lane {lane} at step {step}"
        raise ValueError(mistake(subject, due, _numbers(leaf)[*place], fix))


def _doubts(steps: Steps, first_state: PyTree, is_published: bool) -> Iterator[tuple[str, str]]:
    """Each sign of a likely mistake, with its cause."""
    steps = jax.tree.map(_numbers, steps)
    starts, ends = steps.is_first & steps.valid, (steps.terminated | steps.truncated) & steps.valid
    lengths, begun = np.asarray(steps.position) + 1, starts.cumsum(0)
    seen, final = (_rows(x, ends.size) for x in (steps.observation, steps.next_observation))
    alike = [*jax.tree.leaves(first_state), seen[starts.ravel()]]
    # A suite's game may well have one start, as chess has.
    if starts.sum() >= _ENOUGH and not is_published and all(map(_is_constant, alike)):
        cause = "If that is not meant, reset ignores its key or seed."
        yield "every episode starts alike", cause
    if not ends.any():
        cause = "Set terminated or truncated, give it a time limit, or raise num_steps."
        yield f"no episode ended in {len(ends)} steps", cause
    firsts, laters = lengths[ends & (begun == 1)], lengths[ends & (begun > 1)]
    is_late = steps.terminated & ~starts  # A bandit's episodes rightly have one step.
    if len(laters) >= _ENOUGH and laters.max() == 1 < firsts.max():
        cause = "The restart or reset keeps the clock, or whatever else ended the first."
        yield "every episode after a lane's first ends at once", cause
    elif ends.sum() >= _ENOUGH and (is_late & (lengths == firsts[0]))[ends].all():
        cause = "If that is a time limit which the agent cannot see, it should be truncated."
        yield f"every episode terminates after {firsts[0]} steps", cause
    # The rows, lane after lane, of each end that has a start after it, and of those starts.
    rows = np.arange(ends.size).reshape(ends.shape).T
    before, after = rows[(ends & (begun < begun[-1])).T], rows[(starts & (begun > 1)).T]
    has_moved = len(after) >= _ENOUGH and not np.array_equal(final[before], seen[before])
    if has_moved and np.array_equal(final[before], seen[after]):
        cause = "If step resets by itself, have it give the observation from before that."
        yield "every final observation equals the next episode's first", cause


def _numbers(x: Any) -> np.ndarray:
    return np.asarray(jax.random.key_data(x) if is_key(x) else x)


def _rows(tree: PyTree, size: int) -> np.ndarray:
    """The bytes of each step's part of a tree."""
    parts = [
        np.ascontiguousarray(x).reshape(size, -1).view(np.uint8) for x in jax.tree.leaves(tree)
    ]
    return np.concatenate([np.zeros((size, 0), np.uint8), *parts], 1)


def _is_constant(rows: Any) -> bool:
    return bool((_numbers(rows) == _numbers(rows)[:1]).all())


def _can_be_repeated(core: Any) -> bool:
    """EnvPool and most of dm_env take no seed from us, and physics on a GPU adds in any order."""
    is_unseeded = is_a(core, "dm_env", "Environment") and not hasattr(core, "physics")
    on_gpu = jax.default_backend() != "cpu" or "cuda" in str(getattr(core, "device", ""))
    return not (is_unseeded or on_gpu or is_a(core, "envpool", "EnvPoolMixin"))


def _is_published(core: Any) -> bool:
    """Whether its class is that of an installed suite."""
    lane = all_layers(getattr(core, "envs", [core])[0])[-1]
    file = getattr(inspect.getmodule(type(lane)), "__file__", "")
    is_installed = "-packages" in file or is_a(lane, "envpool", "EnvPoolMixin")
    return is_installed and not is_a(lane, "jaxagents", "Env")
