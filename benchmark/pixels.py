"""A world for the large networks: `--env-id benchmark.pixels:DoorKey-v0` is DoorKey-5x5 as MiniGrid renders it."""

import gymnasium as gym
from minigrid.wrappers import ImgObsWrapper, RGBImgObsWrapper

gym.register("DoorKey-v0", lambda **_: ImgObsWrapper(RGBImgObsWrapper(gym.make("MiniGrid-DoorKey-5x5-v0"))))
