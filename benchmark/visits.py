"""Run a script as usual, and save in its run folder where the avatar stood in each quarter of training.

python benchmark/visits.py ppo_lstm_ngu_cen --env-id empty
"""

import importlib
import sys
from pathlib import Path
from typing import Any

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
PHASES = 4


def main(name: str, argv: list[str]) -> None:
    script: Any = importlib.import_module(name)
    play, save, pending = script.Clusters.step, script.save_run, []

    def step(envs: Any, actions: np.ndarray) -> Any:
        pending.append((envs.boards == script.AVATAR).sum(0).reshape(envs.shape))
        return play(envs, actions)

    def save_run(folder: Path, args: Any, parts: Any, progress: Any) -> None:
        """Add the visits since the last checkpoint to the file, so that a resumed run keeps its earlier ones."""
        if pending:
            path, rollout = folder / "visits.npy", args.num_envs * args.num_steps
            visits = np.load(path) if path.exists() else np.zeros((PHASES, *pending[0].shape), int)
            steps = (progress.steps - args.num_envs * np.arange(len(pending), 0, -1)).clip(0)
            np.add.at(visits, steps * PHASES // (args.total_timesteps // rollout * rollout), pending)
            np.save(path, visits)
            pending.clear()
        save(folder, args, parts, progress)

    script.Clusters.step, script.save_run = step, save_run
    script.main(argv)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2:])
