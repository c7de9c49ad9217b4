"""The part of the report on the scripts that are not PPO agents: every score in their summaries, and their pictures."""

import json
import shutil
from pathlib import Path

import matplotlib.pyplot as plt
import pandas as pd
import seaborn as sns
from experiments import EXPERIMENTS, PICTURES
from folders import read_summary, seed_folders
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

CURVES = ["effect_r2", "pixel_f1", "plain_f1"]


def read_scores(suite: str, root: Path) -> pd.DataFrame:
    """One row for each score of each run. A list of variables counts as 1 for that answer and 0 for the others."""
    rows = []
    for experiment in (e for e in EXPERIMENTS if e.suite == suite):
        for folder in seed_folders(root / experiment.name, "*"):
            summary, probes = read_summary(folder), folder / "probes.json"
            summary = json.loads(probes.read_text()) | summary if probes.exists() else summary
            scores = {name: value for name, value in summary.items() if isinstance(value, int | float)}
            del scores["format_version"]
            if "variables" in summary:
                scores |= {"right": summary["variables"] == ["x1", "x2"], "violation": summary["variables"] is None}
            key = experiment.name, summary["args"]["seed"]
            rows += [(*key, name, float(value), folder) for name, value in scores.items()]
    return pd.DataFrame(rows, columns=["experiment", "seed", "score", "value", "folder"])


def draw_training(scores: pd.DataFrame, path: Path) -> None:
    """CEN's scores over training, in the default run of each world."""
    points = []
    for name, folder in scores[["experiment", "folder"]].drop_duplicates().itertuples(index=False):
        if name.startswith("offline-") and name.count("-") == 1:
            events = EventAccumulator(str(folder)).Reload()
            for tag in set(CURVES) & set(events.Tags()["scalars"]):
                points += [(name.removeprefix("offline-"), tag, x.step, x.value) for x in events.Scalars(tag)]
    if points:
        frame = pd.DataFrame(points, columns=["world", "score", "updates", "value"])
        style = dict(kind="line", hue_order=CURVES, marker="o", seed=0, height=2.6, facet_kws={"sharex": False})
        sns.set_theme(style="ticks")
        sns.relplot(frame, x="updates", y="value", hue="score", col="world", **style).savefig(path, dpi=90)
        plt.close()


def report_scores(suite: str, root: Path, tables: Path, figures: Path) -> None:
    scores = read_scores(suite, root)
    if scores.empty:
        return
    scores.drop(columns="folder").to_csv(tables / f"{suite}.csv", index=False, float_format="%.4g")
    sections = []
    for name, part in scores.groupby("experiment", sort=False):
        table = part.groupby("score", sort=False).value.agg(["mean", "median", "min", "max"])
        sections.append(f"## {name}, {part.seed.nunique()} seeds\n\n{table.to_markdown(floatfmt='.4g')}\n")
        if name in PICTURES:  # of the first seed, not the best
            shutil.copy(part.folder.iloc[0] / PICTURES[str(name)], figures / f"{name}.png")
    (tables / f"{suite}.md").write_text("\n".join(sections))
    draw_training(scores, figures / "offline-training.png")
