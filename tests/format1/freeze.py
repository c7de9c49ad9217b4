"""Makes runs.tar.xz: runs of format 1, each with what the code that wrote it made of it.

It needs the scripts of commit e0b8bd6: PYTHONPATH=THAT_CHECKOUT:tests python tests/format1/freeze.py
"""

import importlib
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

import cen_offline

TINY = "--num-envs 4 --num-steps 8 --num-minibatches 2 --max-episode-steps 20 --total-timesteps 64 --update-epochs 1"
BONUS = "--embedding-updates 1 --embedding-batch-size 4 --bonus-start 0"
RUNS = {
    "plain-clusters": ("ppo_lstm", "clusters"),
    "inverse-clusters": ("ppo_lstm_ngu_inverse", "clusters"),
    "cen-clusters": ("ppo_lstm_ngu_cen", "clusters"),
    "cen-doorkey": ("ppo_lstm_ngu_cen", "doorkey-thesis"),
    "plain-babyai": ("ppo_lstm", "BabyAI-GoToLocal-v0 --view-radius 2"),
    "cen-griddly": ("ppo_lstm_ngu_cen", "GDY-Sokoban---2-v0"),
    "plain-atari": ("ppo_lstm", "ALE/Asteroids-v5"),
    "cen-image": ("ppo_lstm_ngu_cen", "conftest:DelayedCue-v0"),
    "inverse-thesis": ("ppo_lstm_ngu_inverse", "doorkey --preset thesis"),
}
OFFLINE = {"map": "--latent map", "vector": "--latent vector", "thesis": "--preset thesis"}


def shrink(value):
    """Make each large tensor repeat its first values, so that 100 MB of weights pack into little."""
    if isinstance(value, dict):
        for item in value.values():
            shrink(item)
    elif isinstance(value, torch.Tensor) and value.is_floating_point() and value.numel() > 2000:
        value.copy_(torch.from_numpy(np.resize(value.flatten()[:211].numpy(), value.shape)))


def freeze_agent(folder, script, flags):
    script.BFLOAT16 = False
    bonus = BONUS * hasattr(script, "Bonus")
    script.main([*f"--env-id {flags} {TINY} {bonus}".split(), "--run-dir", str(folder)])
    checkpoint = script.load_checkpoint(folder)
    checkpoint["agent"]["actor.weight"].normal_(std=0.1)  # a uniform policy would pass whatever it saw
    shrink(checkpoint)
    torch.save(checkpoint, folder / "checkpoint.pt")

    args = replace(script.Args(**checkpoint["args"]), num_envs=2)
    envs, agent, shape, num_actions = script.set_up(args)
    agent.load_state_dict(checkpoint["agent"])
    rollout, _ = script.Player(agent, envs, [7]).play(30)
    expected = {"action": rollout.action, "log_prob": rollout.log_prob, "value": rollout.value}
    if bonus:
        module = script.Bonus(shape, num_actions, args, torch.device("cpu"))
        module.load_state_dict(checkpoint["bonus"])
        expected["bonus"] = module(rollout, 64)[0]
    torch.save(expected, folder / "expected.pt")


def freeze_offline(folder, flags):
    cen_offline.BFLOAT16 = False
    side = 64 if "thesis" in flags else 6
    frames = np.random.default_rng(0).integers(2, size=(2, 10, side, side), dtype=np.uint8)
    np.savez_compressed(path := f"{folder}.npz", observations=frames[0], actions=range(10), next_observations=frames[1])
    flags = ["--data", path, "--updates", "2", "--batch-size", "4", *flags.split()]
    cen_offline.main([*flags, "--run-dir", str(folder)])
    shrink(weights := torch.load(folder / "cen.pt"))
    torch.save(weights, folder / "cen.pt")
    args = cen_offline.parse_args(flags)
    cen = cen_offline.CEN(data := cen_offline.load(args, path), args).eval().requires_grad_(False)
    cen.load_state_dict(weights)
    torch.save([effect[:, :, :6, :6].clone() for effect in cen(data[torch.arange(2)])], folder / "expected.pt")
    (folder / "effects.png").unlink()


if __name__ == "__main__":
    root = Path(tempfile.mkdtemp(prefix="runs"))
    for name, (script, flags) in RUNS.items():
        freeze_agent(root / name, importlib.import_module(script), flags)
    for name, flags in OFFLINE.items():
        freeze_offline(root / f"offline-{name}", flags)
    for events in root.glob("*/events*"):  # their names hold the machine's
        events.unlink()
    shutil.make_archive(str(Path(__file__).parent / "runs"), "xztar", root)
