import importlib
import os
import subprocess
import sys

import experiments
import numpy as np
import pandas as pd
import pytest
import report
from conftest import ROOT


def benchmark(out, flags):
    command = [ROOT / "benchmark.sh", "--quick", "--out", out, *flags.split()]
    return subprocess.run(command, env=os.environ | {"PYTHON": sys.executable}, capture_output=True, text=True)


def test_quick_mode_reports_skips_and_fails(tmp_path):
    first = benchmark(tmp_path, "--experiments clusters empty")
    assert first.returncode == 0, first.stdout + first.stderr
    figures = {"clusters.png", "visits.png", "inverse-accuracy.png", "cen-loss.png", "agent.gif"}
    assert {path.name for path in (tmp_path / "report").iterdir()} == {*figures, "runs.csv", "curves.csv", "tables.md"}
    assert len(pd.read_csv(tmp_path / "report/runs.csv")) == 6
    assert np.load(tmp_path / "empty/ppo_lstm/1/visits.npy").sum((1, 2)).tolist() == [64] * 4

    second = benchmark(tmp_path, "--envs empty --scripts ppo_lstm --seeds 1 -1")
    assert second.returncode == 1 and "1 of 2 runs failed" in second.stderr
    assert f"skipped {tmp_path}/empty/ppo_lstm/1" in second.stdout

    stale = benchmark(tmp_path, "--envs empty --no-quick")
    assert stale.returncode == 1 and "was made with another total_timesteps" in stale.stderr


def test_quick_mode_of_the_other_suites(tmp_path):
    (stopped := tmp_path / "misa-linear-chain/misa_linear/1").mkdir(parents=True)
    (stopped / "left").touch()
    for flags in ["--suite related --experiments misa-linear-chain", "--suite offline --experiments offline-spiders"]:
        done = benchmark(tmp_path, flags)
        assert done.returncode == 0, done.stdout + done.stderr
    assert list(stopped.parent.glob("1.stopped-*/left"))
    assert pd.read_csv(tmp_path / "report/related.csv").set_index("score").value["right"] == 1
    assert "pixel_f1" in (tmp_path / "report/offline.md").read_text()
    assert {"offline-spiders.png", "offline-training.png"} == {path.name for path in tmp_path.glob("report/*.png")}


def test_every_experiment_has_valid_flags_and_seeds_of_its_kind():
    for experiment in experiments.EXPERIMENTS:
        assert all((seed > 100) == (experiment.suite == "tuning") for seed in experiment.seeds)
        for name in experiment.scripts:
            importlib.import_module(name).parse_args(["--env-id", experiment.env, *experiment.flags.split()])


def test_coverage():
    visits = np.pad(np.ones((8, 11)), 1)
    assert report.coverage(visits) == pytest.approx({"entropy_bits": np.log2(88), "wall_share": 34 / 88})
