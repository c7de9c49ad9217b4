# /// script
# requires-python = "==3.14.*"
# dependencies = ["torch>=2.11", "numpy>=2", "gymnasium>=1.4,<2", "minigrid>=3.1", "opencv-python-headless>=4.10",
#   "tyro>=1", "tensorboard>=2.20", "tqdm>=4.66", "imageio[ffmpeg]>=2.37", "filelock>=3.15", "ale-py>=0.12"]
# ///
"""PPO with an LSTM that explores by seeking out what it can control.

    python ppo_lstm_ngu_cen.py --env-id clusters

Rewards are rare, so the agent also earns Never Give Up's bonus (NGU, arXiv 2002.06038) for steps that are new in
this episode. A world that changes by itself would always look new. So a Controlled Effects Network (CEN, arXiv
2106.00266) learns which changes the agent causes, and the bonus is blind to all others.

Read in order: the flags, CEN, the bonus, the agent, PPO (arXiv 1707.06347) and `train`. The appendix after that can
be skipped: it has layers, the thesis's large networks, environments, saved runs and the command line.
Equations and algorithms are those of the thesis: Mohamed, "Motivating Reinforcement Learning Agents to Control their
Environment", University of Tartu. "Ours" marks what is not in it; `--preset thesis` turns all of that off.
Shapes: N envs, T steps of a rollout, B any batch, R kinds of reward. A frame is [H, W, 3] bytes.
"""

import contextlib
import copy
import functools
import importlib.metadata
import importlib.util
import json
import math
import os
import random
import re
import shlex
import signal
import sys
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import cv2
import filelock
import gymnasium as gym
import imageio.v2 as imageio
import minigrid.envs.babyai.core.roomgrid_level
import numpy as np
import torch
import torch.nn.functional as F
import tyro
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.wrappers.vector import ClipReward, RecordEpisodeStatistics
from torch import Tensor, nn
from torch.optim import Adam
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

Count = Annotated[int, 1, 10**12]  # a flag's type, and its limits
Amount = Annotated[float, 0, 10**12]
Fraction = Annotated[float, 0, 1]
Metrics = dict[str, Any]  # TensorBoard tags, each with a number or with pictures [B, 3, H, W]


@dataclass(init=False)
class Args:  # on Clusters, FOR_CLUSTERS in the appendix replaces some of these; a run prints those in force
    env_id: str = "clusters"  # clusters, empty, doorkey, doorkey-thesis, a Gymnasium or Griddly id, or a GDY file
    preset: Literal["fast", "thesis"] = "fast"  # thesis: the published set-up; flags that you give win over it
    first_person: bool = False  # see MiniGrid's standard 7 x 7 view, not its whole grid
    distractor: Literal["none", "disco", "spiders", "screen", "tv"] = "none"  # add things that move to a grid world
    max_episode_steps: Annotated[int | None, 1, 10**12] = None  # cut episodes here; None: Clusters 250, others 10,000
    seed: Annotated[int, 0, 10**12] = 1  # seed of the networks, the actions and the environments
    cuda: bool = True  # use the GPU if there is one
    exp_name: str = Path(__file__).stem  # part of the run folder's default name
    run_dir: str | None = None  # a new or empty folder for the run, instead of one under runs/
    resume: str | None = None  # continue the run in this folder, with its flags
    evaluate: str | None = None  # play one episode per env with the agent saved in this folder
    capture_video: bool = False  # film one episode of the evaluated or newly trained agent
    track: bool = False  # also send the curves to Weights & Biases
    wandb_project_name: str = "cen"  # the project there
    wandb_entity: str | None = None  # the team there
    checkpoint_seconds: Amount = 30.0  # time between checkpoints
    memory_limit_gb: Amount = 8.0  # refuse settings whose buffers would need more
    old_frames: tyro.conf.Suppress[bool] = False  # a run saved in format 1 keeps the frames that it learned from

    total_timesteps: Count = 1_000_000  # env steps in all, rounded down to whole rollouts
    num_envs: Count = 64  # environments played side by side (N)
    num_steps: Count = 32  # steps per env in a rollout (T), and so how far back gradients reach through the LSTM
    view_radius: Annotated[int, 1, 32] = 3  # cells on each side of the avatar in the policy's close view of a grid
    learning_rate: Annotated[float | None, 0, 1] = None  # Adam's step size; None: 2e-3, or 2.5e-4 on 84 x 84 frames
    anneal: bool = True  # lower the learning rate and the weights of entropy and any bonus linearly to 0 over the run
    num_minibatches: Count = 4  # minibatches per epoch; each holds the whole rollout of some envs
    update_epochs: Count = 4  # passes over each rollout
    gamma: Fraction = 0.99  # discount of the environment's reward
    gae_lambda: Fraction = 0.9  # lambda of generalised advantage estimation
    norm_reward: bool = True  # scale rewards by the largest sum of them so far, so that their unit does not matter
    norm_adv: bool = False  # standardise advantages; this blows up tiny ones until they drown the entropy term
    clip_coef: Amount = 0.2  # how far the probability ratio may move from 1
    ent_coef: Amount = 0.01  # weight of the policy's entropy
    barrier_share: Amount = 0.3  # weight, relative to the entropy's, of a term that keeps every action possible
    vf_coef: Amount = 0.5  # weight of the value loss
    max_grad_norm: Amount = 0.5  # longer gradients are scaled down to this

    embed: Literal["change", "latent"] = "change"  # change: CEN masks what changes by itself; latent: the thesis's h_c
    normal_coef: Amount = 0.1  # weight of CEN's normal loss (alpha in Eq. 4.3)
    bonus_coef: Amount = 0.02  # weight of the bonus (beta in Eq. 4.4)
    bonus_gamma: Fraction = 0.9  # discount of the bonus
    bonus_start: Annotated[int, 0, 10**12] = 10_000  # env steps without a bonus, while the embedding is still random
    bonus_stride: Count = 4  # of 84 x 84 frames the bonus sees one row and column in so many, with small networks
    num_neighbours: Count = 10  # nearest memories that the bonus looks at (k)
    memory_size: Count = 256  # latest steps of an episode that the bonus remembers
    lifelong_power: Fraction = 1.0  # exponent of the lifelong multiplier; 0 leaves the episodic bonus alone
    lifelong_cap: Amount = 300.0  # the largest multiplier
    embedding_size: Count = 32  # width of the vectors in the episodic memory
    embedding_learning_rate: Fraction = 5e-3  # Adam's step size for the embedding
    embedding_updates: Count = 4  # gradient steps on the embedding after each rollout
    warm_up_updates: Annotated[int, 0, 10**12] = 500  # more such steps, once, at the end of any wait for the bonus
    embedding_batch_size: Count = 32  # transitions in each of those steps
    embedding_refresh: Count = 8  # rollouts between copies of the trained embedding to the one that the bonus reads
    replay_size: Count = 32_768  # latest transitions kept to train the embedding
    replay_balance: Fraction = 1.0  # 0 weighs replayed actions as the agent chose them; 1 weighs all actions the same

    def __init__(self, **given: Any) -> None:
        vars(self).update(with_preset(given))


# ---- The embedding: what did the agent cause? ----


class CEN(nn.Module):
    """Controlled Effects Network (section 4.1): splits the effect of a step into a normal and a controlled part.

    The normal branch never sees the action, so the best it can predict is the effect averaged over actions.
    That leaves the controlled branch the rest, which is the controlled effect of Eq. 3.12.
    The thesis's effect is the difference of two frames. Ours is whether a pixel changed, so CEN predicts chances.
    """

    projection: Tensor

    def __init__(self, shape: tuple[int, ...], num_actions: int, args: Args) -> None:
        super().__init__()
        self.args, self.num_actions = args, num_actions
        size = args.embedding_size
        layers = large_cen(num_actions, size) if is_large(shape) else small_cen(num_actions)
        self.encoder, self.controlled, self.normal, self.decoder, self.action_code = layers
        # Only for `--embed latent`: a random projection turns a latent map into a vector, and roughly keeps distances.
        projection = torch.eye(size) if is_large(shape) else torch.randn(math.prod(shape), size)
        self.register_buffer("projection", projection)

    def latents(self, obs: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        """The controlled latent h_c, which knows the action, and the normal latent h_n, which does not."""
        features = self.encoder(obs)
        return self.controlled(self.action_code(features, action)), self.normal(features)

    def effects(self, obs: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        """The controlled and the normal effect, each [B, 3, H, W]."""
        controlled, normal = self.latents(obs, action)
        return self.decoder(controlled).float(), self.decoder(normal).float()

    def loss(self, obs: Tensor, action: Tensor, next_obs: Tensor, weight: Tensor) -> tuple[Tensor, Metrics]:
        """`weight` [B] makes all actions count the same. Otherwise what the agent always does would look normal."""
        effect = pixels(next_obs) - pixels(obs)
        emphasis = torch.tensor(1)  # on each pixel
        pictures = {"pictures/frame": pixels(obs)}
        if self.args.embed == "change":
            effect = effect.any(1, keepdim=True).float()  # whether a pixel changes is easy to predict, even for noise
            emphasis = colour_rarity(obs)[:, None]  # or one door is lost among all the walls
            mask = self.mask(torch.stack([obs, next_obs], 1), action)
            pictures["pictures/mask"] = pixels(next_obs * mask[:, 1, :, :, None])
        controlled, normal = self.effects(obs, action)
        normal_loss = (weight[:, None, None, None] * emphasis * (normal - effect).square()).mean()  # Eq. 4.1
        total_loss = (emphasis * (controlled + normal - effect).square()).mean()  # Eq. 4.2
        return total_loss + self.args.normal_coef * normal_loss, {  # Eq. 4.3
            "embedding/normal_loss": normal_loss,
            "embedding/total_loss": total_loss,
            "pictures/normal_effect": normal.abs(),
            "pictures/controlled_effect": controlled.abs(),
            **pictures,
        }

    def chances(self, frames: Tensor) -> Tensor:
        """Each pixel's normal chance of changing, and then what each action adds to it: [B, 1 + actions, H, W]."""
        features = self.encoder(frames)
        actions = torch.arange(self.num_actions, device=frames.device)
        controlled = [self.controlled(self.action_code(features, action)) for action in actions.split(1)]
        return torch.stack([self.decoder(latent).float().mean(1) for latent in [self.normal(features), *controlled]], 1)

    @torch.no_grad()
    def mask(self, frames: Tensor, action: Tensor) -> Tensor:
        """Which pixels of a step's two frames [B, 2, H, W, 3] are up to the agent, [B, 2, H, W]."""
        chances = once_each(self.chances, frames.flatten(0, 1)).unflatten(0, (-1, 2))
        normal, controlled = chances[:, :, 0], chances[:, :, 1:]
        mask = normal + controlled.amin(2) < 0.25  # some action would leave it be, so it does not move by itself
        mask[:, 1] |= controlled[range(len(frames)), 0, action] > 0.45  # or the agent put it there: some never rest
        # A slip of CEN's would pay as a rare event. So a colour that the batch mostly keeps is kept everywhere.
        colours = colour_numbers(frames)
        votes = colours[:, 1].flatten().bincount(mask[:, 1].flatten().float() - 0.5, minlength=2**19)
        return mask | (votes[colours] > 0)

    def forward(self, obs: Tensor, action: Tensor, next_obs: Tensor) -> Tensor:
        """What the bonus sees of each step. The thesis takes h_c, but a prediction is blind to unlearned events."""
        if self.args.embed == "latent":
            return self.latents(obs, action)[0].float().flatten(1) @ self.projection
        frames = torch.stack([obs, next_obs], 1)
        return fingerprints(frames, self.mask(frames, action), self.args.embedding_size)


def colour_rarity(frames: Tensor) -> Tensor:
    """For each pixel, 1 / sqrt(how many pixels of these frames have its colour), scaled to a mean of 1."""
    colours = colour_numbers(frames)
    rarity = colours.flatten().bincount()[colours] ** -0.5
    return rarity / rarity.mean()


def small_cen(num_actions: int) -> tuple[nn.Module, ...]:
    """CEN's layers for one pixel per cell. A latent stays a map, and is the effect itself: a vector loses the boxes."""
    first = nn.Conv2d(3, 16, 3, padding=1)
    second = nn.Conv2d(16, 32, 3, padding=1)  # a cell now sees 5 x 5 cells
    encoder = Layers(Pixels(), first, relu, second, relu)
    controlled = Layers(nn.Conv2d(32, 32, 1), relu, nn.Conv2d(32, 3, 1), last_gain=0.1)
    normal = Layers(nn.Conv2d(32, 32, 1), relu, nn.Conv2d(32, 3, 1), last_gain=0.1)
    return encoder, controlled, normal, nn.Identity(), ActionCode(num_actions, 32, join=torch.mul)


Embedding = CEN  # the bonus takes any module with a `forward` and a `loss` like these


# ---- The bonus: is it new? ----


def fingerprints(frames: Tensor, mask: Tensor, size: int) -> Tensor:
    """Ours: four codes [B, 4, size] for each step, from its two frames [B, 2, H, W, 3] under a mask [B, 2, H, W]."""
    bins = 1021  # a prime, so few colours share one
    colours, kept = colour_numbers(frames).flatten(2) % bins, mask.flatten(2)
    counts = torch.zeros(len(frames), 2, bins, device=frames.device).scatter_add_(2, colours, kept.float())
    commonest = counts[:, 1].argmax(1, keepdim=True)  # it fills the mask's holes, which would show what was there
    before, after = counts.clamp(max=8).unbind(1)  # one more cell of floor or wall is no news
    descriptions = [
        colours[:, 1].where(kept[:, 1], commonest) / bins,  # the scene: where everything is now
        after,  # the stage: how much there is of each colour, so an open door is the same wherever it stands
        after - before,  # the event: how that changed, the same for the first door and for the third
        after.sign() - before.sign(),  # the news: which colours came into sight, and which went
    ]
    return torch.stack([random_code(description, size) for description in descriptions], 1)


class EpisodicBonus(nn.Module):
    """Algorithm 2: about 1 / sqrt(how often this episode has already been near an embedding)."""

    EPSILON = 0.01  # the kernel's width
    XI = 0.008  # scaled distances below this count as 0
    C = 0.001  # guards the division
    MAX_SIMILARITY = 8.0  # anything more familiar earns nothing; it takes k >= 64
    memory: Tensor
    forgotten: Tensor
    totals: Tensor

    def __init__(self, num_envs: int, size: int, k: int, capacity: int = 10_000) -> None:
        super().__init__()
        self.k = k
        self.slot = 0  # where the next memory goes, in place of the oldest
        capacity = max(capacity, k)
        self.register_buffer("memory", torch.zeros(num_envs, capacity, size), persistent=False)
        self.register_buffer("forgotten", torch.ones(num_envs, capacity).bool(), persistent=False)
        self.register_buffer("totals", torch.zeros(2, dtype=torch.float64))  # sum and count behind d_m^2

    def score(self, embedding: Tensor) -> Tensor:
        """The bonus [N] of one embedding per env, [N, size]. Line numbers are the algorithm's."""
        distances = (self.memory - embedding[:, None]).norm(dim=2)
        distances = distances.masked_fill(self.forgotten, math.inf)
        nearest = distances.topk(self.k, largest=False).values.square()  # line 1, [N, k]
        ready = nearest[:, -1].isfinite()  # with fewer than k memories, the bonus is 1
        self.totals[0] += nearest.mean(1).where(ready, 0).sum()
        self.totals[1] += ready.sum()
        mean_distance = (self.totals[0] / self.totals[1]).clamp(min=1e-12)  # d_m^2, over all of training
        scaled = (nearest / mean_distance - self.XI).clamp(min=0)  # lines 3 and 5
        kernel = self.EPSILON / (self.EPSILON + scaled)  # line 6: 1 for the same thing, near 0 for another
        similarity = kernel.sum(1).sqrt() + self.C  # line 7
        bonus = torch.where(similarity > self.MAX_SIMILARITY, 0, 1 / similarity)  # lines 8 to 12
        return bonus.where(ready, 1)

    def forward(self, embeddings: Tensor, done: Tensor) -> Tensor:
        """Score and then remember each step of embeddings [N, T, size]. An episode's end empties its env's memory."""
        bonuses = []
        for t in range(done.shape[1]):
            bonuses.append(self.score(embeddings[:, t]))
            self.memory[:, self.slot] = embeddings[:, t]
            self.forgotten[:, self.slot] = False
            self.forgotten |= done[:, t, None]
            self.slot = (self.slot + 1) % self.memory.shape[1]
        return torch.stack(bonuses, 1)


class LifelongMultiplier(nn.Module):
    """Ours: 1 / how often an embedding came up in recent training, so a rare push pays well and one more walk little.

    The thesis's agent has none, and NGU's distils a random network. We count, by a hash of the embedding's signs.
    """

    BUCKETS, DECAY = 2**16, 0.98  # the decay is per rollout, so about the last 50 count
    counts: Tensor
    hashes: Tensor

    def __init__(self, size: int, power: float, cap: float) -> None:
        super().__init__()
        self.power, self.cap = power, cap
        self.register_buffer("counts", torch.zeros(self.BUCKETS))
        self.register_buffer("hashes", torch.randint(self.BUCKETS, (size,)))

    def forward(self, embeddings: Tensor) -> Tensor:
        """Multipliers [B] for a rollout's embeddings [B, vectors, size]. They average 1, less what the cap takes."""
        buckets = ((embeddings > 0) * self.hashes).sum(2) % self.BUCKETS
        self.counts = self.DECAY * self.counts + buckets.flatten().bincount(minlength=self.BUCKETS)
        rarity = self.counts[buckets] ** -self.power
        return (rarity / rarity.mean(0)).clamp(max=self.cap).mean(1)  # each vector has an equal say


class Replay:
    """The latest transitions, each with the log-probability that its action had."""

    def __init__(self, capacity: int, shape: tuple[int, ...], balance: float, device: torch.device) -> None:
        self.capacity, self.balance, self.added = capacity, balance, 0
        obs, next_obs = torch.empty(2, capacity, *shape, dtype=torch.uint8, device=device)
        action = torch.empty(capacity, dtype=torch.long, device=device)
        log_prob = torch.empty(capacity, device=device)
        self.columns = obs, action, next_obs, log_prob

    def add(self, *columns: Tensor) -> None:
        slots = (self.added + torch.arange(len(columns[0]))) % self.capacity
        for stored, new in zip(self.columns, columns, strict=True):
            stored[slots[-self.capacity :]] = new[-self.capacity :]
        self.added += len(slots)

    def sample(self, size: int) -> tuple[Tensor, ...]:
        """obs, action, next_obs, and weights (ours) that favour the actions which the agent seldom takes."""
        rows = torch.randint(min(self.added, self.capacity), (size,))
        *transitions, log_prob = (column[rows] for column in self.columns)
        weight = log_prob.exp().clamp(min=0.02) ** -self.balance  # the floor keeps one step from ruling a batch
        return *transitions, weight / weight.mean()


class Bonus(nn.Module):
    """NGU's intrinsic reward: new in this episode, times rare in all of training."""

    def __init__(self, shape: tuple[int, ...], num_actions: int, args: Args, device: torch.device) -> None:
        super().__init__()
        self.args = args
        self.stride = args.bonus_stride if is_large(shape) else 1
        shape = self.thin(torch.empty(1, *shape)).shape[1:]
        self.embedding = Embedding(shape, num_actions, args)
        # Memories written by other weights look new when they are not, so the bonus reads a copy that rarely changes.
        self.frozen = copy.deepcopy(self.embedding).eval().requires_grad_(False)
        self.episodic = EpisodicBonus(args.num_envs, args.embedding_size, args.num_neighbours, args.memory_size)
        self.multiplier = LifelongMultiplier(args.embedding_size, args.lifelong_power, args.lifelong_cap)
        self.replay = Replay(args.replay_size, shape, args.replay_balance, device)
        self.to(device)
        self.optimizer = Adam(self.embedding.parameters(), betas=(0.9, 0.99), fused=True)

    def thin(self, frames: Tensor) -> Tensor:
        return frames[..., :: self.stride, :: self.stride, :]

    def forward(self, rollout: "Rollout", steps: int) -> tuple[Tensor, Metrics]:
        """Bonuses [N, T] for a rollout that began after `steps` env steps. Then learns from that rollout."""
        N, T = rollout.done.shape
        size = self.args.embedding_size
        transitions = [x.flatten(0, 1) for x in (self.thin(rollout.obs), rollout.action, self.thin(rollout.next_obs))]
        embeddings = in_chunks(self.frozen, *transitions).reshape(N * T, -1, size)  # one vector a step, or several
        episodic = self.episodic(embeddings[:, 0].view(N, T, size), rollout.done)  # the memory holds the first
        lifelong = self.multiplier(embeddings).view(N, T)
        bonus = episodic * lifelong * (steps >= self.args.bonus_start)

        self.replay.add(*transitions, rollout.log_prob.flatten())
        warm_up = self.args.warm_up_updates if steps < self.args.bonus_start <= steps + N * T else 0
        metrics = self.train_embedding(self.args.embedding_updates + warm_up)
        if warm_up or steps // (N * T) % self.args.embedding_refresh == 0:
            self.frozen.load_state_dict(self.embedding.state_dict())
        return bonus, metrics | {
            "bonus/mean": bonus.mean(),
            "bonus/max": bonus.max(),
            "bonus/episodic": episodic.mean(),
            "bonus/lifelong": lifelong.max(),  # its mean is 1
        }

    def train_embedding(self, updates: int) -> Metrics:
        self.optimizer.param_groups[0]["lr"] = self.args.embedding_learning_rate
        for _ in range(updates):
            loss, metrics = self.embedding.loss(*self.replay.sample(self.args.embedding_batch_size))
            descend(self.optimizer, loss)
        return metrics | {"embedding/loss": loss}


# ---- The agent ----


class Encoder(nn.Module):
    """Ours, for small frames: features [B, WIDTH] from three views of a frame.

    Seen from the avatar, what is learned about one box holds for a box anywhere. (If the env does not say where its
    avatar is, that view is the whole frame.) The counts of colours say how much is done, and the rest says where.
    """

    WIDTH, HIDDEN, SKIP = 128, 64, 128  # features; the LSTM's size; features that also go round the LSTM
    LEARNING_RATE = 2e-3

    def __init__(self, shape: tuple[int, ...], radius: int | None) -> None:
        super().__init__()
        self.radius = radius
        cells = (2 * radius - 1) ** 2 if radius else shape[0] * shape[1]  # that the convolution leaves
        convolution = nn.Conv2d(3 * Shades.COUNT, 16, 3, padding=0 if radius else 1)
        self.near = Layers(Shades(), convolution, relu, Flatten(), nn.Linear(16 * cells, 128))
        self.whole = Layers(Pixels(), Flatten(), nn.Linear(math.prod(shape), 128))
        self.mix = Layers(nn.LayerNorm(128), relu, nn.Linear(128, 128), nn.LayerNorm(128), relu)
        self.counts = Layers(nn.Linear(64, 128), last_gain=0.5)

    def forward(self, obs: Tensor, avatar: Tensor) -> Tensor:
        near = self.near(close_view(obs, avatar, self.radius) if self.radius else obs)
        whole = self.whole(obs) / 16  # at full weight, it slows learning
        return self.mix(near + self.counts(colour_counts(obs)) + whole).float()


class Agent(nn.Module):
    """Frame -> encoder -> LSTM -> action probabilities, and one value for each kind of reward.

    `avatar` is [..., 3]: the row, the column and the quarter turns at which the env says its avatar is.
    The LSTM's `state`, [N, 2, hidden], stacks its output and its cell. It is zero when an episode starts.
    """

    def __init__(self, encoder: "Encoder | LargeEncoder", num_actions: int, num_rewards: int) -> None:
        super().__init__()
        self.encoder = encoder
        self.lstm = orthogonal(nn.LSTM(encoder.WIDTH, encoder.HIDDEN, batch_first=True), 1.0)
        self.actor = orthogonal(nn.Linear(encoder.SKIP + encoder.HIDDEN, num_actions), 0.01)
        # Values start at exactly 0. Random ones would drown the bonus in the first advantages.
        self.critic = orthogonal(nn.Linear(encoder.SKIP + encoder.HIDDEN, num_rewards), 0.0)

    def heads(self, features: Tensor, output: Tensor) -> tuple[Tensor, Tensor]:
        """Log-probabilities and values. Features that skip the LSTM (ours) make reflexes quick to learn."""
        both = torch.cat([features[..., : self.encoder.SKIP], output], -1)
        return self.actor(both).log_softmax(-1), self.critic(both)

    def step(self, obs: Tensor, avatar: Tensor, state: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """One frame per env: log-probabilities [N, actions], values [N, R] and the next state."""
        features = self.encoder(obs, avatar)
        outputs, state = run_lstm(self.lstm, features[:, None], state)
        return *self.heads(features, outputs[:, 0]), state

    def unroll(self, obs: Tensor, avatar: Tensor, state: Tensor, done: Tensor) -> tuple[Tensor, Tensor]:
        """The same as calling `step` on obs [N, T, ...] in a loop that zeroes the state after each `done` [N, T]."""
        features = self.encoder(obs.flatten(0, 1), avatar.flatten(0, 1))
        features = features.unflatten(0, done.shape)  # [N, T, width]
        outputs = run_lstm_with_resets(self.lstm, features, state, done)
        return self.heads(features, outputs)


class Rollout(NamedTuple):
    """Each field is [N, T, ...]. At step t the agent, in `state`, sees `obs` and acts; the rest is what came of it."""

    obs: Tensor
    avatar: Tensor
    state: Tensor
    action: Tensor
    log_prob: Tensor
    value: Tensor  # [N, T, R]
    next_state: Tensor  # all that is `next` is of the same episode: at an end it is the last, not the one after a reset
    next_obs: Tensor
    next_avatar: Tensor
    reward: Tensor  # the environment's
    terminated: Tensor  # the episode has no future
    done: Tensor  # terminated, or cut by the time limit


class Player:
    """Plays the agent in the envs, and carries the LSTM's state from one rollout to the next."""

    def __init__(self, agent: Agent, envs: "TensorEnvs") -> None:
        self.agent, self.envs = agent, envs
        self.state = torch.zeros(len(envs.obs), 2, agent.lstm.hidden_size, device=envs.obs.device)

    @torch.no_grad()
    def play(self, num_steps: int) -> Rollout:
        steps = []
        for _ in range(num_steps):
            seen = self.envs.obs, self.envs.avatar, self.state
            log_probs, value, next_state = self.agent.step(*seen)
            action = log_probs.exp().multinomial(1)[:, 0]
            outcome = self.envs.step(action)
            step = Rollout(*seen, action, pick(log_probs, action), value, next_state, *outcome)
            self.state = next_state * ~step.done[:, None, None]  # a new episode starts with no memory
            steps.append(step)
        return Rollout(*(torch.stack(column, 1) for column in zip(*steps, strict=True)))


# ---- PPO ----


class RewardScale(nn.Module):
    """Ours: scales rewards so that their largest discounted sum in a rollout so far is 5, in any game."""

    largest: Tensor

    def __init__(self, gamma: float) -> None:
        super().__init__()
        self.gamma = gamma
        self.register_buffer("largest", torch.tensor(1e-12))

    def forward(self, rollout: Rollout) -> Tensor:
        returns = discounted_sums(rollout.reward, self.gamma * ~rollout.done)
        self.largest = self.largest.maximum(returns.abs().max())
        return 5 * rollout.reward / self.largest


def discounted_sums(terms: Tensor, discounts: Tensor) -> Tensor:
    """Along the second axis, which is time: sums[t] = terms[t] + discounts[t] * sums[t + 1]."""
    sums = terms.clone()
    for t in reversed(range(terms.shape[1] - 1)):
        sums[:, t] += discounts[:, t] * sums[:, t + 1]
    return sums


@torch.no_grad()
def bootstrap_values(agent: Agent, rollout: Rollout) -> Tensor:
    """The value [N, T, R] of where each step led: the next step's, unless a time limit or the rollout cut it off."""
    values = rollout.value.roll(-1, 1)
    cut = rollout.done.clone()
    cut[:, -1] = True
    seen_next = rollout.next_obs[cut], rollout.next_avatar[cut], rollout.next_state[cut]
    _, values[cut], _ = agent.step(*seen_next)
    return values * ~rollout.terminated[:, :, None]


def gae(rewards: Tensor, values: Tensor, next_values: Tensor, done: Tensor, gammas: Tensor, lam: float) -> Tensor:
    """Generalised advantage estimates [N, T, R] (arXiv 1506.02438), each kind of reward under its own discount."""
    surprises = rewards + gammas * next_values - values
    return discounted_sums(surprises, gammas * lam * ~done[:, :, None])  # nothing flows back from the next episode


def ppo_loss(agent: Agent, batch: Rollout, advantages: Tensor, returns: Tensor, args: Args) -> tuple[Tensor, Metrics]:
    """PPO's clipped loss on whole rows of a rollout, replayed from the LSTM state in which each row began."""
    log_probs, values = agent.unroll(batch.obs, batch.avatar, batch.state[:, 0], batch.done)
    log_ratio = pick(log_probs, batch.action) - batch.log_prob
    ratio = log_ratio.exp()
    clipped = ratio.clamp(1 - args.clip_coef, 1 + args.clip_coef)
    policy_loss = -torch.min(ratio * advantages, clipped * advantages).mean()
    value_loss = 0.5 * (values - returns).square().sum(2).mean()
    entropy = -(log_probs.exp() * log_probs).sum(2).mean()
    barrier = log_probs.mean()  # ours: entropy lets an action die out before it has ever paid, and this does not
    variety = entropy + args.barrier_share * barrier
    return policy_loss + args.vf_coef * value_loss - args.ent_coef * variety, {
        "losses/policy_loss": policy_loss,
        "losses/value_loss": value_loss,
        "losses/entropy": entropy,
        "losses/approx_kl": (ratio - 1 - log_ratio).mean(),
        "losses/clipfrac": (ratio != clipped).float().mean(),
    }


def ppo_update(agent: Agent, optimizer: Adam, rollout: Rollout, rewards: Tensor, gammas: Tensor, args: Args) -> Metrics:
    """Learn from rewards [N, T, R]. Each kind has its own value; the policy follows the sum of their advantages."""
    next_values = bootstrap_values(agent, rollout)
    advantages = gae(rewards, rollout.value, next_values, rollout.done, gammas, args.gae_lambda)
    returns = advantages + rollout.value
    advantages = advantages.sum(2)
    explained_variance = 1 - advantages.var() / returns.sum(2).var()
    if args.norm_adv:
        advantages = (advantages - advantages.mean()) / (advantages.std(correction=0) + 1e-8)
    optimizer.param_groups[0]["lr"] = args.learning_rate
    for _ in range(args.update_epochs):
        # Shuffle envs, never steps: the LSTM needs those in order.
        for rows in torch.randperm(args.num_envs, device=rewards.device).chunk(args.num_minibatches):
            batch = Rollout(*(column.index_select(0, rows) for column in rollout))
            loss, metrics = ppo_loss(agent, batch, advantages[rows], returns[rows], args)
            descend(optimizer, loss, args.max_grad_norm)
    return metrics | {"losses/explained_variance": explained_variance, "charts/learning_rate": args.learning_rate}


def train(args: Args) -> Path:
    """Algorithm 3, with its line numbers. Returns the run's folder."""
    discounts = [args.gamma, args.bonus_gamma]  # one for each kind of reward
    agent, shape, num_actions, device = set_up(args, len(discounts))
    gammas = torch.tensor(discounts, device=device)
    optimizer = Adam(agent.parameters(), eps=1e-5, fused=True)
    rate = agent.encoder.LEARNING_RATE if args.learning_rate is None else args.learning_rate
    scale = RewardScale(args.gamma).to(device)
    parts: dict[str, Any] = {"agent": agent, "optimizer": optimizer, "reward_scale": scale}  # what a checkpoint holds
    bonus = Bonus(shape, num_actions, args, device)
    parts |= {"bonus": bonus, "embedding_adam": bonus.optimizer}

    with Run(args, parts, shape) as run, TensorEnvs(args, run.steps) as envs:
        player = Player(agent, envs)
        while run.steps < run.total:
            left = 1 - run.steps / run.total if args.anneal else 1.0
            rollout = player.play(args.num_steps)  # lines 8 and 9
            rewards = [scale(rollout) if args.norm_reward else rollout.reward]
            intrinsic, bonus_metrics = bonus(rollout, run.steps)  # lines 10 to 12, and 16
            rewards.append(left * args.bonus_coef * intrinsic)  # line 13; Eq. 4.4's sum is taken over advantages
            annealed = replace(args, learning_rate=left * rate, ent_coef=left * args.ent_coef)
            metrics = ppo_update(agent, optimizer, rollout, torch.stack(rewards, 2), gammas, annealed)  # lines 18 to 20
            run.record(envs.take_episodes(), metrics | bonus_metrics)
    return run.folder


# ======== Appendix. The algorithm ends here. ========

# ---- Layers ----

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


class Shades(nn.Module):
    """Like Pixels, with a channel for each of a few shades of red, green and blue: near colours become easy to tell."""

    COUNT = 8

    def __init__(self) -> None:
        super().__init__()
        distances = torch.linspace(0, self.COUNT, 256)[:, None] - torch.arange(1, self.COUNT + 1)
        self.table = nn.Buffer((1 - distances.abs()).clamp(min=0), persistent=False)

    def forward(self, frames: Tensor) -> Tensor:
        return F.embedding(frames.int(), self.table).flatten(3).permute(0, 3, 1, 2)


def colour_counts(frames: Tensor) -> Tensor:
    """How many pixels have each of 64 coarse colours, [B, 64]. It stops at 8, so walls do not outweigh the rest."""
    red, green, blue = (frames >> 6).flatten(1, 2).unbind(2)
    colours = (16 * red + 4 * green + blue).long()
    counts = torch.zeros(len(frames), 64, device=frames.device).scatter_(1, colours, 1.0, reduce="add")
    return counts.clamp(max=8) / 4


class ActionCode(nn.Module):
    """Learns a vector for each action, and joins it to features [B, C, H, W]."""

    def __init__(self, num_actions: int, size: int, join: Any) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(num_actions, size))
        self.join = join

    def forward(self, features: Tensor, action: Tensor) -> Tensor:
        return self.join(features, F.embedding(action, self.weight)[:, :, None, None].to(features.dtype))


def close_view(frames: Tensor, avatar: Tensor, radius: int) -> Tensor:
    """The square around each frame's avatar, turned with it. Beyond the frame is black."""
    padded = F.pad(frames, (0, 0, radius, radius, radius, radius))
    B, H, W, _ = padded.shape
    side = torch.arange(2 * radius + 1, device=frames.device)
    square = W * side[:, None] + side  # its pixels' places in a flattened frame, from its corner
    turned = torch.stack([square.rot90(turns) for turns in range(4)])
    row, column, turns = avatar.T
    corner = (torch.arange(B, device=frames.device) * H + row) * W + column
    return F.embedding(corner[:, None, None] + turned[turns], padded.reshape(-1, 3))


def run_lstm(lstm: nn.LSTM, inputs: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    """The outputs for inputs [B, steps, width], and the last state."""
    outputs, last = lstm(inputs, state.transpose(0, 1).contiguous().split(1))
    return outputs, torch.cat(last).transpose(0, 1)


def run_lstm_with_resets(lstm: nn.LSTM, inputs: Tensor, state: Tensor, done: Tensor) -> Tensor:
    """nn.LSTM is much faster than a loop but cannot reset midway. So each piece of an episode gets a row of its own."""
    T = done.shape[1]
    starts = done.roll(1, 1)
    starts[:, 0] = True
    piece = starts.flatten().cumsum(0) - 1  # [N * T], the piece of each step
    filled = torch.arange(T, device=done.device) < piece.bincount()[:, None]  # [pieces, T]
    slots = filled.flatten().nonzero()[:, 0]
    rows = inputs.new_zeros(filled.numel(), lstm.input_size).index_copy(0, slots, inputs.flatten(0, 1))
    # Only an env's first piece continues from the past. The others begin an episode.
    states = state.new_zeros(len(filled), *state.shape[1:]).index_copy(0, piece[::T], state)
    outputs, _ = run_lstm(lstm, rows.unflatten(0, filled.shape), states)
    return outputs.flatten(0, 1).index_select(0, slots).unflatten(0, done.shape)


def colour_numbers(frames: Tensor) -> Tensor:
    """A hash of each pixel's colour, below 2^19. So a faint difference counts as much as a bright one."""
    red, green, blue = frames.int().unbind(-1)
    return (101 * red + 307 * green + 631 * blue).long()


@functools.cache
def fixed_noise(rows: int, columns: int, device: torch.device) -> Tensor:
    """The same numbers in every run, so a checkpoint need not hold them."""
    return torch.randn(rows, columns, generator=torch.Generator().manual_seed(0)).to(device)


def random_code(vectors: Tensor, size: int) -> Tensor:
    """Codes [B, size] that are the same for equal vectors and unrelated for others: waves this short act as a hash."""
    noise = fixed_noise(1 + vectors.shape[1], size, vectors.device)
    return torch.cos(50 * (noise[0] + vectors @ noise[1:]))


def pick(log_probs: Tensor, action: Tensor) -> Tensor:
    return log_probs.gather(-1, action[..., None])[..., 0]


def descend(optimizer: Adam, loss: Tensor, max_norm: float | None = None) -> None:
    optimizer.zero_grad()
    loss.backward()
    if max_norm is not None:
        nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], max_norm)
    optimizer.step()


def in_chunks(network: nn.Module, *inputs: Tensor) -> Tensor:
    """network(*inputs), in pieces that fit a CPU's cache or a GPU's memory."""
    size = 1 + 2 ** (23 if inputs[0].is_cuda else 17) // inputs[0][0].numel()
    return torch.cat([network(*chunk) for chunk in zip(*(x.split(size) for x in inputs), strict=True)])


# ---- Other values than the defaults, and the thesis's networks, which all large frames get ----

FULL_SIZE = 84  # the side of the thesis's frames
THESIS: dict[str, Any] = {  # its other values are our defaults too
    "total_timesteps": 5_000_000,
    "max_episode_steps": 10_000,
    "num_envs": 16,
    "num_steps": 128,
    "learning_rate": 5e-4,
    "anneal": False,
    "update_epochs": 10,
    "gamma": 0.95,
    "norm_reward": False,
    "norm_adv": True,
    "gae_lambda": 0.95,
    "barrier_share": 0.0,
    "embed": "latent",
    "normal_coef": 0.01,
    "bonus_coef": 0.001,
    "bonus_gamma": 0.95,
    "bonus_stride": 1,
    "memory_size": 10_000,
    "lifelong_power": 0.0,
    "embedding_learning_rate": 1e-4,
    "embedding_updates": 128,
    "warm_up_updates": 0,
    "embedding_batch_size": 512,
    "embedding_refresh": 78,  # 10,000 steps of each env
    "replay_size": 100_000,
    "replay_balance": 0.0,
}


# Clusters is the one exception to the defaults. Any hurry pays the agent to throw boxes away and cash in the last.
FOR_CLUSTERS: dict[str, Any] = {
    "total_timesteps": 2_500_000,
    "update_epochs": 2,
    "gamma": 0.9995,
    "gae_lambda": 0.95,
    "norm_reward": False,
    "ent_coef": 0.02,
    "bonus_coef": 0.04,
    "lifelong_cap": 20.0,
}


def is_large(shape: tuple[int, ...]) -> bool:
    return shape[:2] == (FULL_SIZE, FULL_SIZE)


def nature_cnn(width: int) -> list[nn.Module]:
    convs = nn.Conv2d(3, 32, 8, 4), relu, nn.Conv2d(32, 64, 4, 2), relu, nn.Conv2d(64, 64, 3), relu
    return [Pixels(), *convs, Flatten(), nn.Linear(64 * 7 * 7, width)]


class LargeEncoder(nn.Module):
    WIDTH, HIDDEN, SKIP = 512, 512, 0
    LEARNING_RATE = 2.5e-4  # at the small encoder's, features can grow until the LSTM saturates and the agent is blind

    def __init__(self) -> None:
        super().__init__()
        self.layers = Layers(*nature_cnn(512), relu)

    def forward(self, obs: Tensor, avatar: Tensor) -> Tensor:
        return once_each(self.layers, obs).float()


def once_each(network: Callable[[Tensor], Tensor], frames: Tensor) -> Tensor:
    """network(frames). Small worlds repeat their frames, and a CPU finds those far sooner than it encodes them."""
    if frames.device.type != "cpu":
        return network(frames)
    first: dict[bytes, int] = {}
    originals = [first.setdefault(frame.tobytes(), i) for i, frame in enumerate(frames.numpy())]
    rows, copies = torch.tensor(originals).unique(return_inverse=True)
    return network(frames[rows]).index_select(0, copies)


class Residual(Layers):
    def forward(self, input: Tensor) -> Tensor:
        return input + super().forward(input)


def large_cen(num_actions: int, size: int) -> tuple[nn.Module, ...]:
    """CEN's layers in appendix E.1. A latent is a map of one cell."""

    def conv(inputs: int, kernel: int, stride: int = 1) -> list[nn.Module]:
        return [nn.Conv2d(inputs, 64, kernel, stride, padding=min(kernel - 1, 1)), nn.BatchNorm2d(64), relu]

    def branch(inputs: int) -> nn.Module:
        return Layers(*(layer for n in (inputs, size, size) for layer in (nn.Conv2d(n, size, 1), relu)))

    blocks = [Residual(*conv(64, 3), *conv(64, 1)) for _ in range(2)]
    to_vector = Flatten(), nn.Linear(64 * 21 * 21, 128), relu, nn.Unflatten(1, (128, 1, 1))
    encoder = Layers(Pixels(), *conv(3, 4, 2), *conv(64, 4, 2), *blocks, *to_vector)
    layers: list[nn.Module] = []
    for inputs, padding, extra in [(size, 1, 0), (64, 1, 0), (64, 0, 0), (64, 1, 1), (64, 1, 0)]:  # to 2, 4, 10, 21, 42
        layers += [nn.ConvTranspose2d(inputs, 64, 4, 2, padding, extra), relu]
    decoder = Layers(*layers, nn.ConvTranspose2d(64, 3, 4, 2, 1), nn.Tanh())
    action_code = ActionCode(num_actions, 8, join=lambda *both: torch.cat(both, 1))
    return encoder, branch(128 + 8), branch(128), decoder, action_code


# ---- Environments ----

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
LEGEND = ".w12abhxA"  # a level's characters, in the order of the kinds of cell and of their colours
FLOOR, WALL, BLUE_BOX, RED_BOX, BLUE_BLOCK, RED_BLOCK, SPIKE, BROKEN_BOX, AVATAR = range(9)
COLOURS = bytes.fromhex("000000 404040 00ffff ffff00 0000ff ff0000 008000 804000 ffffff")
PALETTE = np.frombuffer(COLOURS, np.uint8).reshape(-1, 3)
# DoorKey with one fixed layout, by its seed. The thesis had seed 0 of an older Gym, which is now seed 25,049.
DOORKEYS = {"doorkey": 0, "doorkey-thesis": 25_049}

Step = tuple[np.ndarray, Any, Any, Any, dict[str, Any]]  # obs, reward, terminated, truncated, info
Episode = tuple[int, float, int]  # env, return, length


class RunError(ValueError):
    """A problem that the user can fix. `main` reports it in one line."""


def render(kinds: np.ndarray, full_size: bool) -> np.ndarray:
    """Kinds [..., rows, columns] to frames: one pixel per cell, or full-size tiles on which blocks are hollow."""
    if full_size:
        y, x = ((np.arange(FULL_SIZE) + 0.5) * cells / FULL_SIZE for cells in kinds.shape[-2:])
        kinds = kinds.take(y.astype(int), -2).take(x.astype(int), -1)
        middle = np.outer(abs(y % 1 - 0.5) < 0.25, abs(x % 1 - 0.5) < 0.25)
        kinds = np.where(middle & np.isin(kinds, (BLUE_BLOCK, RED_BLOCK)), FLOOR, kinds)
    return PALETTE.take(kinds, 0)


def read_level(level: str) -> np.ndarray:
    rows = [row.strip() for row in level.strip().splitlines()]
    if not set("".join(rows)) <= set(LEGEND) or len(set(map(len, rows))) != 1:
        raise RunError(f"a level must be rows of equal length, of the characters {LEGEND} and no spaces")
    grid = np.array([list(map(LEGEND.index, row)) for row in rows], np.uint8)
    if level.count("A") != 1:
        raise RunError("a level needs exactly one avatar, A")
    if (grid != np.pad(grid[1:-1, 1:-1], 1, constant_values=WALL)).any():
        raise RunError("a level needs a wall all round")
    return grid


class Clusters(VectorEnv):
    """Griddly's Clusters with the thesis's sparse reward, all envs at once. Actions: stay, left, up, right, down."""

    def __init__(self, level: str, num_envs: int, max_steps: int, full_size: bool) -> None:
        grid = read_level(level)
        self.num_envs, self.max_steps, self.full_size, self.shape = num_envs, max_steps, full_size, grid.shape
        self.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP, "wall": PALETTE[WALL], "idle_action": 0}
        self.single_observation_space = gym.spaces.Box(0, 255, render(grid, full_size).shape, np.uint8)
        self.single_action_space = gym.spaces.Discrete(5)
        self.observation_space = gym.vector.utils.batch_space(self.single_observation_space, num_envs)
        self.action_space = gym.vector.utils.batch_space(self.single_action_space, num_envs)
        self.start = grid.ravel()  # boards are flat, so a cell is one index and a move is one offset
        self.moves = np.array([0, -1, -grid.shape[1], 1, grid.shape[1]])
        self.ring = np.pad(np.zeros_like(grid[2:-2, 2:-2], bool), 2, constant_values=True).ravel()

    def observe(self) -> tuple[np.ndarray, dict[str, Any]]:
        row, column = np.unravel_index((self.boards == AVATAR).argmax(1), self.shape)
        frames = render(self.boards.reshape(-1, *self.shape), self.full_size)
        return frames, {"avatar": np.stack([row, column, 0 * row], 1)}

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        self.boards = np.tile(self.start, (self.num_envs, 1))
        self.steps = np.zeros(self.num_envs, int)
        return self.observe()

    def step(self, actions: np.ndarray) -> Step:
        reward, terminated = clusters_rules(self.boards, self.moves[actions], self.start, self.ring)
        self.steps += 1
        truncated = ~terminated & (self.steps >= self.max_steps)
        done = terminated | truncated
        final_obs, final_info = self.observe()
        self.boards[done], self.steps[done] = self.start, 0
        obs, info = self.observe()
        return obs, reward, terminated, truncated, info | {"final_obs": final_obs, "final_info": final_info}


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


class Frames(gym.Wrapper):
    """Grey or RGB bytes as frames: small ones as they are, large ones at full size. Of the info, "avatar" stays."""

    def __init__(self, env: gym.Env, args: Args) -> None:
        super().__init__(env)
        self.layout = DOORKEYS.get(args.env_id)
        self.full_size = False
        frame, info = self.reset(seed=0)
        self.is_small = frame.size <= 32 * 32 * 3 or "avatar" in info
        self.full_size = args.preset == "thesis" or not self.is_small
        shape = (FULL_SIZE, FULL_SIZE, 3) if self.full_size else frame.shape
        self.observation_space = gym.spaces.Box(0, 255, shape, np.uint8)

    def convert(self, image: Any, info: dict[str, Any]) -> tuple[np.ndarray, dict[str, Any]]:
        if self.full_size:
            method = cv2.INTER_NEAREST_EXACT if self.is_small else cv2.INTER_AREA
            image = cv2.resize(image, (FULL_SIZE, FULL_SIZE), interpolation=method)
        frame = image.copy() if image.shape[2:] == (3,) else np.dstack([image] * 3)  # the env may reuse its array
        return frame, {"avatar": np.array(info["avatar"])} if "avatar" in info else {}

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        return self.convert(*self.env.reset(seed=seed if self.layout is None else self.layout))

    def step(self, action: int) -> Step:
        obs, reward, terminated, truncated, info = self.env.step(int(action))
        frame, info = self.convert(obs, info)
        return frame, reward, terminated, truncated, info


class MiniGridFrames(Frames):
    """MiniGrid or BabyAI at one pixel per cell, above a row that spells the mission if that can vary."""

    cells: list[Any] = []

    def __init__(self, env: gym.Env, args: Args) -> None:
        world: Any = env.unwrapped
        self.world, self.args = world, args
        has_blanks = world.observation_space["mission"].ordered_placeholders
        is_babyai = isinstance(world, minigrid.envs.babyai.core.roomgrid_level.RoomGridLevel)
        self.shows_mission = has_blanks or is_babyai
        super().__init__(env, args)
        if not args.first_person:
            self.metadata = env.metadata | {"wall": self.draw(np.array([2, 5, 0])), "idle_action": 6}  # for distractors

    def draw(self, codes: np.ndarray) -> np.ndarray:
        """MiniGrid numbers a cell's type, colour and state. They become red, green and blue, with empty cells black."""
        return ((codes - [1, 0, 0]) * [29, 45, 101]).astype(np.uint8)

    def whole_grid(self) -> tuple[np.ndarray, dict[str, Any]]:
        world = self.world
        cells = [cell and cell.encode() for cell in world.grid.grid]
        if cells != self.cells:  # most steps move only the avatar
            self.cells = cells
            codes = b"".join([bytes(cell) if cell else b"\1\0\0" for cell in cells])
            self.room = self.draw(np.frombuffer(codes, np.uint8).reshape(-1, world.width, 3))
        frame = self.room.copy()
        column, row = world.agent_pos
        kind, colour, _ = world.carrying.encode() if world.carrying and self.args.preset == "fast" else (0, 0, 0)
        frame[row, column] = [(255 - shade) % 256 for shade in (21 * kind, 21 * colour, 40 * world.agent_dir)]
        return frame, {"avatar": (row, column, world.agent_dir)}

    def convert(self, image: Any, info: dict[str, Any]) -> tuple[np.ndarray, dict[str, Any]]:
        frame, info = (self.draw(image["image"].swapaxes(0, 1)), {}) if self.args.first_person else self.whole_grid()
        if self.shows_mission:
            frame = np.concatenate([frame, sentence_row(self.world.mission, frame.shape[1])])
        return super().convert(frame, info)

    def reset(self, **given: Any) -> tuple[np.ndarray, dict[str, Any]]:
        with contextlib.redirect_stdout(None):  # BabyAI prints every level that it rejects
            return super().reset(**given)


@functools.lru_cache(1024)
def sentence_row(sentence: str, width: int) -> np.ndarray:
    """A row of pixels with a colour for each word. A long sentence wraps round, and its colours add up."""
    row = np.zeros((1, width, 3), np.uint8)
    for i, word in enumerate(sentence.split()):
        row[0, i % width] += np.frombuffer(zlib.crc32(word.encode()).to_bytes(4), np.uint8, 3)
    return row


def adapters(reason: str) -> Any:
    """The package cen_envs, which only some environments need."""
    if not importlib.util.find_spec("cen_envs"):
        raise RunError(f"{reason}: copy the folder cen_envs/ beside this script")
    return importlib.import_module("cen_envs")


def make_env(args: Args) -> gym.Env:
    env_id = "MiniGrid-DoorKey-16x16-v0" if args.env_id in DOORKEYS else args.env_id
    try:
        if os.path.isabs(env_id) or env_id.count(":") > 1:  # Gymnasium takes what is before a colon for a module
            raise gym.error.Error("It is no Gymnasium id.")
        env: Any = gym.make(env_id, disable_env_checker=True)
    except gym.error.Error as error:
        env = adapters(f"{error} For Atari and Griddly").make(env_id, [*LEVELS, *DOORKEYS], error)
    world, space, actions = env.unwrapped, env.observation_space, env.action_space
    is_wrapped = env.has_wrapper_attr("observation") or space is not world.observation_space
    if args.old_frames:
        env = adapters("this run is of format 1").format1.frames(env, DOORKEYS.get(args.env_id), args.preset)
    elif getattr(type(world), "gen_obs", None) is minigrid.minigrid_env.MiniGridEnv.gen_obs and not is_wrapped:
        if env.env is world and type(world).__module__.startswith("minigrid.") and not args.first_person:
            world.gen_obs = dict  # a third of a step's time, and MiniGrid's own tasks never read it
        env = MiniGridFrames(env, args)
    elif args.first_person:
        raise RunError("--first-person is for MiniGrid's own observations")
    else:
        is_image = space.dtype == np.uint8 and len(space.shape) > 1 and space.shape[2:] in [(), (1,), (3,)]
        is_numbered = isinstance(actions, gym.spaces.Discrete) and actions.start == 0
        if not is_image or not is_numbered or hasattr(world, "ale"):
            env = adapters("this environment needs an adapter").adapt(env)
        elif space.high.max() < 255:  # as they are, bytes of 0 and 1 would all be black
            env = gym.wrappers.TransformObservation(env, lambda image: image * (255 // space.high.max()), None)
        env = Frames(env, args)
    return gym.wrappers.TimeLimit(env, args.max_episode_steps or env.metadata.get("max_episode_steps", 10_000))


def make_envs(args: Args) -> VectorEnv:
    """An env whose episode ends restarts in the same step, and leaves its last frame in info["final_obs"]."""
    envs: Any
    if args.env_id in LEVELS:
        envs = Clusters(LEVELS[args.env_id], args.num_envs, args.max_episode_steps or 250, args.preset == "thesis")
    else:
        with blaming(f"--env-id {args.env_id}", RunError, ImportError, gym.error.Error):
            envs = SyncVectorEnv([lambda: make_env(args)] * args.num_envs, autoreset_mode=AutoresetMode.SAME_STEP)
    if args.distractor != "none":
        envs = adapters("for --distractor").distract(envs, args.distractor)
    envs = RecordEpisodeStatistics(envs)
    return ClipReward(envs, -1, 1) if envs.metadata.get("clip_rewards") else envs  # the statistics keep true scores


class TensorEnvs(contextlib.ExitStack):
    """The envs as `Player` needs them. `obs` and `avatar` are what to act on next."""

    def __init__(self, args: Args, *seed: int) -> None:
        super().__init__()
        self.envs, self.device = make_envs(args), device_of(args)
        self.callback(self.envs.close)
        self.episodes: list[Episode] = []  # that have ended
        # A single seed would give env i seed + i, and so most of their envs in common to runs 1 and 2.
        seeds: Any = np.random.SeedSequence([args.seed, *seed]).generate_state(args.num_envs).tolist()
        self.look(*self.envs.reset(seed=seeds))

    def look(self, obs: np.ndarray, info: dict[str, Any]) -> np.ndarray:
        avatar = info.get("avatar", np.zeros((len(obs), 3), int))
        if avatar.shape[1:] != (3,) or avatar.dtype.kind != "i" or (avatar % [*obs.shape[1:3], 4] != avatar).any():
            raise RunError('info["avatar"] must be three integers: a row and a column of the frame, and 0 to 3 turns')
        self.obs, self.avatar = self.tensors(obs, avatar)
        return avatar

    def tensors(self, *arrays: Any) -> list[Tensor]:
        """Copies on the device. A step waits for a GPU only once, for its actions."""
        return [torch.tensor(x).to(self.device, non_blocking=True) for x in arrays]

    def step(self, action: Tensor) -> list[Tensor]:
        """next_obs, next_avatar, reward, terminated and done, as in `Rollout`."""
        obs, reward, terminated, truncated, info = self.envs.step(action.cpu().numpy())
        if not np.isfinite(reward).all():
            raise RunError("the environment gave a reward that is NaN or infinite")
        avatar, done = self.look(obs, info), terminated | truncated
        for env in np.flatnonzero(done).tolist():
            obs[env] = info["final_obs"][env]
            avatar[env] = info["final_info"].get("avatar", avatar)[env]
            self.episodes.append((env, float(info["episode"]["r"][env]), info["episode"]["l"][env]))
        return self.tensors(obs, avatar, np.float32(reward), terminated, done)

    def take_episodes(self) -> list[Episode]:
        episodes, self.episodes = self.episodes, []
        return episodes


# ---- Saved runs ----

FORMAT_VERSION = 2
METHOD = "ppo_lstm_ngu_cen"  # a checkpoint opens only in a script of the same method
# What a run of format 1 did, in flags that it did not have.
FORMAT_1 = {"old_frames": True, "norm_reward": False, "barrier_share": 0.0, "embed": "latent", "lifelong_cap": 20.0}


@contextlib.contextmanager
def blaming(cause: str, *kinds: type[Exception]) -> Iterator[None]:
    """Turn errors of these kinds into one line that begins with their cause."""
    try:
        yield
    except kinds as error:
        raise RunError(f"{cause}: {error}") from error


def load_checkpoint(folder: str | Path) -> dict[str, Any]:
    path = Path(folder, "checkpoint.pt")
    with blaming(f"there is no checkpoint at {path}, or it is damaged", Exception):  # bad bytes can raise anything
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
        version, method = checkpoint["format_version"], checkpoint["method"]
    if version > FORMAT_VERSION or method != METHOD:
        raise RunError(f"{path} is format {version} of {method}; this script reads up to {FORMAT_VERSION} of {METHOD}")
    if version == 1:
        limit = checkpoint["args"]["max_episode_steps"] or (250 if checkpoint["args"]["env_id"] in LEVELS else 10_000)
        checkpoint["args"] |= FORMAT_1 | {"memory_size": limit}
    checkpoint["args"].setdefault("bonus_stride", 1)  # as in runs from before that flag
    checkpoint["args"] = {name: value for name, value in checkpoint["args"].items() if hasattr(Args, name)}
    return checkpoint


def upgrade(checkpoint: dict[str, Any], parts: dict[str, Any]) -> None:
    """Format 1's weights as today's, for the same outputs. Adam's averages, and the multiplier, start afresh."""
    agent, weights = parts["agent"], list(checkpoint["agent"].values())  # in today's order, under other names
    if isinstance(agent.encoder, Encoder):
        shades = torch.arange(1, Shades.COUNT + 1) / Shades.COUNT  # a pixel is the sum of its shades, so weighted
        weights[0] = torch.kron(weights[0].contiguous(), shades.view(1, -1, 1, 1))
        weights[4:6] = [16 * weight for weight in weights[4:6]]  # the whole frame
        weights[12:12] = [0 * weight for weight in agent.encoder.counts.parameters()]
        del checkpoint["optimizer"]
    checkpoint["agent"] = dict(zip(agent.state_dict(), weights, strict=True))
    if "bonus" in parts:
        checkpoint["bonus"] = {
            name: checkpoint["bonus"].get(name, x) for name, x in parts["bonus"].state_dict().items()
        }


def restore(folder: str | Path, args: Args, parts: dict[str, Any]) -> dict[str, Any]:
    """Load the saved parts, and return the run's progress."""
    checkpoint = load_checkpoint(folder)
    saved = Args(**checkpoint["args"])
    if os.path.isabs(saved.env_id) and os.path.isfile(args.env_id) and not os.path.exists(saved.env_id):
        saved.env_id = args.env_id  # the game's file has moved
    for name in ("env_id", "preset", "first_person", "old_frames", "embed"):
        if getattr(args, name, None) != getattr(saved, name, None):
            raise RunError(f"{flag(name)} cannot change: the saved run has {getattr(saved, name)}")
    steps_left = args.total_timesteps - checkpoint["progress"]["steps"]
    same = replace(args, run_dir=saved.run_dir, resume=saved.resume, cuda=saved.cuda, capture_video=saved.capture_video)
    if args.resume and steps_left < args.num_envs * args.num_steps and same != saved:
        raise RunError("the run is finished, so new flags would only mislabel it; raise --total-timesteps")
    with blaming(f"the networks saved in {folder} do not fit these flags", RuntimeError, ValueError):
        if checkpoint["format_version"] == 1:
            upgrade(checkpoint, parts)
        for name in parts.keys() & checkpoint.keys():
            parts[name].load_state_dict(checkpoint[name])
    return checkpoint["progress"]


def new_run_folder(args: Args) -> Path:
    name = f"{args.env_id}__{args.exp_name}__{args.seed}__{datetime.now():%Y%m%d-%H%M%S-%f}"
    folder = Path(args.run_dir) if args.run_dir else Path("runs", re.sub(r"[^\w.-]+", "-", name).lstrip("-.")[-200:])
    folder.mkdir(parents=True, exist_ok=True)
    if any(path.name not in ("saving.tmp", "lock") for path in folder.iterdir()):
        raise RunError(f"{folder} is not empty; choose another --run-dir")
    return folder


class Run(contextlib.AbstractContextManager):
    """A run's folder: its curves, checkpoints and summary. It saves when training ends or is interrupted."""

    def __init__(self, args: Args, parts: dict[str, Any], shape: tuple[int, ...]) -> None:
        self.args, self.parts = args, parts
        self.rollout_size = args.num_envs * args.num_steps
        self.total = args.total_timesteps // self.rollout_size * self.rollout_size
        with contextlib.ExitStack() as opened, blaming("cannot use the run's folder", OSError):
            self.folder = Path(args.resume) if args.resume else new_run_folder(args)
            with blaming(f"another process is training in {self.folder}", filelock.Timeout):
                opened.enter_context(filelock.FileLock(self.folder / "lock", timeout=0))
            progress = restore(self.folder, args, parts) if args.resume else {}
            self.steps, self.wall_seconds = progress.get("steps", 0), progress.get("wall_seconds", 0.0)
            self.sps = progress.get("sps")
            self.returns = np.resize(progress.get("returns", []), args.num_envs)  # each env's latest, at first 0
            self.save()
            # purge_step hides what a killed run logged after its last checkpoint, so the curve stays one line.
            self.writer = opened.enter_context(SummaryWriter(str(self.folder), purge_step=self.steps + 1))
            if args.track:
                names = {"project": args.wandb_project_name, "entity": args.wandb_entity, "name": self.folder.name}
                wandb = importlib.import_module("wandb")
                self.tracker = opened.enter_context(wandb.init(dir=self.folder, config=vars(args), **names))
            self.opened = opened.pop_all()  # an error before this line closes them
        flags = " ".join(f"{name}={value}" for name, value in vars(args).items() if value is not None)
        print(f"Training on {device_of(args)}, with frames of {shape}. Flags: {flags}", flush=True)
        self.bar = tqdm(total=self.total, initial=self.steps, unit="step", unit_scale=True)
        self.ticks = [time.perf_counter()]  # when training began, and when each rollout ended

    def record(self, episodes: list[Episode], metrics: Metrics) -> None:
        """Count one rollout, and add a point to each curve."""
        self.check_finite()
        self.ticks.append(now := time.perf_counter())
        self.steps += self.rollout_size
        self.wall_seconds += now - self.ticks[-2]
        timed = max(len(self.ticks) - 2, 1)  # the first rollout is slower, and counts only while it is alone
        self.sps = timed * self.rollout_size / (now - self.ticks[-1 - timed])
        for env, total, _ in episodes:
            self.returns[env] = total
        if episodes:
            _, metrics["charts/episodic_return"], metrics["charts/episodic_length"] = np.mean(episodes, 0)
        metrics |= {"charts/recent_return": self.returns.mean(), "charts/SPS": self.sps}
        scalars = {tag: torch.as_tensor(x).item() for tag, x in metrics.items() if np.ndim(x) == 0}
        for tag, value in scalars.items():
            self.writer.add_scalar(tag, value, self.steps)
        if self.args.track:
            self.tracker.log(scalars | {"global_step": self.steps})
        self.bar.set_postfix({"return": self.returns.mean()}, refresh=False)
        self.bar.update(self.rollout_size)
        if now - self.last_save >= self.args.checkpoint_seconds or self.steps >= self.total:
            for tag in metrics.keys() - scalars.keys():
                pictures = F.interpolate(metrics[tag][:8].detach(), scale_factor=1 + 128 // max(metrics[tag].shape[2:]))
                self.writer.add_images(tag, F.pad(pictures.clamp(0, 1), (2, 2), value=1), self.steps)
            self.writer.flush()
            self.save()

    def check_finite(self) -> None:
        """A loss that was NaN even once leaves NaN in the weights."""
        weights = [x for part in self.parts.values() if isinstance(part, nn.Module) for x in part.parameters()]
        if not nn.utils.get_total_norm(weights).isfinite():
            raise RunError("the loss turned NaN or infinite; the last good checkpoint is kept")

    def save(self, final_returns: Sequence[float] = ()) -> None:
        self.check_finite()
        header = {"format_version": FORMAT_VERSION, "method": METHOD, "args": vars(self.args)}
        progress = {"steps": self.steps, "wall_seconds": self.wall_seconds, "sps": self.sps}
        states = {name: part.state_dict() for name, part in self.parts.items()}
        with replacing(self.folder / "checkpoint.pt") as file:
            torch.save(header | states | {"progress": progress | {"returns": self.returns.tolist()}}, file)
        results = {
            "final_return": np.mean(final_returns) if final_returns else None,
            "final_episodes": len(final_returns),
            "versions": {name: importlib.metadata.version(name) for name in ("torch", "gymnasium", "minigrid")},
            "device": device_of(self.args).type,
            "bfloat16": BFLOAT16 and device_of(self.args).type == "cpu",
        }
        with replacing(self.folder / "summary.json") as file:
            file.write(json.dumps(header | progress | results, indent=2).encode())
        self.last_save = time.perf_counter()

    def __exit__(self, error: Any, *_: Any) -> None:
        self.bar.close()
        with self.opened:
            if error is KeyboardInterrupt:
                self.save()
                print(f"Stopped at step {self.steps:,}. Continue with --resume {shlex.quote(str(self.folder))}")
            elif error is None:
                print(f"{self.steps:,} steps in {self.wall_seconds:.0f} s. The run is in {self.folder}")
                self.save(evaluate(self.args, self.folder))


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Any]:
    """A file that takes the place of `path` only once it is wholly on disk."""
    with blaming(f"cannot save {path}", OSError, RuntimeError):
        with open(path.with_name("saving.tmp"), "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(file.name, path)


def evaluate(args: Args, folder: str | Path) -> list[float]:
    """The return of each env's first episode. The first N episodes to end would favour short ones."""
    agent, shape, *_ = set_up(args, len(load_checkpoint(folder)["agent"]["critic.bias"]))
    steps = restore(folder, args, {"agent": agent})["steps"]
    first: dict[int, float] = {}
    envs = TensorEnvs(args, steps, 1)  # other seeds than training's
    with envs, tqdm(desc="evaluating", unit="step", leave=False, delay=2) as bar:
        player = Player(agent, envs)
        frames = [envs.obs[0].cpu()]
        while len(first) < args.num_envs:
            step = player.play(1)
            bar.update(args.num_envs)
            if args.capture_video and 0 not in first:
                frames.append(step.next_obs[0, 0].cpu().clone())
            first = {env: total for env, total, _ in envs.take_episodes()} | first
    returns = list(first.values())
    span = f"from {min(returns):.2f} to {max(returns):.2f}"
    print(f"Final return: {np.mean(returns):.2f}, the mean of {len(returns)} episodes {span}")
    if args.capture_video:
        path = Path(folder, f"video-{datetime.now():%Y%m%d-%H%M%S-%f}.mp4").absolute()
        zoom = 2 * math.ceil(312 / max(shape[:2]))  # even, as the codec requires
        with imageio.get_writer(path, fps=10, macro_block_size=2) as video:
            for frame in frames:
                video.append_data(frame.numpy().repeat(zoom, 0).repeat(zoom, 1))
        print(f"The video is {path}")
    return returns


# ---- The command line ----


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def with_preset(given: dict[str, Any]) -> dict[str, Any]:
    """The value of every flag: as given, or else the preset's, or else the default."""
    defaults = {field.name: field.default for field in fields(Args)}
    if unknown := given.keys() - defaults.keys():
        raise TypeError(f"Args has no {', '.join(unknown)}")
    if given.get("preset") == "thesis":
        return defaults | THESIS | given
    return defaults | (FOR_CLUSTERS if (defaults | given)["env_id"] in LEVELS else {}) | given


def parse_args(argv: list[str] | None = None) -> Args:
    """Parse twice: once to learn where the defaults come from (a preset or a saved run), then over those defaults."""
    argv = sys.argv[1:] if argv is None else argv
    args = tyro.cli(Args, args=[word for word in argv if word not in ("-h", "--help")])
    folders = [folder for folder in (args.run_dir, args.resume, args.evaluate) if folder is not None]
    if len(folders) > 1 or "" in folders:
        raise RunError("give one folder, to only one of --run-dir, --resume and --evaluate")
    defaults = Args(env_id=args.env_id, preset=args.preset)
    if saved := args.resume or args.evaluate:
        defaults = Args(**load_checkpoint(saved)["args"] | {"run_dir": saved, "resume": None})
    args = tyro.cli(Args, args=argv, default=defaults)
    if os.path.isfile(args.env_id) and Path(args.env_id).suffix:
        args.env_id = os.path.abspath(args.env_id)  # so that the run resumes from any folder
    return args


def check(args: Args) -> None:
    for field in fields(args):
        value, limits = getattr(args, field.name), list(getattr(field.type, "__metadata__", []))
        if len(limits) == 2 and value is not None and not limits[0] <= value <= limits[1]:  # NaN fails this too
            raise RunError(f"{flag(field.name)} must be from {limits[0]} to {limits[1]:g}, not {value}")
    if args.first_person and args.env_id in LEVELS:
        raise RunError("--first-person is for MiniGrid")
    if args.distractor != "none" and args.preset == "thesis":
        raise RunError("--distractor needs the fast preset's frames")
    if args.evaluate:
        return
    if args.num_envs % args.num_minibatches:
        raise RunError(f"--num-minibatches {args.num_minibatches} must divide --num-envs {args.num_envs}")
    if args.total_timesteps < args.num_envs * args.num_steps:
        raise RunError(f"--total-timesteps must cover one rollout of {args.num_envs * args.num_steps} steps")
    if args.track and not importlib.util.find_spec("wandb"):
        raise RunError("--track needs Weights & Biases: pip install wandb")


def gigabytes_needed(args: Args, frame_bytes: int) -> float:
    """A rough upper bound on the buffers, so that a slip of a zero is refused and does not freeze the machine."""
    size = args.num_envs * args.num_steps * (12 * frame_bytes + 100 * args.view_radius**2 + 10_000)  # a rollout
    size += (2 * args.replay_size + 250 * args.embedding_batch_size) * frame_bytes
    size += 8 * args.num_envs * args.memory_size * args.embedding_size
    return size / 1e9


def device_of(args: Args) -> torch.device:
    return torch.device("cuda" if args.cuda and torch.cuda.is_available() else "cpu")


def set_up(args: Args, num_rewards: int) -> tuple[Agent, tuple[int, ...], int, torch.device]:
    """Check the flags and seed everything. Returns a new agent, a frame's shape, the number of actions, the device."""
    check(args)
    random.seed(args.seed)
    np.random.seed(args.seed % 2**32)
    torch.manual_seed(args.seed)
    probe: Any = make_envs(replace(args, num_envs=1))
    obs, info = probe.reset(seed=0)
    probe.close()
    shape, num_actions, device = obs.shape[1:], int(probe.single_action_space.n), device_of(args)
    if (needed := gigabytes_needed(args, obs.size)) > args.memory_limit_gb:
        raise RunError(f"these sizes need about {needed:,.1f} GB, over --memory-limit-gb {args.memory_limit_gb:g}")
    with blaming(f"torch cannot use {device}; try --no-cuda", RuntimeError):
        torch.ones(1, device=device).item()
    if not is_large(shape) and "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(1)  # on small networks, more threads only wait for each other
    encoder = LargeEncoder() if is_large(shape) else Encoder(shape, args.view_radius if "avatar" in info else None)
    return Agent(encoder, num_actions, num_rewards).to(device), shape, num_actions, device


def main(argv: list[str] | None = None) -> None:
    for name in ("SIGTERM", "SIGHUP"):  # a scheduler's stop or a closed terminal saves the run, as Ctrl-C does
        stop = getattr(signal, name, signal.SIGTERM)  # Windows has no SIGHUP
        if signal.getsignal(stop) != signal.SIG_IGN:  # as under nohup
            signal.signal(stop, signal.default_int_handler)
    sys.path.append("")  # an installed command, too, finds mine.py for --env-id mine:Mine-v0
    try:
        args = parse_args(argv)
        if args.evaluate:
            evaluate(args, args.evaluate)
        else:
            train(args)
    except (RunError, gym.error.Error) as error:
        sys.exit("error: " + " ".join(str(error).split()))
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
