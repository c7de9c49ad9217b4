import importlib.util
import json
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch

ROOT = Path(__file__).parent.parent
SCRIPTS = ["ppo_lstm", "ppo_lstm_ngu_inverse", "ppo_lstm_ngu_cen"]
TINY = "--num-envs 4 --num-steps 8 --num-minibatches 2 --max-episode-steps 20 --total-timesteps 96".split()
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU"))]
needs_griddly = pytest.mark.skipif(not importlib.util.find_spec("griddly"), reason="Griddly has no wheel here")


@pytest.fixture(params=SCRIPTS)
def script(request):
    return importlib.import_module(request.param)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def float32(monkeypatch):
    """For comparisons with a reference, which bfloat16's three digits would blur."""
    for name in SCRIPTS:
        monkeypatch.setattr(importlib.import_module(name), "BFLOAT16", False)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


class Cue(gym.Env):
    """The first frame's colour says which action pays `delay` steps later. Frames in between are black."""

    action_space = gym.spaces.Discrete(2)
    observation_space = gym.spaces.Box(0, 255, (3, 3, 3), np.uint8)

    def __init__(self, delay):
        self.delay = delay

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.time = int(self.np_random.integers(2)), 0
        frame = np.zeros((3, 3, 3), np.uint8)
        frame[:, :, self.cue] = 255
        return frame, {}

    def step(self, action):
        self.time += 1
        over = self.time > self.delay
        return np.zeros((3, 3, 3), np.uint8), float(over and action == self.cue), over, False, {}


class Clock(gym.Env):
    """Shows the episode's step count in a buffer that it reuses, and pays 1 a step. Action 1 terminates."""

    action_space = gym.spaces.Discrete(2)
    observation_space = gym.spaces.Box(0, 255, (3, 3, 3), np.uint8)

    def __init__(self):
        self.frame = np.zeros((3, 3, 3), np.uint8)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.frame[:] = 0
        return self.frame, {}

    def step(self, action):
        self.frame += 40
        return self.frame, 1.0, bool(action == 1), False, {"ragged": np.zeros(action + 1)}


gym.register("Cue-v0", Cue, kwargs={"delay": 0})
gym.register("DelayedCue-v0", Cue, kwargs={"delay": 3})
gym.register("LargeCue-v0", lambda: gym.wrappers.ResizeObservation(Cue(0), (50, 60)))
gym.register("Clock-v0", Clock)


class Corridor(gym.Env):
    """The far end of a corridor pays 1. Of four actions one goes on, and the others go back, so luck never wins."""

    LENGTH = 12
    action_space = gym.spaces.Discrete(4)
    observation_space = gym.spaces.Box(0, 255, (1, LENGTH), np.uint8)

    def __init__(self, pay=1.0):
        self.pay = pay

    def observe(self):
        frame = np.full((1, self.LENGTH), 200, np.uint8)
        frame[0, self.place] = 10  # a dark avatar
        return frame, {"avatar": (0, self.place, 0)}

    def reset(self, *, seed=None, options=None):
        self.place = 0
        return self.observe()

    def step(self, action):
        self.place = self.place + 1 if action == 2 else 0
        won = self.place == self.LENGTH - 1
        frame, info = self.observe()
        return frame, self.pay * won, won, False, info


gym.register("Corridor-v0", Corridor, max_episode_steps=30)


def player_for(script, device="cpu", seed=0, **flags):
    args = script.Args(**{"num_envs": 6, "num_minibatches": 1, "cuda": device == "cuda"} | flags)
    agent = script.set_up(args, 2)[0]
    torch.nn.init.normal_(agent.critic.weight, std=0.1)
    return script.Player(agent, script.TensorEnvs(args, seed)), args


def run(script, folder, *flags):
    script.main([*TINY, "--run-dir", str(folder), *map(str, flags)])
    return summary(folder)


def summary(folder):
    return json.loads((folder / "summary.json").read_text())


def refusal(script, *flags):
    with pytest.raises(SystemExit) as stop:
        script.main([str(flag) for flag in flags])
    assert stop.value.code.startswith("error: ") and "\n" not in stop.value.code
    return stop.value.code
