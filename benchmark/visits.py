"""Run a script as usual, and save in its run folder where the avatar stood in each quarter of training.

python benchmark/visits.py ppo_lstm_ngu_cen --env-id empty
"""

import sys
from typing import Any

import numpy as np
from folders import find_script, load_script

PHASES = 4


def main(name: str, argv: list[str]) -> None:
    script = load_script(find_script(name) or sys.exit(f"error: there is no script {name}"))
    update, latest = script.ppo_update, {}

    def ppo_update(agent: Any, optimizer: Any, rollout: Any, *others: Any) -> Any:
        latest["avatars"] = rollout.avatar.flatten(0, 1).cpu().numpy()
        return update(agent, optimizer, rollout, *others)

    class Run(script.Run):  # type: ignore[name-defined]
        visits: Any = None

        def record(self, *inputs: Any) -> None:
            rows, columns, _ = latest["avatars"].T
            np.add.at(self.visits[self.steps * PHASES // self.total], (rows, columns), 1)
            super().record(*inputs)

        def save(self, *inputs: Any) -> None:
            """With each checkpoint, so that a resumed run keeps its earlier visits."""
            path, shape = self.folder / "visits.npy", script.read_level(script.LEVELS[self.args.env_id]).shape
            if self.visits is None:
                self.visits = np.load(path) if path.exists() else np.zeros((PHASES, *shape), int)
            super().save(*inputs)
            np.save(path, self.visits)

    script.ppo_update, script.Run = ppo_update, Run
    script.main(argv)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2:])
