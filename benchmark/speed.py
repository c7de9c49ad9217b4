"""Time us and our peers on the same work, each in a fresh process with the same threads, and print the ratios.

The peers are no dependency of the scripts. Each is installed once, into an environment of its own under runs/peers,
which borrows this environment's torch so that both sides run on the same kernels.
"""

import functools
import json
import os
import site
import subprocess
import sys
import sysconfig
import tempfile
import time
import venv
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd
import tyro

HERE = Path(__file__).resolve().parent
PEERS = {
    "recurrent_ppo": ["sb3-contrib==2.9.2", "stable-baselines3==2.9.*"],
    "pseudo_counts": ["rllte-core==1.0.1", "pynvml==11.5.0", "termcolor"],
}
CEN = "ppo_lstm_ngu_cen"
RELEASE = "e0b8bd6"  # the commit of version 0.2.0


def peer_python(peer: str) -> str:
    """Only the peer itself is installed. Its own pins would bring another torch and another Gymnasium."""
    folder = Path("runs/peers", peer).absolute()
    python = str(folder / "bin/python")
    borrowed = Path(sysconfig.get_path("purelib", vars={"base": str(folder)}), "borrowed.pth")
    if not borrowed.exists():
        venv.create(folder, with_pip=True)
        subprocess.check_call([python, "-m", "pip", "install", "-q", "--no-deps", *PEERS[peer]])
        borrowed.write_text("\n".join(site.getsitepackages()))
    return python


def released_script() -> Path:
    path = Path("runs/peers/released.py")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(subprocess.check_output(["git", "show", f"{RELEASE}:{CEN}.py"], cwd=HERE))
    return path


@functools.cache
def measure(threads: int, work: str, *inputs: object) -> dict[str, Any]:
    python = peer_python(work) if work in PEERS else sys.executable
    environment = os.environ | {"OMP_NUM_THREADS": str(threads), "TQDM_DISABLE": "1"}
    output = subprocess.check_output([python, str(HERE / "workloads.py"), work, *map(str, inputs)], env=environment)
    return json.loads(output.splitlines()[-1])


def against_peers(threads: int) -> pd.DataFrame:
    thesis, fast = "--env-id doorkey --preset thesis --no-cuda", "--env-id doorkey --no-cuda"
    cases: dict[str, tuple[tuple, tuple]] = {
        "PPO, thesis preset, float32": (("script", "ppo_lstm", 1, thesis, "bfloat16"), ("recurrent_ppo", 1, thesis)),
        "PPO, fast preset, float32": (("script", "ppo_lstm", 30, fast, "bfloat16"), ("recurrent_ppo", 10, fast)),
        "the same, ours in bfloat16": (("script", "ppo_lstm", 30, fast), ("recurrent_ppo", 10, fast)),
        "bonus, episodes of 500": (("episodic_bonus", 500), ("pseudo_counts", 500)),
        "bonus, episodes of 2,500": (("episodic_bonus", 2500), ("pseudo_counts", 2500)),
    }
    for env in ("clusters", "MiniGrid-DoorKey-16x16-v0"):
        work = 80, f"--env-id {env}"
        cases[f"CEN on {env}, beside 0.2.0"] = ("script", CEN, *work), ("script", released_script(), *work)
    rows = []
    for name, (our_work, their_work) in cases.items():
        ours, theirs = measure(threads, *our_work), measure(threads, *their_work)
        rows.append([name, ours["sps"], theirs["sps"], ours["sps"] / theirs["sps"], ours["gb"], theirs["gb"]])
    return pd.DataFrame(rows, columns=["work", "our steps/s", "peer's steps/s", "ratio", "our GB", "peer's GB"])


def alone(threads: int, cases: Sequence[tuple]) -> pd.DataFrame:
    rows = [
        {"script": case[0], "flags": ", without ".join(case[2:])} | measure(threads, "script", *case) for case in cases
    ]
    return pd.DataFrame(rows).rename(columns={"sps": "steps/s", "gb": "GB"})


def moving_square(path: Path, count: int = 2_000) -> None:
    """Transitions for --data, of Atari's size: the action moves a square up or down."""
    actions = np.random.default_rng(0).integers(2, size=count)
    frames = np.zeros((count + 1, 210, 160, 3), np.uint8)
    for frame, row in zip(frames, np.cumsum([100, *(8 * actions - 4)]) % 200, strict=True):
        frame[row : row + 8, 76:84] = 255
    np.savez(path, observations=frames[:-1], actions=actions, next_observations=frames[1:])


def whole_commands() -> pd.DataFrame:
    """As a user waits for them: with start-up and evaluation, and with the threads that each chooses."""
    script = HERE.parent / f"{CEN}.py"
    commands: dict[str, list] = {
        "--help": [script, "--help"],
        "Clusters": [script, "--run-dir", "clusters/cen/1"],
        "Clusters, version 0.2.0": [released_script().absolute()],
        "--evaluate": [script, "--evaluate", "clusters/cen/1"],
        "the report on that run": [HERE / "report.py", "--runs", "."],
        "FrozenLake, 100k steps": [script, "--env-id", "FrozenLake-v1", "--total-timesteps", "100000"],
        "--data, 2,000 frames of 210 x 160": [HERE.parent / "cen_offline.py", "--data", "square.npz"],
    }
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        moving_square(Path(folder, "square.npz"))
        for name, command in commands.items():
            start, cpu = time.perf_counter(), os.times().children_user
            subprocess.check_output([sys.executable, *command], cwd=folder)
            rows.append([name, time.perf_counter() - start, os.times().children_user - cpu])
    return pd.DataFrame(rows, columns=["command", "seconds", "CPU seconds"])


SCRIPTS = [
    *((script, 40, "--env-id clusters") for script in ("ppo_lstm_ngu_inverse", "ppo_lstm")),
    (CEN, 15, "--env-id MiniGrid-MultiRoom-N6-v0"),
    (CEN, 15, "--env-id GDY-Sokoban-v0"),
    (CEN, 15, "--env-id CartPole-v1"),
    (CEN, 1, "--env-id ALE/Pong-v5"),
]
TRICKS = ["bfloat16", "run_lstm_with_resets", "in_chunks"]
WITHOUT = [(CEN, 20, "--env-id doorkey", *trick) for trick in [(), *zip(TRICKS)]]
GPU = [(CEN, 20, "--num-envs 4096"), ("ppo_lstm", 10, "--env-id ALE/Pong-v5"), (CEN, 5, "--preset thesis")]


def main(suite: Literal["peers", "scripts", "tricks", "gpu", "commands"] = "peers", threads: int = 1) -> None:
    """Compare with the peers, or time the scripts on other inputs, without each speed trick, on a GPU, or whole."""
    cases: dict[str, Sequence[tuple]] = {"scripts": SCRIPTS, "tricks": WITHOUT, "gpu": GPU}
    if suite in cases:
        table = alone(threads, cases[suite])
    else:
        table = against_peers(threads) if suite == "peers" else whole_commands()
    print(table.to_markdown(index=False, floatfmt=",.1f", intfmt=","))


if __name__ == "__main__":
    tyro.cli(main)
