import math

import numpy as np
import pytest
import torch
from conftest import DEVICES, player_for, run
from torch.testing import assert_close

import ppo_lstm_ngu_cen as cen
import ppo_lstm_ngu_inverse as inverse

CPU = torch.device("cpu")


def algorithm_2(embeddings, done, k, capacity):
    """One step and one env at a time. The running mean takes in all envs' distances of a step before it is used."""
    memories, history, bonus = [[] for _ in done], [], np.ones(done.shape)
    for t in range(done.shape[1]):
        nearest = {}
        for env, memory in enumerate(memories):
            if len(memory) >= k:
                nearest[env] = sorted(((embeddings[env, t] - entry) ** 2).sum() for entry in memory)[:k]
                history += nearest[env]
        for env, distances in nearest.items():
            scaled = [max(d / np.mean(history) - 0.008, 0) if d else 0 for d in distances]
            s = math.sqrt(sum(0.01 / (0.01 + d) for d in scaled)) + 0.001
            bonus[env, t] = 0 if s > 8 else 1 / s
        for env in range(len(memories)):
            memories[env] = [] if done[env, t] else [*memories[env], embeddings[env, t]][-capacity:]
    return bonus


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("seed", range(8))
def test_bonus_equals_algorithm_2(seed, device):
    rng = np.random.default_rng(seed)
    k, rollout = rng.choice([1, 3, 10]), rng.choice([1, 4, 15, 60])
    embeddings = (rng.normal(size=(12, 5)) + 10)[rng.integers(12, size=(3, 60))].astype(np.float32)  # with revisits
    done = rng.random((3, 60)) < [[0], [0.05], [0.3]]
    capacity = 100 if seed % 2 else 12
    episodic = cen.EpisodicBonus(3, 5, int(k), capacity).to(device)
    chunks = zip(*(torch.tensor(x, device=device).split(int(rollout), 1) for x in (embeddings, done)), strict=True)
    actual = torch.cat([episodic(*chunk) for chunk in chunks], 1)
    np.testing.assert_allclose(actual.cpu(), algorithm_2(embeddings, done, k, capacity), rtol=1e-3)


@pytest.mark.parametrize("k, familiar", [(10, 1 / (math.sqrt(10) + 0.001)), (70, 0)])
def test_empty_memory_and_zero_mean_distance_give_no_spike(k, familiar):
    bonus = cen.EpisodicBonus(1, 4, k)(torch.full((1, 80, 4), 3.3), torch.zeros(1, 80, dtype=torch.bool))
    assert bonus[0].tolist() == pytest.approx([1] * k + [familiar] * (80 - k))


def test_bonus_arrives_at_the_novel_step():
    embeddings = torch.zeros(1, 30, 4)
    embeddings[0, 20] = 1
    assert cen.EpisodicBonus(1, 4, 3)(embeddings, torch.zeros(1, 30, dtype=torch.bool)).argmax() == 20


@pytest.mark.parametrize("power, cap", [(0, 9), (0.5, 9), (1, 2)])
def test_lifelong_multiplier_equals_counting(power, cap):
    lifelong, kinds, counts = cen.LifelongMultiplier(32, power, cap), torch.randn(9, 32), np.zeros(9)
    for _ in range(5):
        drawn = (0.5 ** torch.arange(9.0)).multinomial(200, replacement=True)
        counts = 0.98 * counts + np.bincount(drawn, minlength=9)
        rarity = counts[drawn] ** -float(power)
        np.testing.assert_allclose(lifelong(kinds[drawn, None]), np.minimum(rarity / rarity.mean(), cap), rtol=1e-4)


def test_fingerprints_tell_steps_apart_by_scene_stage_event_and_news():
    frames, mask = torch.full((10, 2, 4, 4, 3), 50, dtype=torch.uint8), torch.ones(10, 2, 4, 4, dtype=torch.bool)
    before, after = frames.unbind(1)
    after[[0, 3, 4, 5, 6, 7, 8], 0, 1] = after[1, 1, 0] = 200  # the same thing appears, here and there
    after[2, 0, 1] = torch.tensor([200, 200, 201])  # a faintly different thing
    before[3, 0, 0] = 200  # the first thing, which only moved
    frames[4, :, 2, 2] = 200  # the first thing, beside another of its kind
    after[5, 2, 2], mask[5, 1, 2, 1:] = 99, False  # the first thing, and something masked with the floor around it
    before[6, 2, 2], mask[6, 0, 2, 2] = 99, False  # the first thing, after something masked
    mask[7, 1, 0, 1] = False  # the first thing, masked
    after[8, 2, 2] = 99  # the first thing and another
    after[9, 0, :2] = 200  # two of the first thing
    same = [(torch.cdist(x[:1], x)[0] < 1).tolist() for x in cen.fingerprints(frames, mask, 32).unbind(1)]
    assert same == [
        [1, 0, 0, 1, 0, 1, 1, 0, 0, 0],
        [1, 1, 0, 1, 0, 1, 1, 0, 0, 0],
        [1, 1, 0, 0, 1, 1, 1, 0, 0, 0],
        [1, 1, 0, 0, 0, 1, 1, 0, 0, 1],
    ]


@pytest.mark.parametrize("balance, share", [(0, 0.05), (1, 0.5)])
def test_replay_keeps_the_latest_and_weighs_actions_equally(balance, share):
    replay = cen.Replay(100, (1, 1, 3), balance, CPU)
    for start, stop in [(0, 30), (30, 170), (170, 200)]:  # wraps round, and once gets more than it holds
        ids = torch.arange(start, stop)
        obs = ids.byte().view(-1, 1, 1, 1).expand(-1, 1, 1, 3)
        replay.add(obs, ids, obs + 1, torch.where(ids % 20 == 0, 0.05, 0.95).log())
        obs, ids, next_obs, weight = replay.sample(20_000)
        assert set(ids.tolist()) == set(range(max(stop - 100, 0), stop))
    assert (obs[:, 0, 0, 0] == ids).all() and (next_obs == obs + 1).all()
    assert (weight * (ids % 20 == 0)).mean() == pytest.approx(share, abs=0.02)


def lamp_world(count):
    """One row of three lamps. Lamp 0 always comes on, lamp 1 only under action 0 of 4, lamp 2 never."""
    obs, action = torch.zeros(count, 1, 3, 3, dtype=torch.uint8), torch.arange(count) % 4
    obs[:, 0, range(3), range(3)] = 51
    next_obs = obs.clone()
    next_obs[:, 0, 0] += 102
    next_obs[action == 0, 0, 1] += 204
    return obs, action, next_obs


@pytest.mark.parametrize("habit", [0, 600])
def test_cen_finds_the_effects_of_eq_3_12_whatever_the_policy(habit, float32):
    model, replay = cen.CEN((1, 3, 3), 4, cen.Args(embed="latent")), cen.Replay(1000, (1, 3, 3), 1, CPU)
    obs, action, next_obs = (torch.cat([x, x[:1].repeat_interleave(habit, 0)]) for x in lamp_world(400))
    replay.add(obs, action, next_obs, (action.bincount() / len(action)).log()[action])
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, 600)
    for _ in range(600):
        cen.descend(optimizer, model.loss(*replay.sample(64))[0])
        schedule.step()
    controlled, normal = (effect.mean(1)[:, 0] for effect in model.effects(*lamp_world(4)[:2]))
    assert_close(normal, torch.tensor([[0.4, 0.2, 0]] * 4), atol=0.03, rtol=0)
    assert_close(controlled, torch.tensor([[0, 0.6, 0]] + [[0, -0.2, 0]] * 3), atol=0.03, rtol=0)


def trained_on(world, shape, num_actions):
    model = cen.CEN(shape, num_actions, cen.Args())
    optimizer = torch.optim.Adam(model.parameters(), 5e-3)
    for _ in range(300):
        cen.descend(optimizer, model.loss(*world(32), torch.ones(32))[0])
    return model


def test_the_mask_keeps_a_dark_avatar_and_a_first_event_and_drops_a_bright_flicker():
    def world(count):
        """Actions 0 to 2 of 4 move the avatar along row 0, so it normally changes. Row 4 is noise."""
        obs, action = torch.zeros(count, 5, 5, 3, dtype=torch.uint8), torch.arange(count) % 4
        obs[:, 0, 0], obs[:, 2, 4, 0] = 30, 77
        next_obs = obs.clone()
        next_obs[action < 3, 0, :2] = obs[action < 3, 0, :2].flip(1)
        obs[:, 4], next_obs[:, 4] = torch.randint(100, 256, (2, count, 5, 3))
        return obs, action, next_obs

    model, (obs, action, next_obs) = trained_on(world, (5, 5, 3), 4), world(4)
    next_obs[1, 2, 4] = 0  # nothing has ever happened there
    quiet = (torch.arange(5) < 4)[:, None].expand(4, 2, 5, 5)
    assert_close(model(obs, action, next_obs), cen.fingerprints(torch.stack([obs, next_obs], 1), quiet, 32))


def test_the_mask_keeps_an_avatar_that_cannot_rest_and_drops_a_spider_that_moves_alike():
    def world(count):
        """Both must step to a neighbouring cell: the avatar by the action, and the spider at random."""
        moves, action = torch.tensor([[0, 1], [1, 0], [0, -1], [-1, 0]]), torch.arange(count) % 4
        frames = torch.zeros(2, count, 8, 8, 3, dtype=torch.uint8)
        for colour, move in [(0, moves[action]), (1, moves[torch.randint(4, (count,))])]:
            start = torch.randint(1, 3, (count, 2)) + 4 * colour
            frames[0, range(count), *start.T, colour] = frames[1, range(count), *(start + move).T, colour] = 255
        return frames[0], action, frames[1]

    model, (obs, action, next_obs) = trained_on(world, (8, 8, 3), 4), world(16)
    mask = model.mask(torch.stack([obs, next_obs], 1), action)[:, 1]
    assert mask[next_obs[..., 0] > 0].all() and not mask[next_obs[..., 1] > 0].any()


def test_a_slip_of_cen_is_outvoted_but_a_distractor_hides_nothing_of_its_colour(monkeypatch):
    frames = torch.zeros(4, 2, 1, 4, 3, dtype=torch.uint8)
    frames[:, :, 0, 1:] = 200  # a door, and then three alike
    chances = torch.zeros(8, 3, 1, 4)
    chances[:, 0, 0, 2:] = 0.8  # two of those flicker
    chances[5, 0, 0, 0] = 0.9  # and once the door seems to
    monkeypatch.setattr(cen, "once_each", lambda *_: chances)
    mask = cen.CEN((1, 4, 3), 2, cen.Args()).mask(frames, torch.zeros(4).long())
    assert mask.view(8, 4).tolist() == [[True, True, False, False]] * 8


def test_a_rare_colour_weighs_more_in_cens_loss():
    obs = torch.zeros(2, 1, 5, 3, dtype=torch.uint8)
    obs[0, 0, 0] = 9
    rare, common = obs.clone(), obs.clone()
    rare[0, 0, 0] = common[1, 0, 0] = 1
    model = cen.CEN((1, 5, 3), 2, cen.Args())
    model.effects = lambda *_: torch.zeros(2, 2, 3, 1, 5)
    losses = [model.loss(obs, torch.zeros(2).long(), after, torch.ones(2))[0] for after in (rare, common)]
    assert losses[0] / losses[1] == pytest.approx(3)


@pytest.mark.parametrize("flags, side", [({}, 21), ({"preset": "thesis", "replay_size": 9}, 84)])
def test_the_bonus_thins_large_frames_unless_it_is_the_thesis_one(flags, side):
    bonus = cen.Bonus((84, 84, 3), 4, cen.Args(**flags), CPU)
    assert bonus.replay.columns[0].shape[1:] == (side, side, 3)
    assert any(isinstance(layer, torch.nn.ConvTranspose2d) for layer in bonus.modules()) == (side == 84)


def test_inverse_model_learns_what_can_be_known():
    model, (obs, action, next_obs) = inverse.Embedding((3, 3, 3), 4, inverse.Args()), lamp_world(16)
    obs, next_obs = obs.expand(-1, 3, -1, -1), next_obs.expand(-1, 3, -1, -1)
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    for _ in range(150):
        loss, _ = model.loss(obs, action, next_obs, torch.ones(16))
        inverse.descend(optimizer, loss)
    assert loss.item() == pytest.approx(0.75 * math.log(3), abs=0.02)  # actions 1 to 3 look the same
    assert model.loss(obs, action, next_obs, 4.0 * (action == 0))[0] < 0.1


@pytest.mark.parametrize("module, used", [(cen, [True, True, False]), (inverse, [False, False, True])])
@pytest.mark.parametrize("shape", [(5, 6, 3), (84, 84, 3)])
def test_what_each_embedding_looks_at(module, used, shape):
    model = module.Embedding(shape, 4, module.Args(embed="latent")).eval()
    frames = torch.randint(256, (4, 2, *shape), dtype=torch.uint8)
    one, other = [frames[0], torch.tensor([0, 1]), frames[1]], [frames[2], torch.tensor([2, 3]), frames[3]]
    assert model(*one).shape == (2, 32)
    assert [not torch.equal(model(*one), model(*one[:i], other[i], *one[i + 1 :])) for i in range(3)] == used


@pytest.mark.parametrize("module", [cen, inverse])
def test_bonus_waits_stores_true_pairs_and_reads_the_frozen_copy(module):
    player, args = player_for(
        module, env_id="empty", num_envs=4, max_episode_steps=5, bonus_start=64, embedding_refresh=3, warm_up_updates=7
    )
    bonus, paid, fresh = module.Bonus((10, 13, 3), 5, args, CPU), [], []
    for i in range(5):
        paid.append(bool(bonus(player.play(8), 32 * i)[0].any()))
        fresh.append(all(map(torch.equal, bonus.frozen.parameters(), bonus.embedding.parameters())))
    assert paid == [False, False, True, True, True] and fresh == [True, True, False, True, False]
    assert next(iter(bonus.optimizer.state.values()))["step"] == 5 * args.embedding_updates + 7
    assert_close(bonus.replay.columns[3][:160], torch.full((160,), -math.log(5)), atol=0.1, rtol=0)
    obs, action, next_obs, _ = bonus.replay.sample(2000)
    before, after = ((frames == 255).all(3).nonzero() for frames in (obs, next_obs))
    moves = torch.tensor([[0, 0], [0, -1], [-1, 0], [0, 1], [1, 0]])[action]
    assert torch.equal(after[:, 1:], (before[:, 1:] + moves).clamp(torch.tensor(1), torch.tensor([8, 11])))


@pytest.mark.parametrize("module", [cen, inverse])
def test_bonus_is_episodic_times_lifelong_and_forgets_at_a_time_out(module):
    flags, count = {"bonus_start": 0, "num_neighbours": 2}, 4
    player, args = player_for(module, env_id="clusters", **flags, max_episode_steps=15)
    bonus, rollout = module.Bonus((10, 13, 3), 5, args, CPU), player.play(20)
    embeddings = bonus.frozen(*(x.flatten(0, 1) for x in (rollout.obs, rollout.action, rollout.next_obs)))
    episodic = algorithm_2(embeddings[:, 0].view(6, 20, 32).numpy(), rollout.done.numpy(), 2, 99)
    _, kind, counts = (embeddings.flatten(0, 1) > 0).unique(dim=0, return_inverse=True, return_counts=True)
    rarities = []
    for part in range(count):
        rarity = 1 / counts[kind.view(-1, count)[:, part]]
        rarities.append((rarity / rarity.mean()).clamp(max=20).view(6, 20).numpy())
    assert (rollout.done & ~rollout.terminated).any()
    np.testing.assert_allclose(bonus(rollout, 0)[0], episodic * np.mean(rarities, 0), rtol=0.01)


def test_the_inverse_script_has_its_latent_for_the_scene_and_the_other_codes_unmasked():
    model, frames = inverse.Embedding((1, 6, 3), 4, inverse.Args()), torch.randint(256, (3, 2, 1, 6, 3)).byte()
    _, *others = inverse.fingerprints(frames, torch.ones(3, 2, 1, 6).bool(), 32).unbind(1)
    expected = [model.encoder(frames[:, 1]).float(), *others]
    assert_close(model(frames[:, 0], torch.zeros(3), frames[:, 1]), torch.stack(expected, 1))


@pytest.mark.parametrize("anneal", [True, False])
def test_train_weights_the_bonus_and_anneals(anneal, tmp_path, monkeypatch):
    calls, update = [], cen.ppo_update
    monkeypatch.setattr(cen.Bonus, "forward", lambda self, rollout, steps: (torch.full((4, 8), 1.0 + steps), {}))
    monkeypatch.setattr(cen, "ppo_update", lambda *inputs: calls.append(inputs) or update(*inputs))
    flags = "--env-id Clock-v0 --bonus-coef 0.5 --ent-coef 0.3 --learning-rate 0.03 --gamma 0 --bonus-gamma 0.25"
    run(cen, tmp_path, *flags.split(), "--anneal" if anneal else "--no-anneal")
    shares = [1, 2 / 3, 1 / 3] if anneal else [1, 1, 1]
    for steps, left, (_, _, _, rewards, gammas, args) in zip([0, 32, 64], shares, calls, strict=True):
        assert_close(rewards, torch.tensor([5, 0.5 * left * (1 + steps)]).expand(4, 8, 2))
        assert gammas.tolist() == [0, 0.25] and [args.ent_coef, args.learning_rate] == pytest.approx(
            [0.3 * left, 0.03 * left]
        )
    assert calls[-1][1].param_groups[0]["lr"] == pytest.approx(0.03 * left)


def test_only_a_bonus_finds_the_end_of_the_corridor(script, tmp_path):
    flags = "--env-id Corridor-v0 --num-envs 32 --num-steps 16 --total-timesteps 25000 --max-episode-steps 30"
    bonus = ["--bonus-start", "0"] if hasattr(script, "Bonus") else []
    result = run(script, tmp_path, *flags.split(), *bonus)["final_return"]
    assert result > 0.9 if bonus else result == 0
