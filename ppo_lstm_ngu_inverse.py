# /// script
# requires-python = ">=3.11,<3.14"
# dependencies = [
#   "torch>=2.11", "numpy>=2", "gymnasium>=1.4,<2", "minigrid>=3.1", "ale-py>=0.12", "opencv-python-headless>=4.10",
#   "tyro>=1", "tensorboard>=2.20", "tqdm>=4.66", "imageio[ffmpeg]>=2.37",
#   "griddly==1.6.7; python_version < '3.12' and platform_machine in 'x86_64 AMD64'",
# ]
# ///
"""PPO with an LSTM and Never Give Up's bonus, on the embedding of an inverse model.

    python ppo_lstm_ngu_inverse.py --env-id clusters
    python ppo_lstm_ngu_inverse.py --resume runs/NAME
    python ppo_lstm_ngu_inverse.py --evaluate runs/NAME --capture-video

Equation and algorithm numbers are those of the thesis: Mohamed, "Motivating Reinforcement Learning Agents to
Control their Environment", University of Tartu. PPO is arXiv 1707.06347, Never Give Up (NGU) is arXiv 2002.06038,
and CEN is arXiv 2106.00266.

Shapes: N envs, T steps of a rollout, B any batch, R kinds of reward. A frame is [H, W, 3] bytes.
"""

import contextlib
import copy
import difflib
import functools
import importlib.metadata
import importlib.util
import io
import itertools
import json
import math
import os
import re
import shlex
import signal
import sys
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from datetime import datetime
from pathlib import Path
from typing import Any, Literal, NamedTuple, cast

import ale_py
import cv2
import gymnasium as gym
import imageio.v2 as imageio
import numpy as np
import torch
import torch.nn.functional as F
import tyro
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.vector.utils import batch_space
from gymnasium.wrappers.vector import ClipReward, RecordEpisodeStatistics
from minigrid.minigrid_env import MiniGridEnv
from torch import Tensor, nn
from torch.optim import Adam
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

# ---- Flags ----


@dataclass
class Args:
    env_id: str = "clusters"  # clusters, empty, doorkey, doorkey-thesis, a Gymnasium or Griddly id, or a GDY file
    preset: Literal["fast", "thesis"] = "fast"  # thesis: the published set-up; flags that you give win over it
    seed: int = 1  # seed of the networks, the actions and the environments
    cuda: bool = True  # use the GPU if there is one
    exp_name: str = Path(__file__).stem  # part of the run folder's default name
    run_dir: str | None = None  # a new or empty folder for the run, instead of one under runs/
    resume: str | None = None  # continue the run in this folder, with its flags
    evaluate: str | None = None  # play one episode per env with the agent saved in this folder
    capture_video: bool = False  # film one episode of the evaluated or newly trained agent
    track: bool = False  # also send the curves to Weights & Biases
    checkpoint_seconds: float = 30.0  # time between checkpoints
    memory_limit_gb: float = 8.0  # refuse settings whose buffers would need more

    total_timesteps: int = 5_000_000  # env steps in all, rounded down to whole rollouts
    max_episode_steps: int | None = None  # cut episodes here; None is 250 for clusters and empty, else 10,000
    num_envs: int = 64  # environments played side by side (N)
    num_steps: int = 32  # steps per env in a rollout (T), and so how far back gradients reach through the LSTM
    view_radius: int = 4  # cells on each side of the avatar in the policy's close view of a grid
    learning_rate: float = 2e-3  # Adam's step size for the agent
    anneal: bool = True  # lower the learning rate and the weights of entropy and any bonus linearly to 0 over the run
    num_minibatches: int = 4  # minibatches per epoch; each holds the whole rollout of some envs
    update_epochs: int = 2  # passes over each rollout
    gamma: float = 0.9995  # discount of the environment's reward
    gae_lambda: float = 0.95  # lambda of generalised advantage estimation
    norm_adv: bool = False  # standardise advantages; this blows up tiny ones until they drown the entropy term
    clip_coef: float = 0.2  # how far the probability ratio may move from 1
    ent_coef: float = 0.01  # weight of the policy's entropy
    vf_coef: float = 0.5  # weight of the value loss
    max_grad_norm: float = 0.5  # longer gradients are scaled down to this

    bonus_gamma: float = 0.95  # discount of the bonus
    bonus_start: int = 10_000  # env steps without a bonus, while the embedding is still random
    num_neighbours: int = 10  # nearest memories that the bonus looks at (k)
    embedding_size: int = 32  # width of the vectors in the episodic memory
    embedding_updates: int = 8  # gradient steps on the embedding after each rollout
    embedding_batch_size: int = 32  # transitions in each of those steps
    embedding_refresh: int = 8  # rollouts between copies of the trained embedding to the one that the bonus reads
    replay_size: int = 32_768  # latest transitions kept to train the embedding
    replay_balance: float = 0.8  # 0 replays uniformly; 1 replays every size of change between frames equally often

    bonus_coef: float = 0.005  # weight of the bonus (beta in Eq. 4.4)
    lifelong_power: float = 0.5  # exponent of the lifelong multiplier; 0 leaves the episodic bonus alone
    embedding_learning_rate: float = 1e-4  # Adam's step size for the embedding


THESIS = Args(  # the thesis's other values are our defaults too
    preset="thesis",
    max_episode_steps=10_000,
    num_envs=16,
    num_steps=128,
    learning_rate=5e-4,
    anneal=False,
    update_epochs=10,
    gamma=0.95,
    norm_adv=True,
    bonus_coef=0.001,
    lifelong_power=0.0,
    embedding_learning_rate=1e-4,
    embedding_updates=128,
    embedding_batch_size=512,
    embedding_refresh=78,  # 10,000 steps of each env
    replay_size=100_000,
    replay_balance=0.0,
)

MINIGRID = Args(  # its tasks pay at most 1, so the bonus and the entropy must be weak enough for the agent to hurry
    max_episode_steps=1_000,
    num_envs=32,
    gamma=0.99,
    ent_coef=0.001,
    bonus_gamma=0.9,
    bonus_coef=0.002,
    embedding_updates=4,
)


class RunError(ValueError):
    """A problem that the user can fix. `main` reports it in one line."""


def parse_args(argv: list[str] | None = None) -> Args:
    """Parse twice: once to learn where the defaults come from (a preset or a saved run), then over those defaults."""
    args = tyro.cli(Args, args=argv)
    is_minigrid = args.env_id.startswith(("doorkey", "MiniGrid-", "BabyAI-"))
    defaults = THESIS if args.preset == "thesis" else MINIGRID if is_minigrid else Args()
    folders = [name for name in ("run_dir", "resume", "evaluate") if getattr(args, name) is not None]
    if len(folders) > 1 or any(getattr(args, name) == "" for name in folders):
        raise RunError("give one folder, to only one of --run-dir, --resume and --evaluate")
    if saved_run := args.resume or args.evaluate:
        saved = {name: value for name, value in load_checkpoint(saved_run)["args"].items() if hasattr(Args, name)}
        defaults = replace(Args(**saved), run_dir=saved_run, resume=None)
    args = tyro.cli(Args, args=argv, default=defaults)
    if args.env_id.endswith(GDY_SUFFIXES):
        args.env_id = os.path.abspath(args.env_id)  # so that the run resumes from any folder

    for name, value in asdict(args).items():
        flag = "--" + name.replace("_", "-")
        is_fixed = name == "preset" or (name == "env_id" and not value.endswith(GDY_SUFFIXES))  # a file may move
        if saved_run and is_fixed and value != getattr(defaults, name):
            raise RunError(f"{flag} cannot change: the saved run has {getattr(defaults, name)}")
        if type(value) in (int, float):
            low = int(type(value) is int and name not in ("seed", "bonus_start"))  # the other integers are sizes
            high = 1 if name.endswith(("gamma", "lambda", "learning_rate", "power", "balance")) else 10**12
            if not low <= value <= high:  # NaN fails this too
                raise RunError(f"{flag} must be from {low} to {high:g}, not {value}")
    if not args.evaluate and args.num_envs % args.num_minibatches:
        raise RunError(f"--num-minibatches {args.num_minibatches} must divide --num-envs {args.num_envs}")
    if not args.evaluate and args.total_timesteps < args.num_envs * args.num_steps:
        raise RunError(f"--total-timesteps must cover one rollout of {args.num_envs * args.num_steps} steps")
    if args.track and not args.evaluate and not importlib.util.find_spec("wandb"):
        raise RunError("--track needs Weights & Biases: pip install wandb")
    return args


# ---- Environments ----

# A grid world is an array of cell kinds, which `render` turns into frames. The avatar has a kind for each
# way it can face, and these have the brightest colours. Kinds from OTHER on are for MiniGrid and Griddly.
FLOOR, WALL, BLUE_BOX, RED_BOX, BLUE_BLOCK, RED_BLOCK, SPIKE, BROKEN_BOX, AVATAR = range(9)
OTHER = AVATAR + 4
COLOURS = bytes.fromhex("000000 404040 00ffff ffff00 0000ff ff0000 008000 804000 ffffff 80ffff ff80ff ffff80")
SPARE_COLOURS = [rgb for rgb in itertools.product(range(0, 256, 51), repeat=3) if min(rgb) < 100 and max(rgb) > 150]
PALETTE = np.append(list(COLOURS), np.random.RandomState(0).permutation(SPARE_COLOURS)).astype(np.uint8).reshape(-1, 3)
FULL_SIZE = 84  # the side of the thesis's frames, and of every frame that is not a grid
GDY_SUFFIXES = (".yaml", ".yml", ".gdy")
ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)  # the import registers Atari's ids; this hides its banner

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
LEVELS = {"clusters": CLUSTERS, "empty": re.sub("[12abh]", ".", CLUSTERS)}
LEGEND = ".w12abhxA"  # a level's characters, in the order of the kinds
# DoorKey with one fixed layout, by its seed. The thesis had seed 0 of an older Gym, which is now seed 25,049.
DOORKEYS = {"doorkey": 0, "doorkey-thesis": 25_049}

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


class MiniGridFrames(gym.Wrapper):
    """The whole grid of a MiniGrid or BabyAI env. With a `layout`, every episode starts from that seed."""

    # One kind for each (type, colour, state) of an object.
    KINDS = dict(zip(itertools.product(range(3, 10), range(6), range(3)), itertools.count(OTHER)))

    def __init__(self, env: gym.Env, full_size: bool, layout: int | None) -> None:
        super().__init__(env)
        self.world = cast(Any, env.unwrapped)
        self.world.gen_obs = dict  # skip its first-person view, which takes most of a step's time
        self.full_size, self.layout = full_size, layout
        self.observation_space = frame_space(self.world.height, self.world.width, full_size)

    def frame(self) -> np.ndarray:
        world = self.world
        cells = [FLOOR if c is None else WALL if c.type == "wall" else self.KINDS[c.encode()] for c in world.grid.grid]
        cells[world.agent_pos[1] * world.width + world.agent_pos[0]] = AVATAR + world.agent_dir
        return render(np.frombuffer(bytes(cells), np.uint8).reshape(-1, world.width), self.full_size)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        with contextlib.redirect_stdout(None):  # BabyAI prints every level that it rejects
            self.env.reset(seed=seed if self.layout is None else self.layout)
        return self.frame(), {}

    def step(self, action: int) -> Step:
        _, reward, terminated, truncated, info = self.env.step(action)
        return self.frame(), reward, terminated, truncated, info


class GriddlyFrames(gym.Env):
    """A game on the real Griddly engine, drawn from its vector observer, which needs no Vulkan."""

    def __init__(self, env_id: str, full_size: bool) -> None:
        if not importlib.util.find_spec("griddly"):
            raise RunError("Griddly is not installed; it has wheels only for Python up to 3.11 on x86-64")
        with contextlib.redirect_stderr(io.StringIO()):  # the old Gym, which holds its ids, greets with a notice
            import griddly
            from gym.envs.registration import registry
        if env_id not in registry and not os.path.isfile(env_id):
            raise RunError("no such GDY file" if env_id.endswith(GDY_SUFFIXES) else nearest(env_id, list(registry)))
        path = registry[env_id].kwargs["yaml_file"] if env_id in registry else env_id
        gdy = griddly.GriddlyLoader().load_string(Path(path).read_text(encoding="utf-8-sig"))
        if gdy.get_player_count() != 1:
            raise RunError(f"it has {gdy.get_player_count()} players, and the agent plays alone")
        self.game = gdy.create_game("Vector")
        self.game.load_level(0)
        self.player = self.game.register_player("agent", "Vector")
        self.game.init(False)
        self.game.reset()
        avatar, verbs = gdy.get_avatar_object(), len(gdy.get_action_names())
        if avatar and avatar not in [thing["Name"] for thing in self.game.get_state()["Objects"]]:
            raise RunError(f"its first level has no {avatar}, which is its AvatarObject")
        known = {"wall": WALL, avatar: AVATAR}
        self.kinds = np.array([known.get(name, OTHER + i) for i, name in enumerate(self.game.get_object_names())])
        self.full_size = full_size or not avatar  # the small networks look around an avatar
        self.observation_space = gym.spaces.Box(0, 255, self.reset()[0].shape, np.uint8)
        # An action's parts: a cell, if there is no avatar; a verb, if there are several; an input, such as a direction.
        inputs = max(len(m["InputMappings"]) for m in gdy.get_action_input_mappings().values() if not m["Internal"])
        cell = [] if avatar else [self.game.get_width(), self.game.get_height()]
        self.action_space = gym.spaces.MultiDiscrete([*cell, *[verbs] * (verbs > 1), inputs + 1])

    def frame(self) -> np.ndarray:
        """Each object has a layer [columns, rows]. Where objects share a cell, the avatar shows, or else the last."""
        stacks = np.array(self.player.observe())[: len(self.kinds)].T * self.kinds
        return render(np.where((stacks == AVATAR).any(-1), AVATAR, stacks.max(-1)), self.full_size)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.game.seed(int(self.np_random.integers(2**31)))
        self.game.reset()
        return self.frame(), {}

    def step(self, action: np.ndarray) -> Step:
        reward, done, _ = self.player.step_multi(action.astype(np.int32)[None], True)
        return self.frame(), reward, done, False, {}


def nearest(env_id: str, known: list[str]) -> str:
    return f"no such environment; did you mean {difflib.get_close_matches(env_id, known, 1, 0)[0]}?"


def image_frames(env: gym.Env) -> gym.Env:
    """Grey or RGB images of any size and range, as full-size frames."""
    space = env.observation_space
    if not (isinstance(space, gym.spaces.Box) and space.shape[2:] in [(), (1,), (3,)] and len(space.shape) > 1):
        raise RunError(f"observations must be images [H, W] or [H, W, 1 or 3], not {type(space).__name__}{space.shape}")
    if not space.is_bounded():
        raise RunError("its observation space needs bounds, to scale the images")
    low, high, frames = float(space.low.min()), float(space.high.max()), frame_space(0, 0, full_size=True)

    def to_frame(image: np.ndarray) -> np.ndarray:
        image = cv2.resize(np.asarray(image, np.float32), (FULL_SIZE, FULL_SIZE), interpolation=cv2.INTER_AREA)
        return np.broadcast_to(np.atleast_3d(image - low) * (255 / (high - low)) + 0.5, frames.shape).astype(np.uint8)

    return gym.wrappers.TransformObservation(env, to_frame, frames)


class NumberedActions(gym.Wrapper):
    """Actions from 0, one for each combination of an action's parts. Drops the info, which may not stack over envs."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        space = env.action_space
        if isinstance(space, gym.spaces.Discrete):
            self.choices: list[Any] = list(range(space.start, space.start + space.n))
        elif isinstance(space, gym.spaces.MultiDiscrete):
            self.choices = [space.start + parts for parts in np.ndindex(*space.nvec)]
        else:
            raise RunError(f"actions must be discrete, not {type(space).__name__}")
        self.action_space = gym.spaces.Discrete(len(self.choices))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        return self.env.reset(seed=seed)[0], {}

    def step(self, action: int) -> Step:
        return *self.env.step(self.choices[action])[:4], {}


def make_env(env_id: str, max_steps: int, full_size: bool) -> gym.Env:
    env: gym.Env
    if env_id.startswith("GDY-") or env_id.endswith(GDY_SUFFIXES):
        try:
            env = GriddlyFrames(env_id, full_size)
        except (ValueError, RuntimeError, IndexError) as error:  # the engine's ways to reject a file
            raise RunError(error) from error
    else:
        env_id, layout = ("MiniGrid-DoorKey-16x16-v0", DOORKEYS[env_id]) if env_id in DOORKEYS else (env_id, None)
        try:
            env = gym.make(env_id, disable_env_checker=True)
        except (gym.error.UnregisteredEnv, gym.error.DeprecatedEnv):
            raise RunError(nearest(env_id, [*LEVELS, *DOORKEYS, *gym.registry])) from None
        env = MiniGridFrames(env, full_size, layout) if isinstance(env.unwrapped, MiniGridEnv) else image_frames(env)
    return gym.wrappers.TimeLimit(NumberedActions(env), max_steps)


def episode_limit(args: Args) -> int:
    return args.max_episode_steps or (250 if args.env_id in LEVELS else 10_000)


def make_envs(args: Args) -> VectorEnv:
    """An env whose episode ends restarts in the same step, and leaves its last frame in info["final_obs"]."""
    max_steps, full_size = episode_limit(args), args.preset == "thesis"
    if args.env_id in LEVELS:
        return RecordEpisodeStatistics(Clusters(LEVELS[args.env_id], args.num_envs, max_steps, full_size))
    try:
        makers = [lambda: make_env(args.env_id, max_steps, full_size)] * args.num_envs
        games = SyncVectorEnv(makers, autoreset_mode=AutoresetMode.SAME_STEP)
    except (RunError, ImportError, gym.error.Error) as error:
        raise RunError(f"--env-id {args.env_id}: {error}") from error
    envs = RecordEpisodeStatistics(games)
    # Atari's points differ a thousandfold between games. The statistics keep the true score.
    return ClipReward(envs, -1, 1) if isinstance(games.envs[0].unwrapped, ale_py.AtariEnv) else envs


# ---- Networks ----

Metrics = dict[str, Tensor]  # TensorBoard tags and their scalars
BFLOAT16 = torch.cpu.get_capabilities().get("avx512_bf16", False)  # faster on these CPUs, far slower on the rest
relu = nn.ReLU(inplace=True)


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


class TwoViews(nn.Module):
    """A convolution on the square around the avatar, plus a linear layer on the whole frame.

    Seen from the avatar, what is learned about one box holds for a box anywhere. The whole frame says where in
    the room we are and how much of the task is done. The avatar is taken to be the brightest pixel.
    """

    def __init__(self, shape: tuple[int, ...], radius: int, width: int) -> None:
        super().__init__()
        self.radius, self.side = radius, 2 * radius + 1
        self.near = Layers(*small_cnn(self.side, self.side, width))
        self.whole = Layers(Pixels(), Flatten(), nn.Linear(math.prod(shape), width))

    def around_avatar(self, frames: Tensor) -> Tensor:
        red, green, blue = frames.flatten(1, 2).unbind(2)
        cell, columns = (red.short() + green + blue).argmax(1), frames.shape[2]
        padded = nn.functional.pad(frames, (0, 0, *[self.radius] * 4))
        squares = padded.unfold(1, self.side, 1).unfold(2, self.side, 1).movedim(3, 5)  # [B, H, W, side, side, 3]
        return squares[torch.arange(len(frames), device=frames.device), cell // columns, cell % columns].contiguous()

    def forward(self, frames: Tensor) -> Tensor:
        return self.near(self.around_avatar(frames)) + self.whole(frames)


def nature_cnn(width: int) -> list[nn.Module]:
    convs = nn.Conv2d(3, 32, 8, stride=4), relu, nn.Conv2d(32, 64, 4, stride=2), relu, nn.Conv2d(64, 64, 3), relu
    return [Pixels(), *convs, Flatten(), nn.Linear(64 * 7 * 7, width)]


def small_cnn(rows: int, columns: int, width: int) -> list[nn.Module]:
    return [Pixels(), nn.Conv2d(3, 16, 3), relu, Flatten(), nn.Linear(16 * (rows - 2) * (columns - 2), width)]


def distinct(batch: Tensor) -> tuple[Tensor, Tensor]:
    """Indices such that batch[unique][back] equals a batch of bytes, so that a network can do repeated rows once."""
    if batch.is_cuda:  # a GPU would wait longer for the search than it takes over the repeats
        return torch.arange(len(batch), device=batch.device), torch.arange(len(batch), device=batch.device)
    rows = batch.flatten(1).contiguous().numpy()
    _, unique, back = np.unique(rows.view(f"V{rows.shape[1]}")[:, 0], return_index=True, return_inverse=True)
    unique = np.resize(unique, math.ceil(len(unique) / 32) * 32)  # pad: each new batch size compiles new kernels
    return torch.from_numpy(unique), torch.from_numpy(back)


class Agent(nn.Module):
    """Frame -> encoder -> LSTM -> action logits, and one value for each kind of reward.

    The LSTM's state, [N, 2, hidden], stacks its output and its cell. It is zero when an episode starts.
    """

    def __init__(self, shape: tuple[int, ...], num_actions: int, num_rewards: int, view_radius: int) -> None:
        super().__init__()
        if shape[:2] == (FULL_SIZE, FULL_SIZE):
            self.encoder = Layers(*nature_cnn(512), relu)
            width, hidden, self.skip = 512, 512, 0
        else:
            width, hidden, self.skip = 128, 64, 128
            second = nn.Linear(width, width), nn.LayerNorm(width), relu
            self.encoder = Layers(TwoViews(shape, view_radius, width), nn.LayerNorm(width), relu, *second)
        self.lstm = nn.LSTM(width, hidden, batch_first=True)
        for name, parameter in self.lstm.named_parameters():
            initialise = nn.init.zeros_ if "bias" in name else nn.init.orthogonal_
            initialise(parameter)
        self.actor = orthogonal(nn.Linear(hidden + self.skip, num_actions), 0.01)
        self.critic = orthogonal(nn.Linear(hidden + self.skip, num_rewards), 0.1)

    def heads(self, features: Tensor, output: Tensor) -> tuple[Tensor, Tensor]:
        """Log-probabilities and values. `skip` features go round the LSTM, so reflexes need not pass through it."""
        both = torch.cat([features[..., : self.skip], output], -1).float()
        return self.actor(both).log_softmax(-1), self.critic(both)

    def recur(self, inputs: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """The LSTM on inputs [B, steps, width]: its outputs and its last state."""
        with torch.autocast("cpu", enabled=BFLOAT16):
            outputs, last = self.lstm(inputs, state.transpose(0, 1).contiguous().split(1))
        return outputs, torch.cat(last).transpose(0, 1).float()

    def step(self, obs: Tensor, state: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """One frame per env: log-probabilities [N, actions], values [N, R] and the next state."""
        features = self.encoder(obs)
        outputs, state = self.recur(features[:, None], state)
        return *self.heads(features, outputs[:, 0]), state

    def unroll(self, obs: Tensor, done: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """The same as calling `step` on obs [N, T, ...] in a loop that zeroes the state after each `done` [N, T].

        nn.LSTM is much faster than that loop but cannot reset midway, so we cut each env's row into pieces at
        the ends of episodes, and give every piece a padded row of its own.
        """
        N, T = done.shape
        frames = obs.flatten(0, 1)
        unique, back = distinct(frames)
        features = self.encoder(frames.index_select(0, unique)).float().index_select(0, back)  # [N * T, width]
        starts = torch.cat([torch.ones_like(done[:, :1]), done[:, :-1]], 1)
        piece = starts.flatten().cumsum(0) - 1  # [N * T], the piece of each step
        lengths = piece.bincount()
        filled = torch.arange(T, device=done.device) < lengths[:, None]  # [pieces, T]
        slots = filled.flatten().nonzero()[:, 0]
        padded = features.new_zeros(filled.numel(), features.shape[1]).index_copy(0, slots, features)
        # Only an env's first piece continues from the past. The others begin an episode.
        states = state.new_zeros(len(lengths), *state.shape[1:]).index_copy(0, piece[::T], state)
        outputs, _ = self.recur(padded.unflatten(0, filled.shape), states)
        outputs = outputs.flatten(0, 1).index_select(0, slots)
        return self.heads(features.unflatten(0, (N, T)), outputs.unflatten(0, (N, T)))


class Rollout(NamedTuple):
    """Each field is [N, T, ...]. At step t the agent, in `state`, sees `obs` and acts; the rest is what came of it."""

    obs: Tensor
    state: Tensor
    action: Tensor
    log_prob: Tensor
    value: Tensor  # [N, T, R]
    reward: Tensor  # the environment's
    next_obs: Tensor  # always of the same episode, as is next_state: at an end they are its last, not the reset ones
    next_state: Tensor
    terminated: Tensor  # the episode has no future
    done: Tensor  # terminated, or cut by the time limit


# ---- Embedding ----


class Embedding(nn.Module):
    """Inverse model (section 3.3): keep of a frame what helps to tell which action led to it."""

    def __init__(self, shape: tuple[int, ...], num_actions: int, args: Args) -> None:
        super().__init__()
        size = args.embedding_size
        full_size = shape[:2] == (FULL_SIZE, FULL_SIZE)
        self.encoder = Layers(*(nature_cnn(size) if full_size else small_cnn(shape[0], shape[1], size)))
        self.classifier = Layers(nn.Linear(2 * size, 128), relu, nn.Linear(128, num_actions), last_gain=0.1)

    def forward(self, obs: Tensor, action: Tensor, next_obs: Tensor) -> Tensor:
        """Where the step led, [B, embedding_size]."""
        return self.encoder(next_obs).float()

    def loss(self, obs: Tensor, action: Tensor, next_obs: Tensor, weight: Tensor) -> tuple[Tensor, Metrics]:
        """Cross-entropy of the action. It ignores `weight`: rare transitions are meant to count for more."""
        logits = self.classifier(torch.cat([self.encoder(obs), self.encoder(next_obs)], 1)).float()
        return F.cross_entropy(logits, action), {"embedding/accuracy": (logits.argmax(1) == action).float().mean()}


# ---- Bonus ----


class EpisodicBonus(nn.Module):
    """Algorithm 2: about 1 / sqrt(how often this episode has already been near an embedding)."""

    EPSILON, XI, C, MAX_SIMILARITY = 0.01, 0.008, 0.001, 8.0
    memory: Tensor
    age: Tensor
    totals: Tensor

    def __init__(self, num_envs: int, size: int, k: int) -> None:
        super().__init__()
        self.k = k
        # Every env's latest embeddings, oldest first. Only an env's last `age` belong to its running episode.
        self.register_buffer("memory", torch.zeros(num_envs, k, size), persistent=False)
        self.register_buffer("age", torch.zeros(num_envs, dtype=torch.long), persistent=False)
        self.register_buffer("totals", torch.zeros(2, dtype=torch.float64))  # sum and count behind d_m^2

    def forward(self, embeddings: Tensor, done: Tensor) -> Tensor:
        """Bonuses [N, T] of a whole rollout's embeddings [N, T, size], as if they had come one step at a time."""
        N, T = done.shape
        ages = self.age.new_empty(N, T)
        for t in range(T):
            ages[:, t] = self.age
            self.age = (self.age + 1) * ~done[:, t]  # the step that ends an episode still belongs to it
        memory = torch.cat([self.memory, embeddings], 1)  # [N, M, size]
        self.memory = memory[:, -max(int(self.age.max()), self.k) :]

        position = torch.arange(memory.shape[1], device=done.device)
        steps_ago = position[-T:, None] - position  # [T, M]
        hidden = (steps_ago < 1) | (steps_ago > ages[:, :, None])  # not there yet, or from another episode
        closest = torch.cdist(embeddings, memory).masked_fill_(hidden, math.inf).topk(self.k, largest=False).indices
        # cdist rounds, so measure the chosen few again: a revisit must be at distance 0.
        neighbours = memory[torch.arange(N, device=done.device)[:, None, None], closest]  # [N, T, k, size]
        distances = (neighbours - embeddings[:, :, None]).square().sum(3)

        ready = ages >= self.k
        sums = torch.stack([(distances.mean(2) * ready).sum(0), ready.sum(0)], 1).double().cumsum(0) + self.totals
        self.totals = sums[-1]
        mean_distance = (sums[:, 0] / sums[:, 1].clamp(min=1)).float().clamp(min=1e-12)  # d_m^2 at each step, [T]
        distances = (distances / mean_distance[:, None] - self.XI).clamp(min=0)
        similarity = (self.EPSILON / (self.EPSILON + distances)).sum(2).sqrt() + self.C
        return torch.where(ready, (similarity <= self.MAX_SIMILARITY) / similarity, 1.0)


class LifelongMultiplier(nn.Module):
    """Random network distillation (section 3.3): imitating a fixed random network fails on what is rarely seen.

    NGU distils frames and never scales a bonus down. We distil the embedding and divide by the mean error, so that
    a rare push pays well and one more step across the floor pays little.
    """

    MAXIMUM = 20.0

    def __init__(self, size: int, power: float) -> None:
        super().__init__()
        self.power = power
        self.target, self.predictor = (Layers(nn.Linear(size, 128), relu, nn.Linear(128, 32)) for _ in range(2))
        self.target.requires_grad_(False)

    def error(self, inputs: Tensor) -> Tensor:
        return (self.predictor(inputs).float() - self.target(inputs)).square().mean(1)

    def forward(self, embeddings: Tensor, optimizer: Adam) -> Tensor:
        """Multipliers [B] that average about 1. Then the predictor learns these embeddings [B, size]."""
        inputs = embeddings - embeddings.mean(0)
        inputs = inputs / (inputs.square().mean().sqrt() + 1e-8)
        novelty = (self.error(inputs).detach() + 1e-12) ** self.power
        for batch in inputs[torch.randperm(len(inputs), device=inputs.device)].split(256):
            descend(optimizer, self.error(batch).mean())
        return (novelty / novelty.mean()).clamp(max=self.MAXIMUM)


class Replay:
    """The latest transitions. With `balance`, rare sizes of change, such as a box converting, are drawn more often."""

    def __init__(self, capacity: int, shape: tuple[int, ...], balance: float, device: torch.device) -> None:
        self.capacity, self.shape, self.balance, self.added = capacity, shape, balance, 0
        # obs and next_obs as `bytes`, so that equal frames can be one object: most are also the next step's obs.
        self.frames = np.empty((2, capacity), object)
        self.action, self.change = torch.empty(2, capacity, dtype=torch.long, device=device)

    def add(self, *transitions: Tensor) -> None:
        obs, action, next_obs = (part[-self.capacity :] for part in transitions)
        slots = (self.added + torch.arange(len(obs), device=obs.device)) % self.capacity
        known: dict[bytes, bytes] = {}
        for row, frames in zip(self.frames, (obs, next_obs), strict=True):
            copies = (frame.tobytes() for frame in frames.cpu().numpy())
            row[slots.cpu().numpy()] = np.array([known.setdefault(frame, frame) for frame in copies], object)
        self.action[slots] = action
        self.change[slots] = (obs.short() - next_obs).abs().sum((1, 2, 3), dtype=torch.int32).long()
        self.added += len(obs)

    def batches(self, count: int, size: int) -> Iterator[tuple[Tensor, Tensor, Tensor, Tensor]]:
        """obs, action, next_obs, and weights that make a mean over the batch estimate the mean over the replay."""
        change = self.change[: self.added]
        priority = change.bincount()[change].float() ** -self.balance
        weight = priority.mean() / priority
        for i in priority.multinomial(count * size, replacement=True).split(size):
            pixels = bytearray().join(self.frames[:, i.cpu().numpy()].flat)
            obs, next_obs = torch.frombuffer(pixels, dtype=torch.uint8).view(2, -1, *self.shape).to(i.device)
            yield obs, self.action[i], next_obs, weight[i]


class Bonus(nn.Module):
    """NGU's intrinsic reward, episodic bonus x lifelong multiplier, and the training of the networks behind it."""

    def __init__(self, shape: tuple[int, ...], num_actions: int, args: Args, device: torch.device) -> None:
        super().__init__()
        self.args = args
        self.embedding = Embedding(shape, num_actions, args)
        # Memories written by other weights look novel when they are not, so the bonus reads a copy that rarely changes.
        self.frozen = copy.deepcopy(self.embedding).eval().requires_grad_(False)
        self.episodic = EpisodicBonus(args.num_envs, args.embedding_size, args.num_neighbours)
        self.lifelong = LifelongMultiplier(args.embedding_size, args.lifelong_power)
        self.replay = Replay(args.replay_size, shape, args.replay_balance, device)
        self.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        adam = functools.partial(Adam, betas=(0.9, 0.99), fused=True)
        self.embedding_optimizer = adam(self.embedding.parameters(), args.embedding_learning_rate)
        self.lifelong_optimizer = adam(self.lifelong.predictor.parameters(), 3e-3)

    def forward(self, rollout: Rollout, steps: int) -> tuple[Tensor, Metrics]:
        """Bonuses [N, T] for a rollout that began after `steps` env steps. Then learns from that rollout."""
        args = self.args
        transitions = obs, action, next_obs = [x.flatten(0, 1) for x in (rollout.obs, rollout.action, rollout.next_obs)]
        as_bytes = torch.cat([obs.flatten(1), action[:, None].view(torch.uint8), next_obs.flatten(1)], 1)
        unique, back = distinct(as_bytes)
        chunks = [self.frozen(*(x.index_select(0, i) for x in transitions)) for i in unique.split(128)]  # cache-sized
        embeddings = torch.cat(chunks)[back]  # [N * T, size]
        bonus = self.episodic(embeddings.unflatten(0, rollout.done.shape), rollout.done)
        bonus *= self.lifelong(embeddings, self.lifelong_optimizer).view_as(bonus) * (steps >= args.bonus_start)

        self.replay.add(*transitions)
        self.embedding_optimizer.param_groups[0]["lr"] = args.embedding_learning_rate  # not a resumed run's old one
        for batch in self.replay.batches(args.embedding_updates, args.embedding_batch_size):
            loss, metrics = self.embedding.loss(*batch)
            descend(self.embedding_optimizer, loss)
        if steps // bonus.numel() % args.embedding_refresh == 0:
            self.frozen.load_state_dict(self.embedding.state_dict())
        return bonus, metrics | {"embedding/loss": loss, "bonus/mean": bonus.mean(), "bonus/max": bonus.max()}


# ---- Rollouts and the PPO update ----


Episode = tuple[int, float, int]  # env, return, length


class Player:
    """Plays the agent in the envs, and carries the frame and the LSTM's state from one rollout to the next."""

    def __init__(self, agent: Agent, envs: VectorEnv, seed: list[int]) -> None:
        self.agent, self.envs, self.device = agent, envs, next(agent.parameters()).device
        # A single seed would give env i seed + i, and so most of their envs in common to runs 1 and 2.
        obs, _ = envs.reset(seed=np.random.SeedSequence(seed).generate_state(envs.num_envs).tolist())
        self.obs = torch.tensor(obs, device=self.device)
        self.state = torch.zeros(envs.num_envs, 2, agent.lstm.hidden_size, device=self.device)

    @torch.no_grad()
    def play(self, num_steps: int) -> tuple[Rollout, list[Episode]]:
        """A rollout, and the episodes that ended in it."""
        steps, episodes = [], []
        for _ in range(num_steps):
            log_probs, value, next_state = self.agent.step(self.obs, self.state)
            action = log_probs.exp().multinomial(1)[:, 0]
            obs, reward, terminated, truncated, info = self.envs.step(action.cpu().numpy())
            next_obs, done = obs.copy(), terminated | truncated
            for env in np.flatnonzero(done).tolist():
                next_obs[env] = info["final_obs"][env]
                episodes.append((env, float(info["episode"]["r"][env]), int(info["episode"]["l"][env])))
            arrays = obs, next_obs, reward.astype(np.float32), terminated, done
            obs, next_obs, reward, terminated, done = (torch.from_numpy(x).to(self.device) for x in arrays)
            chosen = action, log_probs.gather(1, action[:, None])[:, 0], value
            steps.append(Rollout(self.obs, self.state, *chosen, reward, next_obs, next_state, terminated, done))
            self.obs, self.state = obs, next_state * ~done[:, None, None]
        return Rollout(*(torch.stack(column, 1) for column in zip(*steps, strict=True))), episodes


@torch.no_grad()
def bootstrap_values(agent: Agent, rollout: Rollout) -> Tensor:
    """The value [N, T, R] of where each step led: the next step's, unless a time limit or the rollout cut it off."""
    values = rollout.value.roll(-1, 1)
    cut = rollout.done.clone()
    cut[:, -1] = True
    values[cut] = agent.step(rollout.next_obs[cut], rollout.next_state[cut])[1]
    return values * ~rollout.terminated[:, :, None]


def gae(rewards: Tensor, values: Tensor, next_values: Tensor, done: Tensor, gammas: Tensor, lam: float) -> Tensor:
    """Generalised advantage estimates [N, T, R] (arXiv 1506.02438), each kind of reward under its own discount."""
    advantages = rewards + gammas * next_values - values
    carry = gammas * lam * ~done[:, :, None]  # nothing flows back from the next episode
    for t in reversed(range(done.shape[1] - 1)):
        advantages[:, t] += carry[:, t] * advantages[:, t + 1]
    return advantages


def ppo_loss(agent: Agent, batch: Rollout, advantages: Tensor, returns: Tensor, args: Args) -> tuple[Tensor, Metrics]:
    """PPO's clipped loss on whole rows of a rollout, replayed from the LSTM state in which each row began."""
    log_probs, values = agent.unroll(batch.obs, batch.done, batch.state[:, 0])
    log_ratio = log_probs.gather(2, batch.action[:, :, None])[:, :, 0] - batch.log_prob
    ratio = log_ratio.exp()
    clipped = ratio.clamp(1 - args.clip_coef, 1 + args.clip_coef)
    policy_loss = -torch.min(ratio * advantages, clipped * advantages).mean()
    value_loss = 0.5 * (values - returns).square().sum(2).mean()
    entropy = -(log_probs.exp() * log_probs).sum(2).mean()
    return policy_loss + args.vf_coef * value_loss - args.ent_coef * entropy, {
        "losses/policy_loss": policy_loss,
        "losses/value_loss": value_loss,
        "losses/entropy": entropy,
        "losses/approx_kl": (ratio - 1 - log_ratio).mean(),
        "losses/clipfrac": (ratio != clipped).float().mean(),
    }


def descend(optimizer: Adam, loss: Tensor, max_norm: float | None = None) -> None:
    optimizer.zero_grad()
    loss.backward()
    if max_norm is not None:
        nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], max_norm)
    optimizer.step()


def ppo_update(agent: Agent, optimizer: Adam, rollout: Rollout, rewards: Tensor, gammas: Tensor, args: Args) -> Metrics:
    """Learn from rewards [N, T, R]. Each kind has its own value; the policy follows the sum of their advantages."""
    advantages = gae(rewards, rollout.value, bootstrap_values(agent, rollout), rollout.done, gammas, args.gae_lambda)
    returns = advantages + rollout.value
    explained_variance = 1 - advantages.sum(2).var(correction=0) / returns.sum(2).var(correction=0)
    advantages = advantages.sum(2)
    if args.norm_adv:
        advantages = (advantages - advantages.mean()) / (advantages.std(correction=0) + 1e-8)
    optimizer.param_groups[0]["lr"] = args.learning_rate
    for _ in range(args.update_epochs):
        # Shuffle envs, never steps: the LSTM needs those in order.
        for rows in torch.randperm(args.num_envs, device=rewards.device).chunk(args.num_minibatches):
            batch = Rollout(*(column.index_select(0, rows) for column in rollout))
            loss, metrics = ppo_loss(agent, batch, advantages[rows], returns[rows], args)
            descend(optimizer, loss, args.max_grad_norm)
    return metrics | {"losses/explained_variance": explained_variance}  # the others are the last minibatch's


# ---- Saved runs ----

FORMAT_VERSION = 1
METHOD = "ppo_lstm_ngu_inverse"  # a checkpoint opens only in a script of the same method


@dataclass
class Progress:
    steps: int = 0
    wall_seconds: float = 0.0
    sps: float | None = None
    returns: list[float] = field(default_factory=list)  # of the last 100 episodes

    @property
    def final_return(self) -> float | None:
        return float(np.mean(self.returns)) if self.returns else None


def check_finite(parts: dict[str, Any]) -> None:
    """A loss that was NaN even once leaves NaN in the weights."""
    weights = [weight for part in parts.values() if isinstance(part, nn.Module) for weight in part.parameters()]
    if not nn.utils.get_total_norm(weights).isfinite():
        raise RunError("the loss turned NaN or infinite; the last good checkpoint is kept")


def save_run(folder: Path, args: Args, parts: dict[str, Any], progress: Progress) -> None:
    """Write the checkpoint and the summary. Each replaces the old one only once it is wholly on disk."""
    check_finite(parts)
    header = {"format_version": FORMAT_VERSION, "method": METHOD, "args": asdict(args)}
    states = {name: part.state_dict() for name, part in parts.items()}
    torch.save(header | states | {"progress": asdict(progress)}, checkpoint := io.BytesIO())
    summary = header | {name: getattr(progress, name) for name in ("wall_seconds", "steps", "sps", "final_return")}
    summary["versions"] = {name: importlib.metadata.version(name) for name in ("torch", "gymnasium", "minigrid")}
    summary["device"] = next(parts["agent"].parameters()).device.type
    summary["bfloat16"] = BFLOAT16 and summary["device"] == "cpu"
    files = {"checkpoint.pt": checkpoint.getvalue(), "summary.json": json.dumps(summary, indent=2).encode()}
    for name, data in files.items():
        with open(folder / "saving.tmp", "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        os.replace(file.name, folder / name)


def load_checkpoint(folder: str) -> dict[str, Any]:
    path = Path(folder, "checkpoint.pt")
    if not path.is_file():
        raise RunError(f"there is no checkpoint at {path}")
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
        version, method = checkpoint["format_version"], checkpoint["method"]
    except Exception as error:  # damaged bytes can raise almost anything
        raise RunError(f"{path} is damaged or not a checkpoint ({type(error).__name__})") from error
    if (version, method) != (FORMAT_VERSION, METHOD):
        raise RunError(f"{path} is format {version} of {method}; this script reads {FORMAT_VERSION} of {METHOD}")
    return checkpoint


def restore(folder: str, parts: dict[str, Any]) -> Progress:
    checkpoint = load_checkpoint(folder)
    try:
        for name, part in parts.items():
            part.load_state_dict(checkpoint[name])
    except RuntimeError as error:
        raise RunError(f"the networks saved in {folder} do not fit these flags: {error}") from error
    return Progress(**checkpoint["progress"])


def new_run_folder(args: Args) -> Path:
    name = f"{args.env_id}__{args.exp_name}__{args.seed}__{datetime.now():%Y%m%d-%H%M%S-%f}"
    folder = Path(args.run_dir) if args.run_dir else Path("runs", re.sub(r"[^\w.-]+", "-", name).lstrip("-.")[-200:])
    folder.mkdir(parents=True, exist_ok=True)
    if any(path.name != "saving.tmp" for path in folder.iterdir()):
        raise RunError(f"{folder} is not empty; choose another --run-dir")
    return folder


# ---- Training and evaluation ----


NUM_REWARDS = 2  # the environment's and the bonus


def gigabytes_needed(args: Args, shape: tuple[int, ...]) -> float:
    """A rough upper bound on the buffers, so that a slip of a zero is refused and does not freeze the machine."""
    steps, frame = args.num_envs * args.num_steps, max(math.prod(shape), 3 * (2 * args.view_radius + 1) ** 2)
    size: float = steps * (7 * frame + 2_000) + 10_000 * frame  # a rollout and its copies; the networks
    size += steps // args.num_minibatches * (20 * frame + 30_000)  # the layers' outputs for a minibatch
    size += args.replay_size * (1.1 * frame + 70) + 250 * args.embedding_batch_size * frame
    memories = episode_limit(args) + args.num_steps + args.num_neighbours
    size += (6 * steps + 12 * args.num_envs * args.embedding_size) * memories  # distances, and the memory itself
    return size / 1e9


def set_up(args: Args) -> tuple[VectorEnv, Agent, tuple[int, ...], int]:
    """The envs, a fresh agent, the shape of a frame and the number of actions."""
    probe: Any = make_envs(replace(args, num_envs=1))
    shape, num_actions = probe.single_observation_space.shape, int(probe.single_action_space.n)
    probe.close()
    if (needed := gigabytes_needed(args, shape)) > args.memory_limit_gb:
        raise RunError(f"these sizes need about {needed:,.1f} GB, over --memory-limit-gb {args.memory_limit_gb:g}")
    torch.manual_seed(args.seed)
    torch.set_flush_denormal(True)  # Adam's averages decay into numbers on which CPUs crawl
    torch.empty(30 << 20, dtype=torch.uint8)  # once glibc has freed a block this big, it reuses smaller ones' pages
    device = torch.device("cuda" if args.cuda and torch.cuda.is_available() else "cpu")
    return make_envs(args), Agent(shape, num_actions, NUM_REWARDS, args.view_radius).to(device), shape, num_actions


def log(writer: SummaryWriter, progress: Progress, episodes: list[Episode], scalars: dict[str, Any]) -> None:
    """One point on each curve. The episodes that ended in a rollout are averaged."""
    if episodes:
        _, returns, lengths = zip(*episodes, strict=True)
        progress.returns = [*progress.returns, *returns][-100:]
        scalars = scalars | {"charts/episodic_return": np.mean(returns), "charts/episodic_length": np.mean(lengths)}
        scalars["charts/recent_return"] = progress.final_return
    for tag, value in (scalars | {"charts/SPS": progress.sps}).items():
        writer.add_scalar(tag, value, progress.steps)


def train(args: Args) -> Path:
    """Train until `total_timesteps` or Ctrl-C, and return the run's folder."""
    envs, agent, shape, num_actions = set_up(args)
    device = next(agent.parameters()).device
    optimizer = Adam(agent.parameters(), args.learning_rate, eps=1e-5, fused=True)
    parts: dict[str, Any] = {"agent": agent, "optimizer": optimizer}  # what a checkpoint holds
    bonus = Bonus(shape, num_actions, args, device)
    parts |= {"bonus": bonus, "embedding_adam": bonus.embedding_optimizer, "lifelong_adam": bonus.lifelong_optimizer}
    gammas = torch.tensor([args.gamma, args.bonus_gamma], device=device)
    progress = restore(args.resume, parts) if args.resume else Progress()
    player = Player(agent, envs, [args.seed, progress.steps])
    folder = Path(args.resume) if args.resume else new_run_folder(args)
    save_run(folder, args, parts, progress)
    if args.track:
        import wandb

        wandb.init(project="cen", name=folder.name, dir=folder, config=asdict(args), sync_tensorboard=True)
    # purge_step hides what a killed run logged after its last checkpoint, so the curve stays one line.
    writer = SummaryWriter(str(folder), purge_step=progress.steps + 1 if args.resume else None)

    batch_size = args.num_envs * args.num_steps
    total = args.total_timesteps // batch_size * batch_size
    bar = tqdm(total=total, initial=progress.steps, unit="step", unit_scale=True, mininterval=0.5)
    last_tick = last_save = time.perf_counter()
    warm: tuple[int, float] | None = None  # steps and time after the first, slower, iteration
    with contextlib.closing(envs), writer, bar:
        try:
            while progress.steps < total:
                left = 1 - progress.steps / total if args.anneal else 1.0
                annealed = replace(args, learning_rate=left * args.learning_rate, ent_coef=left * args.ent_coef)
                rollout, episodes = player.play(args.num_steps)
                intrinsic, metrics = bonus(rollout, progress.steps)
                # Eq. 4.4, with the two terms kept apart until each has its advantage.
                rewards = torch.stack([rollout.reward, left * args.bonus_coef * intrinsic], 2)
                metrics |= ppo_update(agent, optimizer, rollout, rewards, gammas, annealed)
                check_finite(parts)

                now = time.perf_counter()
                progress.steps += batch_size
                progress.wall_seconds += now - last_tick
                progress.sps = (progress.steps - warm[0]) / (now - warm[1]) if warm else batch_size / (now - last_tick)
                last_tick, warm = now, warm or (progress.steps, now)
                log(writer, progress, episodes, metrics | {"charts/learning_rate": annealed.learning_rate})
                bar.set_postfix({"return": progress.final_return}, refresh=False)
                bar.update(batch_size)
                if now - last_save >= args.checkpoint_seconds or progress.steps >= total:
                    writer.flush()
                    save_run(folder, args, parts, progress)
                    last_save = now
        except KeyboardInterrupt:
            save_run(folder, args, parts, progress)
            bar.close()
            print(f"Stopped at step {progress.steps:,}. Continue with --resume {shlex.quote(str(folder))}")
            raise
    result = f"{progress.final_return:.2f}" if progress.returns else "none, as no episode ended"
    print(f"{progress.steps:,} steps in {progress.wall_seconds:.0f} s. Final return: {result}")
    print(f"The checkpoint, summary.json and TensorBoard curves are in {folder}")
    return folder


def evaluate(args: Args, folder: str) -> list[float]:
    """The return of each env's first episode. The first N episodes to end would favour short ones."""
    envs, agent, shape, _ = set_up(args)
    steps = restore(folder, {"agent": agent}).steps
    player = Player(agent, envs, [args.seed, steps, 1])  # other env seeds than training's
    first_returns: dict[int, float] = {}
    frames = [player.obs[0].cpu().numpy()]
    with contextlib.closing(envs), tqdm(unit="step", leave=False, delay=1) as bar:
        while len(first_returns) < args.num_envs:
            rollout, episodes = player.play(1)
            bar.update(args.num_envs)
            if args.capture_video and 0 not in first_returns:
                frames.append(rollout.next_obs[0, 0].cpu().numpy().copy())
            first_returns = {env: total for env, total, _ in episodes} | first_returns
    returns = list(first_returns.values())
    print(f"{len(returns)} episodes: mean return {np.mean(returns):.2f}, from {min(returns):.2f} to {max(returns):.2f}")
    if args.capture_video:
        path = Path(folder, f"video-{datetime.now():%Y%m%d-%H%M%S-%f}.mp4").absolute()
        zoom = 2 * math.ceil(240 / min(shape[:2]))  # even, as the codec requires
        with imageio.get_writer(path, fps=10, macro_block_size=2) as video:
            for frame in frames:
                video.append_data(frame.repeat(zoom, 0).repeat(zoom, 1))
        print(f"The video is {path}")
    return returns


def main(argv: list[str] | None = None) -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # a scheduler's stop saves the run, as Ctrl-C does
    try:
        args = parse_args(argv)
        folder = args.evaluate or str(train(args))
        if args.evaluate or args.capture_video:
            evaluate(args, folder)
    except (RunError, OSError) as error:
        sys.exit("error: " + " ".join(str(error).split()))
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
