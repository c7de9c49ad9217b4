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
import venv
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import pandas as pd
import tyro

HERE = Path(__file__).resolve().parent
PEERS = {
    "recurrent_ppo": ["sb3-contrib==2.9.2", "stable-baselines3==2.9.*"],
    "pseudo_counts": ["rllte-core==1.0.1", "pynvml==11.5.0", "termcolor"],
}
CEN = "ppo_lstm_ngu_cen"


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


@functools.cache
def measure(threads: int, work: str, *inputs: object) -> dict[str, Any]:
    python = peer_python(work) if work in PEERS else sys.executable
    environment = os.environ | {"OMP_NUM_THREADS": str(threads), "TQDM_DISABLE": "1"}
    output = subprocess.check_output([python, str(HERE / "workloads.py"), work, *map(str, inputs)], env=environment)
    return json.loads(output.splitlines()[-1])


def against_peers(threads: int) -> pd.DataFrame:
    thesis, fast = "--env-id doorkey --preset thesis --no-cuda", "--env-id doorkey --no-cuda"
    cases: dict[str, tuple[tuple, tuple]] = {
        "PPO, thesis preset": (("script", "ppo_lstm", 2, thesis), ("recurrent_ppo", 2, thesis)),
        "the same, ours in float32": (("script", "ppo_lstm", 2, thesis, "float32"), ("recurrent_ppo", 2, thesis)),
        "PPO, fast preset": (("script", "ppo_lstm", 60, fast), ("recurrent_ppo", 15, fast)),
        "bonus, episodes of 500": (("episodic_bonus", 500), ("pseudo_counts", 500)),
        "bonus, episodes of 2,500": (("episodic_bonus", 2500), ("pseudo_counts", 2500)),
    }
    rows = []
    for name, (our_work, their_work) in cases.items():
        ours, theirs = measure(threads, *our_work), measure(threads, *their_work)
        rows.append([name, ours["sps"], theirs["sps"], ours["sps"] / theirs["sps"], ours["gb"], theirs["gb"]])
    return pd.DataFrame(rows, columns=["work", "our steps/s", "peer's steps/s", "ratio", "our GB", "peer's GB"])


def alone(threads: int, cases: Sequence[tuple]) -> pd.DataFrame:
    rows = [{"script": case[0], "flags": ", in ".join(case[2:])} | measure(threads, "script", *case) for case in cases]
    return pd.DataFrame(rows).rename(columns={"sps": "steps/s", "gb": "GB"})


SCRIPTS = [
    *((script, 100, "--env-id clusters") for script in (CEN, "ppo_lstm_ngu_inverse", "ppo_lstm")),
    (CEN, 60, "--env-id clusters", "float32"),
    (CEN, 60, "--env-id doorkey"),
    (CEN, 200, "--num-envs 8"),
    (CEN, 4, "--num-envs 1024"),
    (CEN, 4, "--num-steps 320"),
    (CEN, 100, "--env-id empty --max-episode-steps 2500"),
    (CEN, 15, "--env-id BabyAI-GoToLocal-v0"),
    (CEN, 15, "--env-id GDY-Sokoban-v0"),
    (CEN, 1, "--env-id ALE/Pong-v5"),
]
GPU = [(CEN, 20, "--num-envs 4096"), ("ppo_lstm", 10, "--env-id ALE/Pong-v5"), (CEN, 5, "--preset thesis")]


def main(suite: Literal["peers", "scripts", "gpu"] = "peers", threads: int = 2) -> None:
    """Compare with the peers, or time the CEN script on other inputs, or on those meant for a GPU."""
    table = against_peers(threads) if suite == "peers" else alone(threads, SCRIPTS if suite == "scripts" else GPU)
    print(table.to_markdown(index=False, floatfmt=",.1f", intfmt=","))
    if suite == "scripts":
        update, matmul = (measure(threads, *work)["sps"] / 1e9 for work in [("update_flops", ""), ("matmul_flops",)])
        print(f"The PPO update runs at {update:.0f} GFLOP/s, and a large matrix product at {matmul:.0f}")


if __name__ == "__main__":
    tyro.cli(main)
