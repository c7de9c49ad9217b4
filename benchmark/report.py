"""Draw the figures and tables from the finished runs of benchmark.sh, laid out as RUNS/EXPERIMENT/SCRIPT/SEED."""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import seaborn as sns
import tyro
from experiments import CEN, EXPERIMENTS, INVERSE, PLAIN, SCRIPTS
from film import film
from matplotlib.ticker import EngFormatter
from run import HERE, finished
from scipy.stats import entropy
from scores import report_scores
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

AGENTS = {CEN: "CEN", INVERSE: "inverse model", PLAIN: "no bonus"}
COLOURS = dict(zip(AGENTS.values(), ["#0173b2", "#de8f05", "#777777"], strict=True))
TAGS = {"charts/episodic_return": "return", "charts/recent_return": "recent_return"}
TAGS |= {"embedding/accuracy": "accuracy", "embedding/total_loss": "cen_loss"}
POINTS = 40
DRAWN = "clusters", "clusters-1M", "doorkey-thesis"  # the experiments that get learning curves


def read_curves(folder: Path, steps: int) -> pd.DataFrame:
    """Each tag's mean over POINTS equal spans of the run, indexed by the step at which the span ends."""
    events = EventAccumulator(str(folder), {"scalars": 0}).Reload()
    columns = {}
    for tag in events.Tags()["scalars"]:
        if tag in TAGS:
            values = pd.Series({point.step: point.value for point in events.Scalars(tag)})
            columns[TAGS[tag]] = values.groupby(-(-values.index * POINTS // steps) * steps // POINTS).mean()
    spans = pd.Index(np.arange(1, POINTS + 1) * steps // POINTS, name="step")
    curves = pd.DataFrame(columns, columns=list(TAGS.values()), dtype=float).reindex(spans.unique())
    # A seed that ends no episode in a span logs nothing. Left out, it would make the others' mean look better.
    return curves.assign(recent_return=curves.recent_return.ffill()).reset_index()


def coverage(visits: np.ndarray) -> dict[str, float]:
    """Of visit counts [rows, columns]: the entropy in bits, and the share of the cells along the walls."""
    return {"entropy_bits": entropy(visits.ravel(), base=2), "wall_share": 1 - visits[2:-2, 2:-2].sum() / visits.sum()}


def read_runs(root: Path) -> tuple[pd.DataFrame, pd.DataFrame]:
    runs, curves = [], []
    for experiment in EXPERIMENTS:
        for script in filter(SCRIPTS.__contains__, experiment.scripts):
            for folder in filter(finished, sorted((root / experiment.name / script).glob("*/"))):
                summary = json.loads((folder / "summary.json").read_text())
                key = {"experiment": experiment.name, "agent": AGENTS[script], "seed": summary["args"]["seed"]}
                row = key | {name: summary[name] for name in ("steps", "final_return", "wall_seconds", "device")}
                if (folder / "visits.npy").exists():
                    row |= coverage(np.load(folder / "visits.npy")[1:3].sum(0))  # trained, and the bonus still on
                runs.append(row | {"suite": experiment.suite, "folder": folder})
                if experiment.name in DRAWN:
                    curves.append(read_curves(folder, summary["steps"]).assign(**key))
    return pd.DataFrame(runs), pd.concat(curves or [pd.DataFrame(columns=["experiment"])])


def draw_curves(curves: pd.DataFrame, column: str, title: str, path: Path) -> None:
    curves = curves.dropna(subset=column)
    if curves.empty:
        return
    figure, axes = plt.subplots(figsize=(6, 3.4), layout="constrained")
    sns.lineplot(curves, x="step", y=column, hue="agent", palette=COLOURS, errorbar=("ci", 95), seed=0, ax=axes)
    axes.set(xlabel="env steps", ylabel=column.replace("_", " "), yscale="log" if "loss" in column else "linear")
    axes.set_title(f"{title}: mean over seeds, with a 95% bootstrap interval", fontsize=10)
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    (lines, agents), seeds = axes.get_legend_handles_labels(), curves.groupby("agent").seed.nunique()
    axes.legend(lines, [f"{agent}, {seeds[agent]} seeds" for agent in agents], fontsize=9)
    figure.savefig(path, dpi=110)
    plt.close(figure)


def draw_visits(runs: pd.DataFrame, path: Path) -> None:
    agents = runs.groupby("agent", sort=False).folder
    figure, grid = plt.subplots(len(agents), 4, figsize=(10, 2.2 * len(agents)), layout="constrained", squeeze=False)
    for row, (agent, folders) in zip(grid, agents, strict=True):
        quarters = np.sum([np.load(folder / "visits.npy") for folder in folders], 0)
        for quarter, (axes, visits) in enumerate(zip(row, quarters, strict=True), 1):
            floor = visits[1:-1, 1:-1]
            image = axes.imshow(floor / floor.mean(), vmin=0, vmax=3, cmap="viridis")
            title = "quarter {}: {entropy_bits:.2f} bits, walls {wall_share:.0%}".format(quarter, **coverage(visits))
            axes.set(xticks=[], yticks=[])
            axes.set_title(title, fontsize=9)
        row[0].set_ylabel(agent)
    figure.colorbar(image, ax=grid, label="visits, relative to even cover (all seeds)", extend="max")
    figure.savefig(path, dpi=90)
    plt.close(figure)


def table(runs: pd.DataFrame) -> str:
    groups = runs.groupby(["experiment", "agent"], sort=False)
    columns = {
        "steps": groups.steps.max().map("{:,}".format),
        "median final return": groups.final_return.median(),
        "by seed": groups.final_return.agg(lambda values: " ".join(f"{value:.2f}" for value in values)),
        "seconds": groups.wall_seconds.median().map("{:.0f}".format),
    }
    columns |= {name: groups[name].mean() for name in ("entropy_bits", "wall_share") if name in runs}
    frame = pd.DataFrame(columns).dropna(axis=1, how="all").round(2).reset_index()
    return frame.astype(object).fillna("").to_markdown(index=False, disable_numparse=True)


def report_agents(results: pd.DataFrame, curves: pd.DataFrame, tables: Path, figures: Path) -> str:
    results = results.astype({"final_return": float})
    results.drop(columns="folder").to_csv(tables / "runs.csv", index=False, float_format="%.4g")
    curves.to_csv(tables / "curves.csv", index=False, float_format="%.3g")
    text = "\n\n".join(f"## {suite}\n\n{table(part)}" for suite, part in results.groupby("suite", sort=False))
    (tables / "tables.md").write_text(text + "\n")

    for name, part in results[results.suite == "main"].groupby("experiment"):
        mine = curves[curves.experiment == name]
        if name == "empty":
            draw_visits(part, figures / "visits.png")
        if not mine.empty:
            # DoorKey's time-outs come all in one rollout, so a mean over rollouts would overrate lone wins.
            draw_curves(
                mine.fillna({"recent_return": 0}),
                "recent_return" if "doorkey" in name else "return",
                name,
                figures / f"{name}.png",
            )
        if name == "clusters":
            draw_curves(mine, "accuracy", "Action predicted", figures / "inverse-accuracy.png")
            draw_curves(mine, "cen_loss", "CEN's total loss", figures / "cen-loss.png")
            ranked = part[part.agent == "CEN"].sort_values("final_return")
            if len(ranked):
                film(ranked.folder.iloc[len(ranked) // 2], figures / "agent.gif")  # the median seed, not the best
    return text


def main(runs: Path, publish: bool = False) -> None:
    """Write the report to RUNS/report, or with --publish to benchmark/results and docs/figures."""
    if not any(finished(path.parent) for path in runs.glob("*/*/*/summary.json")):
        sys.exit(f"error: there are no finished runs in {runs}")
    tables, figures = (HERE / "results", HERE.parent / "docs/figures") if publish else (runs / "report",) * 2
    tables.mkdir(exist_ok=True)
    figures.mkdir(exist_ok=True)
    sns.set_theme(style="ticks")
    results, curves = read_runs(runs)
    if len(results):
        print(report_agents(results, curves, tables, figures), end="\n\n")
    for suite in ("offline", "related"):
        report_scores(suite, runs, tables, figures)
    print(f"The tables are in {tables} and the figures in {figures}")


if __name__ == "__main__":
    tyro.cli(main)
