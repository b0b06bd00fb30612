"""ALE's `AtariVectorEnv`, whose ends are not all resets and whose resets hide the last info.

- With `life_loss_info=True` each life is an episode, also for `evaluate`. The game goes on, so the
  next row is real and `is_first`.
- With `episodic_life=True` each life is an episode, but ALE starts a new game after it. That is
  another task than the usual one. In next-step mode, only the step after a lost life shows that.
  So at the first lost life after `init`, a policy may be shown a filler row as `valid`. The steps
  mark it as filler.
- With `autoreset_mode="SameStep"` ALE gives no last info, so the collector works it out. The frame
  numbers are exact. `"lives"` is one fewer after a termination and unchanged after a truncation,
  with a warning if a game terminates with lives to spare.
"""

from typing import Any

import numpy as np

from jaxagents._core.errors import mistake, warn
from jaxagents.envs.host.results import Result


class Games:
    """Stands in for the vector's `reset` and `step`, and follows each lane's game by its frames.

    With `life_loss_info=True` a lost life is a termination after which the game goes on. The
    setting cannot be read, but a new game shows: it has another first frame.

    Attributes:
        restarted: The lanes whose game began anew in the last step.
        will_restart: In next-step mode, a forecast of those whose next step is filler.
    """

    def __init__(self, env: Any, same_step: bool, keeps_info: bool) -> None:
        self._reset, self._step, self._same_step = env.reset, env.step, same_step
        self._should_warn = self._keeps_info = keeps_info

    def reset(self, **options: Any) -> tuple[Any, Any]:
        observation, info = self._reset(**options)
        self._before, self._none = dict(info), np.zeros(len(observation), bool)
        self._doubtful = self._none  # The lanes that have terminated with lives to spare.
        self._has_ended = False
        # Until it shows, assume that a game goes on after a lost life. If that is wrong, the
        # policy only picks an action that is ignored.
        self._plays_on = True
        return observation, info

    def step(self, actions: Any) -> Result:
        results = _, _, terminated, truncated, info = self._step(actions)
        before, self._before, had_ended = self._before, dict(info), self._has_ended
        self._has_ended = bool(np.count_nonzero(terminated) or np.count_nonzero(truncated))
        self.restarted = self.will_restart = self._none
        if not (self._has_ended or had_ended):  # A game restarts only at an end, or just after one.
            return results
        self.restarted = _first_frame(info) != _first_frame(before)
        if not self._same_step:
            if self._doubtful.any():
                self._plays_on = not self.restarted[self._doubtful].all()
            lost_life = (info["lives"] > 0) & (info["lives"] < before["lives"])
            self._doubtful = terminated & ~truncated & lost_life
            self.will_restart = (terminated | truncated) & ~(self._doubtful & self._plays_on)
        elif self._keeps_info and self.restarted.any():
            info["final_info"] = self._final_info(before, info, terminated)
            info["_final_info"] = self.restarted
        return results

    def _final_info(self, before: Any, after: Any, terminated: np.ndarray) -> dict[str, Any]:
        """What ALE would have said before it reset. A game that terminates has lost a life."""
        if self._should_warn and (self.restarted & terminated & (before["lives"] > 1)).any():
            self._should_warn = False
            found = "a game that ended with lives to spare, which is taken to have lost one"
            fix = "In same-step mode ALE does not tell. Use autoreset_mode='NextStep'."
            warn(mistake("info['lives']", "the last step's", found, fix))
        return {
            "env_id": after["env_id"],
            "lives": np.maximum(before["lives"] - terminated, 0),
            "frame_number": _first_frame(after),
            "episode_frame_number": _first_frame(after) - _first_frame(before),
        }


def _first_frame(info: dict[str, np.ndarray]) -> np.ndarray:
    return info["frame_number"] - info["episode_frame_number"]
