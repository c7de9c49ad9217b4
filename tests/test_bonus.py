import math

import numpy as np
import pytest
import torch
from conftest import DEVICES
from torch.testing import assert_close

import ppo_lstm_ngu_cen as cen
import ppo_lstm_ngu_inverse as inverse

CPU = torch.device("cpu")


def algorithm_2(embeddings, done, k):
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
            memories[env] = [] if done[env, t] else [*memories[env], embeddings[env, t]]
    return bonus


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("seed", range(8))
def test_batched_bonus_equals_algorithm_2(seed, device):
    rng = np.random.default_rng(seed)
    k, rollout = rng.choice([1, 3, 10]), rng.choice([1, 4, 15, 60])
    embeddings = (rng.normal(size=(12, 5)) + 10)[rng.integers(12, size=(3, 60))].astype(np.float32)  # with revisits
    done = rng.random((3, 60)) < [[0], [0.05], [0.3]]
    episodic = cen.EpisodicBonus(3, 5, int(k)).to(device)
    chunks = zip(*(torch.tensor(x, device=device).split(int(rollout), 1) for x in (embeddings, done)), strict=True)
    actual = torch.cat([episodic(*chunk) for chunk in chunks], 1)
    np.testing.assert_allclose(actual.cpu(), algorithm_2(embeddings, done, k), rtol=1e-3)


@pytest.mark.parametrize("k, familiar", [(10, 1 / (math.sqrt(10) + 0.001)), (70, 0)])
def test_empty_memory_and_zero_mean_distance_give_no_spike(k, familiar):
    bonus = cen.EpisodicBonus(1, 4, k)(torch.full((1, 80, 4), 3.3), torch.zeros(1, 80, dtype=torch.bool))
    assert bonus[0].tolist() == pytest.approx([1] * k + [familiar] * (80 - k))


def test_bonus_arrives_at_the_novel_step():
    embeddings = torch.zeros(1, 30, 4)
    embeddings[0, 20] = 1
    assert cen.EpisodicBonus(1, 4, 3)(embeddings, torch.zeros(1, 30, dtype=torch.bool)).argmax() == 20


def test_memory_holds_no_more_than_the_longest_episode():
    episodic, done = cen.EpisodicBonus(2, 4, 3), (torch.arange(400) % 25 == 0).expand(2, -1)
    for chunk in done.split(10, 1):
        episodic(torch.randn(2, 10, 4), chunk)
        assert episodic.memory.shape[1] < 25


@pytest.mark.parametrize("power", [0, 1])
def test_lifelong_multiplier_favours_what_is_rare(power):
    lifelong, kinds = cen.LifelongMultiplier(8, power), torch.randn(21, 8)
    optimizer = torch.optim.Adam(lifelong.predictor.parameters(), 3e-3)
    for _ in range(20):
        lifelong(kinds[torch.randint(20, (2048,))], optimizer)
    multiplier = lifelong(kinds[[*range(20)] * 5 + [20]], optimizer)
    assert multiplier[-1] > 10 * multiplier[:-1].max() if power else (multiplier == 1).all()


@pytest.mark.parametrize("balance, share", [(0, 0.05), (1, 0.5)])
def test_replay_balances_and_weights_back(balance, share):
    replay = cen.Replay(100, (1, 1, 3), balance, CPU)
    for start, stop in [(0, 30), (30, 170), (170, 200)]:  # wraps round, and once gets more than it holds
        ids = torch.arange(start, stop)
        obs = ids.byte().view(-1, 1, 1, 1).expand(-1, 1, 1, 3)
        replay.add(obs, ids, obs + (ids % 20 == 0).view(-1, 1, 1, 1))
    obs, ids, next_obs, weight = next(replay.batches(1, 20_000))
    rare = (obs != next_obs)[:, 0, 0, 0]
    assert set(ids.tolist()) == set(range(100, 200)) and (obs[:, 0, 0, 0] == ids).all()
    assert rare.float().mean() == pytest.approx(share, abs=0.02)
    assert (weight * rare).mean() == pytest.approx(0.05, abs=0.01)


def lamp_world(count):
    """One row of three lamps. Lamp 0 always comes on, lamp 1 only under action 0 of 4, lamp 2 never."""
    obs, action = torch.zeros(count, 1, 3, 3, dtype=torch.uint8), torch.arange(count) % 4
    obs[:, 0, range(3), range(3)] = 51
    next_obs = obs.clone()
    next_obs[:, 0, 0] += 102
    next_obs[action == 0, 0, 1] += 204
    return obs, action, next_obs


@pytest.mark.parametrize("balance", [0, 1])
def test_cen_finds_the_effects_of_eq_3_12(balance, float32):
    model, replay = cen.Embedding((1, 3, 3), 4, cen.Args()), cen.Replay(400, (1, 3, 3), balance, CPU)
    replay.add(*lamp_world(400))
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, 600)
    for batch in replay.batches(600, 64):
        cen.descend(optimizer, model.loss(*batch)[0])
        schedule.step()
    controlled, normal = (effect.mean(1)[:, 0] for effect in model.effects(*lamp_world(4)[:2]))
    assert_close(normal, torch.tensor([[0.4, 0.2, 0]] * 4), atol=0.03, rtol=0)
    assert_close(controlled, torch.tensor([[0, 0.6, 0]] + [[0, -0.2, 0]] * 3), atol=0.03, rtol=0)


def test_inverse_model_learns_what_can_be_known():
    model, (obs, action, next_obs) = inverse.Embedding((3, 3, 3), 4, inverse.Args()), lamp_world(16)
    obs, next_obs = obs.expand(-1, 3, -1, -1), next_obs.expand(-1, 3, -1, -1)
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    for _ in range(150):
        loss, _ = model.loss(obs, action, next_obs, torch.ones(16))
        inverse.descend(optimizer, loss)
    assert loss.item() == pytest.approx(0.75 * math.log(3), abs=0.02)  # actions 1 to 3 look the same


@pytest.mark.parametrize("module, used", [(cen, [True, True, False]), (inverse, [False, False, True])])
@pytest.mark.parametrize("shape", [(5, 6, 3), (84, 84, 3)])
def test_what_each_embedding_looks_at(module, used, shape):
    model = module.Embedding(shape, 4, module.Args()).eval()
    frames = torch.randint(256, (4, 2, *shape), dtype=torch.uint8)
    one, other = [frames[0], torch.tensor([0, 1]), frames[1]], [frames[2], torch.tensor([2, 3]), frames[3]]
    assert model(*one).shape == (2, 32)
    assert [not torch.equal(model(*one), model(*one[:i], other[i], *one[i + 1 :])) for i in range(3)] == used


@pytest.mark.parametrize("module", [cen, inverse])
def test_bonus_waits_stores_true_pairs_and_reads_the_frozen_copy(module):
    args = module.Args(env_id="empty", num_envs=4, max_episode_steps=5, bonus_start=64, embedding_refresh=3)
    player = module.Player(module.Agent((10, 13, 3), 5, 2, 2), module.make_envs(args), [0])
    bonus, paid, fresh = module.Bonus((10, 13, 3), 5, args, CPU), [], []
    for i in range(5):
        paid.append(bool(bonus(player.play(8)[0], 32 * i)[0].any()))
        fresh.append(all(map(torch.equal, bonus.frozen.parameters(), bonus.embedding.parameters())))
    assert paid == [False, False, True, True, True] and fresh == [True, False, False, True, False]
    obs, action, next_obs, _ = next(bonus.replay.batches(1, 2000))
    before, after = ((frames == 255).all(3).nonzero() for frames in (obs, next_obs))
    moves = torch.tensor([[0, 0], [0, -1], [-1, 0], [0, 1], [1, 0]])[action]
    assert torch.equal(after[:, 1:], (before[:, 1:] + moves).clamp(torch.tensor(1), torch.tensor([8, 11])))
