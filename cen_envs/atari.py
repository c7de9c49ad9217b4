"""Atari as it is usually played: four frames a step, the last two of them pooled, for up to 108,000 frames."""

import ale_py
import gymnasium as gym

ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)  # hides its banner; the import registers its ids
FRAMES_PER_STEP, MAX_FRAMES = 4, 108_000
ENTRY_POINT = "ale_py.env:AtariEnv"


def preprocess(env: gym.Env) -> gym.Env:
    """Other envs pass unchanged, and so does a game that its user has wrapped in a way of their own."""
    spec = env.spec
    if spec is None or spec.entry_point != ENTRY_POINT or spec.additional_wrappers:
        return env
    env.close()
    # Some games draw each sprite only on every other frame, which plain frame skipping would never show.
    env = gym.wrappers.MaxAndSkipObservation(gym.make(spec, frameskip=1), FRAMES_PER_STEP)
    # Points differ a thousandfold between games, and within one.
    env.metadata = env.metadata | {"max_episode_steps": MAX_FRAMES // FRAMES_PER_STEP, "clip_rewards": True}
    return env
