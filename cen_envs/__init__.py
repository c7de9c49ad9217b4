"""Environments beyond the thesis's, as Gymnasium envs that give byte images and take `Discrete` actions.

The PPO scripts import this package only for an env that needs it. A refusal is a `gymnasium.error.Error`.
"""

import difflib
import os

import gymnasium as gym

from cen_envs import atari, format1, gdy, spaces
from cen_envs.distractors import distract

__all__ = ["adapt", "distract", "format1", "make"]


def make(env_id: str, known: list[str], error: gym.error.Error) -> gym.Env:
    """The env of an id that `gym.make` met with this error: Atari's, Griddly's, or a GDY file. `known` gives hints."""
    if env_id in gym.registry:  # Atari's ids are there now. Any other fails again, with its own error.
        return gym.make(env_id, disable_env_checker=True)
    if os.path.isabs(env_id) or env_id.startswith("GDY-") or env_id.lower().endswith(gdy.SUFFIXES):
        return gdy.Game(env_id)
    if not isinstance(error, gym.error.UnregisteredEnv | gym.error.DeprecatedEnv):
        raise error
    ids = [*known, *gym.registry]
    same_name = [name for name in ids if name.endswith(f"/{env_id}")]
    nearest = same_name or difflib.get_close_matches(env_id, ids, 1, 0)
    raise gym.error.Error(f"no such environment; did you mean {nearest[0]}?")


def adapt(env: gym.Env) -> gym.Env:
    """The same env with byte images and actions numbered from 0."""
    return spaces.numbered_actions(spaces.byte_images(atari.preprocess(env)))
