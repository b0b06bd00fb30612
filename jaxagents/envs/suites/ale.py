"""ALE's vector environment, whose ends are not all resets and whose resets hide the last info."""

from typing import Any

import numpy as np

from jaxagents._core.errors import mistake, warn
from jaxagents.envs.host_env import Result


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
        self._first_frame, self._lives = _first_frame(info), info["lives"].copy()
        self._doubtful = np.zeros(len(self._lives), bool)  # Terminated, with lives to spare.
        # Of the two wrong forecasts, this one costs nothing: a policy acts on what proves filler.
        self._plays_on = True
        return observation, info

    def step(self, actions: Any) -> Result:
        observation, reward, terminated, truncated, info = self._step(actions)
        first_frame, lives = _first_frame(info), info["lives"].copy()
        self.restarted = first_frame != self._first_frame
        if not self._same_step:
            if self._doubtful.any():
                self._plays_on = not self.restarted[self._doubtful].all()
            self._doubtful = terminated & ~truncated & (lives > 0) & (lives < self._lives)
            self.will_restart = (terminated | truncated) & ~(self._doubtful & self._plays_on)
        elif self._keeps_info and self.restarted.any():
            info["final_info"] = self._final_info(first_frame, terminated)
            info["_final_info"] = self.restarted
        self._first_frame, self._lives = first_frame, lives
        return observation, reward, terminated, truncated, info

    def _final_info(self, last_frame: np.ndarray, terminated: np.ndarray) -> dict[str, Any]:
        """What ALE would have said before it reset. A game that terminates has lost a life."""
        if self._should_warn and (self.restarted & terminated & (self._lives > 1)).any():
            self._should_warn = False
            found = "a game that ended with lives to spare, which is taken to have lost one"
            fix = "In same-step mode ALE does not tell. Use autoreset_mode='NextStep'."
            warn(mistake("info['lives']", "the last step's", found, fix))
        return {
            "env_id": np.arange(len(last_frame), dtype=last_frame.dtype),
            "lives": np.maximum(self._lives - terminated, 0),
            "frame_number": last_frame,
            "episode_frame_number": last_frame - self._first_frame,
        }


def _first_frame(info: dict[str, np.ndarray]) -> np.ndarray:
    return info["frame_number"] - info["episode_frame_number"]
