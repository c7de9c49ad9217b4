"""Every run behind the docs. Seeds from 101 up are for tuning, and seeds from 1 up for results."""

import itertools
from pathlib import Path
from typing import Literal, NamedTuple

ROOT = Path(__file__).parent.parent
SCRIPTS = CEN, INVERSE, PLAIN = "ppo_lstm_ngu_cen", "ppo_lstm_ngu_inverse", "ppo_lstm"
OFFLINE, CAUSAL, LINEAR, MISA = "cen_offline", "causal_states", "misa_linear", "misa"
RAW = "no_mask"
AGENTS = {CEN: "CEN", INVERSE: "inverse model", RAW: "no mask", PLAIN: "no bonus"}
FIVE, THREE = (1, 2, 3, 4, 5), (1, 2, 3)
LATER = (31, 32, 33, 34, 35)  # for Clusters, whose values were chosen with results of earlier seeds in view
Suite = Literal[
    "main", "baselines", "harder", "images", "unseen", "ablations", "distractors", "claims", "offline", "related"
]


class Experiment(NamedTuple):
    suite: str
    name: str
    env: str
    scripts: tuple[str, ...]
    seeds: tuple[int, ...]
    flags: str = ""
    figure: str = ""  # the figure in which its learning curves get a panel
    probes: bool = False  # also run probes.py on each run


class Fork(NamedTuple):
    """A control or an ablation: a script with other flags, or with some of its text replaced."""

    flags: str = ""
    edits: dict[str, str] = {}
    script: str = CEN


FORKS = {
    RAW: Fork(
        edits={
            "frames, self.mask(frames, action),": "frames, torch.ones_like(frames[..., 0], dtype=torch.bool),",
            "metrics = self.train_embedding(self.args.embedding_updates + warm_up)": "metrics = {}",
        }
    ),
    "thesis_cen": Fork("--embed latent --lifelong-power 0"),
    "thesis_inverse": Fork("--lifelong-power 0", script=INVERSE),
    "inverse_alone": Fork("--embed latent", script=INVERSE),
    "no_memory": Fork(edits={"[features[..., : self.encoder.SKIP], output]": "[features, 0 * output]"}),
    "latent": Fork("--embed latent"),
    "no_multiplier": Fork("--lifelong-power 0"),
    "no_stage": Fork(edits={"after,  # the stage": "# the stage"}),
    "no_event": Fork(edits={"after - before,  # the event": "# the event"}),
    "no_news": Fork(edits={"after.sign() - before.sign(),  # the news": "# the news"}),
    "own_actions": Fork("--replay-balance 0"),
    "no_vote": Fork(edits={"mask | (votes[colours] > 0)": "mask"}),
    "no_emphasis": Fork(edits={"colour_rarity(obs)[:, None]": "1"}),
    "no_warm_up": Fork("--warm-up-updates 0"),
    "cap_20": Fork("--lifelong-cap 20"),
    "no_barrier": Fork("--barrier-share 0"),
    "no_turning": Fork(edits={"turned[turns]": "turned[0]"}),
    "no_carrying": Fork(edits={'world.carrying and self.args.preset == "fast"': "False"}),
    "no_shades": Fork(edits={"Layers(Shades(), ": "Layers(Pixels(), ", "3 * Shades.COUNT, 16": "3, 16"}),
    "no_counts": Fork(edits={" + self.counts(colour_counts(obs))": ""}),
    "full_whole": Fork(edits={"self.whole(obs) / 16": "self.whole(obs)"}),
    "no_reward_scale": Fork("--no-norm-reward"),
    "rewards_x100": Fork(edits={"np.float32(reward)": "np.float32(reward * 100)"}),
    "rewards_div100": Fork(edits={"np.float32(reward)": "np.float32(reward / 100)"}),
    # Two oracles check MISA's task: one sees no distractor, and one sees it in place of what it copies.
    "causal": Fork("--method pooled", {"2 * self.state[-2:] + BIASES[self.index]": "[0, 0]"}, MISA),
    "distracted": Fork("--method pooled", {"np.append(self.state,": "np.append(self.state * [1, 0, 0],"}, MISA),
}


def fork_text(name: str) -> str:
    text = (ROOT / ("related" if FORKS[name].script == MISA else "") / f"{FORKS[name].script}.py").read_text()
    for old, new in FORKS[name].edits.items():
        if text.count(old) != 1:
            raise ValueError(f"the fork {name} needs exactly one {old!r} in {FORKS[name].script}.py")
        text = text.replace(old, new)
    return text


def length(steps: float) -> str:
    return f"--total-timesteps {steps:.0f}"


DOORKEY, CORRIDOR = "MiniGrid-DoorKey-16x16-v0", "MiniGrid-KeyCorridorS3R3-v0"
TASKS = {  # each one's env, flags and figure
    "clusters": ("clusters", "", "clusters"),
    "doorkey-16x16": (DOORKEY, length(3e5), "minigrid"),
    "key-corridor": (CORRIDOR, length(3e5), "minigrid"),
    "obstructed-maze": ("MiniGrid-ObstructedMaze-1Dlh-v0", length(3e5), "minigrid"),
    "multi-room": ("MiniGrid-MultiRoom-N6-v0", length(4e5), "minigrid"),
    "doorkey": ("doorkey", length(5e5), "minigrid"),
    "cartpole": ("CartPole-v1", length(2e5), ""),
    "doorkey-16x16-first-person": (DOORKEY, f"--first-person {length(3e5)}", ""),
    "key-corridor-first-person": (CORRIDOR, f"--first-person {length(3e5)}", ""),
    "memory-s7": ("MiniGrid-MemoryS7-v0", f"--first-person {length(5e5)}", ""),
    "key-corridor-s6": ("MiniGrid-KeyCorridorS6R3-v0", length(2e6), ""),
    "obstructed-maze-2d": ("MiniGrid-ObstructedMaze-2Dlh-v0", length(2e6), ""),
    "doorkey-thesis": ("doorkey-thesis", length(3e5), ""),
    "doorkey-thesis-6m": ("doorkey-thesis", length(6e6), ""),
    "doorkey-pixels": ("benchmark.pixels:DoorKey-v0", length(2e5), ""),
    "breakout": ("ALE/Breakout-v5", length(5e5), ""),
    "empty": ("empty", length(2e6), ""),
}


def on_task(suite: str, name: str, scripts: tuple[str, ...], seeds: tuple[int, ...]) -> Experiment:
    env, flags, figure = TASKS[name]
    return Experiment(suite, name, env, scripts, seeds, flags, figure)


OTHER_GRIDS = "key-corridor", "obstructed-maze", "multi-room", "doorkey"
EXPERIMENTS = [
    on_task("main", "clusters", (CEN,), (*LATER, 36, 37, 38, 39, 40)),
    *(on_task("main", name, (CEN,), FIVE) for name in ("doorkey-16x16", *OTHER_GRIDS)),
    on_task("main", "cartpole", (CEN,), THREE),
    on_task("main", "doorkey-16x16", (INVERSE, RAW, PLAIN), THREE),
    *(on_task("baselines", name, (INVERSE, PLAIN), THREE) for name in OTHER_GRIDS),
    *(on_task("harder", f"{name}-first-person", (CEN,), FIVE) for name in ("doorkey-16x16", "key-corridor")),
    on_task("harder", "memory-s7", (CEN, "no_memory"), THREE),
    *(on_task("harder", name, (CEN,), (1,)) for name in ("key-corridor-s6", "obstructed-maze-2d")),
    on_task("images", "doorkey-pixels", (CEN,), (1, 2)),
    on_task("images", "breakout", (PLAIN,), (1,)),
    on_task("claims", "doorkey-thesis", SCRIPTS, THREE),
    on_task("claims", "doorkey-thesis-6m", (PLAIN,), (1,)),
    on_task("claims", "empty", SCRIPTS, (1,)),
    Experiment("claims", "clusters-1m", "clusters", ("thesis_cen", "thesis_inverse"), LATER, length(1e6)),
]

# These were chosen before any tuning, and never used in it.
UNSEEN = (
    "MiniGrid-UnlockPickup-v0 MiniGrid-LavaCrossingS9N2-v0 MiniGrid-RedBlueDoors-8x8-v0 GDY-Sokoban-v0 GDY-Zelda-v0"
)
EXPERIMENTS += [Experiment("unseen", env, env, (CEN, PLAIN), THREE, length(3e5), "unseen") for env in UNSEEN.split()]

OF_THE_BONUS = "latent", "no_multiplier", "cap_20", "no_stage", "no_event", "no_news"
OF_THE_POLICY = "no_barrier", "no_turning", "no_carrying", "no_shades", "no_counts", "full_whole"
OF_THE_REWARDS = "no_reward_scale", "rewards_x100", "rewards_div100"
for name, env, forks, flags in [
    ("first-person", DOORKEY, OF_THE_BONUS, f"--first-person {length(3e5)}"),
    ("corridor-first-person", CORRIDOR, ("no_event", "no_news"), f"--first-person {length(3e5)}"),
    ("doorkey", DOORKEY, ("no_barrier",), length(3e5)),
    ("key-corridor", CORRIDOR, (CEN, *OF_THE_POLICY, *OF_THE_REWARDS), length(2e5)),
    ("disco", DOORKEY, ("no_vote", "no_emphasis", "own_actions", "no_warm_up"), f"--distractor disco {length(4e5)}"),
]:
    EXPERIMENTS.append(Experiment("ablations", f"ablate-{name}", env, forks, THREE, flags))
for kind, forks in [
    ("none", ("no_event", "no_news", "no_barrier", "no_shades", "no_counts")),
    ("disco", ("no_emphasis", "own_actions")),
]:  # with nothing removed, they are in the suite distractors
    flags = f"--distractor {kind} {length(1e6)}"
    EXPERIMENTS.append(Experiment("ablations", f"ablate-clusters-{kind}", "clusters", forks, LATER[:3], flags))

for name, env, kinds, scripts, seeds, flags in [
    ("doorkey-16x16", DOORKEY, "disco spiders screen tv", (CEN, INVERSE, RAW, PLAIN), THREE, length(4e5)),
    ("doorkey-16x16", DOORKEY, "disco", ("inverse_alone",), THREE, length(4e5)),
    ("clusters", "clusters", "none disco spiders screen tv", (CEN, INVERSE, RAW, PLAIN), LATER, length(1e6)),
    ("clusters", "clusters", "disco", ("inverse_alone",), LATER, length(1e6)),
]:
    for kind in kinds.split():
        both = f"--distractor {kind} {flags}"
        EXPERIMENTS.append(Experiment("distractors", f"{name}-{kind}", env, scripts, seeds, both, "distractors"))
for kind in ("disco", "spiders"):
    flags = f"--distractor {kind}"
    EXPERIMENTS.append(Experiment("distractors", f"clusters-{kind}-default-length", "clusters", (CEN,), LATER, flags))
FILMED = {"clusters": "agent.gif", "doorkey-16x16-disco": "disco.gif"}

GRIDS = "spiders", "clusters", "lights"
LARGE = "--full-size --updates 2000 --test-timesteps 3000"
for env in (*GRIDS, "montezuma"):
    EXPERIMENTS.append(Experiment("offline", f"offline-{env}", env, (OFFLINE,), THREE, probes=True))
EXPERIMENTS += [Experiment("offline", f"offline-{env}-64", env, (OFFLINE,), THREE, LARGE) for env in GRIDS]
for alpha in (0.01, 1, 20):  # Figure 7, in shorter runs
    flags = f"--normal-coef {alpha} --total-timesteps 30000 --test-timesteps 2000 --updates 2000"
    EXPERIMENTS.append(Experiment("offline", f"offline-alpha-{alpha}", "montezuma", (OFFLINE,), (1, 2), flags))

for env, emission in itertools.product(("copy-2", "copy-4"), ("symbol", "gaussian", "mnist")):
    flags = f"--emission {emission} --baselines"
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
METHODS = {name: (MISA, f"--method {name}") for name in ("misa", "single", "pooled", "irm")}
METHODS |= {"no-adversary": (MISA, "--confusion-coef 0"), "causal": ("causal", ""), "distracted": ("distracted", "")}
for task, (name, (script, flags)) in itertools.product(("model", "imitation", "sac"), METHODS.items()):
    EXPERIMENTS.append(Experiment("related", f"{task}-{name}", "pendulum", (script,), FIVE, f"--task {task} {flags}"))
BACKGROUND = "--view background --updates 1000 --batch-size 32"
CARTPOLE = (  # the pendulum's sizes, since the defaults need a GPU
    "--task sac --episodes 30 --test-episodes 3 --action-repeat 8 --max-episode-steps 125 --updates 8000 "
    "--batch-size 64 --width 64 --latent-size 16 --learning-rate 3e-3 --tau 0.02 --gamma 0.98"
)
for name, env, sizes, methods in [
    ("background", "pendulum", BACKGROUND, "misa pooled single"),
    ("cartpole", "cartpole-swingup", CARTPOLE, "misa pooled single causal"),
]:
    for method in methods.split():
        script, flags = METHODS[method]
        EXPERIMENTS.append(Experiment("related", f"{name}-{method}", env, (script,), THREE, f"{sizes} {flags}"))

PICTURES = {f"offline-{env}": "effects.png" for env in ("spiders", "montezuma")}  # that the report copies from a run
PICTURES |= {"grid-1": "machine.png", "misa-linear-parents": "intervention.png"}

TINY = "--total-timesteps 256 --num-envs 4 --num-steps 16 --max-episode-steps 10 --update-epochs 1"
QUICK = {
    OFFLINE: "--total-timesteps 200 --test-timesteps 40 --updates 5",
    CAUSAL: "--random-episodes 10 --test-episodes 2 --max-episode-steps 12 --predictor-updates 2 "
    "--discretiser-updates 2 --rounds 2 --round-updates 2",
    LINEAR: "",
    MISA: "--episodes 2 --test-episodes 1 --max-episode-steps 10 --updates 2",
}


def quick_flags(script: Path) -> str:
    """Any other script is a PPO agent, with a bonus or without."""
    has_bonus = "embedding_updates" in script.read_text()
    name = FORKS[script.stem].script if script.stem in FORKS else script.stem
    return QUICK.get(name, TINY + " --embedding-updates 1 --embedding-batch-size 4" * has_bonus)
