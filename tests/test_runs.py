"""Flags, run folders, checkpoints and videos, through `main`."""

import errno
import importlib.util
import json
import os
import signal
import subprocess
import sys
import time

import imageio.v2 as imageio
import pytest
import torch
from conftest import ROOT, TINY
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.testing import assert_close

import ppo_lstm
import ppo_lstm_ngu_cen as cen

GAME = (ROOT / "tests/clusters.yaml").read_text()
needs_griddly = pytest.mark.skipif(not importlib.util.find_spec("griddly"), reason="Griddly has no wheel here")


def run(folder, *flags, script=cen):
    script.main([*TINY, "--run-dir", str(folder), *flags])
    return summary(folder)


def summary(folder):
    return json.loads((folder / "summary.json").read_text())


def checkpoint(folder):
    return torch.load(folder / "checkpoint.pt", weights_only=True)


def curves(folder):
    events = EventAccumulator(str(folder)).Reload()
    return {tag: [point.step for point in events.Scalars(tag)] for tag in events.Tags()["scalars"]}


def refusal(*flags, script=cen):
    with pytest.raises(SystemExit) as stop:
        script.main([str(flag) for flag in flags])
    assert stop.value.code.startswith("error: ") and "\n" not in stop.value.code
    return stop.value.code


def command(folder, *flags, before="pass"):
    code = f"import ppo_lstm_ngu_cen as script; {before}; script.main()"
    return subprocess.Popen([sys.executable, "-c", code, *TINY, "--run-dir", str(folder), *flags], cwd=ROOT)


def test_summary_and_tags(script, tmp_path):
    result = run(tmp_path, "--total-timesteps", "100", script=script)
    assert result["format_version"] == 1 and result["steps"] == 96 and result["args"]["num_envs"] == 4
    assert result["sps"] > 0 and result["wall_seconds"] > 0 and result["versions"]["torch"] and result["device"]
    assert result["final_return"] <= 0  # the bonus is not part of it
    charts = [f"charts/{tag}" for tag in "episodic_return episodic_length SPS learning_rate".split()]
    losses = [f"losses/{tag}" for tag in "value_loss policy_loss entropy approx_kl clipfrac explained_variance".split()]
    assert set(curves(tmp_path)) >= {*charts, *losses}


def test_final_return_is_null_when_no_episode_ended(tmp_path):
    assert run(tmp_path, "--env-id", "empty", "--max-episode-steps", "99")["final_return"] is None


def test_same_seed_same_run(script, tmp_path):
    flags = ["--env-id", "MiniGrid-DoorKey-5x5-v0", "--no-cuda", "--num-envs", "32", "--total-timesteps", "768"]
    flags += [] if script is ppo_lstm else ["--bonus-start", "0"]
    for name, seed in zip("abc", "112", strict=True):
        run(tmp_path / name, *flags, "--seed", seed, script=script)
    a, b, c = (checkpoint(tmp_path / name)["agent"] for name in "abc")
    assert_close(a, b, atol=0, rtol=0)
    assert not torch.equal(a["actor.weight"], c["actor.weight"])


def test_thesis_preset_runs_and_explicit_flags_win(script, tmp_path):
    small = [] if script is ppo_lstm else "--embedding-updates 1 --embedding-batch-size 4 --bonus-start 0".split()
    args = run(tmp_path, "--preset", "thesis", "--update-epochs", "2", *small, script=script)["args"]
    assert (args["gamma"], args["learning_rate"], args["update_epochs"], args["num_envs"]) == (0.95, 5e-4, 2, 4)
    assert checkpoint(tmp_path)["agent"]["lstm.weight_hh_l0"].shape == (4 * 512, 512)


@pytest.mark.parametrize(
    "flags, cause",
    [
        ("--env-id clustres", "did you mean clusters?"),
        ("--env-id MiniGrid-Doorkey-8x8-v0", "MiniGrid-DoorKey-8x8-v0"),
        ("--env-id ALE/Pnog-v5", "ALE/Pong-v5"),
        ("--env-id absent:Env-v0", "absent"),
        ("--env-id CartPole-v1", "must be images"),
        pytest.param("--env-id GDY-Sokobn-v0", "GDY-Sokoban-v0", marks=needs_griddly),
        pytest.param("--env-id GDY-GriddlyRTS-v0", "2 players", marks=needs_griddly),
        pytest.param("--env-id absent.yaml", "no such GDY file", marks=needs_griddly),
        ("--gamma 1.5", "--gamma"),
        ("--learning-rate nan", "--learning-rate"),
        ("--ent-coef inf", "--ent-coef"),
        ("--num-envs 0", "--num-envs"),
        ("--seed -1", "--seed"),
        ("--num-envs 6", "must divide"),
        ("--total-timesteps 100", "one rollout"),
        ("--replay-size 100000000", "--memory-limit-gb"),
        ("--env-id doorkey --num-envs 1000000 --total-timesteps 100000000", "--memory-limit-gb"),
        ("--resume absent", "no checkpoint"),
        ("--resume a --evaluate b", "only one"),
    ],
)
def test_bad_flags_are_refused_and_leave_nothing(flags, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert cause in refusal(*flags.split())
    assert not any(tmp_path.iterdir())


@needs_griddly
@pytest.mark.parametrize("text", ["", "a: [", "just words", "Environment: {Name: x}", GAME.replace("A/r", "r")])
def test_broken_gdy_file(text, tmp_path):
    (tmp_path / "game.yaml").write_text(text)
    assert "game.yaml" in refusal("--env-id", tmp_path / "game.yaml", "--run-dir", tmp_path / "run")
    assert not (tmp_path / "run").exists()


@needs_griddly
def test_a_run_follows_its_moved_gdy_file(tmp_path):
    (tmp_path / "old.yaml").write_text(GAME)
    run(tmp_path / "run", "--env-id", str(tmp_path / "old.yaml"))
    moved = str((tmp_path / "old.yaml").rename(tmp_path / "new.yaml"))
    flags = ["--env-id", moved, "--total-timesteps", "128", "--embedding-learning-rate", "1e-5"]
    cen.main(["--resume", str(tmp_path / "run"), *flags])
    assert summary(tmp_path / "run")["steps"] == 128
    assert checkpoint(tmp_path / "run")["embedding_adam"]["param_groups"][0]["lr"] == 1e-5


def test_only_griddly_ids_need_griddly(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "griddly", None)
    assert "wheels only" in refusal("--env-id", "GDY-Sokoban-v0")
    assert run(tmp_path)["steps"] == 96


def test_a_saved_run_is_protected(tmp_path):
    run(tmp_path)
    saved = (tmp_path / "checkpoint.pt").read_bytes()
    assert "not empty" in refusal(*TINY, "--run-dir", tmp_path)
    assert "cannot change" in refusal("--resume", tmp_path, "--env-id", "empty")
    assert "do not fit" in refusal("--resume", tmp_path, "--view-radius", "2")
    assert "ppo_lstm_ngu_cen" in refusal("--resume", tmp_path, script=ppo_lstm)
    assert (tmp_path / "checkpoint.pt").read_bytes() == saved
    torch.save(checkpoint(tmp_path) | {"format_version": 2}, tmp_path / "checkpoint.pt")
    assert "format 2" in refusal("--evaluate", tmp_path)
    (tmp_path / "checkpoint.pt").write_bytes(saved[:1000])
    assert "damaged" in refusal("--evaluate", tmp_path)


def test_resume_restores_everything_and_continues_one_curve(script, tmp_path):
    first = run(tmp_path, "--gamma", "0.9", script=script)
    before = checkpoint(tmp_path)
    script.main(["--resume", str(tmp_path)])  # nothing is left to do, so it saves what it loaded
    after = checkpoint(tmp_path)
    assert after["progress"] == before["progress"]
    for name in before.keys() - {"args", "method", "progress"}:
        assert_close(after[name], before[name], atol=0, rtol=0)
    old = (tmp_path / "checkpoint.pt").read_bytes()
    for _ in range(2):  # the second time, as after a crash that lost the newest checkpoint
        (tmp_path / "checkpoint.pt").write_bytes(old)
        script.main(["--resume", str(tmp_path), "--total-timesteps", "160"])
    assert summary(tmp_path)["args"]["gamma"] == 0.9 and summary(tmp_path)["wall_seconds"] > first["wall_seconds"]
    assert checkpoint(tmp_path)["optimizer"]["state"][0]["step"] == 5 * 2 * first["args"]["update_epochs"]
    assert curves(tmp_path)["losses/entropy"] == [32, 64, 96, 128, 160]


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_the_run(stop, tmp_path):
    process = command(tmp_path, "--total-timesteps", "100000000", "--checkpoint-seconds", "9999")
    try:
        while process.poll() is None and not any(path.stat().st_size > 2000 for path in tmp_path.glob("events*")):
            time.sleep(0.05)
        process.send_signal(stop)
        assert process.wait(60) == 130
    finally:
        process.kill()
    assert summary(tmp_path)["steps"] == checkpoint(tmp_path)["progress"]["steps"] > 0


def test_kill_9_during_a_save(tmp_path):
    # The fifth fsync is the checkpoint of step 64: two files each for steps 0 and 32 come before it.
    die = "import os; n = iter(range(9))\n"
    die += "os.fsync = lambda fd: next(n) == 4 and (os.ftruncate(fd, 99), os.kill(os.getpid(), 9))"
    assert command(tmp_path, "--checkpoint-seconds", "0", before=die).wait(120) == -9
    assert checkpoint(tmp_path)["progress"]["steps"] == 32
    time.sleep(1)  # TensorBoard orders its files by the second, and a real restart takes longer than that
    cen.main(["--resume", str(tmp_path)])
    assert summary(tmp_path)["steps"] == 96 and curves(tmp_path)["losses/entropy"] == [32, 64, 96]


def test_full_disk(tmp_path, monkeypatch):
    def full(descriptor):
        os.ftruncate(descriptor, 99)
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    run(tmp_path)
    monkeypatch.setattr(os, "fsync", full)
    assert "No space left" in refusal("--resume", tmp_path, "--total-timesteps", "160")
    assert checkpoint(tmp_path)["progress"]["steps"] == summary(tmp_path)["steps"] == 96


def test_nan_stops_the_run_and_keeps_the_checkpoint(script, tmp_path, monkeypatch):
    gae, factors = script.gae, iter([1, 1, float("nan")])
    monkeypatch.setattr(script, "gae", lambda *inputs: gae(*inputs) * next(factors))
    assert "NaN" in refusal(*TINY, "--run-dir", tmp_path, "--checkpoint-seconds", "0", script=script)
    saved = checkpoint(tmp_path)
    assert saved["progress"]["steps"] == 64 and all(weight.isfinite().all() for weight in saved["agent"].values())


def test_every_video_is_large_and_whole(tmp_path):
    folder = tmp_path / "it's $a run"
    run(folder, "--env-id", "empty", "--capture-video")
    saved = (folder / "checkpoint.pt").read_bytes()
    cen.main(["--evaluate", str(folder), "--capture-video", "--num-envs", "3"])
    videos = [imageio.mimread(path) for path in folder.glob("*.mp4")]
    assert [(len(video), video[0].shape) for video in videos] == [(21, (480, 624, 3))] * 2
    assert all((video[0] != video[10]).any() for video in videos)
    assert (folder / "checkpoint.pt").read_bytes() == saved


@pytest.mark.skipif(not importlib.util.find_spec("wandb"), reason="wandb is optional")
def test_track_offline(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    assert command(tmp_path, "--track").wait(120) == 0
    (log,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    assert b"losses/entropy" in log.read_bytes()


@pytest.mark.parametrize("env_id", ["doorkey", "doorkey-thesis", "MiniGrid-Empty-5x5-v0", "BabyAI-GoToLocal-v0"])
def test_minigrid_has_its_own_defaults_below_flags_and_the_thesis_preset(script, env_id):
    flags = ["--env-id", env_id]
    assert (script.parse_args(flags).gamma, script.parse_args([]).gamma) == (0.99, 0.9995)
    assert script.parse_args([*flags, "--gamma", "0.9995"]).gamma == 0.9995
    assert script.parse_args([*flags, "--preset", "thesis"]).gamma == 0.95
