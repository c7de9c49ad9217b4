"""Frames exactly as the runs of format 1 saw them. A saved agent would not recognise today's."""

import contextlib
import itertools
from typing import Any

import cv2
import gymnasium as gym
import numpy as np
from minigrid.minigrid_env import MiniGridEnv

from cen_envs import gdy, spaces

# A cell had a kind, and a kind had a colour. The avatar had one for each way that it faced.
FLOOR, WALL, AVATAR, OTHER = 0, 1, 8, 12
NAMED = bytes.fromhex("000000 404040 00ffff ffff00 0000ff ff0000 008000 804000 ffffff 80ffff ff80ff ffff80")
PALETTE = np.append(list(NAMED), gdy.COLOURS).astype(np.uint8).reshape(-1, 3)
MINIGRID_KINDS = dict(zip(itertools.product(range(3, 10), range(6), range(3)), itertools.count(OTHER)))
FULL_SIZE = 84


class Frames(gym.Wrapper):
    """Grids had one pixel per cell, and a close view around the brightest. All else was 84 x 84."""

    def __init__(self, env: gym.Env, layout: int | None, full_size: bool) -> None:
        super().__init__(env)
        self.world: Any = env.unwrapped
        self.layout = layout
        self.full_size = full_size or not getattr(self.world, "avatar", True)
        self.observation_space = gym.spaces.Box(0, 255, self.reset(seed=0)[0].shape, np.uint8)

    def kinds(self) -> np.ndarray:
        world = self.world
        if isinstance(world, gdy.Game):
            known = {"wall": WALL, world.avatar: AVATAR}
            stacks = world.layers() * [known.get(name, OTHER + i) for i, name in enumerate(world.names)]
            return np.where((stacks == AVATAR).any(2), AVATAR, stacks.max(2))
        cells = [
            FLOOR if c is None else WALL if c.type == "wall" else MINIGRID_KINDS[c.encode()] for c in world.grid.grid
        ]
        cells[world.agent_pos[1] * world.width + world.agent_pos[0]] = AVATAR + world.agent_dir
        return np.reshape(cells, (-1, world.width))

    def observe(self, obs: Any) -> tuple[np.ndarray, dict[str, Any]]:
        if not isinstance(self.world, gdy.Game | MiniGridEnv):
            space: Any = self.env.observation_space
            low, high = float(space.low.min()), float(space.high.max())
            image = cv2.resize(np.asarray(obs, np.float32), (FULL_SIZE, FULL_SIZE), interpolation=cv2.INTER_AREA)
            return spaces.as_rgb(((image - low) * (255 / (high - low)) + 0.5).astype(np.uint8)), {}
        frame = PALETTE[self.kinds()]
        if self.full_size:
            y, x = (((np.arange(FULL_SIZE) + 0.5) * cells / FULL_SIZE).astype(int) for cells in frame.shape[:2])
            return frame[y][:, x], {}
        return frame, {"avatar": np.array([*np.unravel_index(frame.sum(2).argmax(), frame.shape[:2]), 0])}

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        with contextlib.redirect_stdout(None):  # BabyAI prints every level that it rejects
            return self.observe(self.env.reset(seed=seed if self.layout is None else self.layout)[0])

    def step(self, action: Any) -> tuple[np.ndarray, Any, bool, bool, dict[str, Any]]:
        obs, reward, terminated, truncated, _ = self.env.step(action)
        frame, info = self.observe(obs)
        return frame, reward, terminated, truncated, info


def frames(env: gym.Env, layout: int | None, preset: str) -> gym.Env:
    old = spaces.numbered_actions(Frames(env, layout, preset == "thesis"))
    old.metadata = env.metadata | {"clip_rewards": hasattr(env.unwrapped, "ale")}
    return old
