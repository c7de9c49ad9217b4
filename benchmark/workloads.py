"""The pieces of work that speed.py times. Each runs in its own process and prints one line of JSON."""

import importlib
import json
import math
import os
import resource
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
import ppo_lstm_ngu_cen as cen

NUM_ENVS, NUM_STEPS, SIZE = 16, 125, 32  # for the bonus: about the thesis's rollout, and its embedding


def script(name: str, rollouts: str, flags: str, precision: str = "native") -> float:
    """One of our scripts through its command line: a first rollout, which does not count, and `rollouts` more."""
    module: Any = importlib.import_module(name)
    module.BFLOAT16 &= precision == "native"
    args = module.parse_args(flags.split())
    steps = (int(rollouts) + 1) * args.num_envs * args.num_steps
    with tempfile.TemporaryDirectory() as folder:
        module.main([*flags.split(), "--total-timesteps", str(steps), "--run-dir", folder])
        return json.loads(Path(folder, "summary.json").read_text())["sps"]


def full_replay(flags: str) -> float:
    """The CEN script with a replay full of frames that all differ, for the peak memory that a long run reaches."""

    class Full(cen.Replay):
        def __init__(self, *inputs: Any) -> None:
            super().__init__(*inputs)
            self.frames[0] = np.array([os.urandom(math.prod(self.shape)) for _ in range(self.capacity)], object)
            self.frames[1] = np.roll(self.frames[0], -1)

    cen.Replay = Full  # type: ignore[misc, assignment]
    return script(cen.__name__, "1", flags)


def recurrent_ppo(rollouts: str, flags: str) -> float:
    """sb3-contrib on our envs, encoder and settings, with one LSTM shared by actor and critic as ours is."""
    from sb3_contrib import RecurrentPPO
    from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
    from stable_baselines3.common.vec_env import DummyVecEnv

    cen.BFLOAT16 = False  # it has no mixed precision
    args = cen.parse_args(flags.split())
    agent, batch = cen.set_up(args)[1], args.num_envs * args.num_steps

    class Encoder(BaseFeaturesExtractor):
        def __init__(self, space: gym.Space) -> None:
            super().__init__(space, agent.lstm.input_size)
            self.encoder = agent.encoder

        def forward(self, frames: torch.Tensor) -> torch.Tensor:
            return self.encoder(frames.permute(0, 2, 3, 1).byte())

    def make_env() -> gym.Env:
        return cen.make_env(args.env_id, cen.episode_limit(args), args.preset == "thesis")

    policy = dict(features_extractor_class=Encoder, normalize_images=False, net_arch=[], ortho_init=False)
    policy |= dict(lstm_hidden_size=agent.lstm.hidden_size, shared_lstm=True, enable_critic_lstm=False)
    model = RecurrentPPO(
        "CnnLstmPolicy",
        DummyVecEnv([make_env] * args.num_envs),
        n_steps=args.num_steps,
        batch_size=batch // args.num_minibatches,
        n_epochs=args.update_epochs,
        policy_kwargs=policy,
        device="cpu",
        **{name: getattr(args, name) for name in ("learning_rate", "gamma", "gae_lambda", "ent_coef", "seed")},
    )
    model.learn(batch)
    start = time.perf_counter()
    model.learn(int(rollouts) * batch, reset_num_timesteps=False)
    return int(rollouts) * batch / (time.perf_counter() - start)


def one_episode(length: str) -> tuple[torch.Tensor, torch.Tensor]:
    """Random embeddings [N, length, size] and their `done` flags."""
    return torch.randn(NUM_ENVS, int(length), SIZE), (torch.arange(int(length)) == int(length) - 1).expand(NUM_ENVS, -1)


def episodic_bonus(length: str) -> float:
    bonus, (embeddings, done) = cen.EpisodicBonus(NUM_ENVS, SIZE, 10), one_episode(length)
    start = time.perf_counter()
    for rollout in list(zip(embeddings.split(NUM_STEPS, 1), done.split(NUM_STEPS, 1), strict=True)) * 5:
        bonus(*rollout)
    return 5 * done.numel() / (time.perf_counter() - start)


def pseudo_counts(length: str) -> float:
    """rllte's memory and k-NN: its `watch`, with the encoder taken out."""
    from rllte.xplore.reward.pseudo_counts import PseudoCounts

    bonus = PseudoCounts(gym.make_vec("CartPole-v1", NUM_ENVS), latent_dim=SIZE, k=10)  # the env only gives shapes
    bonus.encoder.encode = lambda embeddings: embeddings
    embeddings, done = one_episode(length)
    start = time.perf_counter()
    for step, ends in zip(embeddings.unbind(1), done.unbind(1), strict=True):
        bonus.watch(step, None, None, ends, ends, None)
    return done.numel() / (time.perf_counter() - start)


def update_flops(flags: str) -> float:
    """FLOP/s of the PPO update: what its convolutions, linear layers and LSTM need, over the time that it takes."""
    args = cen.parse_args(flags.split())
    envs, agent, _, _ = cen.set_up(args)
    rollout, _ = cen.Player(agent, envs, [0]).play(args.num_steps)
    inputs = agent, cen.Adam(agent.parameters(), fused=True), rollout, rollout.value, torch.zeros(2), args
    with FlopCounterMode(display=False) as counter:  # it does not see into the fused LSTM
        cen.ppo_update(*inputs)
    lstm = 6 * sum(p.numel() for p in agent.lstm.parameters()) * rollout.done.numel() * args.update_epochs
    start = time.perf_counter()
    for _ in range(repeats := 1 if args.preset == "thesis" else 30):
        cen.ppo_update(*inputs)
    return repeats * (counter.get_total_flops() + lstm) / (time.perf_counter() - start)


def matmul_flops() -> float:
    matrix = torch.randn(2048, 2048, dtype=torch.bfloat16 if cen.BFLOAT16 else torch.float32)
    matrix @ matrix  # noqa: B018
    start = time.perf_counter()
    for _ in range(20):
        matrix @ matrix  # noqa: B018
    return 20 * 2 * 2048**3 / (time.perf_counter() - start)


if __name__ == "__main__":
    rate = globals()[sys.argv[1]](*sys.argv[2:])
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(json.dumps({"sps": rate, "gb": peak / 1e9}))
