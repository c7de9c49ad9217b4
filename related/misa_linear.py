# /// script
# requires-python = "==3.14.*"
# dependencies = ["numpy>=2", "scipy>=1.13", "tyro>=1", "matplotlib>=3.9"]
# ///
"""Linear MISA: find the variables that cause the reward, so that an agent may ignore the rest.

    python misa_linear.py
    python misa_linear.py --env-id chain

A model-irrelevance state abstraction (MISA) keeps the reward's causal ancestors: Zhang, Lyle et al., "Invariant
Causal Prediction for Block MDPs", arXiv 2003.06016. They are found by invariant causal prediction (ICP, Peters et al.
2016): a regression on a target's true causes leaves the same errors in every environment.

Shapes: E environments, N samples in each, D variables.
"""

import importlib.metadata
import itertools
import json
import os
import re
import sys
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from datetime import datetime
from pathlib import Path
from typing import Any, Literal

import numpy as np
import tyro
from matplotlib.figure import Figure
from scipy import stats


@dataclass
class Args:
    env_id: Literal["parents", "chain"] = "parents"  # x1 and x2 both cause the reward, or x1 does so through x2
    seed: int = 1  # seed of the samples
    exp_name: str = Path(__file__).stem  # part of the run folder's default name
    run_dir: str | None = None  # a new or empty folder for the run, instead of one under runs/
    episodes: int = 100  # in each environment
    episode_steps: int = 10  # in each of them
    alpha: float = 0.05  # the chance of a wrong answer that we accept


# ---- The method ----


def regress(x: np.ndarray, target: np.ndarray, subset: Sequence[int]) -> tuple[np.ndarray, float]:
    """Least squares over all environments: weights [D], which are 0 outside the subset, and the intercept."""
    inputs = np.column_stack([x.reshape(target.size, -1)[:, list(subset)], np.ones(target.size)])
    solution, weights = np.linalg.lstsq(inputs, target.ravel())[0], np.zeros(x.shape[2])
    weights[list(subset)] = solution[:-1]
    return weights, solution[-1]


def invariance(residuals: np.ndarray) -> float:
    """The p-value of "each environment's residuals [E, N] have the mean and variance of all the others'"."""
    p_values = []
    for env, own in enumerate(residuals):
        others = np.delete(residuals, env, 0).ravel()
        below = stats.f.cdf(own.var(ddof=1) / others.var(ddof=1), len(own) - 1, len(others) - 1)
        p_values += [stats.ttest_ind(own, others, equal_var=False).pvalue, 2 * min(below, 1 - below)]
    return 2 * (len(residuals) - 1) * min(p_values)  # Bonferroni's correction, as in the causalicp package


def icp(x: np.ndarray, target: np.ndarray, level: float) -> set[int] | None:
    """The variables that every invariant subset has. None if no subset is invariant: the model is violated."""
    accepted = []
    for size in range(x.shape[2] + 1):
        for subset in itertools.combinations(range(x.shape[2]), size):
            weights, intercept = regress(x, target, subset)
            if invariance(target - x @ weights - intercept) > level:
                accepted.append(set(subset))
    return set.intersection(*accepted) if accepted else None


def reward_ancestors(x: np.ndarray, next_x: np.ndarray, reward: np.ndarray, alpha: float) -> list[int] | None:
    """The reward's causes, then the causes of their next values, until nothing new appears."""
    found: set[int] = set()
    targets = [reward]
    while targets:
        if (causes := icp(x, targets.pop(), alpha / x.shape[2])) is None:
            return None
        targets += [next_x[:, :, variable] for variable in causes - found]
        found |= causes
    return sorted(found)


# ---- Its test ----

NAMES = ["x1", "x2", "x3"]
FAMILIES = {  # x' = dynamics @ x + noise, and reward = weights @ x + noise. x3 only follows x2.
    "parents": (np.array([[1, 0, 0], [0, 1, 0], [0, 1, 0]]), np.array([1, 1, 0])),
    "chain": (np.array([[1, 0, 0], [1, 0, 0], [0, 1, 0]]), np.array([0, 1, 0])),
}


def simulate(args: Args, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """x [E, N, D], next x [E, N, D] and reward [E, N].

    ICP finds a cause only if leaving it out shows. So environment i starts with 3 added to variable i, and the last
    one also adds 3 to the noise of x3.
    """
    (dynamics, weights), shift = FAMILIES[args.env_id], 3 * np.eye(3)[:, None]
    states = [rng.standard_normal((3, args.episodes, 3)) + shift]
    for _ in range(args.episode_steps):
        states.append(states[-1] @ dynamics.T + rng.standard_normal(states[0].shape) + shift * [0, 0, 1])
    x, next_x = np.concatenate(states[:-1], 1), np.concatenate(states[1:], 1)
    return x, next_x, x @ weights + rng.standard_normal(x.shape[:2])


def errors_under_intervention(
    x: np.ndarray, reward: np.ndarray, subset: Sequence[int], test: tuple[np.ndarray, ...], values: np.ndarray
) -> np.ndarray:
    """A reward predictor's squared error on fresh samples in which x3 is forced to each of the values."""
    (weights, intercept), (test_x, _, test_reward) = regress(x, reward, subset), test
    errors = test_x[:, :, :2] @ weights[:2] + intercept - test_reward
    return np.array([np.mean((errors + weights[2] * value) ** 2) for value in values])


def run(args: Args) -> None:
    start, folder, rng = time.perf_counter(), new_run_folder(args), np.random.default_rng(args.seed)
    x, next_x, reward = simulate(args, rng)
    found = reward_ancestors(x, next_x, reward, args.alpha)
    names = None if found is None else [NAMES[variable] for variable in found]
    print("No set of variables is invariant: the model is violated" if names is None else f"Variables kept: {names}")

    test, values = simulate(args, rng), np.linspace(0, 200, 41)
    subsets = {"all_variables": [0, 1, 2]} | ({} if found is None else {"misa": found})
    errors = {name: errors_under_intervention(x, reward, subset, test, values) for name, subset in subsets.items()}
    draw(values, errors, folder / "intervention.png")
    results = {"variables": names} | {f"error_at_200/{name}": curve[-1] for name, curve in errors.items()}
    write_summary(folder, args, start, "cpu", results)


# ======== Appendix: the run's folder and the command line ========

FORMAT_VERSION = 1
LIBRARIES = "numpy", "scipy"  # whose versions a summary records


class RunError(ValueError):
    """A problem that the user can fix. `main` reports it in one line."""


def parse_args(argv: list[str] | None = None) -> Args:
    args = tyro.cli(Args, args=argv)
    check_ranges(args, {"episodes": 10_000, "episode_steps": 100})
    if args.episodes * args.episode_steps < 5:
        raise RunError("--episodes times --episode-steps must be at least 5, to compare variances")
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


def draw(values: np.ndarray, errors: dict[str, np.ndarray], path: Path) -> None:
    figure = Figure((6, 3.4), layout="constrained")
    axes = figure.add_subplot(xlabel="the value forced on x3", ylabel="squared error of the predicted reward")
    for label, curve in errors.items():
        axes.plot(values, curve, label=label)
    axes.set_ylim(bottom=0)
    axes.legend()
    figure.savefig(path, dpi=110)


def main(argv: list[str] | None = None) -> None:
    try:
        run(parse_args(argv))
    except (RunError, OSError) as error:
        sys.exit("error: " + " ".join(str(error).split()))


if __name__ == "__main__":
    main()
