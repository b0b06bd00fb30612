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
    are not the next observation, and some are but for rounding. With `first`, `is_first` is given,
    and sometimes departs from the end flags: an episode is abandoned, or goes on after a lost life
    or with frames missing.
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
        rounded = follows & (rng.random(LANES) < 0.1)
        observation[t, rounded] = np.nextafter(observation[t, rounded], np.float32(9))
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


def frames(start, count, width=4):
    """Every number of a step follows from its time, so that a torn one shows."""
    t = np.arange(start, start + count, dtype=np.int32)
    frame = np.repeat(t[:, None], width, 1)
    return ja.Steps(frame, t, t.astype(np.float32), t % 7 == 6, next_observation=frame + 1)


def assert_whole(replay):
    """Checks that a replay holds consecutive `frames`, and gives the newest one's time."""
    s = replay.to_steps()
    s = jax.tree.map(lambda x: x[s.valid], s)
    assert len(s.action) == replay.size() and (np.diff(s.action) == 1).all()
    assert (s.action == s.observation.T).all() and (s.action + 1 == s.next_observation.T).all()
    assert (s.reward == s.action).all() and (s.terminated == (s.action % 7 == 6)).all()
    return s.action[-1]


def part(steps, start, stop):
    """Unlike `steps[start:stop]`, this leaves an `is_first` that was not given to the buffer."""
    return jax.tree.map(itemgetter(slice(start, stop)), steps)


@dataclasses.dataclass(eq=False)
class Step:
    number: int
    lane: int
    observation: np.ndarray
    successor: np.ndarray
    reward: np.ndarray
    terminated: bool
    truncated: bool
    is_first: bool
    latent: int
    priority: float
    place: int = 0  # Of its observation, counting all that its lane has ever used.
    previous: "Step | None" = None  # The row just before, unless that was invalid or is cut.
    next: "Step | None" = None  # The next step of its run.
    cut: bool = False

    def starts_from(self, other, tolerance=1e-6):
        return np.allclose(self.observation, other.successor, rtol=tolerance, atol=0)


class Record:
    def __init__(self, shared, rows=ROWS):
        self.shared, self.rows, self.largest = shared, rows, 1.0
        self.lanes, self.by_number = [[] for _ in range(LANES)], {}

    def add(self, steps, is_first, priorities=None, lanes=range(LANES)):
        default = self.largest
        for t in range(steps.shape[0]):
            for column, lane in enumerate(lanes):
                earlier = self.lanes[lane]
                previous = earlier[-1] if earlier and not earlier[-1].cut else None
                if not steps.valid[t, column]:
                    if previous:
                        previous.cut = True
                    continue
                given = np.nan if priorities is None else priorities[t, column]
                fields = (steps.observation["x"], steps.next_observation["x"], steps.reward)
                fields += (steps.terminated, steps.truncated, is_first, steps.extras["latent"])
                step = Step(
                    int(steps.action[t, column]),
                    lane,
                    *(x[t, column] for x in fields),
                    priority=given if 0 <= given < np.inf else default,
                    place=earlier[-1].place + 2 if earlier else 0,
                )
                if previous and t == 0 and not (step.is_first or step.starts_from(previous)):
                    previous.cut, previous = True, None
                step.previous = previous
                if previous and not (previous.terminated or previous.truncated or step.is_first):
                    previous.next = step
                    step.place -= step.starts_from(previous, tolerance=0)
                earlier.append(step)
                self.by_number[step.number] = step
        self.largest = max([default, *(step.priority for step in self.held())])

    def holds(self, step):
        lane = self.lanes[step.lane]
        if self.shared:
            return lane[-1].place + 2 - step.place <= self.rows
        return step in lane[-self.rows :]

    def held(self):
        return [step for lane in self.lanes for step in lane[-self.rows :] if self.holds(step)]

    def lane(self, lane):
        """Its `rows` rows, oldest first, with None for padding."""
        steps = [step for step in self.held() if step.lane == lane]
        return [None] * (self.rows - len(steps)) + steps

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
            if not (earlier.next or (earlier.terminated and step.starts_from(earlier, 0))):
                return None
            step = earlier
            frames.insert(0, step.observation)
        return [frames[0] * (pad == "edge")] * (size - len(frames)) + frames

    def chances(self, exponent):
        weights = {s.number: s.priority**exponent if exponent else 1 for s in self.held()}
        return {number: w / sum(weights.values()) for number, w in weights.items() if w}


def assert_rows(steps, columns, marks_cuts=False, pad="zeros"):
    """`columns` lists each lane's or window's steps, with None for padding."""

    def data(s):
        return [s.number, s.latent, 2 * s.number, *s.observation, *s.successor, *s.reward]

    def due(column, t):
        if s := column[t]:
            truncated = s.truncated or (marks_cuts and s.cut and not s.terminated)
            return [*data(s), s.terminated, truncated, True, s.is_first]
        if pad == "zeros" or not any(column):
            return [0] * 13
        nearest = min((k for k, s in enumerate(column) if s), key=lambda k: abs(k - t))
        return [*data(column[nearest]), 0, 0, 0, 0]

    s = jax.device_get(steps)
    found = [s.action, s.extras["latent"], s.extras["fixed"], s.observation["x"]]
    found = np.dstack([*found, s.next_observation["x"], s.reward, *(getattr(s, n) for n in FLAGS)])
    expected = [[due(column, t) for t in range(len(column))] for column in columns]
    np.testing.assert_array_equal(found.swapaxes(0, 1), expected)


def nearly_wrapped(state):
    """The state, with counts of steps and of runs that soon wrap around."""
    heads = state.heads._replace(
        written=np.full_like(state.heads.written, 2**32 - 30),
        mark=np.full_like(state.heads.mark, 2**32 - 5 * 64),
    )
    return dataclasses.replace(state, heads=heads)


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
