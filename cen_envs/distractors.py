"""Things that move in a grid world's frames and mean nothing. Rules and rewards stay as they are."""

from typing import Any

import numpy as np
from gymnasium.error import Error
from gymnasium.vector import VectorEnv, VectorWrapper


class Distractor(VectorWrapper):
    """Paints over frames [N, H, W, 3]. The world's metadata gives the colour of its walls, and its floor is black."""

    def start(self, frames: np.ndarray, envs: np.ndarray) -> None:
        """Begin an episode in the envs of this mask."""

    def move(self, frames: np.ndarray, actions: np.ndarray) -> None:
        """Take one step."""

    def paint(self, frames: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def walls(self, frames: np.ndarray) -> np.ndarray:
        return (frames == self.metadata["wall"]).all(3)

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        self.rng = np.random.default_rng(seed)
        frames, info = self.env.reset(seed=seed, options=options)
        self.start(frames, np.ones(self.num_envs, bool))
        return self.paint(frames.copy()), info

    def step(self, actions: np.ndarray) -> tuple[np.ndarray, Any, Any, Any, dict[str, Any]]:
        frames, reward, terminated, truncated, info = self.env.step(actions)
        done = terminated | truncated
        last = frames.copy()
        for env in np.flatnonzero(done):
            last[env] = info["final_obs"][env]
        self.move(last, actions)
        info["final_obs"] = painted = self.paint(last)
        if done.any():
            self.start(frames, done)
            painted = np.where(done[:, None, None, None], self.paint(frames.copy()), painted)
        return painted, reward, terminated, truncated, info


class Disco(Distractor):
    """Every wall cell takes one of five colours at random on each step, after the Disco Maze of Never Give Up."""

    COLOURS = np.array([[160, 64, 64], [64, 160, 64], [64, 64, 160], [160, 160, 64], [160, 64, 160]], np.uint8)

    def paint(self, frames: np.ndarray) -> np.ndarray:
        walls = self.walls(frames)
        frames[walls] = self.rng.choice(self.COLOURS, walls.sum())
        return frames


class Spiders(Distractor):
    """Three creatures walk at random over empty floor. They touch nothing, and whatever comes on one hides it."""

    COUNT, COLOUR = 3, (255, 0, 255)

    def __init__(self, env: VectorEnv) -> None:
        super().__init__(env)
        self.cells = np.zeros((self.num_envs, self.COUNT, 2), int)  # rows and columns

    def on_floor(self, frames: np.ndarray, cells: np.ndarray) -> np.ndarray:
        return ~frames[np.arange(self.num_envs)[:, None], cells[..., 0], cells[..., 1]].any(2)

    def start(self, frames: np.ndarray, envs: np.ndarray) -> None:
        for env in np.flatnonzero(envs):
            floor = np.argwhere(~frames[env].any(2))
            self.cells[env] = self.rng.choice(floor, self.COUNT) if len(floor) else 0

    def move(self, frames: np.ndarray, actions: np.ndarray) -> None:
        steps = self.rng.choice([(0, 1), (1, 0), (0, -1), (-1, 0)], self.cells.shape[:2])
        ahead = np.clip(self.cells + steps, 0, np.subtract(frames.shape[1:3], 1))
        self.cells = np.where(self.on_floor(frames, ahead)[..., None], ahead, self.cells)

    def paint(self, frames: np.ndarray) -> np.ndarray:
        env, spider = self.on_floor(frames, self.cells).nonzero()
        frames[env, *self.cells[env, spider].T] = self.COLOUR
        return frames


class Screen(Distractor):
    """The first few wall cells show new noise on each step."""

    CELLS = 4

    def __init__(self, env: VectorEnv) -> None:
        super().__init__(env)
        self.screens = np.zeros((self.num_envs, self.CELLS, 3), np.uint8)

    def start(self, frames: np.ndarray, envs: np.ndarray) -> None:
        self.screens[envs] = self.rng.integers(256, size=self.screens[envs].shape)

    def move(self, frames: np.ndarray, actions: np.ndarray) -> None:
        self.start(frames, np.ones(self.num_envs, bool))

    def paint(self, frames: np.ndarray) -> np.ndarray:
        for frame, walls, screen in zip(frames, self.walls(frames), self.screens, strict=True):
            rows, columns = np.argwhere(walls)[: self.CELLS].T
            frame[rows, columns] = screen[: len(rows)]
        return frames


class Television(Screen):
    """A screen that changes only when the agent takes the action that does nothing else."""

    def move(self, frames: np.ndarray, actions: np.ndarray) -> None:
        self.start(frames, actions == self.metadata["idle_action"])


def distract(envs: VectorEnv, name: str) -> VectorEnv:
    if "wall" not in envs.metadata:
        raise Error("--distractor is for the whole grid of Clusters or MiniGrid")
    return {"disco": Disco, "spiders": Spiders, "screen": Screen, "tv": Television}[name](envs)
