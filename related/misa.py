# /// script
# requires-python = "==3.14.*"
# dependencies = ["torch>=2.11", "numpy>=2", "gymnasium>=1.4,<2", "tyro>=1", "tqdm>=4.66", "tensorboard>=2.20"]
# ///
"""Nonlinear MISA: from a few environments, learn an encoder that keeps what they share, and test it in a new one.

    python misa.py --task model
    python misa.py --task imitation --method irm
    python misa.py --task sac --env-id cartpole-swingup

A model-irrelevance state abstraction (MISA) is all that is needed to predict reward and itself: Zhang, Lyle et al.,
"Invariant Causal Prediction for Block MDPs", arXiv 2003.06016. Our environments share their physics and differ in
how it is shown. DeepMind Control needs dm-control. Read up to `train`; the appendix after it can be skipped.

Shapes: E training environments, B transitions from each.
"""

from __future__ import annotations

import atexit
import copy
import importlib
import importlib.metadata
import json
import math
import os
import re
import sys
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from datetime import datetime
from pathlib import Path
from typing import Any, Literal, NamedTuple

import gymnasium as gym
import numpy as np
import torch
import torch.nn.functional as F
import tyro
from torch import Tensor, nn
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm


@dataclass
class Args:
    task: Literal["model", "imitation", "sac"] = "model"  # predict, copy an expert, or learn from reward
    method: Literal["misa", "single", "pooled", "irm"] = "misa"  # single trains in one environment, the rest in all
    env_id: str = "pendulum"  # pendulum, or DeepMind Control's DOMAIN-TASK such as cheetah-run
    view: Literal["spurious", "background", "camera"] = "spurious"  # how the environments differ
    validation: bool = False  # score in the environment that is for choosing values, not in the held-out one
    seed: int = 1  # seed of the networks, the actions and the environments
    cuda: bool = True  # use the GPU if there is one
    exp_name: str = Path(__file__).stem  # part of the run folder's default name
    run_dir: str | None = None  # a new or empty folder for the run, instead of one under runs/
    memory_limit_gb: float = 12.0  # refuse settings whose episodes would need more

    episodes: int = 30  # of training in each environment; the single environment gets as many as the others together
    test_episodes: int = 10  # in each environment, to score on
    max_episode_steps: int = 200  # every episode is this long
    action_repeat: int = 1  # physics steps for each action
    updates: int = 2_000  # gradient steps
    batch_size: int = 64  # transitions from each environment in one of them
    learning_rate: float = 3e-3  # Adam's first step size, for every network; it falls linearly to 0
    input_decay: float = 2.0  # of the encoder's first weights, or an unused input would keep its random ones
    width: int = 64  # of the hidden layers
    latent_size: int = 16  # width of the abstraction
    convolutions: int = 2  # layers of the encoder and the decoder of images
    reward_coef: float = 10.0  # weight of the reward's error (alpha_R)
    confusion_coef: float = 0.3  # weight of the environment classifier's entropy (alpha_C)
    irm_coef: float = 1.0  # weight of IRM's penalty
    gamma: float = 0.98  # SAC's discount
    tau: float = 0.02  # how fast SAC's target networks follow
    expert_episodes: int = 500  # for the SAC expert that is imitated on DeepMind Control


# ---- MISA: what may be ignored? ----


class Batch(NamedTuple):
    """Each field is [E, B, ...]."""

    obs: Tensor
    action: Tensor
    reward: Tensor
    next_obs: Tensor
    state: Tensor  # for scoring only


class Model(nn.Module):
    """What the abstraction s must predict: its own next value, the reward, and the next observation."""

    def __init__(self, shape: tuple[int, ...], num_actions: int, num_envs: int, args: Args) -> None:
        super().__init__()
        self.args, size, owners = args, args.latent_size, range(num_envs if args.method == "misa" else 0)
        self.dynamics, self.reward = mlp(size + num_actions, size, args), mlp(size + num_actions, 1, args)
        self.decoder = make_decoder(size * (2 if owners else 1), shape, args)
        # MISA gives each env a second latent for whatever else the decoder needs, so that s can leave it out.
        self.own_encoders = nn.ModuleList(make_encoder(shape, args) for _ in owners)
        self.own_dynamics = nn.ModuleList(mlp(size + num_actions, size, args) for _ in owners)
        self.classifier = mlp(size, num_envs, args)

    def loss(self, s: Tensor, next_s: Tensor, batch: Batch) -> Tensor:
        predicted = [self.dynamics(s, batch.action)]
        loss = task_error(predicted[0], next_s, self.args)
        loss += self.args.reward_coef * task_error(self.reward(s, batch.action)[..., 0], batch.reward, self.args)
        loss += (0.3 - s.std(1, correction=0)).relu().mean()  # a constant s would be the easiest to predict
        if self.own_encoders:
            rest = each_env(self.own_encoders, batch.obs)
            with torch.no_grad():
                next_rest = each_env(self.own_encoders, batch.next_obs)
            predicted.append(each_env(self.own_dynamics, rest, batch.action))
            loss += F.mse_loss(predicted[1], next_rest) + self.adversarial_loss(s)
        return loss + F.mse_loss(self.decoder(*predicted), batch.next_obs)

    def adversarial_loss(self, s: Tensor) -> Tensor:
        """The classifier learns which env s came from, while s learns to leave it unsure."""
        envs = torch.arange(len(s), device=s.device).repeat_interleave(s.shape[1])
        classifier_loss = F.cross_entropy(self.classifier(s.detach()).flatten(0, 1), envs)
        log_probs = frozen(self.classifier, s).log_softmax(2)
        entropy = -(log_probs.exp() * log_probs).sum(2).mean()
        return classifier_loss - self.args.confusion_coef * entropy


def task_error(guess: Tensor, target: Tensor, args: Args) -> Tensor:
    """Mean squared error. IRM adds, for each env, the squared slope of that error in a factor of 1 on the guess."""
    error = guess - target
    if args.method != "irm":
        return error.square().mean()
    return error.square().mean() + args.irm_coef * (2 * guess * error).flatten(1).mean(1).square().mean()


# ---- Three tasks to use it in ----


class Agent(nn.Module):
    """The model task, and what the other two share. In those, only MISA trains a model beside the task."""

    def __init__(self, data: Replay, args: Args) -> None:
        super().__init__()
        self.args, self.num_actions, shape = args, data.action.shape[3], data.obs.shape[3:]
        self.encoder = make_encoder(shape, args)
        with_model = args.method == "misa" or args.task == "model"
        self.model = Model(shape, self.num_actions, len(data.envs), args) if with_model else None

    def loss(self, batch: Batch) -> Tensor:
        s = self.encoder(batch.obs)
        with torch.no_grad():
            next_s = self.encoder(batch.next_obs)
        return self.task_loss(s, next_s, batch) + (self.model.loss(s, next_s, batch) if self.model else 0)

    def task_loss(self, s: Tensor, next_s: Tensor, batch: Batch) -> Any:
        return 0

    def after_update(self) -> None:
        pass

    def act(self, s: Tensor) -> Tensor:
        raise NotImplementedError

    @torch.no_grad()
    def policy(self, obs: np.ndarray, state: np.ndarray) -> np.ndarray:
        return self.act(self.encoder(floats(torch.from_numpy(obs).to(device_of(self.args))))).cpu().numpy()


class Imitator(Agent):
    def __init__(self, data: Replay, args: Args) -> None:
        super().__init__(data, args)
        self.actor = mlp(args.latent_size, self.num_actions, args)

    def act(self, s: Tensor) -> Tensor:
        return self.actor(s).clamp(-1, 1)

    def task_loss(self, s: Tensor, next_s: Tensor, batch: Batch) -> Tensor:
        return task_error(self.actor(s), batch.action, self.args)


class SAC(Agent):
    """Soft actor-critic (arXiv 1812.05905). The critics train the encoder, and the actor only reads it."""

    def __init__(self, data: Replay, args: Args) -> None:
        super().__init__(data, args)
        self.actor = mlp(args.latent_size, 2 * self.num_actions, args)
        self.critics = nn.ModuleList(mlp(args.latent_size + self.num_actions, 1, args) for _ in range(2))
        self.targets = copy.deepcopy(nn.ModuleList([self.encoder, *self.critics])).requires_grad_(False)
        self.log_temperature = nn.Parameter(torch.tensor(math.log(0.1)))

    def draw(self, s: Tensor) -> tuple[Tensor, Tensor]:
        """A Gaussian sample squashed by tanh, and its log-density."""
        mean, spread = self.actor(s).chunk(2, -1)
        log_std, noise = 3.5 * spread.tanh() - 1.5, torch.randn_like(mean)  # from -5 to 2
        action = (mean + log_std.exp() * noise).tanh()
        log_density = -(noise.square() + math.log(2 * math.pi)) / 2 - log_std - (1 - action.square() + 1e-6).log()
        return action, log_density.sum(-1, keepdim=True)

    def act(self, s: Tensor) -> Tensor:
        return self.draw(s)[0] if self.training else self.actor(s).chunk(2, -1)[0].tanh()

    def after_update(self) -> None:
        latest = [*self.encoder.parameters(), *self.critics.parameters()]
        for target, weight in zip(self.targets.parameters(), latest, strict=True):
            target.lerp_(weight.detach(), self.args.tau)

    def task_loss(self, s: Tensor, next_s: Tensor, batch: Batch) -> Tensor:
        temperature, target_entropy = self.log_temperature.exp().detach(), -self.num_actions
        with torch.no_grad():
            action, log_density = self.draw(next_s)
            slow_encoder, *slow_critics = self.targets
            slow_s = slow_encoder(batch.next_obs)
            future = torch.minimum(*(critic(slow_s, action) for critic in slow_critics)) - temperature * log_density
            returns = batch.reward[..., None] + self.args.gamma * future
        first, second = (task_error(critic(s, batch.action), returns, self.args) for critic in self.critics)
        action, log_density = self.draw(s.detach())
        value = torch.minimum(*(frozen(critic, s.detach(), action) for critic in self.critics))
        actor_loss = (temperature * log_density - value).mean()
        temperature_loss = self.log_temperature * (-log_density.detach().mean() - target_entropy)
        return first + second + actor_loss + temperature_loss


def learn(data: Replay, args: Args, writer: SummaryWriter, tag: str) -> Agent:
    """SAC plays one episode in each env before each share of the updates. The other tasks' data is all there."""
    agent = {"model": Agent, "imitation": Imitator, "sac": SAC}[args.task](data, args).to(device_of(args))
    optimizer = torch.optim.Adam(agent.parameters(), betas=(0.9, 0.99), fused=True)
    for update in tqdm(range(args.updates), tag):
        while args.task == "sac" and data.count <= update * args.episodes // args.updates:
            played = data.play(agent.policy if data.count else None)
            writer.add_scalar(f"charts/{tag}_return", played, data.count * args.max_episode_steps)
        optimizer.param_groups[0]["lr"] = rate = args.learning_rate * (1 - update / args.updates)
        optimizer.zero_grad()
        (loss := agent.loss(data.sample(args.batch_size))).backward()
        optimizer.step()
        next(agent.encoder.parameters()).data *= 1 - rate * args.input_decay
        agent.after_update()
        if (args.updates - update) % 50 == 1:  # and so the last
            if not loss.isfinite():
                raise RunError("the loss turned NaN or infinite; try a lower --learning-rate")
            writer.add_scalar(f"losses/{tag}", loss.item(), update)
    return agent.eval()


def train(envs: list[Env], held_out: Env, args: Args) -> None:
    start = time.perf_counter()
    check_memory(envs[0], len(envs) * (args.episodes + 3 * args.test_episodes), args)
    torch.manual_seed(args.seed)
    torch.set_flush_denormal(True)  # Adam's averages decay into numbers on which CPUs crawl
    data, room = Replay(envs, args.episodes, args), 2 * args.test_episodes
    tests = {"train": Replay(envs, room, args), "held_out": Replay([held_out], room, args)}
    folder = new_run_folder(args)
    with SummaryWriter(str(folder)) as writer:
        teacher = make_expert(args, writer) if args.task == "imitation" else None
        if args.task != "sac":
            data.play(teacher, args.episodes, noise=0.8)  # the slips of a teacher show how to recover
        agent = learn(data, args, writer, args.task)
    torch.save(copy.deepcopy(agent).cpu().state_dict(), folder / "agent.pt")
    results = {}
    for split, test in tests.items():
        for name, value in score(agent, data, test, teacher, args).items():
            results[f"{split}/{name}"] = value
            print(f"{split}/{name} {value:.4g}")
    write_summary(folder, args, start, device_of(args).type, results | {"final_return": results.get("held_out/return")})


# ======== Appendix. The method ends here. ========

# ---- Networks ----


class Net(nn.Sequential):
    """Layers that take any leading axes, and several vectors side by side. `axes` is 3 for images."""

    def __init__(self, *layers: nn.Module, axes: int = 1) -> None:
        super().__init__(*layers)
        self.axes = axes

    def forward(self, *inputs: Tensor) -> Tensor:
        x = torch.cat(inputs, -1)
        return super().forward(x.flatten(0, -self.axes - 1)).unflatten(0, x.shape[: -self.axes])


def mlp(inputs: int, outputs: int, args: Args) -> Net:
    hidden = nn.Linear(inputs, args.width), nn.ReLU(), nn.Linear(args.width, args.width), nn.ReLU()
    return Net(*hidden, nn.Linear(args.width, outputs))


def map_side(shape: tuple[int, ...], args: Args) -> int:
    return (shape[1] - 1) // 2 - 2 * (args.convolutions - 1)


def make_encoder(shape: tuple[int, ...], args: Args) -> Net:
    bound = nn.LayerNorm(args.latent_size), nn.Tanh()
    if len(shape) == 1:
        return Net(*mlp(shape[0], args.latent_size, args), *bound)
    convs = [nn.Conv2d(shape[0], 32, 3, 2), *(nn.Conv2d(32, 32, 3) for _ in range(args.convolutions - 1))]
    linear = nn.Linear(32 * map_side(shape, args) ** 2, args.latent_size)
    return Net(*(layer for conv in convs for layer in (conv, nn.ReLU())), nn.Flatten(), linear, *bound, axes=3)


def make_decoder(inputs: int, shape: tuple[int, ...], args: Args) -> Net:
    if len(shape) == 1:
        return mlp(inputs, shape[0], args)
    side, convs = map_side(shape, args), [nn.ConvTranspose2d(32, 32, 3) for _ in range(args.convolutions - 1)]
    convs.append(nn.ConvTranspose2d(32, shape[0], 3, 2, output_padding=1))
    to_map = nn.Linear(inputs, 32 * side**2), nn.Unflatten(1, (32, side, side))
    return Net(*to_map, *(layer for conv in convs for layer in (nn.ReLU(), conv)))


def each_env(nets: nn.ModuleList, *inputs: Tensor) -> Tensor:
    return torch.stack([net(*rows) for net, *rows in zip(nets, *inputs, strict=True)])


def frozen(module: nn.Module, *inputs: Tensor) -> Tensor:
    """Its output, with gradients that reach the inputs but not its weights."""
    return torch.func.functional_call(module, {name: p.detach() for name, p in module.named_parameters()}, inputs)


# ---- Environments ----


class Pendulum:
    """Gymnasium's Pendulum-v1, with the state, the torque and the reward scaled to at most about 1."""

    num_actions, reward_scale = 1, 0.1

    def __init__(self, seed: int) -> None:
        self.game = gym.make("Pendulum-v1").unwrapped
        self.game.reset(seed=seed)

    def reset(self) -> np.ndarray:
        self.state = self.game.reset()[0] / [1, 1, 8]  # cos and sin of the angle from upright, and angular speed
        return self.state

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float]:
        state, reward, *_ = self.game.step(2 * action)
        self.state = state / [1, 1, 8]
        return self.state, float(reward)

    def image(self, camera: Any) -> np.ndarray:
        """An orange rod on blue, 32 x 32."""
        (cos, sin, _), (y, x) = self.state, np.mgrid[15.5:-16:-1, -15.5:16]
        along = (x * sin + y * cos).clip(0, 13)
        rod = np.hypot(x - along * sin, y - along * cos) < 2
        return np.where(rod[:, :, None], [255, 128, 0], [0, 0, 255]).astype(np.uint8)


def pendulum_expert(obs: np.ndarray, state: np.ndarray) -> np.ndarray:
    """Swing until the energy is that of standing upright, and balance near the top."""
    cos, sin, speed = (state * [1, 1, 8]).T
    lacking = 15 * (1 - cos) - speed**2 / 2
    return np.where(cos > 0.9, -5 * sin - speed, 0.3 * lacking * speed).clip(-1, 1)[:, None]


class Control:
    """A task of the DeepMind Control suite."""

    reward_scale = 1.0

    def __init__(self, args: Args, seed: int) -> None:
        backend = os.environ.setdefault("MUJOCO_GL", "disable" if args.view == "spurious" else "egl")  # no display
        try:
            suite = optional("dm_control.suite", "dm-control")
        except (AttributeError, RuntimeError) as error:  # how PyOpenGL reports a missing driver
            raise RunError(
                f"MuJoCo cannot draw with MUJOCO_GL={backend}; install that, or set egl or osmesa"
            ) from error
        if (task := tuple(args.env_id.split("-"))) not in suite.ALL_TASKS:
            raise RunError(f"--env-id must be pendulum or DOMAIN-TASK of DeepMind Control, not {args.env_id!r}")
        self.game = suite.load(*task, {"random": seed, "time_limit": math.inf}, {"flat_observation": True})
        self.num_actions = self.game.action_spec().shape[0]
        atexit.register(self.game.physics.free)  # before the graphics library unloads

    def reset(self) -> np.ndarray:
        return self.game.reset().observation["observations"]

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float]:
        step = self.game.step(action)
        return step.observation["observations"], step.reward or 0.0

    def image(self, camera: Any) -> np.ndarray:
        """84 x 84 from the first camera, turned to a quaternion if one is given."""
        if camera:  # it tracks the body, and so takes its direction from this matrix
            matrix = self.game.physics.model.cam_mat0[0]
            optional("mujoco", "dm-control").mju_quat2Mat(matrix, camera / np.linalg.norm(camera))
            self.game.physics.forward()
        return self.game.physics.render(84, 84, camera_id=0)


# Of each environment: those for training, then the one for validation, then the held-out one.
BIASES = -1, 0, 1, -3, 3
GREYS = 160, 80, 0, 240
CAMERAS = [(0.557, 0.557, 0.1, 0), (0.557, 0.557, 0, 0.1), (0.557, 0.557, 0.1, 0.1), (0.707, 0.707, 0, 0)]


class Env:
    """The physics as environment `index` shows it.

    spurious: the state, and its last two coordinates again, twice as loud but with its own bias.
    background: the last three images, with its own grey for all that is blue. camera: those from its own angle.
    """

    def __init__(self, index: int, args: Args) -> None:
        self.index, self.args, self.rng = index, args, np.random.default_rng([args.seed, index])
        seed = int(self.rng.integers(2**31))
        self.world = Pendulum(seed) if args.env_id == "pendulum" else Control(args, seed)

    def observe(self) -> np.ndarray:
        if self.args.view == "spurious":
            return np.append(self.state, 2 * self.state[-2:] + BIASES[self.index]).astype(np.float32)
        image = self.world.image(CAMERAS[self.index] if self.args.view == "camera" else None)
        if self.args.view == "background":
            is_blue = image[:, :, 2:] > image[:, :, :2].max(2, keepdims=True)
            image = np.where(is_blue, np.uint8(GREYS[self.index]), image)
        self.images: list = [*(self.images or [image] * 3)[1:], image]
        return np.concatenate(self.images, 2).transpose(2, 0, 1)

    def reset(self) -> np.ndarray:
        self.state, self.images = self.world.reset(), []
        return self.observe()

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float]:
        states, rewards = zip(*(self.world.step(action) for _ in range(self.args.action_repeat)), strict=True)
        self.state = states[-1]
        return self.observe(), sum(rewards)


def make_envs(args: Args) -> tuple[list[Env], Env]:
    *known, validation, unseen = range(len(BIASES if args.view == "spurious" else GREYS))
    *envs, held_out = (Env(index, args) for index in [*known, validation if args.validation else unseen])
    if args.method == "single":  # copies of the first, so that it sees as much data as the other methods
        for env in envs:
            env.index = 0
    return envs, held_out


# ---- Episodes ----

Policy = Callable[[np.ndarray, np.ndarray], np.ndarray]  # obs and state of each env to actions; only experts read state


def device_of(args: Args) -> torch.device:
    return torch.device("cuda" if args.cuda and torch.cuda.is_available() else "cpu")


def floats(obs: Tensor) -> Tensor:
    return obs / 255 if obs.dtype == torch.uint8 else obs.float()


class Replay:
    """Room for some episodes of each env. They end only by time, so no step is terminal."""

    def __init__(self, envs: list[Env], episodes: int, args: Args) -> None:
        self.envs, self.args, self.count = envs, args, 0
        obs, size = envs[0].reset(), (len(envs), episodes, args.max_episode_steps + 1)
        self.obs, self.reward = np.zeros(size + obs.shape, obs.dtype), np.zeros(size, np.float32)
        self.action, self.state = (np.zeros((*size, n)) for n in (envs[0].world.num_actions, len(envs[0].state)))

    def play(self, policy: Policy | None, episodes: int = 1, noise: float = 0) -> float:
        """Add episodes, at random without a policy, and return their mean return."""
        for i in tqdm(range(self.count, self.count + episodes), "playing", leave=False, delay=2):
            self.obs[:, i, 0] = [env.reset() for env in self.envs]
            for t in range(self.args.max_episode_steps):
                self.state[:, i, t] = [env.state for env in self.envs]
                at_random = self.envs[0].rng.uniform(-1, 1, self.action[:, i, t].shape)
                action = policy(self.obs[:, i, t], self.state[:, i, t]) + noise * at_random if policy else at_random
                self.action[:, i, t] = action.clip(-1, 1)
                for e, env in enumerate(self.envs):
                    self.obs[e, i, t + 1], self.reward[e, i, t] = env.step(self.action[e, i, t])
        self.count += episodes
        return float(self.reward[:, self.count - episodes : self.count].sum(2).mean())

    def sample(self, size: int) -> Batch:
        envs, rng = np.arange(len(self.envs))[:, None], self.envs[0].rng
        i, t = (rng.integers(high, size=(len(envs), size)) for high in (self.count, self.args.max_episode_steps))
        now, reward = (envs, i, t), self.reward[envs, i, t] * self.envs[0].world.reward_scale
        arrays = self.obs[now], self.action[now], reward, self.obs[envs, i, t + 1], self.state[now]
        return Batch(*(floats(torch.from_numpy(array).to(device_of(self.args))) for array in arrays))


def make_expert(args: Args, writer: SummaryWriter) -> Policy:
    """A formula for the pendulum. Otherwise SAC, trained in the spurious environment that has no bias."""
    if args.env_id == "pendulum":
        return pendulum_expert
    args = replace(args, task="sac", method="single", view="spurious", width=256, batch_size=256)
    args = replace(args, episodes=args.expert_episodes, updates=args.expert_episodes * args.max_episode_steps)
    expert = learn(Replay([Env(1, args)], args.episodes, args), args, writer, "expert")
    return lambda obs, state: expert.policy(np.column_stack([state, 2 * state[:, -2:]]), state)


# ---- Scoring ----


@torch.no_grad()
def read(agent: Agent, data: Replay) -> list[Tensor]:
    """s, next s, action, reward and state of 200 transitions for each test episode of each env, [rows, ...]."""
    parts = []
    for _ in range(2 * data.args.test_episodes):
        batch = data.sample(100)
        parts.append((agent.encoder(batch.obs), agent.encoder(batch.next_obs), batch.action, batch.reward, batch.state))
    return [torch.cat(column, 1).flatten(0, 1) for column in zip(*parts, strict=True)]


@torch.no_grad()
def score(agent: Agent, data: Replay, test: Replay, teacher: Policy | None, args: Args) -> dict[str, float]:
    """On new episodes of `test`'s envs."""
    if args.task == "sac":
        return {"return": test.play(agent.policy, args.test_episodes)}
    teachers_return = test.play(teacher, args.test_episodes)
    s, next_s, action, reward, state = read(agent, test)
    if args.task == "imitation":
        scores = {"action_error": float(F.mse_loss(agent.act(s), action)), "expert_return": teachers_return}
        return scores | {"return": test.play(agent.policy, args.test_episodes)}
    assert agent.model
    error = F.mse_loss(agent.model.dynamics(s, action), next_s)
    known_s, *_, known_state = (x.cpu().double() for x in read(agent, data))  # the probe is fitted where training was
    probe = torch.linalg.lstsq(F.pad(known_s, (0, 1), value=1), known_state, driver="gelsd").solution.to(s)
    return {
        "latent_error": float(error),  # a constant encoder would score 0 on this, but not on the next three
        "relative_error": float(error / next_s.unflatten(0, (len(test.envs), -1)).var(1).mean().clamp(min=1e-12)),
        "reward_error": float(F.mse_loss(agent.model.reward(s, action)[:, 0], reward)),
        "probe_error": float(F.mse_loss(F.pad(s, (0, 1), value=1) @ probe, state) / known_state.var(0).mean()),
    }


# ---- The run's folder and the command line ----

FORMAT_VERSION = 1
LIBRARIES = "torch", "numpy", "gymnasium"  # whose versions a summary records

PENDULUM = {
    "model": Args(input_decay=10),
    "imitation": Args(learning_rate=1e-2, input_decay=0.3, confusion_coef=0.1),
    "sac": Args(episodes=20, updates=4_000, irm_coef=0.01),
}
PIXELS = Args(
    episodes=50, max_episode_steps=1_000, updates=100_000, batch_size=128, learning_rate=1e-3, width=128, latent_size=50
)
CONTROL = {  # near the sizes of the authors' code; they need a GPU
    "model": replace(PIXELS, view="background"),
    "imitation": replace(
        PIXELS, view="camera", episodes=200, max_episode_steps=250, action_repeat=4, latent_size=200, convolutions=6
    ),
    "sac": replace(PIXELS, episodes=1_000, updates=10**6, batch_size=1_024, width=1_024, learning_rate=1e-4),
}


class RunError(ValueError):
    """A problem that the user can fix. `main` reports it in one line."""


def parse_args(argv: list[str] | None = None) -> Args:
    """Parse twice: once to learn which defaults apply, then over those defaults."""
    args = tyro.cli(Args, args=argv)
    defaults = PENDULUM[args.task] if args.env_id == "pendulum" else replace(CONTROL[args.task], gamma=0.99, tau=0.0025)
    args = tyro.cli(Args, args=argv, default=defaults)
    sizes = dict(batch_size=4096, width=4096, latent_size=4096, convolutions=6)
    weights = "memory_limit_gb", "input_decay", "reward_coef", "confusion_coef", "irm_coef"
    check_ranges(args, sizes | dict.fromkeys(weights, 10**6))
    if args.latent_size < 3:
        raise RunError("--latent-size must be at least 3: layer normalisation leaves nothing of fewer units")
    if args.task == "sac" and args.updates < args.episodes:
        raise RunError("--updates must be at least --episodes, as SAC learns after each episode")
    if args.view == "camera" and args.env_id == "pendulum":
        raise RunError("--view camera needs an --env-id of DeepMind Control")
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


def optional(module: str, package: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise RunError(f"this environment needs {package}: pip install {package} ({error})") from error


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


def check_memory(env: Env, episodes: int, args: Args) -> None:
    if (needed := episodes * args.max_episode_steps * (env.reset().nbytes + 200) / 1e9) > args.memory_limit_gb:
        raise RunError(f"these sizes need about {needed:,.1f} GB, over --memory-limit-gb {args.memory_limit_gb:g}")


def main(argv: list[str] | None = None) -> None:
    try:
        args = parse_args(argv)
        train(*make_envs(args), args)
    except (RunError, OSError) as error:
        sys.exit("error: " + " ".join(str(error).split()))
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
