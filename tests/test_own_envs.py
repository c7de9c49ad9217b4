"""Environments as users bring them: the agent gets what they give, or one line says why not."""

import itertools
import random

import gymnasium as gym
import numpy as np
import pytest
import torch
from conftest import TINY, refusal, run
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Text, Tuple
from minigrid import wrappers
from minigrid.core import constants
from minigrid.core.world_object import Ball, Wall, WorldObj
from minigrid.envs import EmptyEnv
from torch.testing import assert_close

import ppo_lstm as ppo

NUMBERS = itertools.count()
BYTES = Box(0, 255, (4, 5, 3), np.uint8)


def register(make):
    gym.register(name := f"Own{next(NUMBERS)}-v0", lambda: make())
    return name


def env_of(make, **flags):
    return ppo.make_env(ppo.Args(env_id=make if isinstance(make, str) else register(make), **flags))


class Show(gym.Env):
    """Shows the given observations in turn, and keeps the last action."""

    def __init__(self, space, observations, actions=None, reward=0.0, info=None):
        self.observation_space, self.action_space = space, actions or Discrete(2)
        self.observations, self.reward, self.info = observations, reward, info or {}

    def reset(self, *, seed=None, options=None):
        self.stream = itertools.cycle(self.observations)
        return next(self.stream), self.info

    def step(self, action):
        assert action in self.action_space
        self.action = action
        return next(self.stream), self.reward, False, False, self.info


def one_hots(shape, value, dtype):
    return [*(value * np.eye(np.prod(shape))).astype(dtype).reshape(-1, *shape), np.zeros(shape, dtype)]


@pytest.mark.parametrize(
    "space, observations, shape",
    [
        (Box(0, 255, (4, 5), np.uint8), one_hots((4, 5), 1, np.uint8), (4, 5)),
        (Box(0, 255, (4, 5, 1), np.uint8), one_hots((4, 5, 1), 9, np.uint8), (4, 5)),
        (Box(0, 255, (3, 4, 5), np.uint8), one_hots((3, 4, 5), 9, np.uint8), (4, 5)),
        (Box(0, 1, (4, 5, 4), np.int64), one_hots((4, 5, 4), 1, np.int64), (4, 10)),
        (Box(0, 255, (2, 4, 5, 3), np.uint8), one_hots((2, 4, 5, 3), 9, np.uint8), (4, 10)),
        (Box(-1, 1, (4, 5)), one_hots((4, 5), -0.5, np.float32), (4, 5)),
        (MultiBinary((4, 5)), one_hots((4, 5), 1, np.int8), (4, 5)),
        (Box(-np.inf, np.inf, (1,)), [np.float32([x]) for x in (-900, -1, 0, 0.005, 0.5, 0.55, 30, 40, 900)], (1, 1)),
        (Box(100, 200, (1,)), [np.float32([x]) for x in range(100, 201)], (1, 1)),
        (Tuple([Discrete(3), Discrete(2)]), list(np.ndindex(3, 2)), (1, 5)),
        (Dict(image=BYTES), [{"image": x} for x in one_hots((4, 5, 3), 9, np.uint8)], (4, 5)),
        (Dict(image=BYTES, lives=Discrete(7)), [{"image": BYTES.low, "lives": n} for n in range(7)], (6, 5)),
    ],
)
def test_different_observations_stay_different(space, observations, shape):
    env = env_of(lambda: Show(space, observations))
    frames = [env.reset()[0], *(env.step(0)[0] for _ in observations[1:])]
    assert env.observation_space == Box(0, 255, (*shape, 3), np.uint8)
    assert all(frame in env.observation_space for frame in frames)
    assert len({frame.tobytes() for frame in frames}) == len(observations)


@pytest.mark.parametrize("actions", [Discrete(2), MultiBinary(1)])
def test_bytes_with_small_bounds_fill_the_range(actions):
    env = env_of(lambda: Show(Box(0, 1, (2, 2), np.uint8), [np.eye(2, dtype=np.uint8)], actions))
    assert env.reset()[0][:, :, 0].tolist() == [[255, 0], [0, 255]]


def test_floats_are_scaled_by_their_bounds_and_large_images_are_shrunk():
    env = env_of(lambda: Show(Box(-2, 3, (99, 120, 1)), [np.zeros((99, 120, 1), np.float32)]))
    assert env.reset()[0].shape == (84, 84, 3) and (env.reset()[0] == 102).all()


@pytest.mark.parametrize(
    "actions, count", [(Discrete(3, start=-1), 3), (MultiBinary(3), 8), (MultiDiscrete([2, 3], start=[5, 0]), 6)]
)
def test_every_action_can_be_taken(actions, count):
    env, taken = env_of(lambda: Show(BYTES, [BYTES.low], actions)), set()
    env.reset()
    for number in range(env.action_space.n):
        env.step(number)
        taken.add(str(env.unwrapped.action))
    assert len(taken) == env.action_space.n == count


@pytest.mark.parametrize(
    "make, cause",
    [
        (lambda: Show(Box(-np.inf, np.inf, (2, 2)), [np.eye(2)]), "need bounds"),
        (lambda: Show(Box(-3e38, 3e38, (2, 2)), [np.eye(2)]), "tighter bounds"),
        (lambda: Show(Box(0, 255, (2, 2)), [np.eye(2)]), "tighter bounds"),
        (lambda: Show(Box(0, 1, (2, 2)), [np.eye(2), 200 * np.eye(2)]), "0 to 200, outside"),
        (lambda: Show(Box(0, 1, (2, 2)), [np.eye(2), np.eye(2) * np.nan]), "observation that is NaN"),
        (lambda: Show(Box(0, 1, (2000,)), [np.zeros(2000)]), "over the limit"),
        (lambda: Show(Text(5), ["word"]), "not Text"),
        (lambda: Show(Dict(a=BYTES, b=BYTES), [{}]), "one image at most"),
        (lambda: Show(BYTES, [BYTES.low], MultiBinary(40)), "over the limit"),
        (lambda: Show(BYTES, [BYTES.low], reward=np.nan), "reward that is NaN"),
        (lambda: Show(BYTES, [BYTES.low], info={"avatar": (4, 0, 0)}), 'info["avatar"] must'),
        (lambda: Show(BYTES, [BYTES.low], info={"avatar": (1, 1)}), 'info["avatar"] must'),
        (lambda: wrappers.FullyObsWrapper(gym.make("BabyAI-GoToLocal-v0")), "cannot read 'mission'"),
    ],
)
def test_what_would_be_misread_is_refused(make, cause, tmp_path):
    assert cause in refusal(ppo, *TINY, "--env-id", register(make), "--run-dir", tmp_path)


def test_an_error_of_the_users_env_keeps_its_traceback(tmp_path):
    class Broken(Show):
        def step(self, action):
            raise FileNotFoundError("level.txt")

    with pytest.raises(FileNotFoundError):
        run(ppo, tmp_path, "--env-id", register(lambda: Broken(BYTES, [BYTES.low])))


def test_cartpole_is_learned(tmp_path):
    flags = "--env-id CartPole-v1 --num-envs 32 --num-steps 32 --total-timesteps 40000 --max-episode-steps 200"
    assert run(ppo, tmp_path, *flags.split())["final_return"] > 150


def weights_after(folder, env_id):
    run(ppo, folder, "--env-id", env_id, "--no-cuda", "--total-timesteps", 320)
    return torch.load(folder / "checkpoint.pt")["agent"]


def test_a_task_gives_the_same_run_under_any_name(tmp_path):
    names = ["minigrid:MiniGrid-Empty-5x5-v0", register(lambda: EmptyEnv(5))]
    names.append(register(lambda: gym.make("MiniGrid-Empty-5x5-v0")))
    usual = weights_after(tmp_path / "usual", "MiniGrid-Empty-5x5-v0")
    for i, name in enumerate(names):
        assert_close(weights_after(tmp_path / str(i), name), usual, atol=0, rtol=0)


def test_the_unit_of_reward_does_not_matter(tmp_path):
    ids = [
        register(lambda k=k: gym.wrappers.TransformReward(gym.make("Cue-v0"), lambda r: k * r)) for k in (128, 1 / 128)
    ]
    assert_close(*(weights_after(tmp_path / name, name) for name in ids), atol=0, rtol=0)


def test_an_env_that_uses_the_global_generators_is_seeded(tmp_path):
    class Dice(Show):
        def step(self, action):
            return BYTES.low, random.random() + np.random.rand(), False, False, {}

    name = register(lambda: Dice(BYTES, [BYTES.low]))
    assert_close(weights_after(tmp_path / "a", name), weights_after(tmp_path / "b", name), atol=0, rtol=0)


def test_minigrid_wrappers_decide_what_the_agent_sees():
    class Blind(gym.ObservationWrapper):  # it keeps the observation space
        def observation(self, obs):
            return obs | {"image": 0 * obs["image"]}

    def make():
        return wrappers.ImgObsWrapper(wrappers.ViewSizeWrapper(gym.make("MiniGrid-MemoryS7-v0"), 5))

    np.testing.assert_array_equal(env_of(make).reset(seed=3)[0], make().reset(seed=3)[0])
    assert not env_of(lambda: Blind(EmptyEnv(5))).reset()[0][:7].any()


def test_minigrid_code_that_reads_the_first_person_view_still_can():
    class Lookout(EmptyEnv):
        def step(self, action):
            obs, _, *rest = super().step(action)
            return obs, float(self.agent_sees(3, 3)), *rest

    class Critic(gym.Wrapper):
        def step(self, action):
            obs, _, *rest = self.env.step(action)
            return obs, float(obs["image"].any()), *rest

    for env in env_of(lambda: Lookout(5)), env_of(lambda: Critic(EmptyEnv(5))):
        assert env.reset()[0].shape == (5, 5, 3) and env.step(6)[1] == 1


def test_first_person_is_minigrids_own_view():
    ours, real = env_of("MiniGrid-MemoryS7-v0", first_person=True), gym.make("MiniGrid-MemoryS7-v0")
    ours.reset(seed=0), real.reset(seed=0)
    pairs = set()
    for action in [0, 0, 2, 1, 1, 2, 2]:
        frame, *_, info = ours.step(action)
        codes = real.step(action)[0]["image"]
        pairs |= {(codes[x, y].tobytes(), frame[y, x].tobytes()) for x, y in np.ndindex(7, 7)}
    assert frame.shape == (7, 7, 3) and not info
    assert len(pairs) == len(dict(pairs)) == len(set(dict(pairs).values())) > 3


def test_new_objects_colours_and_states_all_look_different(monkeypatch):
    monkeypatch.setitem(constants.OBJECT_TO_IDX, "plum", 11)
    monkeypatch.setitem(constants.COLOR_TO_IDX, "teal", 6)
    env, charged = env_of(lambda: EmptyEnv(12)), Ball("red")
    charged.encode = lambda: (6, 0, 5)
    env.reset()
    for x, thing in enumerate([WorldObj("plum", "red"), Ball("teal"), Ball("red"), charged, Wall("red")], 2):
        env.unwrapped.grid.set(x, 1, thing)
    assert len(np.unique(env.step(6)[0][1], axis=0)) == 5 + 3  # and the avatar, the floor and a grey wall


@pytest.mark.parametrize("first_person", [False, True])
@pytest.mark.parametrize("env_id", ["BabyAI-GoToLocal-v0", "MiniGrid-Fetch-5x5-N2-v0", "BabyAI-GoToSeqS5R2-v0"])
def test_a_mission_that_varies_is_in_the_frame(env_id, first_person):
    env = env_of(env_id, first_person=first_person)
    pairs = {(env.reset(seed=seed)[0][-1].tobytes(), env.unwrapped.mission) for seed in range(30)}
    assert len(pairs) == len(dict(pairs)) == len(set(dict(pairs).values())) > 5
