"""Other observation spaces as RGB bytes, and other action spaces as `Discrete`. What would be misread is refused."""

import math
from collections.abc import Callable
from typing import Any

import cv2
import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.error import Error
from minigrid.core.mission import MissionSpace

MAX_ACTIONS = 65_536
MAX_VECTOR = 1024  # a longer row of pixels would count as a large image, and be shrunk
MIN_LEVELS = 16  # of 256, that random play must span in an image whose values are scaled
Draw = Callable[[Any], np.ndarray]  # an observation to [H, W, 3] bytes


def numbered_actions(env: gym.Env) -> gym.Env:
    """One action for each combination of an action's parts."""
    space: Any = env.action_space
    if isinstance(space, spaces.Discrete):
        return gym.wrappers.TransformAction(env, lambda number: int(space.start + number), spaces.Discrete(space.n))
    if not isinstance(space, spaces.MultiDiscrete | spaces.MultiBinary):
        raise Error(f"actions must be discrete, not {type(space).__name__}")
    sizes = space.nvec.ravel().tolist() if isinstance(space, spaces.MultiDiscrete) else [2] * math.prod(space.shape)
    if math.prod(sizes) > MAX_ACTIONS:
        raise Error(f"its actions have {math.prod(sizes):,} combinations, over the limit of {MAX_ACTIONS:,}")

    def parts(number: Any) -> np.ndarray:
        offsets = np.reshape(np.unravel_index(number, sizes), space.shape)
        return (getattr(space, "start", 0) + offsets).astype(space.dtype)

    return gym.wrappers.TransformAction(env, parts, spaces.Discrete(math.prod(sizes)))


def byte_images(env: gym.Env) -> gym.Env:
    space = env.observation_space
    if isinstance(space, spaces.Dict):
        draw = dict_drawer(env, space)
    elif is_image(space):
        draw = image_drawer(env, space, lambda obs: obs)
    else:
        draw = vector_drawer(space)
    shape = draw(env.reset(seed=0)[0]).shape
    return gym.wrappers.TransformObservation(env, draw, spaces.Box(0, 255, shape, np.uint8))


def is_image(space: Any) -> bool:
    return isinstance(space, spaces.Box | spaces.MultiBinary) and len(space.shape) > 1


def finite(values: Any) -> np.ndarray:
    if not np.isfinite(values).all():
        raise Error("the environment gave an observation that is NaN or infinite")
    return np.asarray(values, float)


def random_play(env: gym.Env, steps: int = 200) -> Any:
    env.action_space.seed(0)
    yield env.reset(seed=0)[0]
    for _ in range(steps):
        obs, _, terminated, truncated, _ = env.step(env.action_space.sample())
        yield obs
        if terminated or truncated:
            yield env.reset()[0]


def image_drawer(env: gym.Env, space: Any, image_of: Callable[[Any], Any]) -> Draw:
    """Full bytes stay as they are. Other values are scaled from their bounds, which must be true and tight."""
    if space.dtype == np.uint8 and space.high.max() == 255:
        return lambda image: as_rgb(np.asarray(image))
    low, high = (float(space.low.min()), float(space.high.max())) if isinstance(space, spaces.Box) else (0, 1)
    if not 0 < high - low < math.inf:
        raise Error(f"its images need bounds to be scaled by, and its observation space has {low:g} to {high:g}")

    def draw(image: Any) -> np.ndarray:
        levels = np.rint((finite(image) - low) * (255 / (high - low)))
        if levels.min() < 0 or levels.max() > 255:
            values = f"{np.min(image):g} to {np.max(image):g}"
            raise Error(f"an image has values from {values}, outside its observation space's {low:g} to {high:g}")
        return as_rgb(levels.astype(np.uint8))

    is_exact = space.dtype.kind != "f" and high - low <= 255  # every value has a level of its own
    if not is_exact:
        ends = [(finite(image).min(), np.max(image)) for image in map(image_of, random_play(env))]
        if 0 < np.ptp(ends) < (high - low) * MIN_LEVELS / 256:
            seen = f"{np.min(ends):g} to {np.max(ends):g}"
            raise Error(f"its images span {seen}, and look flat in bounds of {low:g} to {high:g}; give tighter bounds")
    return draw


def as_rgb(image: np.ndarray) -> np.ndarray:
    """Channels last. Beyond three, each three stand beside the others, so nothing is lost whichever axis they were."""
    if image.ndim == 2:
        image = image[:, :, None]
    elif image.ndim > 3:  # a stack of images
        return np.hstack([as_rgb(part) for part in image])
    elif image.shape[2] not in (1, 3) and image.shape[0] < image.shape[2]:
        image = image.transpose(1, 2, 0)
    if image.shape[2] == 1:
        return image.repeat(3, 2)
    image = np.pad(image, [(0, 0), (0, 0), (0, -image.shape[2] % 3)])
    return np.hstack(np.dsplit(image, image.shape[2] // 3))


def vector_drawer(space: spaces.Space) -> Draw:
    """A row with a pixel for each number. Its channels show the number at three scales, since a byte is coarse."""
    try:
        flat: Any = spaces.flatten_space(space)
    except NotImplementedError:
        flat = None
    if not isinstance(flat, spaces.Box) or isinstance(space, spaces.Text):
        raise Error(f"observations must be images or numbers, not {type(space).__name__}")
    if flat.shape[0] > MAX_VECTOR:
        raise Error(f"its observations have {flat.shape[0]:,} numbers, over the limit of {MAX_VECTOR:,}")
    # Some envs write the largest float for "no bound".
    bounded = (np.maximum(abs(flat.low.astype(float)), abs(flat.high.astype(float))) < 1e9) & (flat.low < flat.high)
    low, high = np.where(bounded, flat.low, -1.0), np.where(bounded, flat.high, 1.0)

    def draw(obs: Any) -> np.ndarray:
        x = 2 * (finite(spaces.flatten(space, obs)) - low) / (high - low) - 1  # bounds become -1 and 1
        coarse = np.where(bounded & (abs(x) <= 1), x, np.tanh(np.arcsinh(x) / 6))
        return np.rint(127.5 + 127.5 * np.dstack([coarse, np.tanh(2 * x), np.tanh(10 * x)])).astype(np.uint8)

    return draw


def dict_drawer(env: gym.Env, space: spaces.Dict) -> Draw:
    """The image, with any other numbers as a strip below it."""
    parts = {key: part for key, part in space.items() if not is_fixed_mission(part)}
    images = [key for key, part in parts.items() if is_image(part)]
    if len(images) > 1:
        raise Error(f"its observations must hold one image at most, not {', '.join(images)}")
    numbers = {key: part for key, part in parts.items() if key not in images}
    if words := [key for key, part in numbers.items() if isinstance(part, MissionSpace | spaces.Text)]:
        raise Error(f"the agent cannot read '{words[0]}' in its observations")
    if not images:
        return vector_drawer(spaces.Dict(numbers))
    (key,) = images
    draw_image = image_drawer(env, space[key], lambda obs: obs[key])
    if not numbers:
        return lambda obs: draw_image(obs[key])
    draw_numbers = vector_drawer(spaces.Dict(numbers))

    def draw(obs: Any) -> np.ndarray:
        image, row = draw_image(obs[key]), draw_numbers(obs)
        rows, columns, _ = image.shape
        size = 1 + max(rows, columns) // 32  # of a number's square, which must survive if the image is shrunk
        across = max(columns // size, 1)
        strip = np.pad(row, [(0, 0), (0, -row.shape[1] % across), (0, 0)]).reshape(-1, across, 3)
        return np.vstack([image, cv2.resize(strip, (columns, size * len(strip)), interpolation=cv2.INTER_NEAREST)])

    return draw


def is_fixed_mission(space: spaces.Space) -> bool:
    """A MiniGrid task whose mission is always the same loses nothing without it. BabyAI's space is a subclass."""
    return type(space) is MissionSpace and not space.ordered_placeholders
