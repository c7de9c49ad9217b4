import ctypes.util
import importlib.util
import json
import os
import subprocess
import sys
from collections import Counter

import misa
import misa_linear as linear
import numpy as np
import pytest
import torch
from conftest import DEVICES

TINY = "--episodes 2 --test-episodes 1 --max-episode-steps 4 --updates 2 --batch-size 2 --width 8 --expert-episodes 2"


def run(script, folder, flags=""):
    script.main([*flags.split(), "--run-dir", str(folder)])
    return json.loads((folder / "summary.json").read_text())


def samples(seed, **flags):
    return linear.simulate(linear.Args(**flags), np.random.default_rng(seed))


@pytest.mark.parametrize("family", ["parents", "chain"])
def test_linear_misa_is_right_in_90_of_100_seeds_and_never_wrong(family):
    answers = Counter(str(linear.reward_ancestors(*samples(seed, env_id=family), 0.05)) for seed in range(1, 101))
    assert answers["[0, 1]"] >= 90 and set(answers) <= {"[0, 1]", "None"}


def test_the_chain_needs_the_recursion():
    x, _, reward = samples(1, env_id="chain")
    assert linear.icp(x, reward, 0.01) == {1}


def test_icp_agrees_with_the_causalicp_package():
    causalicp = pytest.importorskip("causalicp")
    answers = set()
    for seed in range(12):
        x, next_x, reward = samples(seed, episodes=3 + seed, episode_steps=4)
        for target in (reward, next_x[:, :, 0], next_x[:, :, 2], np.random.default_rng(seed).normal(size=reward.shape)):
            theirs = causalicp.fit(list(np.dstack([x, target])), 3, alpha=0.1, verbose=False)
            assert linear.icp(x, target, 0.1) == theirs.estimate
            answers.add(str(theirs.estimate))
    assert answers >= {"None", "set()", "{0}", "{0, 1}"}


def test_linear_summary_and_violation(tmp_path, monkeypatch):
    summary = run(linear, tmp_path / "default")
    assert summary["variables"] == ["x1", "x2"] and summary["error_at_200/misa"] == pytest.approx(1, abs=0.1)
    x, next_x, reward = samples(1)
    monkeypatch.setattr(linear, "simulate", lambda *_: (x, next_x, reward * [[1], [1], [9]]))  # its mechanism differs
    assert run(linear, tmp_path / "violated")["variables"] is None
    assert (tmp_path / "violated/intervention.png").exists()


def test_error_under_intervention_is_that_of_forced_samples():
    (x, _, reward), test = samples(1, episodes=5), samples(2)
    weights, intercept = linear.regress(x, reward, [0, 1, 2])
    forced = test[0] * [1, 1, 0] + [0, 0, 50]
    expected = np.mean((forced @ weights + intercept - test[2]) ** 2)
    assert linear.errors_under_intervention(x, reward, [0, 1, 2], test, [50]) == pytest.approx([expected])


def agent_and_batch(flags):
    args = misa.parse_args([*flags.split(), "--no-cuda", "--max-episode-steps", "10"])
    data = misa.Replay(misa.make_envs(args)[0], 1, args)
    data.play(None)
    return (misa.SAC if args.task == "sac" else misa.Agent)(data, args), data.sample(8)


def reached(module):
    return {name.split(".")[0] for name, p in module.named_parameters() if p.grad is not None and p.grad.any()}


def test_irm_penalty_is_the_squared_slope_in_each_env():
    guess, target, w = torch.randn(3, 8, 2), torch.randn(3, 8, 2), torch.ones([], requires_grad=True)
    slopes = [torch.autograd.grad((w * g - t).square().mean(), w)[0] for g, t in zip(guess, target, strict=True)]
    expected = (guess - target).square().mean() + 2 * torch.stack(slopes).square().mean()
    torch.testing.assert_close(misa.task_error(guess, target, misa.Args(method="irm", irm_coef=2)), expected)


def test_classifier_and_abstraction_each_get_only_their_own_gradient():
    agent, _ = agent_and_batch("")
    classifier, s = agent.model.classifier, torch.randn(3, 8, 16, requires_grad=True)
    logits, envs = classifier(s).flatten(0, 1), torch.arange(3).repeat_interleave(8)
    entropy = torch.distributions.Categorical(logits=logits).entropy().mean()
    expected = torch.autograd.grad(-agent.args.confusion_coef * entropy, s, retain_graph=True)
    expected += torch.autograd.grad(torch.nn.functional.cross_entropy(logits, envs), [*classifier.parameters()])
    actual = torch.autograd.grad(agent.model.adversarial_loss(s), [s, *classifier.parameters()])
    torch.testing.assert_close(actual, expected)


def test_the_adversarial_loss_is_added_to_the_models():
    agent, batch = agent_and_batch("")
    agent.model.adversarial_loss = lambda s: 0
    without = agent.loss(batch).item()
    agent.model.adversarial_loss = lambda s: 5
    assert agent.loss(batch).item() == pytest.approx(without + 5)


def test_held_out_scores_are_from_an_environment_that_training_never_saw(tmp_path, monkeypatch):
    def score(agent, data, test, *_):
        return {"shared": len({env.index for env in data.envs} & {env.index for env in test.envs})}

    monkeypatch.setattr(misa, "score", score)
    summary = run(misa, tmp_path, TINY)
    assert (summary["train/shared"], summary["held_out/shared"]) == (3, 0)


def test_the_full_objective_trains_every_part():
    agent, batch = agent_and_batch("--task sac")
    agent.loss(batch).backward()
    assert reached(agent) == {"encoder", "model", "actor", "critics", "log_temperature"}
    assert reached(agent.model) == {"dynamics", "reward", "decoder", "own_encoders", "own_dynamics", "classifier"}


def test_sac_log_density_is_that_of_a_squashed_gaussian():
    (agent, _), s = agent_and_batch("--task sac"), torch.randn(50, 16)
    (action, log_density), (mean, spread) = agent.draw(s), agent.actor(s).chunk(2, 1)
    normal = torch.distributions.Normal(mean, (3.5 * spread.tanh() - 1.5).exp())
    squashed = torch.distributions.TransformedDistribution(normal, torch.distributions.TanhTransform())
    torch.testing.assert_close(log_density, squashed.log_prob(action), atol=1e-3, rtol=1e-3)


def test_environments_share_their_physics_and_differ_in_the_view():
    (envs, held_out), validation = misa.make_envs(misa.Args()), misa.make_envs(misa.Args(validation=True))[1]
    for bias, env in zip([-1, 0, 1, -3, 3], [*envs, validation, held_out], strict=True):
        assert env.reset() == pytest.approx([*env.state, *(2 * env.state[1:] + bias)], abs=1e-6)
    for method, greys in [("misa", 3), ("single", 2)]:
        envs, held_out = misa.make_envs(misa.Args(view="background", method=method))
        assert len({env.reset()[0, 0, 0] for env in [*envs, held_out]}) == greys


def test_a_replayed_step_is_one_step_of_the_pendulum():
    _, batch = agent_and_batch("")
    (cos, sin, speed), torque = batch.obs[..., :3].unbind(2), 2 * batch.action[..., 0]
    torch.testing.assert_close(batch.next_obs[..., 2], (speed + (15 * sin + 3 * torque) * 0.05 / 8).clamp(-1, 1))
    torch.testing.assert_close(batch.reward, -0.1 * (torch.atan2(sin, cos) ** 2 + 6.4 * speed**2 + 0.001 * torque**2))


def test_misa_does_not_collapse_and_predicts_a_new_environment_better_than_pooling(tmp_path):
    flags = "--updates 700 --episodes 10 --test-episodes 2 --no-cuda --method"
    ours, pooled = (run(misa, tmp_path / method, f"{flags} {method}") for method in ("misa", "pooled"))
    assert ours["held_out/latent_error"] / ours["held_out/relative_error"] > 0.1  # the latent's variance
    assert ours["held_out/reward_error"] < pooled["held_out/reward_error"] / 2


def test_imitation_and_sac_learn(tmp_path):
    flags = "--method pooled --test-episodes 3 --episodes 10"
    imitation = run(misa, tmp_path / "imitation", f"{flags} --task imitation --updates 500")
    assert imitation["train/expert_return"] > -300 and imitation["train/action_error"] < 0.06
    assert run(misa, tmp_path / "sac", f"{flags} --task sac --updates 2500")["train/return"] > -600  # at random, -1200


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("method", ["misa", "single", "irm"])
@pytest.mark.parametrize("task", ["model --view background", "imitation", "sac"])
def test_every_method_runs(task, method, device, tmp_path):
    summary = run(misa, tmp_path, f"--task {task} --method {method} {TINY} --{'no-' * (device == 'cpu')}cuda")
    assert np.isfinite(summary["held_out/probe_error" if "model" in task else "final_return"])


@pytest.mark.skipif(not importlib.util.find_spec("dm_control"), reason="dm-control is an optional extra")
@pytest.mark.parametrize("task, env_id", [("sac", "cartpole-swingup"), ("imitation", "cheetah-run")])
def test_deepmind_control_runs(task, env_id, tmp_path):
    if task != "sac" and not ctypes.util.find_library("OSMesa"):
        pytest.skip("MuJoCo needs OSMesa to draw here")
    command = [sys.executable, misa.__file__, "--task", task, "--env-id", env_id, *TINY.split(), "--run-dir", tmp_path]
    subprocess.run(command, check=True, env=os.environ | ({} if task == "sac" else {"MUJOCO_GL": "osmesa"}))
    weights = torch.load(tmp_path / "agent.pt")
    assert weights["encoder.0.weight"].shape[1] == (5 + 2 if task == "sac" else 9)  # state and distractor, or 3 images
    assert len(weights["actor.4.bias"]) == (2 * 1 if task == "sac" else 6)  # mean and spread of 1 motor, or 6 motors


@pytest.mark.skipif(not importlib.util.find_spec("dm_control"), reason="dm-control is an optional extra")
@pytest.mark.skipif(not ctypes.util.find_library("OSMesa"), reason="MuJoCo needs OSMesa to draw here")
def test_the_four_cameras_see_one_pose_differently():
    code = "import misa; world = misa.Control(misa.Args(env_id='cheetah-run', view='camera'), 0); world.reset()\n"
    code += "print(len({world.image(camera).tobytes() for camera in misa.CAMERAS * 2}))"
    environment = os.environ | {"MUJOCO_GL": "osmesa", "PYTHONPATH": os.path.dirname(misa.__file__)}
    assert subprocess.check_output([sys.executable, "-c", code], env=environment, text=True) == "4\n"


@pytest.mark.parametrize(
    "flags, message",
    [
        ("--view camera", "DeepMind"),
        ("--episodes 99999999", "memory-limit"),
        ("--env-id a-b", "pip install dm-control"),
    ],
)
def test_errors_name_their_cause(flags, message, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "dm_control.suite", None)
    monkeypatch.setenv("MUJOCO_GL", "disable")
    with pytest.raises(SystemExit, match=message):
        run(misa, tmp_path / "run", flags)
    assert not (tmp_path / "run").exists()
