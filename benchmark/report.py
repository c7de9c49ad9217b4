"""Draw the figures and tables from the finished runs of benchmark.sh, laid out as RUNS/EXPERIMENT/SCRIPT/SEED."""

import sys
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import tyro
from experiments import AGENTS, CEN, EXPERIMENTS, FILMED
from film import film
from folders import HERE, read_summary, seed_folders
from plot import draw, read_curves
from scipy.stats import entropy
from scores import report_scores, with_published

LISTED = {e.name: next(first for first in EXPERIMENTS if first.name == e.name) for e in EXPERIMENTS}


def coverage(visits: np.ndarray) -> dict[str, float]:
    """Of visit counts [rows, columns]: the entropy in bits, and the share of the cells along the walls."""
    return {"entropy_bits": entropy(visits.ravel(), base=2), "wall_share": 1 - visits[2:-2, 2:-2].sum() / visits.sum()}


def read_runs(root: Path) -> tuple[pd.DataFrame, pd.DataFrame]:
    """A row for each run of a PPO agent, and its curves."""
    runs, curves, flags_of = [], [], dict[Path, dict]()
    for folder in seed_folders(root, "*/*"):
        summary, name, script = read_summary(folder), folder.parent.parent.name, folder.parent.name
        if "method" in summary:
            flags = summary["args"] | dict.fromkeys(["seed", "run_dir", "resume"])
            if flags_of.setdefault(folder.parent, flags) != flags:
                sys.exit(f"error: {folder} has other flags than the seeds beside it; move it or them away")
            key = {"experiment": name, "agent": AGENTS.get(script, script), "seed": summary["args"]["seed"]}
            row = key | {"folder": folder}
            row |= {x: summary.get(x) for x in ("steps", "final_return", "final_episodes", "wall_seconds", "device")}
            if (folder / "visits.npy").exists():
                row |= coverage(np.load(folder / "visits.npy")[1:3].sum(0))  # trained, and the bonus still on
            runs.append(row | summary["versions"])
            curves.append(read_curves(folder, summary["steps"]).assign(**key))
    return pd.DataFrame(runs), pd.concat(curves or [pd.DataFrame()], ignore_index=True)


def in_order(rows: pd.DataFrame) -> pd.DataFrame:
    """As the experiments and agents are listed, and any others after them."""
    ranks = {"experiment": list(LISTED), "agent": list(AGENTS.values())}

    def rank(column: pd.Series) -> pd.Series:
        return pd.Series(pd.Categorical(column, list(dict.fromkeys([*ranks[str(column.name)], *column]))))

    return rows.sort_values(list(ranks), key=rank, kind="stable")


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
    groups = runs.astype({"final_return": float}).groupby(["experiment", "agent"], sort=False)
    columns = {
        "steps": groups.steps.max().map("{:,}".format),
        "median final return": groups.final_return.median().map("{:.2f}".format),
        "by seed": groups.final_return.agg(lambda values: " ".join(f"{value:.2f}" for value in values)),
        "mean over training": groups.mean_return.mean().map("{:.2f}".format),
        "seconds": groups.wall_seconds.median().map("{:.0f}".format),
    }
    columns |= {name: groups[name].mean() for name in ("entropy_bits", "wall_share") if name in runs}
    frame = pd.DataFrame(columns).dropna(axis=1, how="all").round(2).reset_index()
    return frame.astype(object).fillna("").to_markdown(index=False, disable_numparse=True)


def draw_from_folders(runs: pd.DataFrame, figures: Path) -> None:
    if len(empty := runs[runs.experiment == "empty"]):
        draw_visits(in_order(empty), figures / "visits.png")
    for name, path in FILMED.items():
        ranked = runs[(runs.experiment == name) & (runs.agent == AGENTS[CEN])].sort_values("final_return")
        if len(ranked):
            film(ranked.folder.iloc[len(ranked) // 2], CEN, figures / path)  # the median seed, not the best


def report_agents(runs: pd.DataFrame, curves: pd.DataFrame, tables: Path, figures: Path, publish: bool) -> None:
    draw_from_folders(runs, figures)
    runs = runs.drop(columns="folder")
    if publish:
        runs, curves = with_published(runs, tables / "runs.csv"), with_published(curves, tables / "curves.csv")
    runs, curves = in_order(runs), in_order(curves)
    runs["suite"] = runs.experiment.map(lambda name: LISTED[name].suite if name in LISTED else "own")
    runs.to_csv(tables / "runs.csv", index=False, float_format="%.4g")
    curves.to_csv(tables / "curves.csv", index=False, float_format="%.3g")
    key = ["experiment", "agent", "seed"]
    runs = runs.join(curves.groupby(key)["return"].mean().rename("mean_return"), key)  # tells slow from fast
    text = "\n\n".join(f"## {suite}\n\n{table(part)}" for suite, part in runs.groupby("suite", sort=False))
    (tables / "tables.md").write_text(text + "\n")
    print(text, end="\n\n")

    # An experiment that is not listed gets a figure of its own.
    names = curves.experiment.map(lambda name: LISTED[name].figure if name in LISTED else name)
    for name, part in curves[names != ""].groupby(names):
        draw(part, "return", *(figures / f"{name}.{kind}" for kind in (["png"] if publish else ["png", "pdf"])))
    clusters = curves[curves.experiment == "clusters"]
    draw(clusters, "accuracy", figures / "inverse-accuracy.png")
    draw(clusters, "cen_loss", figures / "cen-loss.png")


def main(runs: Path, publish: bool = False) -> None:
    """Write the report to RUNS/report, or with --publish to benchmark/results and docs/figures."""
    if not seed_folders(runs, "*/*"):
        sys.exit(f"error: there are no finished runs in {runs}")
    tables, figures = (HERE / "results", HERE.parent / "docs/figures") if publish else (runs / "report",) * 2
    tables.mkdir(exist_ok=True)
    figures.mkdir(exist_ok=True)
    results, curves = read_runs(runs)
    if len(results):
        report_agents(results, curves, tables, figures, publish)
    for suite in ("offline", "related"):
        report_scores(suite, runs, tables, figures, publish)
    print(f"The tables are in {tables}" + f" and the figures in {figures}" * any(figures.glob("*.png")))


if __name__ == "__main__":
    try:
        tyro.cli(main)
    except KeyboardInterrupt:
        sys.exit(130)
