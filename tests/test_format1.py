"""Runs that release 0.2 saved. tests/format1/freeze.py made them, and recorded what that release did with them."""

import importlib
import shutil
from dataclasses import replace

import pytest
import torch
from conftest import ROOT, needs_griddly, run, summary
from torch.testing import assert_close

NAMES = "plain-clusters inverse-clusters cen-clusters cen-doorkey plain-babyai plain-atari cen-image inverse-thesis"
RUNS = [*NAMES.split(), pytest.param("cen-griddly", marks=needs_griddly)]


@pytest.fixture(scope="module")
def frozen(tmp_path_factory):
    shutil.unpack_archive(ROOT / "tests/format1/runs.tar.xz", folder := tmp_path_factory.mktemp("format1"))
    return folder


@pytest.mark.parametrize("name", RUNS)
def test_the_agent_acts_as_it_did(name, frozen, float32, monkeypatch):
    folder = frozen / name
    script, expected = importlib.import_module(summary(folder)["method"]), torch.load(folder / "expected.pt")
    args = replace(script.parse_args(["--evaluate", str(folder)]), num_envs=2, cuda=False)
    agent, shape, num_actions, device = script.set_up(args, expected["value"].shape[2])
    parts = {"agent": agent} | (
        {"bonus": script.Bonus(shape, num_actions, args, device)} if "bonus" in expected else {}
    )
    script.restore(folder, args, parts)
    actions = iter(expected["action"].T)
    monkeypatch.setattr(torch.Tensor, "multinomial", lambda *_: next(actions)[:, None])
    rollout = script.Player(agent, script.TensorEnvs(replace(args, seed=7))).play(30)
    assert expected["log_prob"].std() > 0.003  # far more than the tolerance
    assert_close(rollout.log_prob, expected["log_prob"], atol=1e-4, rtol=1e-4)
    assert_close(rollout.value, expected["value"], atol=1e-4, rtol=1e-4)
    if "bonus" in expected:
        saved = torch.load(folder / "checkpoint.pt")["bonus"]
        kept = {name: x for name, x in parts["bonus"].state_dict().items() if not name.startswith("multiplier.")}
        assert_close(kept, {name: x for name, x in saved.items() if not name.startswith("lifelong.")})
        monkeypatch.undo()
        if name == "inverse-thesis":  # it has no multiplier, so its bonus is the same too
            monkeypatch.setattr(script, "BFLOAT16", False)
            assert_close(parts["bonus"](rollout, 64)[0], expected["bonus"], atol=1e-3, rtol=1e-2)


@pytest.mark.parametrize("name", RUNS)
def test_it_evaluates_and_resumes_with_its_own_flags(name, frozen, tmp_path):
    folder = shutil.copytree(frozen / name, tmp_path / "run")
    old = summary(folder)
    script = importlib.import_module(old["method"])
    script.main(["--evaluate", str(folder)])
    for total in (96, 128):  # the second time from today's format
        script.main(["--resume", str(folder), "--total-timesteps", str(total)])
    new = summary(folder)
    assert (new["format_version"], new["steps"], new["final_episodes"]) == (2, 128, 4)
    assert {key for key, value in old["args"].items() if new["args"][key] != value} == {
        "total_timesteps",
        "run_dir",
        "resume",
    }
    assert new["args"]["old_frames"] and not new["args"]["norm_reward"]
    assert new["args"]["barrier_share"] == 0


def test_a_run_of_format_2_from_before_bonus_stride_keeps_its_large_embedding(tmp_path):
    script = importlib.import_module("ppo_lstm_ngu_inverse")
    run(script, tmp_path, *"--env-id LargeCue-v0 --bonus-stride 1 --replay-size 9 --embedding-updates 1".split())
    checkpoint = torch.load(tmp_path / "checkpoint.pt")
    checkpoint["args"]["num_fingerprints"] = checkpoint["args"].pop("bonus_stride")
    torch.save(checkpoint, tmp_path / "checkpoint.pt")
    script.main(["--resume", str(tmp_path), "--total-timesteps", "128"])
    assert (summary(tmp_path)["steps"], summary(tmp_path)["args"]["bonus_stride"]) == (128, 1)
