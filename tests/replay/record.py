"""A plain Python record of what a buffer should hold, and rollouts to try it on."""

import dataclasses
from operator import itemgetter

import jax
import numpy as np

import jaxagents as ja

ROWS, LANES = 9, 3
FLAGS = ("terminated", "truncated", "valid", "is_first")


def rollout(seed, length, first=False):
    """NumPy steps whose action numbers them from 1. Padding holds NaN, and may carry flags.

    Lane 0 has long episodes, and the last lane many of one step and many holes. Some successors
    are not the next observation. With `first`, `is_first` is given, and sometimes departs from the
    end flags: an episode is abandoned, or goes on after a lost life or with frames missing.
    """
    rng, shape = np.random.default_rng(seed), (length, LANES)
    terminated, truncated = rng.random((2, *shape)) < [0.04, 0.12, 0.35]
    valid = rng.random(shape) > [0.02, 0.1, 0.3]
    is_first, under_way = np.zeros(shape, bool), np.zeros(LANES, bool)
    observation, successor = rng.normal(size=(2, *shape, 2)).astype(np.float32)
    for t in range(length):
        is_first[t] = valid[t] & (
            ~under_way ^ (first & (rng.random(LANES) < 0.05 + 0.3 * ~under_way))
        )
        under_way = np.where(valid[t], ~(terminated[t] | truncated[t]), under_way)
        follows = rng.random(LANES) < np.where(is_first[t], 0.3, 0.85)
        observation[t, follows] = successor[t - 1, follows]
    reward = rng.normal(size=(*shape, 2)).astype(np.float32)
    observation[~valid] = successor[~valid] = reward[~valid] = np.nan
    number = np.arange(1, valid.size + 1, dtype=np.int32).reshape(shape)
    steps = ja.Steps(
        {"x": observation},
        number,
        reward,
        terminated,
        truncated,
        next_observation={"x": successor},
        valid=valid,
        is_first=is_first if first else None,
        extras={"latent": -number, "fixed": 2 * number},
    )
    return jax.device_get(steps), is_first


def counting(count, **flags):
    """One lane whose observation counts from 1, as does its reward."""
    x = np.arange(1, count + 1, dtype=np.float32)
    flags = {"terminated": np.zeros(count, bool)} | flags
    return ja.Steps(x, None, x, next_observation=x + 1, **flags)


def part(steps, start, stop):
    """Unlike `steps[start:stop]`, this leaves an `is_first` that was not given to the buffer."""
    return jax.tree.map(itemgetter(slice(start, stop)), steps)


@dataclasses.dataclass(eq=False)
class Step:
    number: int
    lane: int
    time: int
    observation: np.ndarray
    successor: np.ndarray
    reward: np.ndarray
    terminated: bool
    truncated: bool
    is_first: bool
    latent: int
    priority: float
    place: int = 0  # Of its observation, counting all that its lane has ever used.
    previous: "Step | None" = None  # The row just before, if that was valid.
    next: "Step | None" = None  # The next step of its run.
    before_hole: bool = False

    def follows_exactly(self):
        return self.previous.successor.tobytes() == self.observation.tobytes()


class Record:
    def __init__(self, shared, rows=ROWS):
        self.shared, self.rows, self.time, self.largest = shared, rows, 0, 1.0
        self.lanes, self.by_number = [[] for _ in range(LANES)], {}

    def add(self, steps, is_first, priorities=None):
        default = self.largest
        for t in range(steps.shape[0]):
            for lane, earlier in enumerate(self.lanes):
                previous = earlier[-1] if earlier and earlier[-1].time == self.time - 1 else None
                if not steps.valid[t, lane]:
                    if previous:
                        previous.before_hole = True
                    continue
                given = np.nan if priorities is None else priorities[t, lane]
                fields = (steps.observation["x"], steps.next_observation["x"], steps.reward)
                fields += (steps.terminated, steps.truncated, is_first, steps.extras["latent"])
                step = Step(
                    int(steps.action[t, lane]),
                    lane,
                    self.time,
                    *(x[t, lane] for x in fields),
                    priority=given if 0 <= given < np.inf else default,
                    place=earlier[-1].place + 2 if earlier else 0,
                    previous=previous,
                )
                if previous and not (previous.terminated or previous.truncated or step.is_first):
                    previous.next = step
                    step.place -= step.follows_exactly()
                earlier.append(step)
                self.by_number[step.number] = step
            self.time += 1
        self.largest = max([default, *(step.priority for step in self.held())])

    def holds(self, step):
        if self.shared:
            return self.lanes[step.lane][-1].place + 2 - step.place <= self.rows
        return self.time - step.time <= self.rows

    def held(self):
        return [step for lane in self.lanes for step in lane if self.holds(step)]

    def lane(self, lane):
        """Its `rows` rows, oldest first, with None for padding."""
        steps = [step for step in self.lanes[lane] if self.holds(step)]
        if self.shared:
            return [None] * (self.rows - len(steps)) + steps
        by_time = {step.time: step for step in steps}
        return [by_time.get(t) for t in range(self.time - self.rows, self.time)]

    def run_from(self, step, most):
        run = [step]
        while len(run) < most and run[-1].next:
            run.append(run[-1].next)
        return run

    def window(self, step, before, length):
        rows = self.run_from(step, length)
        rows += [None] * (length - len(rows))
        for _ in range(before):
            earlier = rows[0] and rows[0].previous
            rows.insert(0, earlier if earlier and earlier.next and self.holds(earlier) else None)
        return rows

    def stack(self, step, size, pad):
        """The frames that an actor had at this step, or None if one is not held."""
        frames = [step.observation]
        while len(frames) < size and not step.is_first:
            earlier = step.previous
            if not (earlier and self.holds(earlier)):
                return None
            if not (earlier.next or (self.shared and step.follows_exactly())):
                return None
            step = earlier
            frames.insert(0, step.observation)
        return [frames[0] * (pad == "edge")] * (size - len(frames)) + frames

    def chances(self, exponent):
        weights = {s.number: s.priority**exponent if exponent else 1 for s in self.held()}
        return {number: w / sum(weights.values()) for number, w in weights.items() if w}


def assert_rows(steps, columns, marks_holes=False):
    """`columns` lists each lane's or window's steps, with None for padding."""

    def due(s):
        if s is None:
            return [0] * 13
        truncated = s.truncated or (marks_holes and s.before_hole and not s.terminated)
        flags = [s.terminated, truncated, True, s.is_first]
        return [s.number, s.latent, 2 * s.number, *flags, *s.observation, *s.successor, *s.reward]

    s = jax.device_get(steps)
    found = [s.action, s.extras["latent"], s.extras["fixed"], *(getattr(s, n) for n in FLAGS)]
    found = np.dstack([*found, s.observation["x"], s.next_observation["x"], s.reward])
    np.testing.assert_array_equal(found.swapaxes(0, 1), [list(map(due, c)) for c in columns])


def assert_fits(counts, chances):
    """A chi-square test, by Wilson and Hilferty's normal approximation, at four deviations."""
    expected, freedom = np.sum(counts) * np.asarray(chances), len(chances) - 1
    assert freedom > 0 and np.isclose(np.sum(chances), 1) and expected.min() > 5
    cube = (((counts - expected) ** 2 / expected).sum() / freedom) ** (1 / 3)
    assert cube < 1 - 2 / (9 * freedom) + 4 * (2 / (9 * freedom)) ** 0.5


class OnDevice:
    """A buffer and its state, called as a `HostReplay` is."""

    def __init__(self, buffer, example):
        self.buffer, self.state = buffer, buffer.init(example)

    def load(self, steps):
        self.state = self.buffer.load(steps)

    def __getattr__(self, verb):
        def call(*args, **options):
            result = getattr(self.buffer, verb)(self.state, *args, **options)
            if isinstance(result, ja.data.ReplayState):
                self.state = result
            return result

        return call
