"""Every run behind docs/results.md. Seeds from 101 up are for tuning, and seeds from 1 up for results."""

from typing import NamedTuple

SCRIPTS = CEN, INVERSE, PLAIN = "ppo_lstm_ngu_cen", "ppo_lstm_ngu_inverse", "ppo_lstm"
FIVE, THREE = (1, 2, 3, 4, 5), (1, 2, 3)
MILLION = "--total-timesteps 1000000"
WEAK = "--bonus-coef 0.005 --bonus-gamma 0.8 --ent-coef 0.003 --max-episode-steps 500"  # for a task that pays only 1


class Experiment(NamedTuple):
    suite: str
    name: str
    env: str
    scripts: tuple[str, ...]
    seeds: tuple[int, ...]
    flags: str = ""


EXPERIMENTS = [
    Experiment("main", "clusters", "clusters", (CEN,), FIVE),
    Experiment("main", "clusters", "clusters", (INVERSE, PLAIN), THREE),
    Experiment("main", "clusters-1M", "clusters", (CEN, INVERSE), FIVE, MILLION),
    Experiment("main", "doorkey-300k", "doorkey", (CEN,), FIVE, "--total-timesteps 300000"),
    Experiment("main", "doorkey-thesis-300k", "doorkey-thesis", (CEN,), FIVE, "--total-timesteps 300000"),
    Experiment("main", "doorkey-thesis-300k-tuned", "doorkey-thesis", (CEN,), FIVE, f"--total-timesteps 300000 {WEAK}"),
    Experiment("main", "doorkey-thesis", "doorkey-thesis", SCRIPTS, THREE, MILLION),
    Experiment("main", "doorkey-varied", "MiniGrid-DoorKey-16x16-v0", (CEN,), THREE, MILLION),
    Experiment("main", "empty", "empty", SCRIPTS, THREE, "--total-timesteps 400000"),
]

# From the thesis's values to ours, on the small networks. A rung gives up one more group of the thesis's values
# than the one before it, and clusters-1M, which has none of them, is the last.
THESIS_VALUES = {
    "thesis-values": "--bonus-coef 0.001 --gamma 0.95",
    "our-rewards": "--learning-rate 5e-4 --norm-adv --no-anneal --view-radius 1",
    "our-policy": "--embedding-learning-rate 1e-4 --replay-balance 0 --normal-coef 0.01 --embedding-refresh 78",
    "our-embedding": "--lifelong-power 0",
}
for rung, name in enumerate(THESIS_VALUES):
    kept = " ".join(list(THESIS_VALUES.values())[rung:])
    EXPERIMENTS.append(Experiment("ablations", name, "clusters", (CEN,), THREE, f"{MILLION} {kept}"))

# The search for the inverse model's own values: learning rate, beta, lifelong power and replay balance.
for rate, beta, power, balance in [
    *((rate, beta, power, 0.8) for rate in (1e-4, 1e-3) for beta in (0.005, 0.02) for power in (0, 1)),
    (1e-4, 0.002, 0, 0.8),
    (1e-4, 0.005, 0, 0),
    (3e-4, 0.002, 1, 0.8),
    (2e-5, 0.005, 0, 0.8),
    (3e-4, 0.01, 0, 0.8),
    (3e-4, 0.005, 0.5, 0.8),
]:
    flags = f"--embedding-learning-rate {rate} --bonus-coef {beta} --lifelong-power {power} --replay-balance {balance}"
    name = f"rate{rate}-beta{beta}-power{power}-balance{balance}"
    EXPERIMENTS.append(Experiment("tuning", name, "clusters", (INVERSE,), (101,), f"{MILLION} {flags}"))

TINY = "--total-timesteps 256 --num-envs 4 --num-steps 16 --max-episode-steps 10 --update-epochs 1"
QUICK = {script: TINY + " --embedding-updates 1 --embedding-batch-size 4" * (script != PLAIN) for script in SCRIPTS}
