"""Flags, run folders, checkpoints and videos, through `main`."""

import errno
import importlib.util
import itertools
import os
import signal
import subprocess
import sys
import time

import conftest
import gymnasium as gym
import imageio.v2 as imageio
import numpy as np
import pytest
import torch
from conftest import ROOT, TINY, needs_griddly, summary
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.testing import assert_close

import ppo_lstm
import ppo_lstm_ngu_cen as cen

GAME = (ROOT / "tests/clusters.yaml").read_text()


def run(folder, *flags, script=cen):
    return conftest.run(script, folder, *flags)


def checkpoint(folder):
    return torch.load(folder / "checkpoint.pt", weights_only=True)


def curves(folder):
    events = EventAccumulator(str(folder)).Reload()
    return {tag: [point.step for point in events.Scalars(tag)] for tag in events.Tags()["scalars"]}


def refusal(*flags, script=cen):
    return conftest.refusal(script, *flags)


def command(folder, *flags, before="pass"):
    code = f"import ppo_lstm_ngu_cen as script; {before}; script.main()"
    return subprocess.Popen([sys.executable, "-c", code, *TINY, "--run-dir", str(folder), *flags], cwd=ROOT)


def test_summary_and_tags(script, tmp_path):
    result = run(tmp_path, "--total-timesteps", "100", script=script)
    assert result["format_version"] == 2 and result["steps"] == 96 and result["args"]["num_envs"] == 4
    assert result["sps"] > 0 and result["wall_seconds"] > 0 and result["versions"]["torch"] and result["device"]
    assert result["final_return"] <= 0  # the bonus is not part of it
    charts = [f"charts/{tag}" for tag in "episodic_return episodic_length SPS learning_rate".split()]
    losses = [f"losses/{tag}" for tag in "value_loss policy_loss entropy approx_kl clipfrac explained_variance".split()]
    assert set(curves(tmp_path)) >= {*charts, *losses}


@pytest.mark.parametrize(
    "flags, rate", [("Cue-v0", 2e-3), ("LargeCue-v0", 2.5e-4), ("LargeCue-v0 --learning-rate 0.002", 2e-3)]
)
def test_large_frames_get_a_lower_rate_unless_one_is_given(flags, rate, tmp_path):
    run(tmp_path, "--total-timesteps", "32", "--env-id", *flags.split(), script=importlib.import_module("ppo_lstm"))
    assert EventAccumulator(str(tmp_path)).Reload().Scalars("charts/learning_rate")[0].value == pytest.approx(rate)


def test_a_run_says_what_it_does_and_shows_what_it_pays_for(tmp_path, capsys):
    run(tmp_path, "--env-id", "doorkey")
    first, *_, last = capsys.readouterr().out.splitlines()
    assert all(words in first for words in (summary(tmp_path)["device"], "(16, 16, 3)", " gamma=0.99 "))
    assert "the mean of 4 episodes" in last
    pictures = EventAccumulator(str(tmp_path)).Reload().Tags()["images"]
    assert set(pictures) == {f"pictures/{name}" for name in ("frame", "normal_effect", "controlled_effect", "mask")}
    assert curves(tmp_path).keys() > {"bonus/episodic", "bonus/lifelong"}


class Lengths(gym.Env):
    """Every other copy of this env ends an episode with 1 after a step. The others take 15 steps to end with 0."""

    action_space, observation_space = gym.spaces.Discrete(2), gym.spaces.Box(0, 255, (1, 1), np.uint8)
    copies = itertools.cycle([1, 15])

    def __init__(self):
        self.length = next(self.copies)

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return np.zeros((1, 1), np.uint8), {}

    def step(self, action):
        self.time += 1
        return np.zeros((1, 1), np.uint8), float(self.length == 1), self.time == self.length, False, {}


gym.register("Lengths-v0", Lengths)


def test_returns_do_not_favour_short_episodes(tmp_path):
    result = run(tmp_path, "--env-id", "Lengths-v0")
    assert (result["final_return"], result["final_episodes"]) == (0.5, 4)
    assert [point.value for point in EventAccumulator(str(tmp_path)).Reload().Scalars("charts/recent_return")] == [
        0.5
    ] * 3


def test_only_each_envs_first_episode_is_evaluated(tmp_path):
    def make():
        steps = itertools.count(1)
        return gym.wrappers.TransformReward(Lengths(), lambda reward: reward * next(steps))

    gym.register("Rising-v0", make)
    assert run(tmp_path, "--env-id", "Rising-v0")["final_return"] == 0.5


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
        ("--env-id x:y:z", "no Gymnasium id"),
        ("--env-id MiniGrid-Doorkey-8x8-v0", "MiniGrid-DoorKey-8x8-v0"),
        ("--env-id ALE/Pnog-v5", "ALE/Pong-v5"),
        ("--env-id absent:Env-v0", "absent"),
        ("--env-id Pendulum-v1", "must be discrete"),
        ("--env-id MontezumaRevenge-v5", "did you mean ALE/MontezumaRevenge-v5?"),
        ("--env-id CartPole-v1 --first-person", "--first-person"),
        ("--first-person", "--first-person"),
        ("--env-id CartPole-v1 --distractor tv", "--distractor"),
        ("--preset thesis --distractor tv", "--distractor"),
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
    (tmp_path / "other.yaml").write_text(GAME)
    assert "cannot change" in refusal("--resume", tmp_path / "run", "--env-id", tmp_path / "other.yaml")
    moved = str((tmp_path / "old.yaml").rename(tmp_path / "new.YAML"))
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
    with pytest.raises(cen.RunError, match="cannot change"):
        cen.train(cen.Args(env_id="empty", resume=str(tmp_path)))
    assert "do not fit" in refusal("--resume", tmp_path, "--view-radius", "2", "--total-timesteps", "128")
    assert "is finished" in refusal("--resume", tmp_path, "--bonus-coef", "0")
    assert "ppo_lstm_ngu_cen" in refusal("--resume", tmp_path, script=ppo_lstm)
    assert (tmp_path / "checkpoint.pt").read_bytes() == saved
    torch.save(checkpoint(tmp_path) | {"format_version": 3}, tmp_path / "checkpoint.pt")
    assert "format 3" in refusal("--evaluate", tmp_path)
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


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_saves_the_run_and_no_second_process_gets_in(stop, tmp_path):
    process = command(tmp_path, "--total-timesteps", "100000000", "--checkpoint-seconds", "9999")
    try:
        while process.poll() is None and not any(path.stat().st_size > 2000 for path in tmp_path.glob("events*")):
            time.sleep(0.05)
        assert "another process" in refusal("--resume", tmp_path)
        process.send_signal(stop)
        assert process.wait(60) == 130
    finally:
        process.kill()
    assert summary(tmp_path)["steps"] == checkpoint(tmp_path)["progress"]["steps"] > 0
    assert summary(tmp_path)["final_return"] is None


def test_a_run_under_nohup_outlives_its_terminal(tmp_path):
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    run(tmp_path)
    assert signal.signal(signal.SIGHUP, before) == signal.SIG_IGN


def test_a_gpu_that_torch_cannot_use_is_named(monkeypatch):
    def fail(*_, **__):
        raise RuntimeError("no kernel image is available")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch, "ones", fail)
    assert "--no-cuda: no kernel image" in refusal()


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
    assert command(tmp_path, "--track", "--wandb-project-name", "mine-own", "--wandb-entity", "us").wait(120) == 0
    (log,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    assert b"mine-own" in log.read_bytes()
    assert log.read_bytes().count(b"losses/entropy") in (3, 6)  # three points, which it may also keep as a summary
    assert len(list(tmp_path.rglob("events.*"))) == 1


@pytest.mark.parametrize("given, gamma", [({}, 0.9995), ({"env_id": "doorkey"}, 0.99), ({"preset": "thesis"}, 0.95)])
def test_python_the_command_line_and_the_help_have_the_same_defaults(script, given, gamma, capsys):
    flags = [word for name, value in given.items() for word in (script.flag(name), value)]
    assert script.parse_args(flags) == script.Args(**given) and script.Args(**given).gamma == gamma
    assert script.parse_args([*flags, "--gamma", "0.99"]).gamma == script.Args(**given, gamma=0.99).gamma == 0.99
    with pytest.raises(SystemExit):
        script.main([*flags, "--help"])
    assert f"reward (default: {gamma})" in " ".join(capsys.readouterr().out.replace("│", " ").split())
    with pytest.raises(TypeError, match="gama"):
        script.Args(gama=1)


def test_the_thesis_preset_has_the_published_values_and_none_of_ours():
    published = """num_envs=16 num_steps=128 num_minibatches=4 update_epochs=10 learning_rate=0.0005 gamma=0.95
    bonus_gamma=0.95 gae_lambda=0.95 clip_coef=0.2 ent_coef=0.01 max_grad_norm=0.5 vf_coef=0.5 max_episode_steps=10000
    memory_size=10000 bonus_coef=0.001 num_neighbours=10 bonus_start=10000 embedding_size=32 normal_coef=0.01
    embedding_learning_rate=0.0001 embedding_batch_size=512 embed=latent norm_adv=True
    norm_reward=False anneal=False barrier_share=0.0 lifelong_power=0.0 replay_balance=0.0 warm_up_updates=0"""
    for env_id in ("clusters", "doorkey"):
        flags = {f"{name}={value}" for name, value in vars(cen.Args(env_id=env_id, preset="thesis")).items()}
        assert set(published.split()) <= flags
