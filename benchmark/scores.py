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

CURVES = ["effect_r2", "pixel_f1", "plain_f1"]  # of the offline runs; the others' are all under a prefix
PREFIXES = "charts/", "losses/"
NAMES = [experiment.name for experiment in EXPERIMENTS]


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


def read_curves(runs: pd.DataFrame) -> pd.DataFrame:
    """Up to ten points of each curve of each run, sampled by TensorBoard, with the last."""
    points = []
    for name, seed, folder in runs.itertuples(index=False):
        events = EventAccumulator(str(folder), {"scalars": 10}).Reload()
        for tag in events.Tags()["scalars"]:
            if tag in CURVES or tag.startswith(PREFIXES):
                points += [(name, seed, tag, point.step, point.value) for point in events.Scalars(tag)]
    return pd.DataFrame(points, columns=["experiment", "seed", "score", "step", "value"])


def draw_training(curves: pd.DataFrame, path: Path) -> None:
    """CEN's scores over training, in the default run of each world."""
    shown = curves[curves.experiment.str.fullmatch(r"offline-\w+") & curves.score.isin(CURVES)]
    if len(shown):
        style = dict(kind="line", hue_order=CURVES, marker="o", seed=0, height=2.6, facet_kws={"sharex": False})
        sns.set_theme(style="ticks")
        grid = sns.relplot(shown, x="step", y="value", hue="score", col="experiment", **style)
        grid.set_xlabels("updates").set_titles("{col_name}").savefig(path, dpi=90)
        plt.close()


def with_published(new: pd.DataFrame, path: Path) -> pd.DataFrame:
    """A part can be published alone: listed experiments and agents that were not run here keep their rows."""
    old = pd.read_csv(path) if path.exists() else new
    old_keys, new_keys = (pd.MultiIndex.from_frame(rows.filter(["experiment", "agent"])) for rows in (old, new))
    rows = pd.concat([new, old[~old_keys.isin(new_keys)]], ignore_index=True)
    return rows[rows.experiment.isin(NAMES)].sort_values("experiment", key=lambda c: c.map(NAMES.index), kind="stable")


def report_scores(suite: str, root: Path, tables: Path, figures: Path, publish: bool) -> None:
    def save(rows: pd.DataFrame, name: str) -> pd.DataFrame:
        rows = with_published(rows, tables / name) if publish else rows
        rows.to_csv(tables / name, index=False, float_format="%.4g")
        return rows

    scores = read_scores(suite, root)
    if scores.empty:
        return
    sections = []
    for name, part in save(scores.drop(columns="folder"), f"{suite}.csv").groupby("experiment", sort=False):
        table = part.groupby("score", sort=False).value.agg(["mean", "median", "min", "max"])
        sections.append(f"## {name}, {part.seed.nunique()} seeds\n\n{table.to_markdown(floatfmt='.4g')}\n")
    (tables / f"{suite}.md").write_text("\n".join(sections))

    runs = scores[["experiment", "seed", "folder"]].drop_duplicates()
    for name, _, folder in runs.drop_duplicates("experiment").values:  # the first seed, not the best
        if name in PICTURES:
            shutil.copy(folder / PICTURES[name], figures / f"{name}.png")
    versions = [
        {"experiment": name, "seed": seed} | read_summary(folder)["versions"] for name, seed, folder in runs.values
    ]
    save(pd.DataFrame(versions), f"{suite}-versions.csv")
    draw_training(save(read_curves(runs), f"{suite}-curves.csv"), figures / "offline-training.png")
