"""Every run behind docs/results.md. Seeds from 101 up are for tuning, and seeds from 1 up for results."""

import itertools
from typing import NamedTuple

SCRIPTS = CEN, INVERSE, PLAIN = "ppo_lstm_ngu_cen", "ppo_lstm_ngu_inverse", "ppo_lstm"
OFFLINE, CAUSAL, LINEAR, MISA = "cen_offline", "causal_states", "misa_linear", "misa"
FIVE, THREE = (1, 2, 3, 4, 5), (1, 2, 3)
MILLION, SHORT = "--total-timesteps 1000000", "--total-timesteps 300000"
BEST_AT_1M = "--embedding-learning-rate 3e-4 --bonus-coef 0.01 --lifelong-power 0"  # of SHORT_SEARCH below


class Experiment(NamedTuple):
    suite: str
    name: str
    env: str
    scripts: tuple[str, ...]
    seeds: tuple[int, ...]
    flags: str = ""


EXPERIMENTS = [
    Experiment("main", "clusters", "clusters", SCRIPTS, FIVE),
    Experiment("main", "clusters-1M", "clusters", (CEN, INVERSE), FIVE, MILLION),
    Experiment("main", "clusters-1M-own", "clusters", (INVERSE,), FIVE, f"{MILLION} {BEST_AT_1M}"),
    Experiment("main", "doorkey-300k", "doorkey", (CEN,), FIVE, SHORT),
    Experiment("main", "doorkey-thesis", "doorkey-thesis", SCRIPTS, FIVE, SHORT),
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
SHORT_SEARCH = [
    *((rate, beta, power, 0.8) for rate in (1e-4, 1e-3) for beta in (0.005, 0.02) for power in (0, 1)),
    (1e-4, 0.002, 0, 0.8),
    (1e-4, 0.005, 0, 0),
    (3e-4, 0.002, 1, 0.8),
    (2e-5, 0.005, 0, 0.8),
    (3e-4, 0.01, 0, 0.8),
    (3e-4, 0.005, 0.5, 0.8),
]
FINALISTS = [(1e-4, 0.005, 0.5, 0.8), (3e-4, 0.005, 0, 0)]  # the best two at full length got a second seed
FULL_SEARCH = [(3e-4, 0.02, 1, 0.8), (2e-5, 0.01, 0, 0.8), (1e-4, 0.005, 1, 0.8), (1e-4, 0.01, 0.5, 0.8)]
FULL_SEARCH += [(3e-4, 0.005, 0.5, 0), (3e-4, 0.01, 0, 0)]
for prefix, length, seeds, search in [
    ("", MILLION, (101,), SHORT_SEARCH),
    ("5M-", "", (101,), FULL_SEARCH),
    ("5M-", "", (101, 102), FINALISTS),
]:
    for rate, beta, power, balance in search:
        flags = f"--embedding-learning-rate {rate} --bonus-coef {beta} --lifelong-power {power}"
        flags += f" --replay-balance {balance} {length}"
        name = f"{prefix}rate{rate}-beta{beta}-power{power}-balance{balance}"
        EXPERIMENTS.append(Experiment("tuning", name, "clusters", (INVERSE,), seeds, flags))

GRIDS = "spiders", "clusters", "lights"
LARGE = "--full-size --updates 2000 --test-timesteps 3000 --no-probes"
EXPERIMENTS += [Experiment("offline", f"offline-{env}", env, (OFFLINE,), THREE) for env in (*GRIDS, "montezuma")]
EXPERIMENTS += [Experiment("offline", f"offline-{env}-64", env, (OFFLINE,), THREE, LARGE) for env in GRIDS]
for alpha in (0.01, 1, 20):  # Figure 7, in shorter runs
    flags = f"--normal-coef {alpha} --total-timesteps 30000 --test-timesteps 2000 --updates 2000 --no-probes"
    EXPERIMENTS.append(Experiment("offline", f"offline-alpha-{alpha}", "montezuma", (OFFLINE,), (1, 2), flags))

for env, emission in itertools.product(("copy-2", "copy-4"), ("symbol", "gaussian", "mnist")):
    flags = f"--emission {emission}" + " --baselines" * (emission == "symbol")
    EXPERIMENTS.append(Experiment("related", f"{env}-{emission}", env, (CAUSAL,), FIVE, flags))
EXPERIMENTS += [Experiment("related", env, env, (CAUSAL,), FIVE, "--baselines") for env in ("grid-1", "grid-2")]
EXPERIMENTS += [
    Experiment("related", "grid-2-distilled", "grid-2", (CAUSAL,), FIVE, "--memory-coef 0 --control dijkstra"),
    Experiment("related", "t-maze", "t-maze", (CAUSAL,), FIVE),
    Experiment("related", "t-maze-observation", "t-maze", (CAUSAL,), FIVE, "--state observation"),
    Experiment("related", "flickering-pong", "ALE/Pong-v5", (CAUSAL,), (1,)),
]
for env in ("parents", "chain"):
    EXPERIMENTS.append(Experiment("related", f"misa-linear-{env}", env, (LINEAR,), tuple(range(1, 101))))
for task, method in itertools.product(("model", "imitation", "sac"), ("misa", "single", "pooled", "irm")):
    flags = f"--task {task} --method {method}"
    EXPERIMENTS.append(Experiment("related", f"{task}-{method}", "pendulum", (MISA,), FIVE, flags))

PICTURES = {f"offline-{env}": "effects.png" for env in ("spiders", "montezuma")}  # that the report copies from a run
PICTURES |= {"grid-1": "machine.png", "misa-linear-parents": "intervention.png"}

TINY = "--total-timesteps 256 --num-envs 4 --num-steps 16 --max-episode-steps 10 --update-epochs 1"
QUICK = {script: TINY + " --embedding-updates 1 --embedding-batch-size 4" * (script != PLAIN) for script in SCRIPTS}
QUICK |= {
    OFFLINE: "--total-timesteps 200 --test-timesteps 40 --updates 5 --baseline-updates 2 --probe-updates 2",
    CAUSAL: "--random-episodes 10 --test-episodes 2 --max-episode-steps 12 --predictor-updates 2 "
    "--discretiser-updates 2 --rounds 2 --round-updates 2",
    LINEAR: "",
    MISA: "--episodes 2 --test-episodes 1 --max-episode-steps 10 --updates 2",
}
