"""The PPO parts are the same text in all scripts (see test_scripts.py), so most are tested in one."""

import copy
import json

import numpy as np
import pytest
import torch
from conftest import DEVICES
from torch.testing import assert_close

import ppo_lstm as ppo


def player_for(env_id, device="cpu", seed=0, **flags):
    args = ppo.Args(env_id=env_id, **{"num_envs": 6} | flags)
    envs = ppo.make_envs(args)
    agent = ppo.Agent(envs.single_observation_space.shape, envs.single_action_space.n, 2, 2).to(device)
    return ppo.Player(agent, envs, [seed]), args


@pytest.fixture
def small_images(monkeypatch, script):
    """Leave the toy envs' 3 x 3 images as they are, so that the small networks get them."""
    monkeypatch.setattr(script, "image_frames", lambda env: env)


def test_gae_by_hand():
    # Row 0 runs on; in row 1 step 1 terminates; in row 2 step 1 is a time-out from a state worth 8.
    rewards = torch.tensor([[1.0, 2, 3]]).expand(3, 3)[:, :, None]
    values = torch.tensor([[1.0, 2, 4]]).expand(3, 3)[:, :, None]
    next_values = torch.tensor([[2.0, 4, 6], [2, 0, 6], [2, 8, 6]])[:, :, None]
    done = torch.tensor([[0, 0, 0], [0, 1, 0], [0, 1, 0]]).bool()
    advantages = ppo.gae(rewards, values, next_values, done, torch.tensor([0.5]), 0.5)
    assert advantages[:, :, 0].tolist() == [[1.625, 2.5, 2], [1, 0, 2], [2, 4, 2]]


def test_two_heads_with_one_discount_are_eq_4_4():
    (rewards, values, next_values), done = torch.randn(3, 4, 9, 2), torch.rand(4, 9) < 0.2
    apart = ppo.gae(rewards, values, next_values, done, torch.tensor([0.9, 0.9]), 0.8)
    summed = (x.sum(2, keepdim=True) for x in (rewards, values, next_values))
    assert_close(apart.sum(2), ppo.gae(*summed, done, torch.tensor([0.9]), 0.8)[:, :, 0])
    myopic = ppo.gae(rewards, values, next_values, done, torch.tensor([0.9, 0.0]), 0.8)
    assert_close(myopic, torch.stack([apart[:, :, 0], (rewards - values)[:, :, 1]], 2))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("end_rate", [0, 0.3, 1])
def test_unroll_equals_a_loop_over_the_lstm_equations(end_rate, device, float32):
    agent = ppo.Agent((5, 6, 3), 4, 2, 2).to(device)
    obs = torch.randint(256, (8, 5, 6, 3), dtype=torch.uint8)[torch.randint(8, (3, 7))].to(device)  # with repeats
    state = torch.randn(3, 2, agent.lstm.hidden_size, device=device)
    done = torch.rand(3, 7, device=device) < end_rate

    w_input, w_hidden, b_input, b_hidden = agent.lstm.parameters()
    (h, c), steps = state.unbind(1), []
    for t in range(7):
        x = agent.encoder(obs[:, t])
        i, f, g, o = (x @ w_input.T + b_input + h @ w_hidden.T + b_hidden).chunk(4, 1)
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        h = o.sigmoid() * c.tanh()
        steps.append(torch.cat(agent.heads(x, h), 1))
        h, c = h * ~done[:, t, None], c * ~done[:, t, None]
    expected, actual = torch.stack(steps, 1), torch.cat(agent.unroll(obs, done, state), 2)
    assert_close(actual, expected)
    weights = torch.randn_like(expected)
    gradients = [torch.autograd.grad((x * weights).sum(), list(agent.parameters())) for x in (actual, expected)]
    assert_close(*gradients, atol=1e-5, rtol=1e-4)


def test_close_view_is_centred_on_the_avatar():
    kinds = np.random.default_rng(0).integers(ppo.AVATAR, size=(20, 4, 6))
    for i in range(20):
        kinds[i, i % 4, i % 6] = ppo.AVATAR + i % 4
    frames = ppo.render(kinds, full_size=False)
    views = ppo.TwoViews((4, 6, 3), 2, 8).around_avatar(torch.from_numpy(frames))
    for i, frame in enumerate(frames):
        padded = np.pad(frame, [(2, 2), (2, 2), (0, 0)])
        np.testing.assert_array_equal(views[i], padded[i % 4 : i % 4 + 5, i % 6 : i % 6 + 5])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("preset", ["fast", "thesis"])
def test_replaying_a_rollout_gives_ratio_one(preset, device, float32):
    player, _ = player_for("clusters", device, preset=preset, max_episode_steps=5)
    torch.nn.init.normal_(player.agent.actor.weight, std=0.2)  # a uniform policy would pass whatever it saw
    player.play(7)
    rollout, _ = player.play(9)
    assert rollout.done.any() and rollout.state[:, 0].any()
    log_probs, values = player.agent.unroll(rollout.obs, rollout.done, rollout.state[:, 0])
    assert_close(log_probs.gather(2, rollout.action[:, :, None])[:, :, 0], rollout.log_prob, atol=1e-4, rtol=0)
    assert_close(values, rollout.value, atol=1e-4, rtol=0)


def test_ratio_stays_near_one_in_this_machines_precision():
    player, args = player_for("clusters", max_episode_steps=5)
    torch.nn.init.normal_(player.agent.actor.weight, std=0.2)
    rollout, _ = player.play(16)
    _, metrics = ppo.ppo_loss(player.agent, rollout, rollout.reward, rollout.value, args)
    assert metrics["losses/approx_kl"] < 1e-4 and metrics["losses/clipfrac"] == 0


@pytest.mark.parametrize("ratio, advantage, loss", [(2, 1, -1.2), (2, -1, 2), (0.5, 1, -0.5), (0.5, -1, 0.8)])
def test_clipped_loss_by_hand(ratio, advantage, loss, float32):
    player, args = player_for("clusters")
    torch.nn.init.zeros_(player.agent.actor.weight)
    rollout, _ = player.play(3)
    rollout = rollout._replace(log_prob=rollout.log_prob - np.log(ratio))
    total, _ = ppo.ppo_loss(player.agent, rollout, torch.full((6, 3), advantage), rollout.value + 1, args)
    assert total.item() == pytest.approx(loss + args.vf_coef - args.ent_coef * np.log(5), abs=1e-4)


def test_episode_ends(float32):
    """Across two rollouts: last frames, LSTM resets, bootstrap values and reported returns."""
    player, _ = player_for("Clock-v0", max_episode_steps=3)
    ages, state, endings = [0] * 6, player.state.clone(), set()
    for _ in range(2):
        rollout, episodes = player.play(10)
        bootstrap, expected_episodes = ppo.bootstrap_values(player.agent, rollout), []
        for t, env in np.ndindex(10, 6):
            step = ppo.Rollout(*(column[env, t] for column in rollout))
            assert (step.obs == 40 * ages[env]).all() and (step.next_obs == 40 * ages[env] + 40).all()
            assert_close(step.state, state[env])
            after = player.agent.step(step.obs[None], state[env, None])[2].detach()
            future = player.agent.step(step.next_obs[None], after)[1][0]
            ages[env] += 1
            assert step.terminated == (step.action == 1) and step.done == (step.terminated or ages[env] == 3)
            assert_close(bootstrap[env, t], 0 * future if step.terminated else future)
            state[env] = after[0]
            if step.done:
                expected_episodes.append((env, ages[env], ages[env]))
                endings.add(bool(step.terminated))
                ages[env], state[env] = 0, 0
        assert episodes == expected_episodes
    assert endings == {True, False}


def test_adjacent_seeds_share_no_env():
    def layouts(seed):
        return {frame.numpy().tobytes() for frame in player_for("MiniGrid-DoorKey-16x16-v0", seed=seed)[0].obs}

    assert layouts(1) == layouts(1) and len(layouts(1) | layouts(2)) == 12


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
def test_cuda_loss_matches_cpu(float32):
    player, args = player_for("clusters", max_episode_steps=5)
    rollout, _ = player.play(16)
    targets = torch.randn(6, 16), torch.randn(6, 16, 2)
    on_gpu = copy.deepcopy(player.agent).cuda(), ppo.Rollout(*(x.cuda() for x in rollout)), *(x.cuda() for x in targets)
    expected = ppo.ppo_loss(player.agent, rollout, *targets, args)
    assert_close(ppo.ppo_loss(*on_gpu, args), expected, check_device=False, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("env_id", ["Cue-v0", "DelayedCue-v0"])
def test_learns_and_plays_as_well_after_reloading(script, env_id, small_images, tmp_path):
    """Chance is 0.5, and so is the best that an agent without memory can do when the cue is delayed."""
    flags = "--num-envs 32 --num-steps 10 --total-timesteps 12000 --view-radius 1 --max-episode-steps 9"
    script.main(["--env-id", env_id, "--run-dir", str(tmp_path), *flags.split()])
    assert json.loads((tmp_path / "summary.json").read_text())["final_return"] > 0.9
    assert np.mean(script.evaluate(script.parse_args(["--evaluate", str(tmp_path)]), str(tmp_path))) > 0.85


def test_full_size_networks_learn_with_the_fast_values(tmp_path):
    flags = "--env-id Cue-v0 --num-envs 16 --num-steps 4 --total-timesteps 1000"
    ppo.main(["--run-dir", str(tmp_path), *flags.split()])
    assert json.loads((tmp_path / "summary.json").read_text())["final_return"] > 0.9
