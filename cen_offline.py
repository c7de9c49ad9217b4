# /// script
# requires-python = ">=3.11,<3.14"
# dependencies = [
#   "torch>=2.11", "numpy>=2", "gymnasium>=1.4,<2", "ale-py>=0.12", "opencv-python-headless>=4.10", "tyro>=1",
#   "tensorboard>=2.20", "tqdm>=4.66", "imageio[ffmpeg]>=2.37", "entmax>=1.3",
# ]
# ///
"""A Controlled Effects Network (CEN) on random play: does it find what the agent controls?

    python cen_offline.py --env-id clusters
    python cen_offline.py --data transitions.npz

Equations, sections and tables are those of "Did I do that?", arXiv 2106.00266. CEN learns from frames and actions
alone. Counterfactuals and the state of entities serve only to score it.

Shapes: N transitions, B a batch of them, A actions. A frame is [H, W, 3] bytes. An effect is a difference of
frames, [3, H, W] from -1 to 1.
"""

import copy
import hashlib
import importlib.metadata
import itertools
import json
import math
import os
import re
import sys
import time
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field, replace
from datetime import datetime
from pathlib import Path
from typing import Any, Literal, NamedTuple

import ale_py
import cv2
import gymnasium as gym
import imageio.v2 as imageio
import numpy as np
import torch
import torch.nn.functional as F
import tyro
from entmax import sparsemax
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from torch import Tensor, nn
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

# ---- Flags ----


@dataclass
class Args:
    env_id: Literal["spiders", "clusters", "lights", "montezuma"] = "clusters"  # the world to play at random
    data: str | None = None  # instead, an .npz file of observations, actions and next_observations
    preset: Literal["fast", "thesis"] = "fast"  # thesis: the published set-up; flags that you give win over it
    full_size: bool = False  # draw the grid worlds at 64 x 64, not at one pixel per cell
    seed: int = 1  # seed of the networks and the play
    cuda: bool = True  # use the GPU if there is one
    exp_name: str = Path(__file__).stem  # part of the run folder's default name
    run_dir: str | None = None  # a new or empty folder for the run, instead of one under runs/

    total_timesteps: int = 200_000  # transitions to learn from
    test_timesteps: int = 20_000  # transitions of other episodes, to score on
    latent: Literal["map", "vector"] = "map"  # fast preset: convolutions, or dense layers on the changing pixels
    updates: int = 5_000  # gradient steps on CEN
    batch_size: int = 64  # transitions in each of them
    learning_rate: float = 5e-3  # Adam's step size; the fast preset's convolutions use Muon, at 4 times this
    anneal: bool = True  # lower it linearly to 0
    normal_coef: float = 1.0  # weight of the normal loss (alpha in Eq. 5)
    replay_balance: float = 0.8  # 0 draws transitions uniformly; 1 draws every size of change equally often
    threshold: float = 0.05  # a pixel is in the mask if its controlled effect is larger (T in section 4.1)
    probes: bool = True  # also train the baselines, and probe them and CEN for attributes
    baseline_updates: int = 600  # gradient steps on ADM and on the inverse model
    adm_ent_coef: float = 0.001  # weight of the entropy of ADM's attention
    probe_updates: int = 1_000  # gradient steps on each probe


MONTEZUMA = Args(
    total_timesteps=100_000,
    test_timesteps=5_000,
    latent="vector",
    updates=10_000,
    learning_rate=1e-3,
    normal_coef=0.1,
    replay_balance=0.0,
    baseline_updates=1_000,
)
THESIS = Args(  # appendix E.2; the paper does not give the numbers of updates or the batch size
    preset="thesis",
    full_size=True,
    total_timesteps=500_000,
    updates=100_000,
    learning_rate=1e-4,
    anneal=False,
    normal_coef=0.01,
    replay_balance=0.0,
    threshold=0.01,
    baseline_updates=100_000,
    adm_ent_coef=0.05,
)
LIMITS = {"total_timesteps": 10**6, "test_timesteps": 10**5, "batch_size": 4096, "normal_coef": 1000}  # of memory


class RunError(ValueError):
    """A problem that the user can fix. `main` reports it in one line."""


def parse_args(argv: list[str] | None = None) -> Args:
    """Parse twice: once to learn which defaults apply, then over those defaults."""
    args = tyro.cli(Args, args=argv)
    defaults = THESIS if args.preset == "thesis" else MONTEZUMA if args.env_id == "montezuma" else Args()
    args = tyro.cli(Args, args=argv, default=defaults)
    check_ranges(args, LIMITS)
    if args.preset == "thesis" and not args.full_size:
        raise RunError("the thesis's networks need --full-size")
    return args


def check_ranges(args: Any, limits: dict[str, int]) -> None:
    """Integers are counts from 1 and the other numbers are fractions, up to any limit of their own."""
    for name, value in asdict(args).items():
        flag = "--" + name.replace("_", "-")
        if type(value) in (int, float):
            low, high = (int(name != "seed"), 10**9) if type(value) is int else (0, 1)
            if not low <= value <= (high := limits.get(name, high)):  # NaN fails this too
                raise RunError(f"{flag} must be from {low} to {high:,}, not {value}")
        elif value == "":
            raise RunError(f"{flag} is empty")


# ---- Environments ----

# A grid world is an array of cell kinds, which `render` turns into frames. The spider has a kind for each way
# it can face: left, up, right, down. Buttons and lights have four each: blue off and on, green off and on.
FLOOR, WALL, BLUE_BOX, RED_BOX, BLUE_BLOCK, RED_BLOCK, SPIKE, BROKEN_BOX, AVATAR, GEM = range(10)
SPIDER, BUTTON, LIGHT = 10, 14, 18
COLOURS = bytes.fromhex(
    "000000 404040 00ffff ffff00 0000ff ff0000 008000 804000 ffffff 00ff80"
    "ff00ff ff8000 8000ff ff0080  0060ff 202060 60ff00 206020  000040 c0c0ff 004000 c0ffc0"
)
PALETTE = np.frombuffer(COLOURS, np.uint8).reshape(-1, 3)
LEGEND = ".w12abhxA*<^>vpPqQlLmM"  # a level's characters, in the order of the kinds
FULL_SIZE = 64  # the side of the paper's frames
EPISODE_STEPS = 250  # in the grid worlds

CLUSTERS = """
wwwwwwwwwwwww
w...........w
w..11...2.2.w
w....1......w
w...a.....2.w
w.......h...w
w....1....b.w
w......1....w
w........A..w
wwwwwwwwwwwww
"""
SPIDERS = """
wwwwww
wA...w
w....w
w.^..w
w...*w
wwwwww
"""
LIGHTS = """
wwwwwwwwwww
w.m.....l.w
w.........w
w.........w
w....A....w
w.p.....q.w
w.........w
wwwwwwwwwww
"""

Step = tuple[np.ndarray, Any, Any, Any, dict[str, Any]]  # obs, reward, terminated, truncated, info


def render(kinds: np.ndarray, full_size: bool) -> np.ndarray:
    """Kinds [..., rows, columns] to frames: one pixel per cell, or full-size tiles on which blocks are hollow."""
    if full_size:
        y, x = ((np.arange(FULL_SIZE) + 0.5) * cells / FULL_SIZE for cells in kinds.shape[-2:])
        kinds = kinds.take(y.astype(int), -2).take(x.astype(int), -1)
        middle = np.outer(abs(y % 1 - 0.5) < 0.25, abs(x % 1 - 0.5) < 0.25)
        kinds = np.where(middle & ((kinds == BLUE_BLOCK) | (kinds == RED_BLOCK)), FLOOR, kinds)
    return PALETTE.take(kinds, 0)


def frame_space(rows: int, columns: int, full_size: bool) -> gym.spaces.Box:
    return gym.spaces.Box(0, 255, (FULL_SIZE, FULL_SIZE, 3) if full_size else (rows, columns, 3), np.uint8)


class Clusters(VectorEnv):
    """Griddly's Clusters with the thesis's sparse reward, all envs at once. Actions: stay, left, up, right, down."""

    def __init__(self, level: str, num_envs: int, max_steps: int, full_size: bool) -> None:
        grid = np.array([[LEGEND.index(cell) for cell in row] for row in level.split()], np.uint8)
        self.num_envs, self.max_steps, self.full_size, self.shape = num_envs, max_steps, full_size, grid.shape
        self.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}
        self.single_observation_space = frame_space(grid.shape[0], grid.shape[1], full_size)
        self.single_action_space = gym.spaces.Discrete(5)
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)
        # Boards are flat, so a cell is one index and a move is one offset.
        self.start = grid.ravel()
        self.moves = np.array([0, -1, -grid.shape[1], 1, grid.shape[1]])
        self.ring = np.pad(np.zeros_like(grid[2:-2, 2:-2], bool), 2, constant_values=True).ravel()
        self.at_start = np.bincount(self.start, minlength=256)  # how many cells of each kind

    def frames(self) -> np.ndarray:
        return render(self.boards.reshape(-1, *self.shape), self.full_size)

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        self.boards, self.steps = np.tile(self.start, (self.num_envs, 1)), np.zeros(self.num_envs, int)
        return self.frames(), {}

    def step(self, actions: np.ndarray) -> Step:
        boards, env, move = self.boards, np.arange(self.num_envs), self.moves[actions]
        here = (boards == AVATAR).argmax(1)
        ahead, beyond = here + move, (here + 2 * move) % boards.shape[1]  # it wraps only behind a wall
        kind, behind = boards[env, ahead], boards[env, beyond]
        block = kind + (BLUE_BLOCK - BLUE_BOX)  # what a box ahead would become

        pushes = (kind == BLUE_BOX) | (kind == RED_BOX)
        slides, converts = pushes & (behind == FLOOR), pushes & (behind == block)
        lost, walks = slides & self.ring[beyond], slides | (kind == FLOOR)
        dies, breaks = kind == SPIKE, pushes & (behind == SPIKE)
        boards[env, beyond] = np.where(slides & ~lost, kind, behind)
        boards[env, ahead] = np.where(walks, AVATAR, np.where(converts, block, np.where(breaks, BROKEN_BOX, kind)))
        boards[env, here] = np.where(walks | dies, FLOOR, AVATAR)

        reward = 0.0 - (dies | breaks) - 0.01 * lost
        for i in np.flatnonzero(converts):
            if kind[i] not in boards[i]:  # the last box of a colour pays for all that were converted
                reward[i] = np.sum(boards[i] == block[i]) - self.at_start[block[i]]
        self.steps += 1
        terminated = dies | breaks | ((converts | lost) & ~((boards == BLUE_BOX) | (boards == RED_BOX)).any(1))
        truncated = ~terminated & (self.steps >= self.max_steps)
        done = terminated | truncated
        info = {"final_obs": self.frames(), "_final_obs": done} if done.any() else {}
        boards[done], self.steps[done] = self.start, 0
        return self.frames(), reward, terminated, truncated, info


# The other two games borrow the boards, the moves and the reset of Clusters, and have rules of their own.


class Spiders(Clusters):
    """Griddly's Spiders. Every third step the spider turns left, turns right or walks on, whatever the avatar does."""

    def step(self, actions: np.ndarray) -> Step:
        boards, env = self.boards, np.arange(self.num_envs)
        here = (boards == AVATAR).argmax(1)
        ahead = here + self.moves[actions]
        kind = boards[env, ahead]
        boards[env, here] = np.where((kind == FLOOR) | (kind >= SPIDER), FLOOR, AVATAR)  # it walks, or is eaten
        boards[env, ahead] = np.where(kind == FLOOR, AVATAR, np.where(kind == GEM, FLOOR, kind))

        self.steps += 1
        acts, turn = self.steps % 3 == 0, self.np_random.integers(-1, 2, self.num_envs)
        here = (boards >= SPIDER).argmax(1)
        facing = boards[env, here] - SPIDER
        ahead = here + self.moves[1 + facing]
        walks = acts & (turn == 0) & np.isin(boards[env, ahead], (FLOOR, AVATAR))
        bites = walks & (boards[env, ahead] == AVATAR)  # the avatar goes and the spider stays
        boards[env[walks], ahead[walks]] = boards[env[walks], here[walks]] = FLOOR
        boards[env, np.where(walks & ~bites, ahead, here)] = SPIDER + (facing + acts * turn) % 4
        return restart(self, (kind == GEM) | ~(boards == AVATAR).any(1))


class Lights(Clusters):
    """Walking into a button presses it, and turns on the light of its colour across the room. Both on is the end."""

    def step(self, actions: np.ndarray) -> Step:
        boards, env = self.boards, np.arange(self.num_envs)
        here = (boards == AVATAR).argmax(1)
        ahead = here + self.moves[actions]
        kind = boards[env, ahead]
        boards[env, here] = FLOOR
        boards[env, np.where(kind == FLOOR, ahead, here)] = AVATAR
        for button, light in [(BUTTON, LIGHT), (BUTTON + 2, LIGHT + 2)]:
            boards += (kind == button)[:, None] & np.isin(boards, (button, light))
        self.steps += 1
        return restart(self, ~np.isin(boards, (LIGHT, LIGHT + 2)).any(1))


def restart(game: Clusters, terminated: Any) -> Step:
    """End a step as Clusters does. Nothing here reads rewards, so they are 0."""
    truncated = ~terminated & (game.steps >= game.max_steps)
    info = {"final_obs": game.frames()}
    game.boards[terminated | truncated], game.steps[terminated | truncated] = game.start, 0
    return game.frames(), np.zeros(game.num_envs), terminated, truncated, info


GAMES = {  # rules, level, and the entities that the paper scores
    "spiders": (Spiders, SPIDERS, ["agent", "gem", "spider"]),
    "clusters": (Clusters, CLUSTERS, ["agent", "box"]),
    "lights": (Lights, LIGHTS, ["agent", "button", "light"]),
}
ENTITIES = {"agent": [AVATAR], "gem": [GEM], "box": [BLUE_BOX, RED_BOX]}  # and their kinds
ENTITIES |= {name: [*range(kind, kind + 4)] for name, kind in dict(spider=SPIDER, button=BUTTON, light=LIGHT).items()}
UNDEFINED = 2  # in place of the sign of a change, when the entity vanished


class GridWorld:
    """A grid game as `play` needs it. Its observations are boards, which are smaller than frames until drawn."""

    num_actions, num_envs = 5, 20

    def __init__(self, args: Args, rng: np.random.Generator) -> None:
        rules, level, self.entities = GAMES[args.env_id]

        class Undrawn(rules):  # type: ignore[valid-type, misc]
            def frames(self) -> np.ndarray:
                return self.boards.reshape(-1, *self.shape).copy()

        self.game = Undrawn(level, self.num_envs, EPISODE_STEPS, args.full_size)
        self.game.reset()
        self.game.np_random = rng

    def observe(self) -> np.ndarray:
        return self.game.frames()

    def draw(self, boards: np.ndarray) -> np.ndarray:
        frames = np.empty((len(boards), *self.game.single_observation_space.shape), np.uint8)
        for start in range(0, len(boards), 1000):  # all at once would take four times their memory
            frames[start : start + 1000] = render(boards[start : start + 1000], self.game.full_size)
        return frames

    def save(self) -> Any:
        return self.game.boards.copy(), self.game.steps.copy(), self.game.np_random.bit_generator.state

    def restore(self, state: Any) -> None:
        self.game.boards, self.game.steps, self.game.np_random.bit_generator.state = copy.deepcopy(state)

    def step(self, actions: np.ndarray) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """Where each env's step led, and the sign of the change in each attribute."""
        before = self.observe()
        after, *_, info = self.game.step(actions)
        after, signs = info.get("final_obs", after), {}
        y, x = np.indices(before.shape[1:])
        for name in self.entities:
            was, now = (np.isin(boards, ENTITIES[name]) for boards in (before, after))
            gain = now.astype(int) - was
            turn = ((now * after.astype(int) - was * before).sum((1, 2)) + 2) % 4 - 2  # down to left is +1, not -3
            changes = {"x": (gain * x).sum((1, 2)), "y": (gain * y).sum((1, 2)), "state": turn}
            for attribute, change in changes.items():
                signs[f"{name}/{attribute}"] = np.where(gain.sum((1, 2)) == 0, np.sign(change), UNDEFINED)
        return after, signs


class Montezuma:
    """Montezuma's Revenge with its first 10 actions, each held for 4 frames. Attributes come from the console's RAM."""

    num_actions, num_envs = 10, 1
    entities: list[str] = []  # no pixel is known to be an entity's
    RAM = {"agent/x": 42, "agent/y": 43, "agent/state": 52, "skull/x": 47}  # addresses from AtariARI

    def __init__(self, args: Args, rng: np.random.Generator) -> None:
        ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
        self.ale = ale_py.ALEInterface()
        self.ale.setFloat("repeat_action_probability", 0)  # so that the action we record is the one that acts
        self.ale.loadROM(str(ale_py.roms.get_rom_path("montezuma_revenge")))
        self.frame = self.screen()

    def screen(self) -> np.ndarray:
        return cv2.resize(self.ale.getScreenRGB(), (FULL_SIZE, FULL_SIZE), interpolation=cv2.INTER_AREA)[None]

    def observe(self) -> np.ndarray:
        if self.ale.game_over():
            self.ale.reset_game()
            self.frame = self.screen()
        return self.frame

    def draw(self, frames: np.ndarray) -> np.ndarray:
        return frames

    def save(self) -> Any:
        return self.ale.cloneState(), self.frame  # the state does not hold the screen

    def restore(self, state: Any) -> None:
        self.ale.restoreState(state[0])
        self.frame = state[1]

    def step(self, actions: np.ndarray) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        before = self.ale.getRAM().astype(int)
        for _ in range(4):
            self.ale.act(ale_py.Action(int(actions[0])))
        self.frame, change = self.screen(), np.sign(self.ale.getRAM() - before)
        return self.frame, {name: change[[address]] for name, address in self.RAM.items()}


# ---- Transitions ----


class Batch(NamedTuple):
    obs: Tensor
    action: Tensor
    next_obs: Tensor

    @property
    def effect(self) -> Tensor:
        """The perceived effect, e_p = o' - o."""
        return (self.next_obs.float() - self.obs).permute(0, 3, 1, 2) / 255


@dataclass
class Transitions:
    """Random play repeats itself, so each frame is kept once and transitions hold indices of frames."""

    frames: Tensor
    obs: Tensor  # [N]
    action: Tensor  # [N]
    next_obs: Tensor  # [N]
    num_actions: int
    # The rest is for scoring only, and a user's transitions have none of it.
    entities: list[str] = field(default_factory=list)
    signs: dict[str, Tensor] = field(default_factory=dict)  # [N] how each attribute changed
    outcomes: Tensor = torch.empty(0)  # [N, A] the next_obs of every action, in held-out play
    unseen: Tensor = torch.empty(0)  # [N] whether training never had this frame with this action

    def subset(self, rows: Tensor) -> "Transitions":
        return Transitions(self.frames, self.obs[rows], self.action[rows], self.next_obs[rows], self.num_actions)

    def situations(self) -> list[tuple[int, int]]:
        hashes = [hash(frame.tobytes()) for frame in self.frames.cpu().numpy()]
        return [(hashes[obs], action) for obs, action in zip(self.obs.tolist(), self.action.tolist(), strict=True)]

    def __getitem__(self, rows: Tensor) -> Batch:
        obs, next_obs = (self.frames.index_select(0, index[rows]) for index in (self.obs, self.next_obs))
        return Batch(obs, self.action[rows], next_obs)

    def chunks(self) -> tuple[Tensor, ...]:
        """Rows in pieces that fit the cache."""
        return torch.arange(len(self.obs), device=self.obs.device).split(1 + 2**20 // self.frames[0].numel())


def play(args: Args, steps: int, held_out: bool) -> Transitions:
    """Act at random. For held-out play, first try every action from the same state with the same random draw."""
    rng, world_rng = np.random.default_rng([args.seed, held_out]).spawn(2)
    world = (Montezuma if args.env_id == "montezuma" else GridWorld)(args, world_rng)
    known, kept = dict[bytes, int](), bytearray()  # each distinct observation's index by its hash, and all their bytes

    def index(observation: np.ndarray) -> int:
        if (key := hashlib.sha256(observation.tobytes()).digest()) not in known:
            known[key] = len(known)
            kept.extend(observation.tobytes())
        return known[key]

    rows, signs = [], []
    for _ in tqdm(range(math.ceil(steps / world.num_envs)), "playing", leave=False):
        obs, action, outcomes = world.observe(), rng.integers(world.num_actions, size=world.num_envs), []
        if held_out:
            state = world.save()
            for other in range(world.num_actions):
                outcomes.append(world.step(np.full_like(action, other))[0])
                world.restore(state)
        next_obs, changes = world.step(action)
        indices = [[index(observation) for observation in of_envs] for of_envs in (obs, next_obs, *outcomes)]
        rows.append(np.vstack([action, indices]))
        signs.append(changes)
    observations = np.frombuffer(kept, np.uint8).reshape(-1, *obs.shape[1:])
    frames = torch.from_numpy(world.draw(observations)).to(device_of(args))
    table = torch.from_numpy(np.concatenate(rows, 1)).to(frames.device)  # [3 + A, N]
    labels = {name: torch.from_numpy(np.concatenate([step[name] for step in signs])) for name in signs[0]}
    return Transitions(frames, table[1], table[0], table[2], world.num_actions, world.entities, labels, table[3:].T)


KEYS = "observations", "actions", "next_observations"
MAX_FILE_BYTES, MAX_TRANSITIONS, MAX_SIDE, MAX_ACTIONS = 2 * 10**9, 10**6, 256, 1024


def read_arrays(path: str) -> list[np.ndarray]:
    """Arrays of objects are refused: they are pickles, which can run code."""
    arrays, part = [], path
    with open(path, "rb") as file:
        try:
            archive = zipfile.ZipFile(file)
            sizes = {entry.filename.removesuffix(".npy"): entry.file_size for entry in archive.infolist()}
            if missing := [key for key in KEYS if key not in sizes]:
                raise RunError(f"{path} has no '{missing[0]}', only {list(sizes)}")
            if (size := sum(sizes[key] for key in KEYS)) > MAX_FILE_BYTES:
                raise RunError(f"{path} unpacks to {size / 1e9:.1f} GB, over the limit of {MAX_FILE_BYTES / 1e9:g} GB")
            for key in KEYS:
                part = f"'{key}' in {path}"
                arrays.append(np.lib.format.read_array(archive.open(f"{key}.npy"), allow_pickle=False))
        except RunError:
            raise
        except Exception as error:  # damaged bytes can raise almost anything
            raise RunError(f"{part} is damaged, or not plain arrays from numpy.savez ({error})") from error
    return arrays


def describe(array: np.ndarray) -> str:
    span = f" from {array.min()} to {array.max()}" if array.size and array.dtype.kind in "iuf" else ""
    return f"{array.dtype}{list(array.shape)}{span}"


def load(args: Args, path: str) -> Transitions:
    """A user's transitions. Their values are stretched to fill 0 to 255, so that the threshold suits any range."""
    obs, action, next_obs = read_arrays(path)
    if obs.ndim < 3 or obs.shape[3:] not in [(), (1,), (3,)] or not all(0 < n <= MAX_SIDE for n in obs.shape[1:3]):
        wanted = f"[N, H, W] or [N, H, W, 1 or 3] with sides up to {MAX_SIDE}"
        raise RunError(f"'observations' must have shape {wanted}, not {list(obs.shape)}")
    if not 10 <= len(obs) <= MAX_TRANSITIONS:
        raise RunError(f"'observations' must hold from 10 to {MAX_TRANSITIONS:,} frames, not {len(obs):,}")
    if next_obs.shape != obs.shape or next_obs.dtype.kind != obs.dtype.kind:
        raise RunError(f"'next_observations' must be like 'observations', {describe(obs)}, not {describe(next_obs)}")
    for key, frames in [("observations", obs), ("next_observations", next_obs)]:
        if frames.dtype.kind not in "iufb" or not np.isfinite([frames.min(), frames.max()]).all():
            raise RunError(f"'{key}' must be finite numbers, not {describe(frames)}")
    if action.shape not in [(len(obs),), (len(obs), 1)]:
        raise RunError(f"'actions' must have shape [{len(obs)}], not {list(action.shape)}")
    if action.dtype.kind not in "iu" or not 0 <= action.min() < action.max() < MAX_ACTIONS:
        raise RunError(f"'actions' must be integers from 0 to {MAX_ACTIONS - 1} that vary, not {describe(action)}")
    if np.array_equal(obs, next_obs):
        raise RunError("'next_observations' equal 'observations', so there is no effect to explain")
    if args.preset == "thesis" and obs.shape[1:3] != (FULL_SIZE, FULL_SIZE):
        raise RunError(f"the thesis's networks need 'observations' of {FULL_SIZE} x {FULL_SIZE}")

    low, high = float(min(obs.min(), next_obs.min())), float(max(obs.max(), next_obs.max()))
    pixels = np.empty((2 * len(obs), *np.atleast_3d(obs[0]).shape), np.uint8)
    for i, frame in enumerate(itertools.chain(obs, next_obs)):
        pixels[i] = np.atleast_3d(np.rint((frame.astype(float) - low) * 255 / (high - low)))
    indices = torch.arange(len(pixels), device=device_of(args)).chunk(2)
    actions = torch.from_numpy(action.astype(int).ravel()).to(device_of(args))
    rgb = torch.from_numpy(pixels).to(device_of(args)).expand(-1, -1, -1, 3)
    return Transitions(rgb, indices[0], actions, indices[1], int(action.max()) + 1)


# ---- Networks ----

Metrics = dict[str, Tensor]  # TensorBoard tags and their scalars
BFLOAT16 = torch.cpu.get_capabilities().get("avx512_bf16", False)  # faster on these CPUs, far slower on the rest
relu = nn.ReLU(inplace=True)
silu = nn.SiLU()  # for maps, where most cells should output 0 and a ReLU would die of it
WIDTH, UNITS = 32, 256  # in the fast preset: the channels of a map, and the length of a vector


class Layers(nn.Sequential):
    """nn.Sequential with PPO's usual orthogonal weights, run in bfloat16 on CPUs that are made for it."""

    def __init__(self, *layers: nn.Module, last_gain: float = math.sqrt(2)) -> None:
        super().__init__(*layers)
        for layer in layers:
            if isinstance(layer, nn.Linear | nn.Conv2d | nn.ConvTranspose2d):
                orthogonal(layer, last_gain if layer is layers[-1] else math.sqrt(2))

    def forward(self, input: Tensor) -> Tensor:
        with torch.autocast("cpu", enabled=BFLOAT16):
            return super().forward(input)


def orthogonal(layer: Any, gain: float) -> nn.Module:
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer


class Pixels(nn.Module):
    """Frames to [B, 3, H, W] from 0 to 1. In memory the channels stay last, where convolutions are fastest."""

    def forward(self, frames: Tensor) -> Tensor:
        return frames.permute(0, 3, 1, 2) / 255


class Flatten(nn.Module):
    """[B, C, H, W] to [B, H * W * C], which unlike nn.Flatten needs no copy when the channels are last."""

    def forward(self, maps: Tensor) -> Tensor:
        return maps.permute(0, 2, 3, 1).flatten(1)


class Residual(Layers):
    def forward(self, input: Tensor) -> Tensor:
        return input + super().forward(input)


def mean_frame(frames: Tensor) -> Tensor:
    return frames[:: 1 + len(frames) // 256].float().mean(0)


class Patches(nn.Module):
    """Frames to maps [B, 6 * side^2, about 16, about 16] of square patches, as they are and less the mean frame.

    The first shows walls and other fixed things. In the second, a small sprite stands out from its background.
    """

    mean: Tensor

    def __init__(self, frames: Tensor) -> None:
        super().__init__()
        self.side = max(1, max(frames.shape[1:3]) // 16)
        self.register_buffer("mean", mean_frame(frames))

    def forward(self, frames: Tensor) -> Tensor:
        pixels = frames.float()
        both = torch.cat([pixels, pixels - self.mean], 3).permute(0, 3, 1, 2) / 255
        return F.pixel_unshuffle(F.pad(both, (0, -both.shape[3] % self.side, 0, -both.shape[2] % self.side)), self.side)


def map_encoder(frames: Tensor, dilations: tuple[int, ...] = (1, 2)) -> Layers:
    """Frames to maps [B, WIDTH, h, w]. Each dilation lets a cell see that many cells further."""
    patches = Patches(frames)
    blocks = [Residual(nn.Conv2d(WIDTH, WIDTH, 3, padding=step, dilation=step), silu) for step in dilations]
    stem = nn.Conv2d(6 * patches.side**2, WIDTH, 1 if patches.side > 1 else 3, padding="same")
    return Layers(patches, stem, silu, *blocks)


class Broadcast(nn.Module):
    """Tell every cell the strongest value of each channel anywhere: how a light learns that its button is pressed."""

    def __init__(self) -> None:
        super().__init__()
        self.near, self.far = (Layers(nn.Conv2d(WIDTH, WIDTH, 1)) for _ in range(2))

    def forward(self, maps: Tensor) -> Tensor:
        return self.near(maps) + self.far(F.adaptive_max_pool2d(maps, 1))


def map_cen(frames: Tensor) -> tuple[nn.Module, nn.Module, nn.Module, nn.Module]:
    """Encoder, controlled branch, normal branch and decoder. A map keeps rare things, such as boxes, in place."""
    side = Patches(frames).side
    size = 3 if side == 1 else 16
    first, second = (
        Layers(nn.Conv2d(WIDTH, WIDTH, 1), silu, Broadcast(), silu, nn.Conv2d(WIDTH, size, 1), last_gain=0.01)
        for _ in range(2)
    )
    decoder = Layers(nn.Conv2d(size, 3 * side**2, 1), nn.PixelShuffle(side)) if side > 1 else nn.Identity()
    return map_encoder(frames), first, second, decoder


class Moving(nn.Module):
    """Frames to vectors of the values that ever change, less their means. In Atari that is a small part of a frame."""

    index: Tensor
    mean: Tensor

    def __init__(self, frames: Tensor) -> None:
        super().__init__()
        self.shape, varies = frames.shape[1:], (frames.amax(0) > frames.amin(0)).flatten()
        varies[0] = True  # a network needs at least one input
        self.register_buffer("index", varies.nonzero()[:, 0])
        self.register_buffer("mean", mean_frame(frames).flatten()[varies])

    def forward(self, frames: Tensor) -> Tensor:
        return (frames.flatten(1).index_select(1, self.index) - self.mean) / 64


class Still(Moving):
    """The way back: such vectors to effects, in which the other values stay still."""

    def forward(self, vectors: Tensor) -> Tensor:
        effects = vectors.new_zeros(len(vectors), self.shape.numel()).index_copy(1, self.index, vectors)
        return effects.unflatten(1, self.shape).permute(0, 3, 1, 2)


def vector_encoder(frames: Tensor) -> Layers:
    moving = Moving(frames)
    first = nn.Linear(len(moving.index), UNITS), nn.LayerNorm(UNITS), relu
    return Layers(moving, *first, nn.Linear(UNITS, UNITS), relu, nn.Unflatten(1, (UNITS, 1, 1)))


def vector_cen(frames: Tensor) -> tuple[nn.Module, nn.Module, nn.Module, nn.Module]:
    """The same four parts, dense. On a fixed screen with few sprites, they learn far more a second than maps do."""
    first, second = (Layers(Flatten(), nn.Linear(UNITS, UNITS), relu, nn.Linear(UNITS, UNITS), relu) for _ in range(2))
    still = Still(frames)
    decoder = nn.Sequential(Layers(nn.Linear(UNITS, len(still.index)), last_gain=0), still)
    return vector_encoder(frames), first, second, decoder


def published_encoder() -> Layers:
    """The convolutions of appendix E.1: frames to [B, 64, 16, 16]."""

    def conv(inputs: int, kernel: int, stride: int = 1) -> list[nn.Module]:
        return [nn.Conv2d(inputs, 64, kernel, stride, padding=min(kernel - 1, 1)), nn.BatchNorm2d(64), relu]

    return Layers(Pixels(), *conv(3, 4, 2), *conv(64, 4, 2), *(Residual(*conv(64, 3), *conv(64, 1)) for _ in range(2)))


def published_cen() -> tuple[nn.Module, nn.Module, nn.Module, nn.Module]:
    """The same four parts as in appendix E. A latent is a map of one cell."""
    encoder = Layers(published_encoder(), Flatten(), nn.Linear(64 * 16 * 16, 128), relu, nn.Unflatten(1, (128, 1, 1)))
    first, second = (Layers(*(x for n in (size, 32, 32) for x in (nn.Conv2d(n, 32, 1), relu))) for size in (136, 128))
    layers = [layer for n in (32, 64, 64, 64, 64) for layer in (nn.ConvTranspose2d(n, 64, 4, 2, 1), relu)]
    return encoder, first, second, Layers(*layers, nn.ConvTranspose2d(64, 3, 4, 2, 1), nn.Tanh())


class CEN(nn.Module):
    """Section 3: split the change between two frames into a normal part and what the action adds to it.

    The normal branch never sees the action, so the best it can predict is the change averaged over actions.
    That leaves the controlled branch the rest, which is the controlled effect of Eq. 4.
    """

    def __init__(self, data: Transitions, args: Args) -> None:
        super().__init__()
        self.published, self.normal_coef = args.preset == "thesis", args.normal_coef
        parts = published_cen() if self.published else (map_cen if args.latent == "map" else vector_cen)(data.frames)
        self.encoder, self.controlled, self.normal, self.decoder = parts
        self.action_code = nn.Embedding(
            data.num_actions, 8 if self.published else WIDTH if args.latent == "map" else UNITS
        )

    def latents(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Controlled and normal. The action's code joins the features in the paper, and scales them here."""
        features = self.encoder(batch.obs)
        code = self.action_code(batch.action)[:, :, None, None].to(features.dtype)
        with_action = torch.cat([features, code], 1) if self.published else features * code
        return self.controlled(with_action), self.normal(features)

    def forward(self, batch: Batch) -> list[Tensor]:
        """The controlled and the normal effect. Neither has seen next_obs."""
        _, height, width, _ = batch.obs.shape
        return [self.decoder(latent)[:, :, :height, :width].float() for latent in self.latents(batch)]

    def loss(self, batch: Batch) -> Tensor:
        """Eq. 5 for each transition, [B], summed over pixels: their mean is so small that Adam would round it away."""
        (controlled, normal), effect = self(batch), batch.effect
        return ((controlled + normal - effect).square() + self.normal_coef * (normal - effect).square()).sum((1, 2, 3))


def batches(data: Transitions, args: Args) -> Iterator[tuple[Batch, Tensor]]:
    """Rare sizes of change, such as a box moving, come more often, with weights that keep them from looking normal."""
    change = torch.empty_like(data.action)
    for rows in data.chunks():
        sizes = (data[rows].obs.short() - data[rows].next_obs).abs().sum(3, dtype=torch.int16).flatten(1)
        change[rows] = sizes.count_nonzero(1) << 32 | sizes.sum(1) // 64  # how many pixels changed, and by how much
    _, group, counts = change.unique(return_inverse=True, return_counts=True)
    priority = counts[group].float() ** -args.replay_balance
    weight = priority.mean() / priority
    while True:
        for rows in priority.multinomial(100 * args.batch_size, replacement=True).split(args.batch_size):
            yield data[rows], weight[rows]


def fit(model: Any, source: Iterator, updates: int, args: Args) -> Iterator[float]:
    """Descend on model.loss over (batch, weight) pairs, and yield the loss of each update.

    Muon takes equally long steps in all directions of a weight matrix. So the directions that only rare events ask
    for, such as a push or a far-away light, are learned several times sooner than with Adam.
    """
    kernels = [weight for weight in model.parameters() if weight.dim() == 4 and args.preset == "fast"]
    matrices = [kernel.detach().movedim(1, 3).view(len(kernel), -1) for kernel in kernels]  # the same memory
    others = [weight for weight in model.parameters() if all(weight is not kernel for kernel in kernels)]
    rates: dict[Any, float] = {torch.optim.Adam(others, betas=(0.9, 0.99), fused=True): args.learning_rate}
    if kernels:
        rates[torch.optim.Muon(matrices, weight_decay=0, momentum=0.9)] = 4 * args.learning_rate
    for update, (batch, weight) in zip(range(updates), source, strict=False):
        model.zero_grad()
        loss = (model.train().loss(batch) * weight).mean()
        loss.backward()
        for matrix, kernel in zip(matrices, kernels, strict=True):
            matrix.grad = kernel.grad.movedim(1, 3).flatten(1)
        for optimizer, rate in rates.items():
            optimizer.param_groups[0]["lr"] = rate * (1 - args.anneal * update / updates)
            optimizer.step()
        model.eval()
        yield loss.item()  # thousands of tiny tensors would fragment the heap by gigabytes


# ---- Scoring the effects and the masks ----


def true_effects(data: Transitions, rows: Tensor) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
    """The exact controlled effect, the paper's true mask [B, H, W], and the pixels [B, H, W] of each entity."""
    batch, outcomes = data[rows], data.frames[data.outcomes[rows]]  # [B, A, H, W, 3]
    controlled = (batch.next_obs - outcomes.sum(1, dtype=torch.int16) / data.num_actions) / 255  # Eq. 4; obs cancels
    controlled = controlled.permute(0, 3, 1, 2)
    if data.entities:
        return controlled, *entity_masks(batch, data.entities)
    # Atari: what differs from the pixel's commonest outcome. A tie goes to no change, and then to the first action.
    truth, varies = torch.zeros_like(changed(batch)), controlled.any(1)
    options = colours(outcomes.movedim(1, 3)[varies])  # [pixels, A]
    votes = 2 * (options[:, None] == options[:, :, None]).sum(2) + (options == colours(batch.obs[varies])[:, None])
    truth[varies] = colours(batch.next_obs[varies]) != options.gather(1, votes.argmax(1, keepdim=True))[:, 0]
    return controlled, truth, {}


def entity_masks(batch: Batch, names: list[str]) -> tuple[Tensor, dict[str, Tensor]]:
    """The changed pixels of controlled entities, and each entity's pixels. A colour stands for one kind and state."""
    both = colours(torch.stack([batch.obs, batch.next_obs]))
    palette = colours(torch.tensor(PALETTE, device=both.device))
    entities = {name: torch.isin(both, palette[ENTITIES[name]]).any(0) for name in names}
    return torch.stack([entities[name] for name in names if name != "spider"]).any(0) & changed(batch), entities


def colours(frames: Tensor) -> Tensor:
    """Each pixel as one number."""
    red, green, blue = frames.int().unbind(-1)
    return red << 16 | green << 8 | blue


def changed(batch: Batch) -> Tensor:
    return colours(batch.obs) != colours(batch.next_obs)


def plain_mask(controlled: Tensor, args: Args) -> Tensor:
    """The paper's mask, [B, H, W]. It also marks where the agent could have gone, since that would have been normal."""
    return controlled.abs().amax(1) > args.threshold


def f1(guess: Tensor, truth: Tensor) -> Tensor:
    """The two sides of F1 = 2 TP / (2 TP + FP + FN), which can be summed over batches."""
    return torch.stack([2 * (guess & truth).sum(), guess.sum() + truth.sum()])


def r2(guess: Tensor, truth: Tensor, pixels: Any = 1) -> Tensor:
    """The two sides of R^2 over some pixels. A controlled effect averages to 0, so its square is its variance."""
    error, total = ((x.square().sum(1) * pixels).sum() for x in (guess - truth, truth))
    return torch.stack([total - error, total])


def mask_scores(mask: Tensor, truth: Tensor, entities: dict[str, Tensor], moved: Tensor) -> Metrics:
    empty = ~truth.any((1, 2))
    scores = {"f1": f1(mask, truth), "f1/nonempty": f1(mask[~empty], truth[~empty])}
    scores["clean/empty"] = torch.stack([(empty & ~mask.any((1, 2))).sum(), empty.sum()])  # F1 has no meaning there
    scores["marked/uncontrolled"] = torch.stack([(mask & moved & ~truth).sum(), (moved & ~truth).sum()])
    for name, pixels in entities.items():
        if name != "spider":  # the frames in which it changed, less the pixels of the other entities
            scope = (truth & pixels).any((1, 2), keepdim=True) & (pixels | ~truth)
            scores[f"f1/{name}"] = f1(mask & scope, truth & scope)
    return scores


@torch.no_grad()
def score(cen: CEN, test: Transitions, args: Args, adm: "ADM | None" = None) -> dict[str, float | None]:
    """Each score is a ratio of two sums over the held-out transitions, or None if it has nothing to count."""
    sums: dict[str, Any] = {}
    for rows in test.chunks():
        batch, (exact, truth, entities) = test[rows], true_effects(test, rows)
        controlled, moved = cen(batch)[0], changed(batch)
        plain = plain_mask(controlled, args)
        scores = {"effect_r2": r2(controlled, exact)}
        scores |= {f"effect_r2/{name}": r2(controlled, exact, pixels) for name, pixels in entities.items()}
        scores["effect_r2/unseen"] = r2(controlled, exact, test.unseen[rows, None, None])
        masks = {"pixel": plain & moved, "plain": plain, "changed": moved, "exact": plain_mask(exact, args) & moved}
        if adm:
            masks |= {"adm_pixel": (attended := adm.mask(batch)) & moved, "adm_plain": attended}
        for prefix, mask in masks.items():
            scores |= {f"{prefix}_{name}": pair for name, pair in mask_scores(mask, truth, entities, moved).items()}
        sums = {name: pair.double() + sums.get(name, 0) for name, pair in scores.items()}
    return {name: float(part / whole) if whole else None for name, (part, whole) in sums.items()}


@torch.no_grad()
def picture(cen: CEN, data: Transitions, args: Args) -> np.ndarray:
    """Six transitions, from the least controlled change to the most, one a row. Grey is no effect."""
    some = (true_effects(data, rows) if data.outcomes.numel() else cen(data[rows]) for rows in data.chunks()[:4])
    sizes, order = torch.cat([controlled.abs().sum((1, 2, 3)) for controlled, *_ in some]).sort()
    wanted = sizes[-1] * torch.linspace(0, 1, 6, device=sizes.device)
    rows = order[torch.searchsorted(sizes, wanted).clamp(max=len(order) - 1)]
    batch = data[rows]
    controlled, normal = cen(batch)
    effects = {"whole change": batch.effect, "normal": normal, "controlled": controlled}
    masks = {"plain mask": plain_mask(controlled, args), "mask": plain_mask(controlled, args) & changed(batch)}
    if data.outcomes.numel():
        effects["exact (Eq. 4)"], masks["ground truth"], _ = true_effects(data, rows)
    panels = {"frame": batch.obs}
    panels |= {name: (128 + 127 * effect.clamp(-1, 1)).permute(0, 2, 3, 1) for name, effect in effects.items()}
    panels |= {name: 255 * mask[..., None].expand_as(batch.obs) for name, mask in masks.items()}
    columns, zoom = [], math.ceil(128 / max(batch.obs.shape[1:3]))
    for name, images in panels.items():
        tiles = images.byte().cpu().numpy().repeat(zoom, 1).repeat(zoom, 2)
        column = np.concatenate(np.pad(tiles, [(0, 0), (2, 2), (2, 2), (0, 0)], constant_values=255))
        column = np.pad(column, [(22, 0), (0, 0), (0, 0)], constant_values=255)
        columns.append(cv2.putText(column, name, (4, 16), cv2.FONT_HERSHEY_SIMPLEX, 0.45, (0, 0, 0), 1, cv2.LINE_AA))
    return np.concatenate(columns, 1)


# ---- Baselines and probes (section 4.2) ----


class Inverse(nn.Module):
    """NGU's inverse model: features of both frames that tell which action came between them."""

    def __init__(self, data: Transitions, args: Args) -> None:
        super().__init__()
        fast = map_encoder if args.latent == "map" else vector_encoder
        encoder = published_encoder() if args.preset == "thesis" else fast(data.frames)
        shape = encoder.to(data.frames.device)(data.frames[:2]).shape[1:]
        self.encoder = Layers(
            encoder, Flatten(), nn.LayerNorm(shape.numel()), nn.Linear(shape.numel(), 32), last_gain=0.1
        )
        self.classifier = Layers(nn.Linear(64, 128), relu, nn.Linear(128, data.num_actions), last_gain=0.1)

    def latent(self, batch: Batch) -> Tensor:
        return torch.cat(self.encoder(torch.cat([batch.obs, batch.next_obs])).chunk(2), 1)

    def forward(self, batch: Batch) -> Tensor:
        return self.classifier(self.latent(batch)).float()

    def loss(self, batch: Batch) -> Tensor:
        return F.cross_entropy(self(batch), batch.action, reduction="none")


class ADM(nn.Module):
    """Attentive Dynamics Model (arXiv 1811.01483): each cell guesses the action, and sparse attention picks cells."""

    THRESHOLD = 0.01  # Table 4

    def __init__(self, data: Transitions, args: Args) -> None:
        super().__init__()
        self.ent_coef = args.adm_ent_coef
        # A cell that saw further could tell the action from anywhere, and attention would have nothing to choose.
        near = (1,) if Patches(data.frames).side > 1 else ()
        self.encoder = published_encoder() if args.preset == "thesis" else map_encoder(data.frames, near)
        _, width, *self.map_shape = self.encoder.to(data.frames.device)(data.frames[:2]).shape
        self.guess = Layers(nn.Conv2d(2 * width, 64, 1), relu, nn.Conv2d(64, data.num_actions, 1), last_gain=0.1)
        self.attend = Layers(nn.Conv2d(width, 64, 1), relu, nn.Conv2d(64, 1, 1), last_gain=0.01)

    def cells(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Logits [B, A, cells] and attention [B, 1, cells]."""
        before, after = self.encoder(torch.cat([batch.obs, batch.next_obs])).chunk(2)
        logits = self.guess(torch.cat([after - before, after], 1)).float().flatten(2)
        return logits, sparsemax(self.attend(after).float().flatten(2), 2)

    def forward(self, batch: Batch) -> Tensor:
        logits, attention = self.cells(batch)
        return (logits * attention).sum(2)

    def mask(self, batch: Batch) -> Tensor:
        attention = self.cells(batch)[1].unflatten(2, self.map_shape)
        return F.interpolate(attention, batch.obs.shape[1:3])[:, 0] > self.THRESHOLD

    def loss(self, batch: Batch) -> Tensor:
        logits, attention = self.cells(batch)
        attended = F.cross_entropy((logits * attention).sum(2), batch.action, reduction="none")
        each_cell = F.cross_entropy(logits, batch.action[:, None].expand(-1, logits.shape[2]), reduction="none")
        entropy = -(attention * attention.clamp(min=1e-8).log()).sum((1, 2))
        return attended + each_cell.mean(1) - self.ent_coef * entropy


class Probe(Layers):
    def loss(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        return F.cross_entropy(self(batch[0]).float(), batch[1], reduction="none")


def balanced(signs: Tensor, classes: list[int], most: int) -> Tensor:
    """Rows at random, equally many of each class."""
    groups = [(signs == sign).nonzero()[:, 0] for sign in classes]
    return torch.stack([rows[torch.randperm(len(rows))[: min(most, *map(len, groups))]] for rows in groups])


def probe(inputs: Tensor, test_inputs: Tensor, linear: bool, args: Args) -> float:
    """The mean F1 over classes of a classifier. Inputs are [classes, examples, features]."""
    classes, count, _ = inputs.shape
    varies = inputs.amax((0, 1)) > inputs.amin((0, 1))
    varies[0] = True  # a network needs at least one input
    x, test_x = inputs[:, :, varies].flatten(0, 1).float(), test_inputs[:, :, varies].float()
    mean = x.mean(0)
    scale = 10 / ((x - mean).square().sum(1).mean().sqrt() + 1e-8)  # to vectors of length 10, whatever their width
    x, test_x, width = (x - mean) * scale, (test_x - mean) * scale, x.shape[1]
    layers = [nn.Linear(width, classes)] if linear else [nn.Linear(width, 64), relu, nn.Linear(64, classes)]
    model = Probe(*layers, last_gain=0.01).to(x.device)
    draws = torch.randint(len(x), (args.probe_updates, 64), device=x.device)
    list(fit(model, (((x[rows], rows // count), 1) for rows in draws), args.probe_updates, Args(learning_rate=1e-2)))
    guess, truth = model(test_x).argmax(2), torch.arange(classes, device=x.device)[:, None].expand(test_x.shape[:2])
    return float(np.mean([float(torch.div(*f1(guess == c, truth == c))) for c in range(classes)]))


def probe_all(cen: CEN, adm: ADM, inverse: Inverse, data: Transitions, test: Transitions, args: Args) -> dict:
    """Tables 1 and 2: how well the sign of each change can be read from each source, averaged over an entity."""
    untrained = on_device(CEN(data, args), args)
    sources: dict[str, Callable[[Batch], Tensor]] = {
        "pixels/cen": lambda batch: batch.effect * plain_mask(cen(batch)[0], args)[:, None],
        "pixels/adm": lambda batch: batch.effect * adm.mask(batch)[:, None],
        "pixels/no_mask": lambda batch: batch.effect,
        "latent/cen": lambda batch: cen.latents(batch)[0],
        "latent/inverse": inverse.latent,
        "latent/untrained_cen": lambda batch: untrained.latents(batch)[0],
        "latent/untrained_normal": lambda batch: untrained.latents(batch)[1],
    }
    if data.entities:  # what a perfect mask would score
        sources["pixels/true_mask"] = lambda batch: batch.effect * entity_masks(batch, data.entities)[0][:, None]

    @torch.no_grad()
    def read(source: str, split: Transitions, rows: Tensor) -> Tensor:
        parts = [sources[source](split[part]).half().flatten(1) for part in rows.flatten().split(128)]
        return torch.cat(parts).unflatten(0, rows.shape)

    scores: dict[str, list[float]] = {}
    for attribute, signs in tqdm(data.signs.items(), "probing", leave=False):
        test_signs = test.signs[attribute]
        classes = [sign for sign in (-1, 0, 1) if (signs == sign).any() and (test_signs == sign).any()]
        if len(classes) > 1:  # a box has no state, and a light does not move
            rows, test_rows = balanced(signs, classes, 2000), balanced(test_signs, classes, 400)
            for source in sources:
                result = probe(read(source, data, rows), read(source, test, test_rows), "latent" in source, args)
                scores.setdefault(f"probe/{attribute.split('/')[0]}/{source}", []).append(result)
    return {name: float(np.mean(results)) for name, results in scores.items()}


@torch.no_grad()
def accuracy(model: nn.Module, test: Transitions) -> float:
    return sum(int((model(test[rows]).argmax(1) == test.action[rows]).sum()) for rows in test.chunks()) / len(test.obs)


def compare(cen: CEN, data: Transitions, test: Transitions, args: Args) -> dict[str, float | None]:
    """Train the baselines on the same transitions as CEN, and score everything."""
    adm, inverse = on_device(ADM(data, args), args), on_device(Inverse(data, args), args)
    source, results = batches(data, args), {}
    for name, model in {"adm": adm, "inverse": inverse}.items():
        updates = fit(model, source, args.baseline_updates, args)
        list(tqdm(updates, name, args.baseline_updates, leave=False))
        results[f"{name}_accuracy"] = accuracy(model, test)
    return score(cen, test, args, adm) | results | probe_all(cen, adm, inverse, data, test, args)


# ---- The run ----

FORMAT_VERSION = 1
LIBRARIES = "torch", "numpy", "ale-py"  # whose versions a summary records


def device_of(args: Args) -> torch.device:
    return torch.device("cuda" if args.cuda and torch.cuda.is_available() else "cpu")


def on_device(model: Any, args: Args) -> Any:
    return model.to(device_of(args), memory_format=torch.channels_last).eval()


def new_run_folder(args: Args) -> Path:
    name = f"{args.env_id}__{args.exp_name}__{args.seed}__{datetime.now():%Y%m%d-%H%M%S-%f}"
    folder = Path(args.run_dir) if args.run_dir else Path("runs", re.sub(r"[^\w.-]+", "-", name).lstrip("-.")[-200:])
    folder.mkdir(parents=True, exist_ok=True)
    if any(path.name != "saving.tmp" for path in folder.iterdir()):
        raise RunError(f"{folder} is not empty; choose another --run-dir")
    return folder


def write_summary(folder: Path, args: Args, start: float, device: str, results: dict[str, Any]) -> None:
    """The summary comes last and appears whole, so a folder that has one holds a finished run."""
    summary = {"format_version": FORMAT_VERSION, "args": asdict(args), "device": device}
    summary["versions"] = {name: importlib.metadata.version(name) for name in LIBRARIES}
    summary["wall_seconds"] = time.perf_counter() - start
    (folder / "saving.tmp").write_text(json.dumps(summary | results, indent=2))
    os.replace(folder / "saving.tmp", folder / "summary.json")
    print(f"The results are in {folder}")


def learn(cen: CEN, data: Transitions, args: Args, writer: SummaryWriter, pauses: int) -> Iterator[int]:
    """Train CEN, and yield the number of updates so far at even pauses. The last is at the end."""
    ends, losses = {math.ceil(args.updates * (i + 1) / pauses) for i in range(pauses)}, []
    for update, loss in enumerate(tqdm(fit(cen, batches(data, args), args.updates, args), "CEN", args.updates), 1):
        losses.append(loss)
        if update in ends:
            if not math.isfinite(mean_loss := sum(losses) / len(losses)):
                raise RunError("the loss turned NaN or infinite; try a lower --learning-rate")
            writer.add_scalar("losses/loss", mean_loss, update)
            losses.clear()
            yield update


def keep(cen: CEN, data: Transitions, args: Args, writer: SummaryWriter, update: int) -> None:
    """Save the weights, and a picture of what they make of the data."""
    folder, image = Path(writer.log_dir), picture(cen, data, args)
    torch.save({name: tensor.cpu() for name, tensor in cen.state_dict().items()}, folder / "saving.tmp")
    os.replace(folder / "saving.tmp", folder / "cen.pt")
    imageio.imwrite(folder / "effects.png", image)
    writer.add_image("effects", image, update, dataformats="HWC")


def study_world(args: Args, writer: SummaryWriter) -> dict[str, Any]:
    """The paper's experiment."""
    data, test = play(args, args.total_timesteps, held_out=False), play(args, args.test_timesteps, held_out=True)
    seen = set(data.situations())
    test.unseen = torch.tensor([situation not in seen for situation in test.situations()], device=device_of(args))
    cen = on_device(CEN(data, args), args)
    for update in learn(cen, data, args, writer, pauses=5):
        keep(cen, test, args, writer, update)
        for tag, value in (results := score(cen, test, args)).items():
            if value is not None:
                writer.add_scalar(tag, value, update)
    if args.probes:
        results = compare(cen, data, test, args)
    return results | {"unseen_share": float(test.unseen.float().mean())}


def study_file(data: Transitions, args: Args, writer: SummaryWriter) -> dict[str, Any]:
    """Masks for a user's transitions, by the weights that did best on a held-out tenth of them.

    Trained for longer on frames that never repeat, the normal branch would learn by heart which action came with
    each frame, and leave nothing for the controlled one. Ctrl-C ends training early and still writes the masks.
    """
    rows = torch.randperm(len(data.obs), device=data.obs.device)
    test, training = map(data.subset, rows.tensor_split([min(len(rows) // 10, 1000)]))
    cen, best_loss, best_update = on_device(CEN(data, args), args), math.inf, 0
    try:
        for update in learn(cen, training, args, writer, pauses=50):
            with torch.no_grad():
                loss = float(torch.cat([cen.loss(test[rows]) for rows in test.chunks()]).mean())
            writer.add_scalar("losses/held_out_loss", loss, update)
            if loss < best_loss:
                keep(cen, test, args, writer, update)
                best_loss, best_update = loss, update
    except KeyboardInterrupt:
        if not best_update:
            raise
    cen.eval().requires_grad_(False).load_state_dict(torch.load(Path(writer.log_dir, "cen.pt")))
    plain, masks = np.empty((2, len(data.obs), *data.frames.shape[1:3]), bool)
    for rows in data.chunks():
        mask, where = plain_mask(cen(data[rows])[0], args), rows.cpu().numpy()
        plain[where], masks[where] = mask.cpu(), (mask & changed(data[rows])).cpu()
    np.savez_compressed(Path(writer.log_dir, "masks.npz"), masks=masks, plain_masks=plain)
    part, whole = torch.stack([r2(torch.add(*cen(test[rows])), test[rows].effect) for rows in test.chunks()]).sum(0)
    results = {"held_out_r2": float(part / whole) if whole else None, "masked_share": float(masks.mean())}
    return results | {"best_update": best_update}


def train(args: Args) -> None:
    start = time.perf_counter()
    torch.manual_seed(args.seed)
    torch.set_flush_denormal(True)  # Adam's averages decay into numbers on which CPUs crawl
    torch.empty(30 << 20, dtype=torch.uint8)  # once glibc has freed a block this big, it reuses smaller ones' pages
    own = load(args, args.data) if args.data else None
    folder = new_run_folder(replace(args, env_id=Path(args.data).stem) if args.data else args)  # type: ignore[arg-type]
    with SummaryWriter(str(folder)) as writer:
        results = study_file(own, args, writer) if own else study_world(args, writer)
    for name, value in results.items():
        if value is not None and (name.startswith(("effect", "probe")) or "/" not in name):
            print(f"{name:<40}{value:8.3f}")
    write_summary(folder, args, start, device_of(args).type, results)


def main(argv: list[str] | None = None) -> None:
    try:
        train(parse_args(argv))
    except (RunError, OSError) as error:
        sys.exit("error: " + " ".join(str(error).split()))
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
