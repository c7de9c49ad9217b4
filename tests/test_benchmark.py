import importlib
import json
import os
import shlex
import shutil
import subprocess
import sys
import time

import experiments
import folders
import numpy as np
import pandas as pd
import plot
import pytest
import report
import run as runner
from conftest import ROOT, run, summary
from torch.utils.tensorboard import SummaryWriter


def start(out, flags, **variables):
    command = [ROOT / "benchmark.sh", "--quick", "--out", out, *shlex.split(flags)]
    environment = os.environ | {"PYTHON": sys.executable} | variables
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def benchmark(out, flags, **variables):
    process = start(out, flags, **variables)
    stdout, stderr = process.communicate()
    return subprocess.CompletedProcess(flags, process.returncode, stdout, stderr)


def test_quick_mode_reports_skips_and_fails(tmp_path):
    first = benchmark(
        tmp_path, "--seeds 1 --envs clusters --scripts ppo_lstm ppo_lstm_ngu_cen ppo_lstm_ngu_inverse no_mask"
    )
    assert first.returncode == 0, first.stdout + first.stderr
    figures = {"clusters.png", "clusters.pdf", "inverse-accuracy.png", "cen-loss.png", "agent.gif"}
    assert {path.name for path in (tmp_path / "report").iterdir()} == {*figures, "runs.csv", "curves.csv", "tables.md"}
    assert pd.read_csv(tmp_path / "report/runs.csv").agent.tolist() == list(experiments.AGENTS.values())

    shutil.copytree(tmp_path / "clusters/ppo_lstm/1", tmp_path / "clusters/ppo_lstm/1.old")
    second = benchmark(tmp_path, "--envs clusters --scripts ppo_lstm --seeds 1 -1")
    assert second.returncode == 1 and "1 of 2 runs failed" in second.stderr and "--seed must be" in second.stdout
    assert f"skipped {tmp_path}/clusters/ppo_lstm/1" in second.stdout
    assert len(pd.read_csv(tmp_path / "report/runs.csv")) == 4

    stale = benchmark(tmp_path, "--envs clusters --seeds 1 --no-quick")
    assert stale.returncode == 1 and "was made with another max_episode_steps, total_timesteps" in stale.stderr


def test_stopping_the_benchmark_saves_and_stops_its_runs(tmp_path):
    folder = tmp_path / "empty/ppo_lstm/1"
    process = start(tmp_path, flags := "--envs empty --scripts ppo_lstm -- --total-timesteps 100000000")
    while process.poll() is None and not any(path.stat().st_size > 2000 for path in folder.glob("events*")):
        time.sleep(0.05)
    assert "another benchmark" in benchmark(tmp_path, flags).stderr
    process.terminate()
    assert "Traceback" not in process.communicate()[1] and process.returncode == 130
    assert "Stopped at step" in (tmp_path / "empty/ppo_lstm/1.log").read_text()
    visits = np.load(folder / "visits.npy")
    assert visits.sum() == visits[0, 1:-1, 1:-1].sum() == pytest.approx(summary(folder)["steps"], abs=64)


def test_every_script_runs_on_every_env_that_is_asked_for():
    def pairs(**given):
        return {(e.name, script, e.flags) for e in runner.choose(runner.Args(**given)) for script in e.scripts}

    short = "--total-timesteps 2000000"
    assert pairs(suite="claims", scripts=("mine.py", "ppo_lstm"), envs=("empty", "a:B-v0")) == {
        (name, script, flags) for name, flags in [("empty", short), ("a-B-v0", "")] for script in ("mine", "ppo_lstm")
    }
    assert pairs(scripts=("mine",)) == {("clusters", "mine", "")}
    assert pairs(envs=("a:B-v0",)) == {("a-B-v0", script, "") for script in experiments.SCRIPTS}


def test_spare_cores_go_to_the_thesis_preset_alone():
    threads = [runner.environment(runner.Args(preset=preset), 4)["OMP_NUM_THREADS"] for preset in ("fast", "thesis")]
    assert threads == ["1", "4"]


def test_the_report_does_not_pool_runs_with_other_flags(tmp_path):
    for seed, gamma in [(1, 0.5), (2, 0.6)]:
        run(importlib.import_module("ppo_lstm"), tmp_path / f"a/b/{seed}", "--seed", seed, "--gamma", gamma)
    with pytest.raises(SystemExit, match="other flags"):
        report.read_runs(tmp_path)


def test_sbatch_options_reach_the_runs_alone(tmp_path):
    (tmp_path / "sbatch").write_text(f'#!/bin/sh\necho "gres=$SBATCH_GRES $*" >> "{tmp_path}/calls"; echo 7')
    (tmp_path / "sbatch").chmod(0o755)
    variables = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SBATCH_GRES": "gpu:1"}
    benchmark(
        tmp_path,
        "--suite harder --experiments memory-s7 --slurm '--sbatch=--cpus-per-task=4' -- --gamma 0.5",
        **variables,
    )
    array, last = (tmp_path / "calls").read_text().splitlines()
    assert (
        array.startswith("gres=gpu:1 ")
        and " --cpus-per-task=4 --array=0-1 " in array
        and array.endswith("-- --gamma 0.5")
    )
    assert last.startswith("gres= ") and "afterany:7" in last and "cpus" not in last


def test_plot_counts_every_seed_at_every_point_and_keeps_other_flags_apart(tmp_path, monkeypatch):
    for seed, gamma, points in [(1, 0.9, {10: 1.0, 290: 1.0}), (2, 0.9, {100: 0.5}), (1, None, {300: 2.0})]:
        with SummaryWriter(str(folder := tmp_path / f"{gamma}-{seed}")) as writer:
            for step, value in points.items():
                writer.add_scalar("charts/recent_return", value, step)
        args = {"env_id": "$e$", "exp_name": "a", "seed": seed, "gamma": gamma, "run_dir": str(folder), "resume": None}
        (folder / "summary.json").write_text(json.dumps({"steps": 300, "args": args}))
    drawn, draw = [], plot.draw
    monkeypatch.setattr(plot, "draw", lambda curves, *rest: drawn.append(curves) or draw(curves, *rest))
    plot.main([tmp_path], tmp_path / "figure")
    means = drawn[0].groupby(["agent", "step"])["return"].agg(["mean", "count"])
    assert means.loc["a gamma=0.9"].values.tolist() == [[0.5, 2]] * 9 + [[0.75, 2]] * 21
    assert means.loc["a gamma=None", "count"].max() == 1
    assert (tmp_path / "figure.png").exists() and (tmp_path / "figure.pdf").read_bytes().startswith(b"%PDF")


def test_quick_mode_of_the_other_suites(tmp_path):
    (stopped := tmp_path / "misa-linear-chain/misa_linear/1").mkdir(parents=True)
    (stopped / "left").touch()
    for flags in ["--suite related --experiments misa-linear-chain", "--suite offline --experiments offline-spiders"]:
        done = benchmark(tmp_path, flags)
        assert done.returncode == 0, done.stdout + done.stderr
    assert list(stopped.parent.glob("1.stopped-*/left"))
    assert pd.read_csv(tmp_path / "report/related.csv").set_index("score").value["right"] == 1
    assert all(x in (tmp_path / "report/offline.md").read_text() for x in ("pixel_f1", "adm_plain_f1"))
    assert "effect_r2" in pd.read_csv(tmp_path / "report/offline-curves.csv").score.values
    assert pd.read_csv(tmp_path / "report/related-versions.csv").numpy.tolist() == [np.__version__]
    assert {"offline-spiders.png", "offline-training.png"} == {path.name for path in tmp_path.glob("report/*.png")}


def test_every_experiment_has_valid_flags_and_seeds_of_its_kind():
    for experiment in experiments.EXPERIMENTS:
        assert max(experiment.seeds) <= 100  # the others are for tuning
        for name in experiment.scripts:
            fork = experiments.FORKS.get(name, experiments.Fork(script=name))
            flags = f"--env-id {experiment.env} {experiment.flags} {fork.flags}"
            importlib.import_module(fork.script).parse_args(flags.split())


@pytest.mark.parametrize("name", [name for name, fork in experiments.FORKS.items() if fork.edits])
def test_every_fork_still_applies_and_trains(name, tmp_path):
    (tmp_path / "fork.py").write_text(experiments.fork_text(name))
    script = folders.load_script(tmp_path / "fork.py")
    if experiments.FORKS[name].script == experiments.MISA:  # an oracle, which hides two of the five numbers
        assert np.count_nonzero(script.Env(0, script.Args()).reset()) == 3
    else:
        assert run(script, tmp_path / "run", "--env-id", "doorkey")["steps"] == 96


def test_publishing_a_part_keeps_the_other_rows_that_are_still_listed(tmp_path):
    (path := tmp_path / "runs.csv").write_text("experiment,agent,seed\nclusters,a,1\nclusters,b,2\nunlisted,a,3\n")
    new = report.pd.DataFrame({"experiment": ["doorkey", "clusters"], "agent": "a", "seed": [4, 5]})
    assert report.with_published(new, path).seed.tolist() == [5, 2, 4]
    assert report.with_published(new.drop(columns="agent"), tmp_path / "none.csv").seed.tolist() == [5, 4]


def test_coverage():
    visits = np.pad(np.ones((8, 11)), 1)
    assert report.coverage(visits) == pytest.approx({"entropy_bits": np.log2(88), "wall_share": 34 / 88})
