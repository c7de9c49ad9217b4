"""Learning curves of any PPO runs, as PNG and PDF: a panel for each env, and a line for each --exp-name.

python benchmark/plot.py runs/* --out figure
"""

import math
import re
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import seaborn as sns
import tyro
from experiments import AGENTS
from folders import read_summary
from matplotlib.ticker import EngFormatter
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

TAGS = {"charts/recent_return": "return", "embedding/accuracy": "accuracy", "embedding/total_loss": "cen_loss"}
POINTS = 30


def read_curves(folder: Path, steps: int) -> pd.DataFrame:
    """Each tag's mean over POINTS equal spans of `steps`, with the step at which the span ends."""
    events = EventAccumulator(str(folder), {"scalars": 0}).Reload()
    columns = {}
    for tag in TAGS.keys() & events.Tags()["scalars"]:
        values = pd.Series({point.step: point.value for point in events.Scalars(tag)})
        columns[TAGS[tag]] = values.groupby(-(-values.index * POINTS // steps) * steps // POINTS).mean()
    spans = pd.Index(np.arange(1, POINTS + 1) * steps // POINTS, name="step").unique()
    curves = pd.DataFrame(columns, columns=list(TAGS.values()), dtype=float).reindex(spans)
    # A seed that was left out of a point would make the others' mean pass for that of all.
    curves["return"] = curves["return"].ffill().fillna(0)
    return curves.reset_index()


def draw(curves: pd.DataFrame, column: str, *paths: Path) -> None:
    """A panel for each `experiment` and a line for each `agent`: the mean over runs, with a 95% bootstrap interval."""
    curves = curves.dropna(subset=column)
    if curves.empty:
        return
    panels, agents = curves.groupby("experiment", sort=False), list(dict.fromkeys([*AGENTS.values(), *curves.agent]))
    palette = dict(
        zip(agents, sns.color_palette("colorblind" if len(agents) <= 10 else "husl", len(agents)), strict=True)
    )
    across = min(len(panels), 3)
    down = math.ceil(len(panels) / across)
    sns.set_theme(style="ticks", font_scale=0.85)
    figure = plt.figure(figsize=(max(3.7 * across, 5.5), 2.8 * down + 0.3), layout="constrained")
    figure.suptitle("Mean over seeds, with a 95% bootstrap interval", fontsize=9)
    for i, (name, part) in enumerate(panels, 1):
        axes = figure.add_subplot(down, across, i)
        sns.lineplot(part, x="step", y=column, hue="agent", palette=palette, errorbar=("ci", 95), seed=0, ax=axes)
        axes.set(xlabel="env steps", ylabel=column.replace("_", " "), yscale="log" if "loss" in column else "linear")
        axes.set_title(str(name), parse_math=False)
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        lines, labels = axes.get_legend_handles_labels()
        seeds = part.groupby(["agent", "step"]).size().groupby("agent").max()
        axes.legend(lines, [f"{label} ({seeds[label]})".replace("$", r"\$") for label in labels], fontsize=7)
    for path in paths:
        figure.savefig(path, dpi=100)
    plt.close(figure)


def main(folders: tyro.conf.Positional[list[Path]], out: Path = Path("curves")) -> None:
    """Plot the runs in or under these folders to OUT.png and OUT.pdf."""
    rows = []
    for given in folders:
        runs = [path.parent.resolve() for path in sorted(given.rglob("summary.json"))]
        summaries = {folder: summary for folder in runs if (summary := read_summary(folder)).get("steps")}
        if not summaries:
            print(f"Left out {given}: it holds no PPO run", file=sys.stderr)
        for folder, summary in summaries.items():
            if folder == given.resolve() or not re.fullmatch(r"\d+\.\D.*", folder.name):  # 1.old was set aside
                rows.append({"folder": folder, "steps": summary["steps"], "args": summary["args"]})
    if not rows:
        sys.exit("error: there is no run to plot")
    table = pd.DataFrame(rows).drop_duplicates("folder")
    flags = (
        pd.DataFrame(list(table.args), table.index, dtype=object).drop(columns=["seed", "run_dir", "resume"]).map(str)
    )
    curves = []
    for (env_id, name), same in flags.groupby(["env_id", "exp_name"], sort=False):
        # Runs with other flags are not more seeds of one experiment, so each set of flags gets its own line.
        varied = same.loc[:, same.nunique() > 1]
        labels = [" ".join([AGENTS.get(name, name), *map("=".join, row.items())]) for _, row in varied.iterrows()]
        for label, line in table.loc[same.index].groupby(np.array(labels)):
            steps = line.steps.min()  # as far as every seed got
            curves += [read_curves(folder, steps).assign(experiment=env_id, agent=label) for folder in line.folder]
    paths = [
        Path(f"{out.with_suffix('') if out.suffix in ('.png', '.pdf') else out}.{kind}") for kind in ("png", "pdf")
    ]
    out.parent.mkdir(parents=True, exist_ok=True)
    draw(pd.concat(curves, ignore_index=True), "return", *paths)
    print(f"Plotted {len(table)} runs to {paths[0]} and {paths[1]}")


if __name__ == "__main__":
    tyro.cli(main)
