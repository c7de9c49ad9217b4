"""The pieces of work that speed.py times. Each runs in its own process and prints one line of JSON."""

import json
import resource
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import gymnasium as gym
import torch
from folders import find_script, load_script

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
import ppo_lstm_ngu_cen as cen

NUM_ENVS, NUM_STEPS, SIZE = 16, 125, 32  # for the bonus: about the thesis's rollout, and its embedding


def lstm_loop(lstm: Any, inputs: torch.Tensor, state: torch.Tensor, done: torch.Tensor) -> torch.Tensor:
    outputs = []
    for t in range(done.shape[1]):
        output, state = cen.run_lstm(lstm, inputs[:, t, None], state)
        outputs.append(output)
        state = state * ~done[:, t, None, None]
    return torch.cat(outputs, 1)


TRICKS = {  # how to turn off each trick for speed
    "bfloat16": lambda module: setattr(module, "BFLOAT16", False),
    "run_lstm_with_resets": lambda module: setattr(module, "run_lstm_with_resets", lstm_loop),
    "once_each": lambda module: setattr(module, "once_each", lambda network, frames: network(frames)),
    "in_chunks": lambda module: setattr(module, "in_chunks", lambda network, *inputs: network(*inputs)),
}


def script(name: str, rollouts: str, flags: str, without: str = "") -> float:
    """One of our scripts through its command line: a first rollout, which does not count, and `rollouts` more."""
    module = load_script(find_script(name) or Path(name))
    if without in TRICKS:
        TRICKS[without](module)
    module.evaluate = lambda *_: []  # not part of the rate
    args = module.parse_args(flags.split())
    flags += " --warm-up-updates 0" * hasattr(args, "warm_up_updates")  # a pause that comes once is not a rate
    steps = (int(rollouts) + 1) * args.num_envs * args.num_steps
    with tempfile.TemporaryDirectory() as folder:
        module.main([*flags.split(), "--total-timesteps", str(steps), "--run-dir", folder])
        return json.loads(Path(folder, "summary.json").read_text())["sps"]


def recurrent_ppo(rollouts: str, flags: str) -> float:
    """sb3-contrib on our envs, encoder and settings, with one LSTM shared by actor and critic as ours is."""
    from sb3_contrib import RecurrentPPO
    from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
    from stable_baselines3.common.vec_env import DummyVecEnv

    cen.BFLOAT16 = False  # it has no mixed precision
    TRICKS["once_each"](cen)  # it gets our layers, and not our tricks
    args = cen.parse_args(flags.split())
    agent, batch = cen.set_up(args, 1)[0], args.num_envs * args.num_steps

    class Encoder(BaseFeaturesExtractor):
        def __init__(self, space: gym.Space) -> None:
            super().__init__(space, agent.lstm.input_size)
            self.encoder = agent.encoder

        def forward(self, obs: dict[str, torch.Tensor]) -> torch.Tensor:
            return self.encoder(obs["frame"].permute(0, 2, 3, 1).byte(), obs["avatar"].long())

    class WithAvatar(gym.Wrapper):
        """Its policy sees no info, so the avatar's place joins the observation."""

        def __init__(self) -> None:
            super().__init__(cen.make_env(args))
            avatar = gym.spaces.Box(0, 255, (3,))
            self.observation_space = gym.spaces.Dict(frame=self.env.observation_space, avatar=avatar)

        def reset(self, **given: Any) -> Any:
            frame, info = self.env.reset(**given)
            return {"frame": frame} | info, {}

        def step(self, action: Any) -> Any:
            frame, *outcome, info = self.env.step(action)
            return {"frame": frame} | info, *outcome, {}

    policy = dict(features_extractor_class=Encoder, normalize_images=False, net_arch=[], ortho_init=False)
    policy |= dict(lstm_hidden_size=agent.lstm.hidden_size, shared_lstm=True, enable_critic_lstm=False)
    model = RecurrentPPO(
        "MultiInputLstmPolicy",
        DummyVecEnv([WithAvatar] * args.num_envs),
        n_steps=args.num_steps,
        batch_size=batch // args.num_minibatches,
        n_epochs=args.update_epochs,
        policy_kwargs=policy,
        device="cpu",
        learning_rate=args.learning_rate or agent.encoder.LEARNING_RATE,
        **{name: getattr(args, name) for name in ("gamma", "gae_lambda", "ent_coef", "seed")},
    )
    model.learn(batch)
    start = time.perf_counter()
    model.learn(int(rollouts) * batch, reset_num_timesteps=False)
    return int(rollouts) * batch / (time.perf_counter() - start)


def one_episode(length: str) -> tuple[torch.Tensor, torch.Tensor]:
    """Random embeddings [N, length, size] and their `done` flags."""
    return torch.randn(NUM_ENVS, int(length), SIZE), (torch.arange(int(length)) == int(length) - 1).expand(NUM_ENVS, -1)


def episodic_bonus(length: str) -> float:
    bonus, (embeddings, done) = cen.EpisodicBonus(NUM_ENVS, SIZE, 10, int(length)), one_episode(length)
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


if __name__ == "__main__":
    rate = globals()[sys.argv[1]](*sys.argv[2:])
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(json.dumps({"sps": rate, "gb": peak / 1e9}))
