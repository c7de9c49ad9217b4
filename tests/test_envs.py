import hashlib
import json

import gymnasium as gym
import numpy as np
import pytest
from conftest import ROOT, needs_griddly
from gymnasium.vector import AutoresetMode, VectorEnv

import ppo_lstm as ppo

RECORDED = ROOT.parent / "shared/data/clusters-episodes.jsonl"
PERFECT_GAME = (
    "1112222221433444341122212333341222142334144341221411122144333333441111121211432343334443311414414432233414122"
)


def board(frame):
    kinds = (frame[:, :, None] == ppo.PALETTE[: len(ppo.LEGEND)]).all(3).argmax(2)
    return ["".join(ppo.LEGEND[kind] for kind in row) for row in kinds]


def envs_for(env_id, num_envs=1, **flags):
    return ppo.make_envs(ppo.Args(env_id=env_id, num_envs=num_envs, **flags))


@pytest.mark.skipif(not RECORDED.exists(), reason="the recordings are not here")
def test_clusters_replays_the_authors_game():
    episodes = [json.loads(line) for line in RECORDED.read_text().splitlines()]
    assert len(episodes) == 98
    for episode in episodes:
        envs = envs_for("clusters", max_episode_steps=10_000)
        envs.reset()
        for t, action in enumerate(episode["actions"]):
            obs, reward, terminated, _, info = envs.step(np.array([int(action)]))
            assert reward[0] == pytest.approx(episode["rewards"].get(str(t), 0))
            assert terminated[0] == (episode["terminated"] and t == len(episode["actions"]) - 1)
        assert board(info["final_obs"][0] if terminated[0] else obs[0]) == episode["final_board"]


def careful_action(rows, rng):
    """Random play that prefers pushes and mostly avoids the spike, so that whole games get finished."""
    cells = "".join(rows)
    ahead = [cells[cells.index("A") + move] for move in (0, -1, -13, 1, 13)]
    weights = np.array([{"h": 0.02, "1": 4, "2": 4, ".": 1}.get(cell, 0.1) for cell in ahead])
    return rng.choice(5, p=weights / weights.sum())


@needs_griddly
def test_clusters_matches_the_real_engine():
    import griddly

    ours, rng, seen = envs_for("clusters", max_episode_steps=10**6), np.random.default_rng(0), set()
    real = griddly.GymWrapper(yaml_file=str(ROOT / "tests/clusters.yaml"))
    real.reset()
    names = "wall blue_box red_box blue_block red_block spike broken_box avatar".split()
    letters = dict(zip(names, "w12abhxA", strict=True))
    obs, _ = ours.reset()
    for t in range(15_000):
        action = int(PERFECT_GAME[t]) if t < len(PERFECT_GAME) else careful_action(board(obs[0]), rng)
        obs, reward, terminated, _, info = ours.step(np.array([action]))
        _, real_reward, real_done, _ = real.step(action)
        expected = np.full((10, 13), ".")
        for name, layer in zip(real.object_names, np.array(real.game.observe()), strict=True):
            if name in letters:
                expected[layer.T > 0] = letters[name]
        assert (round(100 * reward[0]), terminated[0]) == (real_reward, real_done)
        assert board(info["final_obs"][0] if real_done else obs[0]) == ["".join(row) for row in expected]
        seen.add((real_reward, real_done))
        if real_done:
            real.reset()
    assert seen >= {(-100, True), (-1, False), (-1, True), (300, False), (500, True)}


def test_batched_clusters_equals_separate_games():
    actions = np.random.default_rng(0).integers(5, size=(300, 5))
    batch, singles = envs_for("clusters", 5), [envs_for("clusters") for _ in range(5)]
    for envs in [batch, *singles]:
        envs.reset()
    for row in actions:
        together = batch.step(row)
        for i, single in enumerate(singles):
            for whole, part in zip(together[:4], single.step(row[i : i + 1])[:4], strict=True):
                np.testing.assert_array_equal(whole[i], part[0])


@pytest.mark.parametrize("preset", ["fast", "thesis"])
@pytest.mark.parametrize(
    "env_id, shape, actions",
    [
        ("clusters", (10, 13, 3), 5),
        ("empty", (10, 13, 3), 5),
        ("doorkey", (16, 16, 3), 7),
        ("BabyAI-GoToLocal-v0", (9, 8, 3), 7),
        ("ALE/Pong-v5", (84, 84, 3), 6),
        ("conftest:DelayedCue-v0", (3, 3, 3), 2),
        pytest.param("GDY-Sokoban-v0", None, 5, marks=needs_griddly),
        pytest.param("GDY-Zelda-v0", None, 10, marks=needs_griddly),
        pytest.param(str(ROOT / "tests/clusters.yaml"), (10, 13, 3), 5, marks=needs_griddly),
    ],
)
def test_time_limit_resets_in_the_same_step(env_id, shape, actions, preset):
    envs = envs_for(env_id, 2, max_episode_steps=3, preset=preset)
    assert isinstance(envs, VectorEnv) and envs.metadata["autoreset_mode"] == AutoresetMode.SAME_STEP
    assert envs.single_action_space.n == actions
    obs, _ = envs.reset(seed=0)
    assert obs in envs.observation_space and obs.any()
    assert obs.shape[1:] == ((84, 84, 3) if preset == "thesis" else shape or obs.shape[1:])
    for t in range(1, 7):
        obs, _, terminated, truncated, info = envs.step(np.array([1, 1]))
        assert not terminated.any() and truncated.tolist() == [t % 3 == 0] * 2
    assert info["final_obs"][0].shape == obs[0].shape and info["episode"]["l"].tolist() == [3, 3]


def test_empty_room_has_only_the_avatar_and_never_ends():
    envs = envs_for("empty", 8)
    envs.reset()
    for actions in np.random.default_rng(0).integers(5, size=(200, 8)):
        obs, reward, terminated, _, _ = envs.step(actions)
        assert not reward.any() and not terminated.any()
    assert set("".join(board(obs[0]))) == set("w.A")


def test_doorkey_keeps_one_layout_and_minigrid_ids_do_not():
    fixed, _ = envs_for("doorkey", 3).reset(seed=5)
    varied, _ = envs_for("MiniGrid-DoorKey-16x16-v0", 3).reset(seed=0)
    assert (fixed == varied[0]).all() and (varied[0] != varied[1]).any()


def test_doorkey_thesis_is_seed_0_of_the_authors_gym():
    """Gym 0.18 hashed a seed with SHA-512, and gave the first eight bytes to NumPy's older generator."""
    old = gym.make("MiniGrid-DoorKey-16x16-v0").unwrapped
    old._rand_int = np.random.RandomState(np.frombuffer(hashlib.sha512(b"0").digest()[:8], "<u4")).randint
    ours = ppo.make_env(ppo.Args(env_id="doorkey-thesis"))
    old.reset(), ours.reset(seed=3)
    assert ours.unwrapped.pprint_grid() == old.pprint_grid()


def test_minigrid_frames_follow_the_untouched_env():
    ours, real = ppo.make_env(ppo.Args(env_id="MiniGrid-DoorKey-5x5-v0")), gym.make("MiniGrid-DoorKey-5x5-v0")
    ours.reset(seed=0), real.reset(seed=0)
    colours, wins = {}, 0
    for action in np.random.default_rng(0).integers(7, size=6000):
        frame, *outcome, info = ours.step(action)
        assert outcome == list(real.step(action)[1:4])
        world = real.unwrapped
        cells = world.grid.encode()
        cells[tuple(world.agent_pos)] = 10, world.carrying is not None, world.agent_dir
        assert info["avatar"].tolist() == [*world.agent_pos[::-1], world.agent_dir]
        for x, y in np.ndindex(5, 5):
            assert colours.setdefault(cells[x, y].tobytes(), frame[y, x].tobytes()) == frame[y, x].tobytes()
        wins += outcome[1]
        if outcome[1] or outcome[2]:
            ours.reset(), real.reset()
    assert wins and len(set(colours.values())) == len(colours)


@pytest.mark.parametrize(
    "level, fault",
    [
        ("www w.w www", "exactly one avatar"),
        ("wwww wAAw wwww", "exactly one avatar"),
        ("www wA. www", "wall all round"),
        ("wwww wA_w wwww", "no spaces"),
        ("www wA.w www", "equal length"),
    ],
)
def test_a_faulty_level_is_named(level, fault):
    with pytest.raises(ppo.RunError, match=fault):
        ppo.read_level(level.replace(" ", "\n").replace("_", " "))


def test_a_level_may_be_indented_and_have_windows_line_ends():
    assert (ppo.read_level(ppo.CLUSTERS.replace("\n", " \r\n    ")) == ppo.read_level(ppo.CLUSTERS)).all()


def test_tiles_draw_boxes_solid_and_blocks_hollow():
    frame = ppo.render(np.array([[ppo.BLUE_BOX, ppo.BLUE_BLOCK]]), full_size=True)
    assert (frame[:, :42] == ppo.PALETTE[ppo.BLUE_BOX]).all()
    assert (frame[2, 44] == ppo.PALETTE[ppo.BLUE_BLOCK]).all() and not frame[42, 63].any()


@needs_griddly
def test_gdy_file_saved_on_windows(tmp_path):
    clean, saved = ROOT / "tests/clusters.yaml", tmp_path / "my game.yaml"
    saved.write_bytes(("\n" + clean.read_text() + "\n\n").replace("\n", "\r\n").encode("utf-8-sig"))
    np.testing.assert_array_equal(envs_for(str(saved)).reset()[0], envs_for(str(clean)).reset()[0])


def test_atari_trains_on_clipped_rewards_and_reports_the_score():
    envs, total = envs_for("SpaceInvaders-v4", max_episode_steps=300), 0
    envs.reset(seed=0)
    for _ in range(300):
        _, reward, _, _, info = envs.step(np.array([1]))
        total += reward[0]
    assert 0 < 5 * total <= info["episode"]["r"][0]


@pytest.mark.parametrize("env_id", ["ALE/Asteroids-v5", "AsteroidsNoFrameskip-v4"])
def test_atari_steps_four_frames_and_pools_the_last_two(env_id):
    env = ppo.make_env(ppo.Args(env_id=env_id))
    env.reset(seed=0)
    start = env.unwrapped.ale.getEpisodeFrameNumber()
    lit = [env.step(0)[0][10:].any(2).sum() for _ in range(50)]
    assert env.unwrapped.ale.getEpisodeFrameNumber() - start == 200 and env._max_episode_steps == 27_000
    assert min(lit) > 80  # the ship alone, which is all that every fourth frame shows, has about 10 pixels


@needs_griddly
def test_a_gdy_object_hides_those_with_a_lower_z(tmp_path):
    (tmp_path / "c:my game.YAML").write_text("""
Version: "0.1"
Environment: {Name: Row, Player: {AvatarObject: me}, Levels: ["a/z m/z a z .\\n"]}
Actions: [{Name: move, Behaviours: [{Src: {Object: me, Commands: [{mov: _dest}]}, Dst: {Object: zone}}]}]
Objects: [{Name: apple, MapCharacter: a, Z: 3}, {Name: me, MapCharacter: m, Z: 2}, {Name: zone, MapCharacter: z, Z: 1}]
""")
    frames, info = envs_for(str(tmp_path / "c:my game.YAML")).reset()
    on_zone, avatar, apple, zone, empty = frames[0, 0].tolist()
    assert (
        on_zone == apple != zone and (avatar, empty) == ([255] * 3, [0] * 3) and info["avatar"].tolist() == [[0, 1, 0]]
    )


@pytest.mark.parametrize("env_id", ["clusters", "MiniGrid-DoorKey-8x8-v0"])
@pytest.mark.parametrize("distractor", ["disco", "spiders", "screen", "tv"])
def test_a_distractor_changes_only_its_own_pixels(distractor, env_id):
    plain, noisy, again = (envs_for(env_id, 3, max_episode_steps=9, distractor=x) for x in ("none", *[distractor] * 2))
    before, last = plain.reset(seed=0)[0], noisy.reset(seed=0)[0]
    again.reset(seed=0)
    ground, moved = 0 if distractor == "spiders" else plain.metadata["wall"], []
    for actions in np.random.default_rng(0).integers(plain.single_action_space.n, size=(40, 3)):
        (obs, *outcome, info), (painted, *same, noisy_info) = plain.step(actions), noisy.step(actions)
        np.testing.assert_equal((outcome, painted), (same, again.step(actions)[0]))
        assert (obs[(obs != painted).any(3)] == ground).all() and (obs != painted).any()
        for env, done in enumerate(outcome[1] | outcome[2]):
            if done:
                final = info["final_obs"][env]
                assert (final[(final != noisy_info["final_obs"][env]).any(2)] == ground).all()
            else:
                moved.append((((painted != last) & (obs == before).all(3, keepdims=True))[env].any(), actions[env]))
        before, last = obs, painted
    if distractor == "tv":
        assert all(changed == (action == plain.metadata["idle_action"]) for changed, action in moved)
    else:
        assert np.mean([changed for changed, _ in moved]) > 0.8
