# /// script
# requires-python = "==3.14.*"
# dependencies = ["torch>=2.11", "numpy>=2", "ale-py>=0.12", "opencv-python-headless>=4.10", "tyro>=1",
#   "tensorboard>=2.20", "tqdm>=4.66", "imageio[ffmpeg]>=2.37"]
# ///
"""A Controlled Effects Network (CEN) on random play: which pixels does the agent control?

    python cen_offline.py --env-id spiders
    python cen_offline.py --data transitions.npz

Some of what changes between two frames is the agent's doing, and some would have happened anyway. CEN predicts the
change as a sum of two parts, and tells only one of them the action. Where that part is large, the agent is in control.
It learns from frames and actions alone. What other actions would have done serves only to score it.

Read in order: the flags, CEN, its layers, masks, training and `train`. The appendix after that can be skipped: it has
other networks, the worlds, exact effects and scores, a user's files, the run's folder and the command line.

Equations and sections are those of "Did I do that?", arXiv 2106.00266. "Ours" marks what is not in it.
Shapes: N transitions, B a batch of them, A actions. A frame is [H, W, 3] bytes, and an effect [3, H, W] from -1 to 1.
"""

import copy
import importlib.metadata
import json
import math
import os
import re
import sys
import time
import zipfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass, replace
from datetime import datetime
from pathlib import Path
from typing import Any, Literal, NamedTuple

import ale_py
import cv2
import imageio.v2 as imageio
import numpy as np
import torch
import torch.nn.functional as F
import tyro
from numpy import ndarray
from torch import Tensor, nn
from torch.utils.tensorboard import SummaryWriter
from tqdm import trange

Metrics = dict[str, Any]  # numbers, by their names in TensorBoard and in the summary
Rows = Tensor | slice  # some of the transitions
Parts = tuple[nn.Module, ...]  # of CEN: encoder, controlled branch, normal branch, decoder and action code


@dataclass(init=False)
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

    def __init__(self, **given: Any) -> None:
        vars(self).update(preset_values(given), **given)


# ---- CEN: what did the agent cause? ----


def effect_of(obs: Tensor, next_obs: Tensor) -> Tensor:
    """The perceived effect of a step, e_p = o' - o, [B, 3, H, W]."""
    return pixels(next_obs.float() - obs)


class CEN(nn.Module):
    """Controlled Effects Network (section 3): splits the effect of a step into a normal and a controlled part.

    The normal branch never sees the action, so the best it can predict is the effect averaged over actions.
    That leaves the controlled branch the rest, which is the controlled effect of Eq. 4.
    """

    def __init__(self, data: "Transitions", args: Args) -> None:
        super().__init__()
        self.args = args
        fast_cen = map_cen if args.latent == "map" else vector_cen
        make_layers = published_cen if args.preset == "thesis" else fast_cen
        layers = make_layers(data.frames, len(data.action_names))
        self.encoder, self.controlled, self.normal, self.decoder, self.action_code = layers

    def latents(self, obs: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        """The controlled latent h_c, which knows the action, and the normal latent h_n, which does not."""
        features = self.encoder(obs)
        return self.controlled(self.action_code(features, action)), self.normal(features)

    def effects(self, obs: Tensor, action: Tensor) -> list[Tensor]:
        """The controlled and the normal effect, each [B, 3, H, W]. Neither has seen the next frame."""
        _, H, W, _ = obs.shape
        decoded = map(self.decoder, self.latents(obs, action))
        return [effect[..., :H, :W].float() for effect in decoded]  # whole patches may overhang the frame

    def loss(self, obs: Tensor, action: Tensor, next_obs: Tensor, weight: Tensor | float) -> tuple[Tensor, Metrics]:
        """`weight` [B] undoes uneven batches, which would make rare events look normal."""
        effect = effect_of(obs, next_obs)
        controlled, normal = self.effects(obs, action)
        # Sums over pixels, [B]: their mean is so small that Adam would round it away.
        total_loss = (controlled + normal - effect).square().sum((1, 2, 3))
        normal_loss = (normal - effect).square().sum((1, 2, 3))
        loss = total_loss + self.args.normal_coef * normal_loss  # Eq. 5
        return (weight * loss).mean(), {"losses/total_loss": total_loss.mean()}


# ---- Its default layers (ours) ----

WIDTH = 32  # channels of a map
silu = nn.SiLU()  # most cells of a map should output 0, and a ReLU would die of it


def map_cen(frames: Tensor, num_actions: int) -> Parts:
    """A latent stays a map, which keeps rare things such as boxes in place. On small frames it is the effect itself."""
    side = patch_side(frames)
    size = 3 if side == 1 else 16
    controlled, normal = map_branch(size), map_branch(size)
    decoder = nn.Identity() if side == 1 else Layers(nn.Conv2d(size, 3 * side**2, 1), nn.PixelShuffle(side))
    return map_encoder(frames), controlled, normal, decoder, ActionCode(num_actions, WIDTH, join=torch.mul)


def map_encoder(frames: Tensor, dilations: Iterable[int] = (1, 2)) -> "Layers":
    """Frames to maps [B, WIDTH, h, w]. Each dilation lets a cell see that many cells further."""
    blocks = [Residual(nn.Conv2d(WIDTH, WIDTH, 3, padding=n, dilation=n), silu) for n in dilations]
    side = patch_side(frames)
    stem = nn.Conv2d(6 * side**2, WIDTH, 3 if side == 1 else 1, padding="same")
    return Layers(Patches(frames), stem, silu, *blocks)


def map_branch(size: int) -> "Layers":
    return Layers(nn.Conv2d(WIDTH, WIDTH, 1), silu, Broadcast(), silu, nn.Conv2d(WIDTH, size, 1), last_gain=0.01)


class Broadcast(nn.Module):
    """Tell every cell the strongest value of each channel anywhere: how a light learns that its button is pressed."""

    def __init__(self) -> None:
        super().__init__()
        self.near = Layers(nn.Conv2d(WIDTH, WIDTH, 1))
        self.far = Layers(nn.Conv2d(WIDTH, WIDTH, 1))

    def forward(self, maps: Tensor) -> Tensor:
        return self.near(maps) + self.far(F.adaptive_max_pool2d(maps, 1))


# ---- Masks: which pixels are the agent's doing? ----


def plain_mask(controlled: Tensor, args: Args) -> Tensor:
    """The mask of section 4.1, [B, H, W].

    It also marks where the agent could have gone, since not going there is an effect too. So ours is this `& changed`.
    """
    return controlled.abs().amax(1) > args.threshold


def changed(obs: Tensor, next_obs: Tensor) -> Tensor:
    return (obs != next_obs).any(3)


# ---- Training ----


@dataclass
class Transitions:
    """Random play repeats itself, so each frame is kept once and transitions hold indices of frames."""

    frames: Tensor
    action_names: Any  # A of them
    steps: Tensor  # [N, 3] obs, action and next_obs
    # The rest is for scoring only, and a user's transitions have none of it.
    outcomes: Any = ()  # [A, N] the next_obs of every action, in held-out play
    situations: Any = ()  # [N] a hash of the frame and the action
    unseen: Any = ()  # [N] whether training never had that situation

    def __getitem__(self, rows: Rows) -> tuple[Tensor, Tensor, Tensor]:
        """obs, action and next_obs, with frames in place of their indices."""
        obs, action, next_obs = self.steps[rows].T
        return self.frames.index_select(0, obs), action, self.frames.index_select(0, next_obs)

    def chunks(self) -> list[slice]:
        """All rows, in pieces that fit the cache."""
        size = 1 + 2**20 // self.frames[0].numel()
        return [slice(start, start + size) for start in range(0, len(self.steps), size)]


def sizes_of_change(data: Transitions) -> tuple[Tensor, Tensor]:
    """A number [N] for how many pixels changed and by how much, and how many transitions [N] share that number."""
    sizes = data.steps.new_empty(len(data.steps))
    for rows in data.chunks():
        obs, _, next_obs = data[rows]
        change = (obs.short() - next_obs).abs().sum(3, dtype=torch.int16).flatten(1)
        sizes[rows] = change.count_nonzero(1) * 2**32 + change.sum(1) // 64
    _, group, counts = sizes.unique(return_inverse=True, return_counts=True)
    return sizes, counts[group].float()


def batches(data: Transitions, args: Args) -> Iterator[tuple[Tensor, ...]]:
    """obs, action, next_obs and weight. Ours: rare sizes of change, such as a box moving, come more often."""
    _, counts = sizes_of_change(data)
    priority = counts**-args.replay_balance
    weight = priority.mean() / priority
    while True:
        for rows in priority.multinomial(100 * args.batch_size, replacement=True).split(args.batch_size):
            yield *data[rows], weight[rows]


def fit(model: Any, source: Iterator, args: Args, pauses: int) -> Iterator[tuple[int, Metrics]]:
    """Descend on `model.loss`. At even pauses, of which the last is the end, yield the updates so far and losses."""
    optimizers = make_optimizers(model, args)
    ends = np.linspace(0, args.updates, pauses + 1, dtype=int)
    losses = []  # since the last pause
    for update in trange(args.updates, desc=type(model).__name__, leave=False):
        model.train().zero_grad()
        loss, metrics = model.loss(*next(source))
        if not loss.isfinite():
            raise RunError("the loss turned NaN or infinite; try a lower --learning-rate")
        loss.backward()
        losses.append(loss.item())
        left = 1 - update / args.updates if args.anneal else 1.0
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] = left * optimizer.defaults["lr"]
            optimizer.step()
        if update + 1 in ends:
            model.eval()
            yield update + 1, metrics | {"losses/loss": np.mean(losses)}
            losses.clear()


def study_world(args: Args, writer: SummaryWriter) -> Metrics:
    """The experiment of section 4.1: play at random, train CEN, and compare its effects with the exact ones."""
    data = play(args, held_out=False)
    test = play(args, held_out=True)
    test.unseen = ~torch.isin(test.situations, data.situations)
    cen = on_device(CEN(data, args), args)
    for update, losses in fit(cen, batches(data, args), args, pauses=5):
        results = pooled(score(cen, test, rows, args) for rows in test.chunks())
        log(writer, losses | results, update)
        save(cen, test, args, writer, update)
    return results | {"unseen_share": test.unseen.float().mean().item()}


def train(args: Args) -> Path:
    """Returns the run's folder."""
    start = time.perf_counter()
    torch.manual_seed(args.seed)
    torch.set_flush_denormal(True)  # Adam's averages decay into numbers on which CPUs crawl
    torch.empty(30 << 20, dtype=torch.uint8)  # once glibc has freed a block this big, it reuses smaller ones' pages
    own = load(args, args.data) if args.data else None  # first, so that a bad file leaves no folder behind
    folder = new_run_folder(replace(args, env_id=Path(args.data or args.env_id).stem))  # type: ignore[arg-type]
    with SummaryWriter(str(folder)) as writer:
        results = study_file(own, args, writer) if own else study_world(args, writer)
    for name, value in results.items():
        if value is not None and (name.startswith("effect") or "/" not in name):
            print(f"{name:<40}{value:8.3f}")
    write_summary(folder, args, start, device_of(args).type, results)
    return folder


# ======== Appendix. The method ends here. ========

# ---- Layers and optimisers ----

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


def orthogonal(layer: Any, gain: float) -> Any:
    for name, parameter in layer.named_parameters():
        if "bias" in name:
            nn.init.zeros_(parameter)
        else:
            nn.init.orthogonal_(parameter, gain)
    return layer


def pixels(frames: Tensor) -> Tensor:
    """Frames to [B, 3, H, W] from 0 to 1. In memory the channels stay last, where convolutions are fastest."""
    return frames.permute(0, 3, 1, 2) / 255


class Pixels(nn.Module):
    forward = staticmethod(pixels)


class Flatten(nn.Module):
    """[B, C, H, W] to [B, H * W * C], which unlike nn.Flatten needs no copy when the channels are last."""

    def forward(self, maps: Tensor) -> Tensor:
        return maps.permute(0, 2, 3, 1).flatten(1)


class Residual(Layers):
    def forward(self, input: Tensor) -> Tensor:
        return input + super().forward(input)


class ActionCode(nn.Module):
    """Learns a vector for each action, and joins it to features [B, C, H, W]."""

    def __init__(self, num_actions: int, size: int, join: Any) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(num_actions, size))
        self.join = join

    def forward(self, features: Tensor, action: Tensor) -> Tensor:
        return self.join(features, F.embedding(action, self.weight)[:, :, None, None].to(features.dtype))


def mean_frame(frames: Tensor) -> Tensor:
    return frames[:: 1 + len(frames) // 256].float().mean(0)


def patch_side(frames: Tensor) -> int:
    """The side of the squares that cut a frame into a map of about 16 x 16 cells."""
    return max(1, max(frames.shape[1:3]) // 16)


class Patches(nn.Module):
    """Frames to maps [B, 6 * side^2, h, w] of square patches, as they are and less the mean frame.

    The first shows walls and other fixed things. In the second, a small sprite stands out from its background.
    """

    def __init__(self, frames: Tensor) -> None:
        super().__init__()
        self.side = patch_side(frames)
        self.mean = nn.Buffer(mean_frame(frames))

    def forward(self, frames: Tensor) -> Tensor:
        _, H, W, _ = frames.shape
        both = pixels(torch.cat([frames, frames - self.mean], 3))
        padded = F.pad(both, (0, -W % self.side, 0, -H % self.side))
        return F.pixel_unshuffle(padded, self.side)


class KernelMuon(torch.optim.Muon):
    """Muon for convolutions. It takes equally long steps in all directions of a weight matrix.

    So what only rare events ask for, such as a push or a far-away light, is learned sooner than with Adam.
    torch's Muon takes only matrices. It gets each kernel as a view [outputs, all else], and so updates the kernel.
    """

    def __init__(self, kernels: set, lr: float) -> None:
        self.views = {kernel: as_matrix(kernel.detach()) for kernel in kernels}
        super().__init__(self.views.values(), lr, weight_decay=0, momentum=0.9)

    def step(self) -> None:  # type: ignore[override]
        for kernel, matrix in self.views.items():
            matrix.grad = as_matrix(kernel.grad)
        super().step()


def as_matrix(kernel: Tensor) -> Tensor:
    return kernel.movedim(1, 3).view(len(kernel), -1)  # `on_device` keeps channels last


def make_optimizers(model: nn.Module, args: Args) -> list[torch.optim.Optimizer]:
    """Adam, as in the paper. Ours: the fast preset's convolutions get Muon."""
    kernels = {weight for weight in model.parameters() if weight.dim() == 4 and args.preset == "fast"}
    others = [weight for weight in model.parameters() if weight not in kernels]
    adam = torch.optim.Adam(others, args.learning_rate, betas=(0.9, 0.99), fused=True)
    return [adam, KernelMuon(kernels, 4 * args.learning_rate)] if kernels else [adam]


# ---- Other networks: dense ones for Atari, and the paper's ----

UNITS = 256  # the length of a vector


class Moving(nn.Module):
    """Frames to vectors of the values that ever change, less their means. In Atari that is a small part of a frame."""

    def __init__(self, frames: Tensor) -> None:
        super().__init__()
        self.shape = frames.shape[1:]
        varies = (frames.amax(0) > frames.amin(0)).flatten()
        varies[0] = True  # a network needs at least one input
        self.index = nn.Buffer(varies.nonzero()[:, 0])
        self.mean = nn.Buffer(mean_frame(frames).flatten()[varies])

    def forward(self, frames: Tensor) -> Tensor:
        return (frames.flatten(1).index_select(1, self.index) - self.mean) / 64


class Still(Moving):
    """The way back: such vectors to effects, in which the other values stay still."""

    def forward(self, vectors: Tensor) -> Tensor:
        zeros = vectors.new_zeros(len(vectors), self.shape.numel())
        effects = zeros.index_copy(1, self.index, vectors)
        return effects.unflatten(1, self.shape).permute(0, 3, 1, 2)


def vector_encoder(frames: Tensor) -> Layers:
    moving = Moving(frames)
    first = nn.Linear(len(moving.index), UNITS), nn.LayerNorm(UNITS), relu
    return Layers(moving, *first, nn.Linear(UNITS, UNITS), relu, nn.Unflatten(1, (UNITS, 1, 1)))


def vector_cen(frames: Tensor, num_actions: int) -> Parts:
    """On a fixed screen with few sprites, dense layers learn more in a second than maps do."""
    branches = [Layers(Flatten(), nn.Linear(UNITS, UNITS), relu, nn.Linear(UNITS, UNITS), relu) for _ in range(2)]
    still = Still(frames)
    decoder = nn.Sequential(Layers(nn.Linear(UNITS, len(still.index)), last_gain=0), still)
    return vector_encoder(frames), *branches, decoder, ActionCode(num_actions, UNITS, join=torch.mul)


def published_encoder() -> Layers:
    """The convolutions of appendix E.1: frames to [B, 64, 16, 16]."""

    def conv(inputs: int, kernel: int, stride: int, padding: int) -> Parts:
        return nn.Conv2d(inputs, 64, kernel, stride, padding), nn.BatchNorm2d(64), relu

    stem = *conv(3, 4, 2, 1), *conv(64, 4, 2, 1)
    blocks = [Residual(*conv(64, 3, 1, 1), *conv(64, 1, 1, 0)) for _ in range(2)]
    return Layers(Pixels(), *stem, *blocks)


def published_cen(frames: Tensor, num_actions: int) -> Parts:
    """CEN's layers in appendix E. A latent is a map of one cell."""

    def branch(inputs: int) -> Layers:
        return Layers(*(layer for n in (inputs, 32, 32) for layer in (nn.Conv2d(n, 32, 1), relu)))

    encoder = Layers(published_encoder(), Flatten(), nn.Linear(64 * 16 * 16, 128), relu, nn.Unflatten(1, (128, 1, 1)))
    controlled, normal = branch(128 + 8), branch(128)
    layers: list[nn.Module] = []
    for inputs in (32, 64, 64, 64, 64):  # each doubles the side
        layers += [nn.ConvTranspose2d(inputs, 64, 4, 2, 1), relu]
    decoder = Layers(*layers, nn.ConvTranspose2d(64, 3, 4, 2, 1), nn.Tanh())
    return encoder, controlled, normal, decoder, ActionCode(num_actions, 8, join=lambda *both: torch.cat(both, 1))


# ---- Worlds ----

# A grid world is an array of kinds of cell, which `render` turns into frames. The spider has a kind for each way
# it can face: left, up, right, down. Buttons and lights have four each: blue off and on, green off and on.
FLOOR, WALL, BLUE_BOX, RED_BOX, BLUE_BLOCK, RED_BLOCK, SPIKE, BROKEN_BOX, AVATAR, GEM = range(10)
SPIDER, BUTTON, LIGHT = 10, 14, 18
LEGEND = ".w12abhxA*<^>vpPqQlLmM"  # a level's characters, in the order of the kinds of cell and of their colours
COLOURS = bytes.fromhex(
    "000000 404040 00ffff ffff00 0000ff ff0000 008000 804000 ffffff 00ff80"
    "ff00ff ff8000 8000ff ff0080  0060ff 202060 60ff00 206020  000040 c0c0ff 004000 c0ffc0"
)
PALETTE = np.frombuffer(COLOURS, np.uint8).reshape(-1, 3)
FULL_SIZE = 64  # the side of the paper's frames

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


def render(kinds: np.ndarray, full_size: bool) -> np.ndarray:
    """Kinds [..., rows, columns] to frames: one pixel per cell, or full-size tiles on which blocks are hollow."""
    if full_size:
        y, x = ((np.arange(FULL_SIZE) + 0.5) * cells / FULL_SIZE for cells in kinds.shape[-2:])
        kinds = kinds.take(y.astype(int), -2).take(x.astype(int), -1)
        middle = np.outer(abs(y % 1 - 0.5) < 0.25, abs(x % 1 - 0.5) < 0.25)
        kinds = np.where(middle & np.isin(kinds, (BLUE_BLOCK, RED_BLOCK)), FLOOR, kinds)
    return PALETTE.take(kinds, 0)


def clusters_rules(boards: np.ndarray, move: np.ndarray, start: np.ndarray, ring: np.ndarray) -> tuple[Any, Any]:
    """Make one move on each of the flat boards, in place. Returns the rewards, and which games are over."""
    env = np.arange(len(boards))
    here = (boards == AVATAR).argmax(1)
    ahead = here + move
    beyond = (ahead + move) % len(start)  # it wraps only behind a wall
    kind, behind = boards[env, ahead], boards[env, beyond]
    block = kind + (BLUE_BLOCK - BLUE_BOX)  # what a box ahead would become

    pushes = (kind == BLUE_BOX) | (kind == RED_BOX)
    slides = pushes & (behind == FLOOR)
    converts = pushes & (behind == block)
    breaks = pushes & (behind == SPIKE)
    lost = slides & ring[beyond]
    walks = slides | (kind == FLOOR)
    dies = kind == SPIKE
    boards[env, beyond] = np.where(slides & ~lost, kind, behind)
    boards[env, ahead] = np.where(walks, AVATAR, np.where(converts, block, np.where(breaks, BROKEN_BOX, kind)))
    boards[env, here] = np.where(walks | dies, FLOOR, AVATAR)

    reward = 0.0 - (dies | breaks) - 0.01 * lost
    for i in np.flatnonzero(converts):
        if kind[i] not in boards[i]:  # the last box of a colour pays for all that were converted
            reward[i] = np.sum(boards[i] == block[i]) - np.sum(start == block[i])
    boxes_left = ((boards == BLUE_BOX) | (boards == RED_BOX)).any(1)
    return reward, dies | breaks | ((converts | lost) & ~boxes_left)


def push_boxes(world: "GridWorld", move: ndarray) -> ndarray:
    """Griddly's Clusters. A box is lost on the ring of cells next to the wall."""
    ring = np.ones(world.level.shape, bool)
    ring[2:-2, 2:-2] = False
    return clusters_rules(world.boards, move, world.level.ravel(), ring.ravel())[1]


def walk(boards: ndarray, move: ndarray) -> ndarray:
    """Move each avatar that has floor ahead. Returns the kind of cell that it met, [envs, 1]."""
    env, here = np.nonzero(boards == AVATAR)
    met = boards[env, here + move]
    boards[env, here] = FLOOR
    boards[env, here + move * (met == FLOOR)] = AVATAR
    return met[:, None]


def dodge_spider(world: "GridWorld", move: ndarray) -> ndarray:
    """Griddly's Spiders. Every third step the spider turns left, turns right or walks on, whatever the avatar does."""
    boards = world.boards
    met = walk(boards, move)
    boards[(met == GEM) & (boards == GEM)] = FLOOR
    boards[(met >= SPIDER) & (boards == AVATAR)] = FLOOR  # it is eaten

    turns = world.rng.integers(-1, 2, len(boards))
    for env in np.flatnonzero(world.steps % 3 == 0):
        board = boards[env]
        here = board.argmax()  # the spider's kinds are the highest here
        facing = board[here] - SPIDER
        ahead = here + world.moves[1 + facing]
        if turns[env]:
            board[here] = SPIDER + (facing + turns[env]) % 4
        elif board[ahead] == FLOOR:
            board[ahead], board[here] = board[here], FLOOR
        elif board[ahead] == AVATAR:  # the avatar goes and the spider stays
            board[ahead] = FLOOR
    return (boards != GEM).all(1) | (boards != AVATAR).all(1)


def press_buttons(world: "GridWorld", move: ndarray) -> Any:
    """Walking into a button presses it, and turns on the light of its colour across the room. Both on is the end."""
    met = walk(world.boards, move)
    for button, light in [(BUTTON, LIGHT), (BUTTON + 2, LIGHT + 2)]:
        world.boards += (met == button) & np.isin(world.boards, (button, light))  # the kind after off is on
    return ~np.isin(world.boards, (LIGHT, LIGHT + 2)).any(1)


class Game(NamedTuple):
    controlled: dict[str, str]  # the entities that are scored, each with its characters in LEGEND
    uncontrolled: dict[str, str]
    level: str = ""
    rules: Any = None  # makes one move on each of a world's boards, in place, and returns which games are over


GAMES = {
    "spiders": Game({"agent": "A", "gem": "*"}, {"spider": "<^>v"}, SPIDERS, dodge_spider),
    "clusters": Game({"agent": "A", "box": "12"}, {}, CLUSTERS, push_boxes),
    "lights": Game({"agent": "A", "button": "pPqQ", "light": "lLmM"}, {}, LIGHTS, press_buttons),
    "montezuma": Game({}, {}),  # no pixel is known to be an entity's
}


def kinds_of(characters: str) -> list[int]:
    return list(map(LEGEND.index, characters))


class GridWorld:
    """Plays a game in several envs at once. Its observations are boards, which are smaller than frames until drawn."""

    action_names = ["stay", "left", "up", "right", "down"]
    num_envs, max_steps = 20, 250

    def __init__(self, args: Args, rng: np.random.Generator) -> None:
        game = GAMES[args.env_id]
        self.rules, self.rng, self.full_size = game.rules, rng, args.full_size
        self.level = np.array([kinds_of(row) for row in game.level.split()], np.uint8)
        width = self.level.shape[1]
        self.moves = np.array([0, -1, -width, 1, width])  # boards are flat, so a move is one offset
        self.boards = np.tile(self.level.ravel(), (self.num_envs, 1))
        self.steps = np.zeros(self.num_envs, int)

    def observe(self) -> ndarray:
        return self.boards.copy()

    def draw(self, board: ndarray) -> ndarray:
        return render(board.reshape(self.level.shape), self.full_size)

    def step(self, actions: ndarray) -> ndarray:
        """Where each env's step led. One whose episode is over then starts again."""
        self.steps += 1
        done = self.rules(self, self.moves[actions]) | (self.steps >= self.max_steps)
        after = self.observe()
        self.boards[done], self.steps[done] = self.level.ravel(), 0
        return after

    def imagine(self, actions: ndarray) -> ndarray:
        """Where a step would lead, with the random draw that the next real one will have."""
        return copy.deepcopy(self).step(actions)


class Montezuma:
    """The same for Montezuma's Revenge, with its first 10 actions, each held for 4 frames."""

    action_names = list(ale_py.Action.__members__)[:10]
    num_envs = 1
    draw = staticmethod(np.asarray)  # its observations are frames already

    def __init__(self) -> None:
        ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
        self.ale = ale_py.ALEInterface()
        self.ale.setFloat("repeat_action_probability", 0)  # so that the action we record is the one that acts
        self.ale.loadROM(str(ale_py.roms.get_rom_path("montezuma_revenge")))

    def observe(self) -> ndarray:
        if self.ale.game_over():
            self.ale.reset_game()
        return self.screen()

    def screen(self) -> ndarray:
        return cv2.resize(self.ale.getScreenRGB(), (FULL_SIZE, FULL_SIZE), interpolation=cv2.INTER_AREA)[None]

    def step(self, actions: ndarray) -> ndarray:
        for _ in range(4):
            self.ale.act(actions.item())
        return self.screen()

    def imagine(self, actions: ndarray) -> ndarray:
        """The saved state does not hold the screen, so a real step must come before the next `observe`."""
        state = self.ale.cloneState()
        after = self.step(actions)
        self.ale.restoreState(state)
        return after


def play(args: Args, held_out: bool, wrap: Callable = lambda world: world) -> Transitions:
    """Act at random, in the world as `wrap` returns it. Held-out play also records where every action would lead."""
    rng, world_rng = np.random.default_rng([args.seed, held_out]).spawn(2)
    world = wrap(Montezuma() if args.env_id == "montezuma" else GridWorld(args, world_rng))
    num_actions = len(world.action_names)
    known: dict[int, int] = {}  # each distinct observation's index, by its hash
    drawn = bytearray()  # their frames, end to end: stacking a list would take twice the memory

    def index(observation: ndarray) -> int:
        key = hash(observation.tobytes())
        if key not in known:
            known[key] = len(known)
            drawn.extend(world.draw(observation).tobytes())
        return known[key]

    columns = []
    steps = args.test_timesteps if held_out else args.total_timesteps
    for _ in trange(0, steps, world.num_envs, desc="playing", leave=False):
        obs = world.observe()
        action = rng.integers(num_actions, size=world.num_envs)
        outcomes = [world.imagine(np.full_like(action, other)) for other in range(num_actions) if held_out]
        before, *after = [list(map(index, of_envs)) for of_envs in (obs, world.step(action), *outcomes)]
        columns.append([before, action, *after])
    frames = torch.frombuffer(drawn, dtype=torch.uint8).view(-1, *world.draw(obs[0]).shape)
    table = torch.tensor(np.hstack(columns), device=device_of(args))  # [3 + A, N]
    situations = table.new_tensor(list(known))[table[0]] + table[1]
    return Transitions(frames.to(table.device), world.action_names, table[:3].T, table[3:], situations)


# ---- Exact effects and scores ----


def colours(frames: Tensor) -> Tensor:
    """Each pixel as one number."""
    red, green, blue = frames.int().unbind(-1)
    return red << 16 | green << 8 | blue


def entity_pixels(obs: Tensor, next_obs: Tensor, characters: str) -> Tensor:
    """Where these kinds of cell are before or after a step, [B, H, W]. Each kind has a colour of its own."""
    wanted = colours(obs.new_tensor(PALETTE[kinds_of(characters)]))
    return torch.isin(colours(obs), wanted) | torch.isin(colours(next_obs), wanted)


def exact(test: Transitions, rows: Rows, args: Args) -> tuple[Tensor, Tensor]:
    """The exact controlled effect, and the paper's ground truth for masks, [B, H, W]."""
    obs, _, next_obs = test[rows]
    outcomes = test.frames[test.outcomes[:, rows]]  # [A, B, H, W, 3]
    effect = effect_of(outcomes.sum(0, dtype=torch.int16) / len(outcomes), next_obs)  # Eq. 4, in which obs cancels
    if controlled := "".join(GAMES[args.env_id].controlled.values()):
        return effect, entity_pixels(obs, next_obs, controlled) & changed(obs, next_obs)
    # With no entities: what differs from a pixel's commonest outcome. Ties go to no change, then to the first action.
    varies = effect.any(1)
    options = colours(outcomes[:, varies])  # [A, pixels]
    votes = 2 * (options == options[:, None]).sum(0) + (options == colours(obs[varies]))
    commonest = options.gather(0, votes.argmax(0, keepdim=True))
    return effect, varies.masked_scatter(varies, colours(next_obs[varies]) != commonest)


Ratio = tuple[Tensor, Tensor]  # a score as its part and its whole, until `pooled` has summed each over all chunks


def pooled(chunks: Iterable[Metrics]) -> Metrics:
    """A score with nothing to count is None."""
    sums: Metrics = {}
    for scores in chunks:
        for name, ratio in scores.items():
            sums[name] = sums.get(name, 0) + torch.tensor(ratio, dtype=torch.double)
    return {name: float(part / whole) if whole else None for name, (part, whole) in sums.items()}


def f1(guess: Tensor, truth: Tensor) -> Ratio:
    return 2 * (guess & truth).sum(), guess.sum() + truth.sum()


def share(hits: Tensor, among: Tensor) -> Ratio:
    return (hits & among).sum(), among.sum()


def r2(guess: Tensor, truth: Tensor, where: Any = True) -> Ratio:
    """R^2 over some pixels. A controlled effect averages to 0, so its square is its variance."""
    error = ((guess - truth).square().sum(1) * where).sum()
    total = (truth.square().sum(1) * where).sum()
    return total - error, total


@torch.no_grad()
def score(cen: CEN, test: Transitions, rows: Rows, args: Args, **other_masks: Tensor) -> Metrics:
    """CEN's controlled effects against the exact ones, and its masks and others against the ground truth."""
    obs, action, next_obs = test[rows]
    controlled, _ = cen.effects(obs, action)
    effect, truth = exact(test, rows, args)
    game = GAMES[args.env_id]
    entities = game.controlled | game.uncontrolled
    places = {name: entity_pixels(obs, next_obs, entities[name]) for name in entities}
    places["unseen"] = test.unseen[rows, None, None]
    scores = {"effect_r2": r2(controlled, effect)}
    for name, where in places.items():
        scores[f"effect_r2/{name}"] = r2(controlled, effect, where)

    plain, moved = plain_mask(controlled, args), changed(obs, next_obs)
    masks = {"pixel": plain & moved, "plain": plain, "changed": moved, "exact": plain_mask(effect, args) & moved}
    nonempty = truth.any((1, 2))
    for prefix, mask in (masks | other_masks).items():
        scores[f"{prefix}_f1"] = f1(mask, truth)
        scores[f"{prefix}_f1/nonempty"] = f1(mask[nonempty], truth[nonempty])
        scores[f"{prefix}_clean/empty"] = share(~mask.any((1, 2)), ~nonempty)  # F1 has no meaning there
        scores[f"{prefix}_marked/uncontrolled"] = share(mask, moved & ~truth)
        for name in game.controlled:  # the frames in which it changed, less the pixels of the other entities
            scope = (truth & places[name]).any((1, 2), keepdim=True) & (places[name] | ~truth)
            scores[f"{prefix}_f1/{name}"] = f1(mask & scope, truth & scope)
    return scores


# ---- A user's own transitions ----

KEYS = "observations", "actions", "next_observations"
MAX_FILE_BYTES = 2 * 10**9


class RunError(ValueError):
    """A problem that the user can fix. `main` reports it in one line."""


def read_arrays(path: str) -> Iterator[ndarray]:
    """Arrays of objects are refused: they are pickles, which can run code."""
    part = path
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(archive.getinfo(f"{key}.npy").file_size for key in KEYS) > MAX_FILE_BYTES:
                raise RunError(f"it unpacks to over the limit of {MAX_FILE_BYTES:,} bytes")
            for key in KEYS:
                part = f"'{key}' in {path}"
                yield np.lib.format.read_array(archive.open(f"{key}.npy"), allow_pickle=False)
    except Exception as error:  # damaged bytes can raise almost anything
        raise RunError(f"cannot read {part} as plain arrays from numpy.savez: {error}") from error


def require(holds: Any, key: str, array: ndarray, rule: str) -> None:
    if not holds:
        is_numbers = array.size and array.dtype.kind in "iuf"
        span = f" from {array.min()} to {array.max()}" if is_numbers else ""
        raise RunError(f"'{key}' must be {rule}, not {array.dtype}{list(array.shape)}{span}")


def load(args: Args, path: str) -> Transitions:
    obs, action, next_obs = arrays = list(read_arrays(path))
    is_image = obs.size and obs.ndim > 2 and obs.shape[3:] in [(), (1,), (3,)]
    require(is_image, "observations", obs, "frames, [N, H, W] or [N, H, W, 1 or 3]")
    N, H, W = obs.shape[:3]
    require(10 <= N <= 10**6 and max(H, W) <= 256, "observations", obs, "10 to 1,000,000 frames of up to 256 x 256")
    require(args.preset == "fast" or H == W == FULL_SIZE, "observations", obs, "64 x 64 for the thesis's networks")
    for key, array in zip(KEYS, arrays, strict=True):
        require(array.dtype.kind in "iufb" and np.isfinite(array).all(), key, array, "finite numbers")
    same_unit = (next_obs.dtype.kind == "f") == (obs.dtype.kind == "f")  # floats beside bytes may be from 0 to 1
    require(next_obs.shape == obs.shape and same_unit, "next_observations", next_obs, "like 'observations'")
    is_choice = np.isin(action, range(1024)).all() and action.shape in [(N,), (N, 1)] and action.min() < action.max()
    require(is_choice, "actions", action, f"{N} whole numbers from 0 to 1023 that vary")

    span = value_range(obs, next_obs)
    levels = np.array([np.interp(frame, span, (0, 255)).round().astype(np.uint8) for frame in (*obs, *next_obs)])
    frames = torch.as_tensor(levels.reshape(2 * N, H, W, -1), device=device_of(args))
    steps = np.column_stack([range(N), action, range(N, 2 * N)])
    rgb = frames.expand(-1, -1, -1, 3)
    return Transitions(rgb, range(int(action.max()) + 1), frames.new_tensor(steps, dtype=torch.long))


def value_range(obs: ndarray, next_obs: ndarray) -> ndarray:
    """The two values that become 0 and 255, so that one threshold suits any unit.

    A hot pixel or a wall at a far-off value would squeeze every real change under the threshold. So the measure is
    a change that is large but not rare, and values more than 10 such changes away end up just beyond the rest.
    """
    sizes = np.array([abs(a.astype(float) - b).max() for a, b in zip(obs, next_obs, strict=True)])
    if not sizes.any():
        raise RunError("'next_observations' equal 'observations', so there is no effect to explain")
    step = sizes.argsort()[-1 - np.count_nonzero(sizes) // 10]  # nine in ten changes are no larger than this step's
    moving_value = obs[step][obs[step] != next_obs[step]][0]
    values = np.union1d(obs, next_obs).astype(float)
    near = values[abs(values - moving_value) <= 10 * sizes[step]]
    margin = np.ptp(near) / 5
    return values[[0, -1]].clip(near[0] - margin, near[-1] + margin)


def study_file(data: Transitions, args: Args, writer: SummaryWriter) -> Metrics:
    """Masks for a user's transitions, by the weights that did best on a held-out tenth of them.

    Trained for longer on frames that never repeat, the normal branch would learn by heart which action came with
    each frame, and leave nothing for the controlled one. Ctrl-C ends training early and still writes the masks.
    """
    N = len(data.steps)
    parts = data.steps[torch.randperm(N)].tensor_split([min(N // 10, 1000)])
    test, training = (replace(data, steps=part) for part in parts)
    cen = on_device(CEN(data, args), args)

    @torch.no_grad()
    def check(rows: Rows) -> Metrics:
        obs, action, next_obs = test[rows]
        loss, _ = cen.loss(obs, action, next_obs, len(obs))
        explained = r2(torch.add(*cen.effects(obs, action)), effect_of(obs, next_obs))
        return {"losses/held_out_loss": (loss, len(obs)), "held_out_r2": explained}

    best: Metrics = {}
    best_loss = math.inf
    try:
        for update, losses in fit(cen, batches(training, args), args, pauses=50):
            results = pooled(map(check, test.chunks()))
            log(writer, losses | results, update)
            if (loss := results.pop("losses/held_out_loss")) < best_loss:
                save(cen, test, args, writer, update)
                best_loss, best = loss, results | {"best_update": update}
    except KeyboardInterrupt:
        if not best:
            raise
    folder = Path(writer.log_dir)
    cen.eval().requires_grad_(False).load_state_dict(torch.load(folder / "cen.pt"))
    plain, masks = np.empty((2, N, *data.frames.shape[1:3]), bool)
    for rows in data.chunks():
        obs, action, next_obs = data[rows]
        plain[rows] = plain_mask(cen.effects(obs, action)[0], args).cpu()
        masks[rows] = plain[rows] & changed(obs, next_obs).cpu().numpy()
    np.savez_compressed(folder / "masks.npz", masks=masks, plain_masks=plain)
    return best | {"masked_share": masks.mean()}


# ---- The run's folder ----

FORMAT_VERSION = 1
LIBRARIES = "torch", "numpy", "ale-py"  # whose versions a summary records


def new_run_folder(args: Args) -> Path:
    name = f"{args.env_id}__{args.exp_name}__{args.seed}__{datetime.now():%Y%m%d-%H%M%S-%f}"
    folder = Path(args.run_dir) if args.run_dir else Path("runs", re.sub(r"[^\w.-]+", "-", name).lstrip("-.")[-200:])
    folder.mkdir(parents=True, exist_ok=True)
    if any(path.name not in ("saving.tmp", "lock") for path in folder.iterdir()):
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


def log(writer: SummaryWriter, metrics: Metrics, update: int) -> None:
    for tag, value in metrics.items():
        if value is not None:
            writer.add_scalar(tag, value, update)


def save(cen: CEN, test: Transitions, args: Args, writer: SummaryWriter, update: int) -> None:
    """Keep the weights, and a picture of what they make of held-out steps."""
    folder = Path(writer.log_dir)
    torch.save({name: tensor.cpu() for name, tensor in cen.state_dict().items()}, folder / "saving.tmp")
    os.replace(folder / "saving.tmp", folder / "cen.pt")
    image = picture(cen, test, args)
    imageio.imwrite(folder / "effects.png", image)
    writer.add_image("effects", image, update, dataformats="HWC")


@torch.no_grad()
def picture(cen: CEN, test: Transitions, args: Args) -> ndarray:
    """Six steps on which something happened, one a row. Rare sizes of change are as likely to show as common ones."""
    sizes, counts = sizes_of_change(test)
    chances = ((sizes > 0) / counts).cpu() + 1e-12  # idle steps only fill up
    rows = chances.multinomial(min(6, len(sizes)), generator=torch.Generator())  # training's draws stay as they are
    obs, action, next_obs = test[rows]
    controlled, normal = cen.effects(obs, action)
    plain = plain_mask(controlled, args)
    panels = {"whole change": effect_of(obs, next_obs), "normal": normal, "controlled": controlled}
    panels |= {"plain mask": plain, "mask": plain & changed(obs, next_obs)}
    if not args.data:
        panels["exact (Eq. 4)"], panels["ground truth"] = exact(test, rows, args)
    lines = []
    for i, frame in enumerate(2 * pixels(obs) - 1):
        tiles = [tile(panels[name][i], name) for name in panels]
        lines.append(np.hstack([tile(frame, f"action: {test.action_names[action[i]]}"), *tiles]))
    return np.vstack(lines)


def tile(image: Tensor, caption: str) -> ndarray:
    """An effect or a mask, enlarged. Grey is 0."""
    large = F.interpolate(image.float().expand(1, 3, -1, -1), scale_factor=math.ceil(128 / max(image.shape)))
    framed = F.pad(128 + 127 * large[0], (2, 2, 18, 2))
    canvas = cv2.convertScaleAbs(framed.movedim(0, 2).cpu().numpy())  # to bytes
    return cv2.putText(canvas, caption, (2, 13), cv2.FONT_HERSHEY_SIMPLEX, 0.4, (255, 255, 255))


# ---- The command line ----

THESIS = {  # appendix E.2; the paper does not give the number of updates or the batch size
    "full_size": True,
    "total_timesteps": 500_000,
    "updates": 100_000,
    "learning_rate": 1e-4,
    "anneal": False,
    "normal_coef": 0.01,
    "replay_balance": 0.0,
    "threshold": 0.01,
}
MONTEZUMA = {
    "total_timesteps": 100_000,
    "test_timesteps": 5_000,
    "latent": "vector",
    "updates": 10_000,
    "learning_rate": 1e-3,
    "normal_coef": 0.1,
    "replay_balance": 0.0,
}
LIMITS = {"total_timesteps": 10**6, "test_timesteps": 10**5, "batch_size": 4096, "normal_coef": 1000}  # of memory


def preset_values(given: dict[str, Any]) -> dict[str, Any]:
    """The values that replace the defaults in `Args`, for the flags that are not given."""
    if unknown := given.keys() - Args.__annotations__.keys():
        raise TypeError(f"Args has no {unknown}")
    if given.get("preset") == "thesis":
        return THESIS
    return MONTEZUMA if given.get("env_id") == "montezuma" else {}


def parse_args(argv: list[str] | None = None) -> Args:
    """Parse twice: once to learn which defaults apply, then over those defaults."""
    argv = sys.argv[1:] if argv is None else argv
    argv = [word for word in argv if word != "--no-probes"]  # always so: the probes are benchmark/probes.py
    args = tyro.cli(Args, args=[word for word in argv if word not in ("-h", "--help")])
    args = tyro.cli(Args, args=argv, default=Args(preset=args.preset, env_id=args.env_id))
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


def device_of(args: Args) -> torch.device:
    return torch.device("cuda" if args.cuda and torch.cuda.is_available() else "cpu")


def on_device(model: Any, args: Args) -> Any:
    return model.to(device_of(args), memory_format=torch.channels_last).eval()


def main(argv: list[str] | None = None) -> None:
    try:
        train(parse_args(argv))
    except (RunError, OSError) as error:
        sys.exit("error: " + " ".join(str(error).split()))
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
