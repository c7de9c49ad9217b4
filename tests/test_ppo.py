"""The PPO parts are the same text in all scripts (see test_scripts.py), so most are tested in one."""

import copy
import json

import conftest
import numpy as np
import pytest
import torch
from conftest import DEVICES
from torch.testing import assert_close

import ppo_lstm as ppo


def player_for(env_id, device="cpu", **flags):
    return conftest.player_for(ppo, device, env_id=env_id, **flags)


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
    agent = ppo.Agent(ppo.Encoder((5, 6, 3), 2), 4, 2).to(device)
    torch.nn.init.normal_(agent.critic.weight, std=0.1)
    avatar = torch.randint(4, (3, 7, 3), device=device)
    obs = torch.randint(256, (8, 5, 6, 3), dtype=torch.uint8)[torch.randint(8, (3, 7))].to(device)  # with repeats
    state = torch.randn(3, 2, agent.lstm.hidden_size, device=device)
    done = torch.rand(3, 7, device=device) < end_rate

    w_input, w_hidden, b_input, b_hidden = agent.lstm.parameters()
    (h, c), steps = state.unbind(1), []
    for t in range(7):
        x = agent.encoder(obs[:, t], avatar[:, t])
        i, f, g, o = (x @ w_input.T + b_input + h @ w_hidden.T + b_hidden).chunk(4, 1)
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        h = o.sigmoid() * c.tanh()
        steps.append(torch.cat(agent.heads(x, h), 1))
        h, c = h * ~done[:, t, None], c * ~done[:, t, None]
    expected, actual = torch.stack(steps, 1), torch.cat(agent.unroll(obs, avatar, state, done), 2)
    assert_close(actual, expected)
    weights = torch.randn_like(expected)
    gradients = [torch.autograd.grad((x * weights).sum(), list(agent.parameters())) for x in (actual, expected)]
    assert_close(*gradients, atol=1e-5, rtol=1e-4)


def test_close_view_is_centred_on_the_avatar_and_turns_with_it():
    frames = torch.randint(256, (24, 4, 6, 3), dtype=torch.uint8)
    avatars = torch.tensor([[i % 4, i % 6, i // 6] for i in range(24)])
    for view, frame, (row, column, turns) in zip(ppo.close_view(frames, avatars, 2), frames, avatars, strict=True):
        square = np.pad(frame, [(2, 2), (2, 2), (0, 0)])[row : row + 5, column : column + 5]
        np.testing.assert_array_equal(view, np.rot90(square, turns))


def test_what_is_in_front_of_a_minigrid_avatar_is_always_at_one_place_in_its_view():
    player, _ = player_for("MiniGrid-Empty-5x5-v0")
    rollout = player.play(40)
    ahead = ppo.close_view(rollout.obs.flatten(0, 1), rollout.avatar.flatten(0, 1), 1)[:, 1, 2]
    walked = (rollout.avatar != rollout.next_avatar)[:, :, :2].any(2).flatten()
    blocked = (ahead == torch.tensor(player.envs.envs.metadata["wall"])).all(1)
    forward = rollout.action.flatten() == 2
    assert len(rollout.avatar[forward.view(6, 40)][:, 2].unique()) == 4 and blocked[forward].any()
    assert torch.equal(walked[forward], ~blocked[forward])


def test_shades_add_up_to_the_pixel_and_colours_are_counted():
    frames = torch.randint(256, (2, 3, 4, 3), dtype=torch.uint8)
    shades = ppo.Shades()(frames).unflatten(1, (3, 8))
    assert_close((shades * torch.arange(1, 9)[:, None, None] / 8).sum(2), ppo.pixels(frames))
    frames[:] = 0
    frames[1, 0, :3] = torch.tensor([255, 64, 0])
    assert {i: n for i, n in enumerate((4 * ppo.colour_counts(frames))[1].tolist()) if n} == {0: 8, 52: 3}


@pytest.mark.parametrize("view", ["near", "whole", "counts"])
def test_each_view_reaches_the_features(view):
    encoder = ppo.Encoder((9, 9, 3), 1)
    features = encoder(torch.randint(256, (2, 9, 9, 3), dtype=torch.uint8), torch.ones(2, 3, dtype=torch.long))
    assert torch.autograd.grad(features.sum(), getattr(encoder, view)[-1].weight)[0].any()


def test_a_new_agent_expects_nothing():
    args = ppo.Args()
    assert not ppo.Player(ppo.set_up(args, 2)[0], ppo.TensorEnvs(args)).play(2).value.any()


def test_reward_scale_by_hand():
    def rollout(rewards, done):
        return ppo.Rollout(*[None] * 9, torch.tensor([rewards]), None, torch.tensor([done]).bool())

    scale = ppo.RewardScale(0.5)
    assert scale(rollout([0.0, 0], [0, 0])).tolist() == [[0, 0]]
    assert scale(rollout([-4.0, -2, -4], [0, 1, 0])).tolist() == [[-4, -2, -4]]  # the first episode's return is -5
    assert scale(rollout([1.0], [0])).tolist() == [[1]]  # the largest so far, not the latest


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("preset", ["fast", "thesis"])
def test_replaying_a_rollout_gives_ratio_one(preset, device, float32):
    player, _ = player_for("clusters", device, preset=preset, max_episode_steps=5)
    torch.nn.init.normal_(player.agent.actor.weight, std=0.2)  # a uniform policy would pass whatever it saw
    player.play(7)
    rollout = player.play(9)
    assert rollout.done.any() and rollout.state[:, 0].any()
    log_probs, values = player.agent.unroll(rollout.obs, rollout.avatar, rollout.state[:, 0], rollout.done)
    assert_close(log_probs.gather(2, rollout.action[:, :, None])[:, :, 0], rollout.log_prob, atol=1e-4, rtol=0)
    assert_close(values, rollout.value, atol=1e-4, rtol=0)


def test_ratio_stays_near_one_in_this_machines_precision():
    player, args = player_for("clusters", max_episode_steps=5)
    torch.nn.init.normal_(player.agent.actor.weight, std=0.2)
    player.play(3)  # so that the next rollout starts in the middle of an episode
    rollout = player.play(16)
    _, metrics = ppo.ppo_loss(player.agent, rollout, rollout.reward, rollout.value, args)
    assert metrics["losses/approx_kl"] < 1e-4 and metrics["losses/clipfrac"] == 0


@pytest.mark.parametrize("ratio, advantage, loss", [(2, 1, -1.2), (2, -1, 2), (0.5, 1, -0.5), (0.5, -1, 0.8)])
def test_clipped_loss_by_hand(ratio, advantage, loss, float32):
    player, args = player_for("clusters")
    torch.nn.init.zeros_(player.agent.actor.weight)
    rollout = player.play(3)
    rollout = rollout._replace(log_prob=rollout.log_prob - np.log(ratio))
    total, _ = ppo.ppo_loss(player.agent, rollout, torch.full((6, 3), advantage), rollout.value + 1, args)
    assert total.item() == pytest.approx(loss + args.vf_coef - args.ent_coef * 0.7 * np.log(5), abs=1e-4)


def test_an_action_that_has_died_out_comes_back():
    """Its gradient under entropy alone would be next to nothing."""
    player, args = player_for("clusters")
    player.agent.actor.bias.data[0] = -15
    rollout = player.play(3)
    ppo.ppo_loss(player.agent, rollout, torch.zeros(6, 3), rollout.value, args)[0].backward()
    assert player.agent.actor.bias.grad[0] == pytest.approx(-args.ent_coef * args.barrier_share / 5, rel=0.01)


@pytest.mark.parametrize("norm_adv", [False, True])
def test_update_passes_every_row_with_its_own_targets(norm_adv, monkeypatch):
    flags = dict(update_epochs=2, num_minibatches=3, max_grad_norm=1e-3, learning_rate=2e-3)
    player, args = player_for("clusters", norm_adv=norm_adv, **flags)
    agent, rollout, calls, loss = player.agent, player.play(5), [], ppo.ppo_loss
    monkeypatch.setattr(ppo, "ppo_loss", lambda *inputs: calls.append(inputs[1:4]) or loss(*inputs))
    rollout, rewards = rollout._replace(reward=torch.arange(6)), torch.randn(6, 5, 2)  # `reward` now names the row
    ppo.ppo_update(agent, torch.optim.Adam(agent.parameters()), rollout, rewards, torch.zeros(2), args)
    expected = (rewards - rollout.value).sum(2)
    expected = (expected - expected.mean()) / expected.std(correction=0) if norm_adv else expected
    assert len(calls) == 6 and torch.cat([batch.reward for batch, _, _ in calls]).bincount().tolist() == [2] * 6
    for batch, advantages, returns in calls:
        assert_close((advantages, returns), (expected[batch.reward], rewards[batch.reward]))
    assert torch.nn.utils.get_total_norm([x.grad for x in agent.parameters()]) == pytest.approx(1e-3, rel=0.01)


def test_episode_ends(float32):
    """Across two rollouts: last frames, LSTM resets, bootstrap values and reported returns."""
    player, _ = player_for("Clock-v0", max_episode_steps=3)
    ages, state, endings = [0] * 6, player.state.clone(), set()
    for _ in range(2):
        rollout, episodes = player.play(10), player.envs.take_episodes()
        bootstrap, expected_episodes = ppo.bootstrap_values(player.agent, rollout), []
        for t, env in np.ndindex(10, 6):
            step = ppo.Rollout(*(column[env, t] for column in rollout))
            assert (step.obs == 40 * ages[env]).all() and (step.next_obs == 40 * ages[env] + 40).all()
            assert_close(step.state, state[env])
            after = player.agent.step(step.obs[None], step.avatar[None], state[env, None])[2].detach()
            future = player.agent.step(step.next_obs[None], step.avatar[None], after)[1][0]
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


@pytest.mark.parametrize("env_id", ["empty", "Corridor-v0"])
def test_the_last_frame_of_an_episode_comes_with_its_own_avatar(env_id):
    rollout = player_for(env_id, max_episode_steps=4)[0].play(16)
    rows, columns, _ = rollout.next_avatar.flatten(0, 1).T
    colours = rollout.next_obs.flatten(0, 1)[torch.arange(96), rows, columns]
    assert (colours == {"empty": 255, "Corridor-v0": 10}[env_id]).all()
    assert (rollout.next_avatar[rollout.done] != rollout.avatar[0, 0]).any()


def test_adjacent_seeds_share_no_env():
    def layouts(seed):
        return {frame.numpy().tobytes() for frame in player_for("MiniGrid-DoorKey-16x16-v0", seed=seed)[0].envs.obs}

    assert layouts(1) == layouts(1) and len(layouts(1) | layouts(2)) == 12


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
def test_cuda_loss_matches_cpu(float32):
    player, args = player_for("clusters", max_episode_steps=5)
    rollout = player.play(16)
    targets = torch.randn(6, 16), torch.randn(6, 16, 2)
    on_gpu = copy.deepcopy(player.agent).cuda(), ppo.Rollout(*(x.cuda() for x in rollout)), *(x.cuda() for x in targets)
    expected = ppo.ppo_loss(player.agent, rollout, *targets, args)
    assert_close(ppo.ppo_loss(*on_gpu, args), expected, check_device=False, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("env_id", ["Cue-v0", "DelayedCue-v0"])
def test_learns_and_plays_as_well_after_reloading(script, env_id, tmp_path):
    """Chance is 0.5, and so is the best that an agent without memory can do when the cue is delayed."""
    flags = "--num-envs 32 --num-steps 10 --total-timesteps 12000 --max-episode-steps 9"
    script.main(["--env-id", env_id, "--run-dir", str(tmp_path), *flags.split()])
    assert json.loads((tmp_path / "summary.json").read_text())["final_return"] > 0.9
    assert np.mean(script.evaluate(script.parse_args(["--evaluate", str(tmp_path)]), str(tmp_path))) > 0.85


def test_full_size_networks_learn_with_the_fast_values(tmp_path):
    flags = "--env-id LargeCue-v0 --num-envs 16 --num-steps 4 --total-timesteps 1000"
    ppo.main(["--run-dir", str(tmp_path), *flags.split()])
    assert json.loads((tmp_path / "summary.json").read_text())["final_return"] > 0.9


def test_repeated_frames_are_encoded_once_with_the_same_outputs_and_gradients(script, float32):
    network, sizes = script.LargeEncoder().layers, []
    network.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    frames = torch.randint(256, (3, 84, 84, 3), dtype=torch.uint8)[[2, 0, 2, 1, 0]]
    outputs = script.once_each(network, frames), network(frames)
    gradients = [torch.autograd.grad(output.mean(1) @ torch.arange(5.0), network[1].weight) for output in outputs]
    assert sizes == [3, 5]
    torch.testing.assert_close(*outputs, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)
