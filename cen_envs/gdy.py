"""Games in Griddly's description language, GDY, on the real engine. Its vector observer needs no Vulkan."""

import contextlib
import difflib
import importlib.util
import io
import itertools
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

SUFFIXES = (".yaml", ".yml", ".gdy")
BLACK, WHITE = (0, 0, 0), (255, 255, 255)  # an empty cell, and the avatar
VIVID = [rgb for rgb in itertools.product(range(0, 256, 51), repeat=3) if min(rgb) < 100 and max(rgb) > 150]
COLOURS = np.random.RandomState(0).permutation(VIVID)  # of the other objects


def read_game(env_id: str) -> str:
    """The text of a file, or of one of Griddly's own ids."""
    if not importlib.util.find_spec("griddly"):
        raise gym.error.Error("Griddly is not installed; it has wheels only for Python up to 3.11 on x86-64")
    with contextlib.redirect_stderr(io.StringIO()):  # the old Gym, which holds its ids, greets with a notice
        import griddly  # noqa: F401
        from gym.envs.registration import registry
    path = Path(registry[env_id].kwargs["yaml_file"] if env_id in registry else env_id)
    if path.is_file():
        return path.read_text(encoding="utf-8-sig")
    if env_id.lower().endswith(SUFFIXES):
        raise gym.error.Error("no such GDY file")
    raise gym.error.Error(f"no such environment; did you mean {difflib.get_close_matches(env_id, registry, 1, 0)[0]}?")


class Game(gym.Env):
    """Level 0 of a game for one player, at one pixel per cell of that player's view."""

    def __init__(self, env_id: str) -> None:
        try:
            self.load(read_game(env_id))
        except (ValueError, RuntimeError, IndexError) as error:  # the engine's ways to reject a file
            raise gym.error.Error(error) from error
        self.observation_space = gym.spaces.Box(0, 255, self.observe()[0].shape, np.uint8)

    def load(self, text: str) -> None:
        import griddly
        import yaml

        gdy = griddly.GriddlyLoader().load_string(text)
        if gdy.get_player_count() != 1:
            raise ValueError(f"it has {gdy.get_player_count()} players, and the agent plays alone")
        self.game = gdy.create_game("Vector")
        self.game.load_level(0)
        self.player = self.game.register_player("agent", "Vector")
        self.game.init(False)
        self.game.reset()
        self.names, self.avatar = self.game.get_object_names(), gdy.get_avatar_object()
        if self.avatar and self.avatar not in [thing["Name"] for thing in self.game.get_state()["Objects"]]:
            raise ValueError(f"its first level has no {self.avatar}, which is its AvatarObject")
        if not self.layers().size:
            raise ValueError("its first level has no rows; each must end with a line break")
        if len(self.names) > len(COLOURS):
            raise ValueError(f"it has {len(self.names)} kinds of object, and frames have {len(COLOURS)} colours")

        # Where objects share a cell the avatar shows, or else the one with the highest Z.
        heights = {thing["Name"]: thing.get("Z", 0) for thing in yaml.safe_load(text)["Objects"]}
        upwards = sorted(self.names, key=lambda name: (name == self.avatar, heights[name]))
        self.ranks = np.array([1 + upwards.index(name) for name in self.names])
        colours = dict(zip(self.names, COLOURS, strict=False)) | {self.avatar: WHITE}
        self.palette = np.array([BLACK, *(colours[name] for name in upwards)], np.uint8)

        # An action's parts: a cell, if there is no avatar; a verb, if there are several; an input, such as a direction.
        cell = [] if self.avatar else [self.game.get_width(), self.game.get_height()]
        verbs = len(gdy.get_action_names())
        inputs = max(len(m["InputMappings"]) for m in gdy.get_action_input_mappings().values() if not m["Internal"])
        self.action_space = gym.spaces.MultiDiscrete([*cell, *[verbs] * (verbs > 1), inputs + 1])

    def layers(self) -> np.ndarray:
        """Which objects are in each cell, [rows, columns, objects]."""
        return np.array(self.player.observe())[: len(self.names)].T

    def observe(self) -> tuple[np.ndarray, dict[str, Any]]:
        top = (self.layers() * self.ranks).max(2)
        row, column = np.unravel_index(top.argmax(), top.shape)  # the avatar has the highest rank
        return self.palette[top], {"avatar": (row, column, 0)} if self.avatar else {}

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.game.seed(int(self.np_random.integers(2**31)))
        self.game.reset()
        return self.observe()

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        reward, done, _ = self.player.step_multi(action.astype(np.int32)[None], True)
        frame, info = self.observe()
        return frame, reward, done, False, info
