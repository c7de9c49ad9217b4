import importlib.util
import io
import json
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import DEVICES
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import cen_offline as offline
from cen_offline import LEGEND, PALETTE, Args

TINY = "--total-timesteps 200 --test-timesteps 60 --updates 5 --batch-size 4 --baseline-updates 2 --probe-updates 2"
STAY, LEFT, UP, RIGHT, DOWN = range(5)


def run(folder, flags):
    offline.main([*flags, "--run-dir", str(folder)])
    return json.loads((folder / "summary.json").read_text())


def world_of(env_id, seed=0):
    return offline.GridWorld(Args(env_id=env_id), np.random.default_rng(seed))


def text(board):
    return ["".join(LEGEND[kind] for kind in row) for row in board]


def test_every_kind_has_its_own_colour_and_character():
    assert len(np.unique(PALETTE, axis=0)) == len(set(LEGEND)) == len(LEGEND) == offline.LIGHT + 4


@pytest.mark.skipif(not importlib.util.find_spec("griddly"), reason="Griddly has no wheel here")
def test_spiders_matches_the_real_engine():
    """Griddly's own game file, with the five absolute actions. Its random draw must be one of our three."""
    import griddly
    import yaml

    path = Path(griddly.__file__).parent / "resources/games/Single-Player/Mini-Grid/minigrid-spiders.yaml"
    rules = yaml.safe_load(path.read_text())
    del rules["Actions"][1]["InputMapping"]
    real = griddly.GriddlyLoader().load_string(yaml.safe_dump(rules)).create_game("Vector")
    real.load_level(0)
    player = real.register_player("agent", "Vector")
    real.init(False)
    real.seed(0)
    real.reset()

    class Draws:
        def integers(self, low, high, size):
            return np.arange(size) % (high - low) + low

    ours, rng, draws, ends = world_of("spiders"), np.random.default_rng(0), [], set()
    ours.game.np_random, ours.game.max_steps = Draws(), 10**6
    for action in rng.integers(5, size=3000):
        reward, done, _ = player.step_multi(np.array([[action]], np.int32), True)
        expected = np.full((6, 6), ".")
        for thing in (thing for thing in real.get_state()["Objects"] if thing["Name"][0] != "_"):
            spider = dict(LEFT="<", UP="^", NONE="^", RIGHT=">", DOWN="v")[thing["Orientation"]]
            expected[*thing["Location"][::-1]] = dict(wall="w", gnome="A", gem="*", spider=spider)[thing["Name"]]
        boards = [text(board) for board in ours.step(np.full(ours.num_envs, action))[0][:3]]
        draw = boards.index(["".join(row) for row in expected])
        draws += [draw] * (boards[0] != boards[2])
        assert (ours.game.steps[draw] == 0) == done
        ours.game.boards[:], ours.game.steps[:] = ours.game.boards[draw], ours.game.steps[draw]
        if done:
            ends.add(reward)
            real.reset()
    assert ends == {-1, 1} and np.bincount(draws) / len(draws) == pytest.approx([1 / 3] * 3, abs=0.06)


def test_a_button_turns_on_its_far_light_and_both_end_the_episode():
    world = world_of("lights")
    steps = [world.step(np.full(world.num_envs, a)) for a in [DOWN, *[LEFT] * 4, *[RIGHT] * 5]]
    assert [signs["light/state"][0] for _, signs in steps] == [0, 0, 0, 1, 0, 0, 0, 0, 0, 1]
    assert [signs["agent/x"][0] for _, signs in steps] == [0, -1, -1, 0, 0, 1, 1, 1, 1, 0]
    assert text(steps[3][0][0])[1::4] == ["w.m.....L.w", "w.PA....q.w"]
    assert text(steps[-1][0][0])[1::4] == ["w.M.....L.w", "w.P....AQ.w"]
    assert text(world.observe()[0]) == offline.LIGHTS.split()


def test_exact_effect_of_a_first_step():
    """At the start of Clusters, four actions walk and one stays."""
    test = offline.play(Args(), 20, held_out=True)
    exact, truth, entities = offline.true_effects(test, torch.arange(20))
    for row, action in enumerate(test.action.tolist()):
        expected = np.zeros((10, 13))
        cells = [(8, 9), (8, 8), (7, 9), (8, 10), (8, 9)]  # down is a wall
        expected[cells[action]] += 1
        for cell in cells:
            expected[cell] -= 1 / 5
        assert exact[row].numpy() == pytest.approx(np.stack([expected] * 3), abs=1e-6)
        assert truth[row].nonzero().tolist() == sorted(map(list, {cells[0]} ^ {cells[action]}))
        assert entities["box"][row].sum() == 8


@pytest.mark.parametrize("env_id", ["spiders", "clusters", "lights", "montezuma"])
def test_trying_other_actions_leaves_the_game_alone(env_id):
    test = offline.play(Args(env_id=env_id), 100 if env_id == "montezuma" else 2000, held_out=True)
    assert torch.equal(test.outcomes.gather(1, test.action[:, None])[:, 0], test.next_obs)
    exact, truth, _ = offline.true_effects(test, torch.arange(len(test.obs)))
    assert truth.any() and exact.abs().max() <= 1
    if env_id == "spiders":  # it does the same in every counterfactual, so far from the avatar nothing is controlled
        batch = test[torch.arange(len(test.obs))]
        near = torch.nn.functional.max_pool2d((batch.obs == 255).all(3).float(), 5, 1, 2) > 0
        assert (offline.changed(batch) & ~near).any() and not exact.abs().sum(1)[~near].any()
    if env_id == "montezuma":
        before, after, others = (offline.colours(test.frames[i]) for i in (test.obs, test.next_obs, test.outcomes))
        varies = (others != after[:, None]).any(1)
        assert not truth[~varies].any()
        for row, y, x in varies.nonzero().tolist():
            options = others[row, :, y, x].tolist()
            usual = max(options, key=lambda colour: (options.count(colour), colour == before[row, y, x]))
            assert truth[row, y, x] == (after[row, y, x] != usual)


def test_scores_of_an_oracle_and_of_nothing():
    args = Args(env_id="spiders")
    test = offline.play(args, 1000, held_out=True)
    exact, truth, _ = offline.true_effects(test, torch.arange(1000))
    test.unseen = torch.zeros(1000, dtype=torch.bool)
    perfect, half, nothing = (offline.score(lambda _, k=k: [k * exact], test, args) for k in (1, 0.5, 0))
    assert [scores["effect_r2"] for scores in (perfect, half, nothing)] == pytest.approx([1, 0.75, 0])
    assert perfect["plain_f1"] < 0.6 and nothing["exact_f1"] == perfect["pixel_f1"] > 0.98
    assert (nothing["pixel_f1"], nothing["pixel_clean/empty"], nothing["pixel_marked/uncontrolled"]) == (0, 1, 0)
    moved = offline.changed(test[torch.arange(1000)])
    precision, recall = (moved & truth).sum() / moved.sum(), (moved & truth).sum() / truth.sum()
    assert perfect["changed_f1"] == pytest.approx(2 / (1 / precision + 1 / recall)) and precision < 0.9


def test_weights_undo_the_balanced_replay():
    args = Args(batch_size=2000, replay_balance=1)
    data = offline.play(args, 4000, held_out=False)
    batch, weight = next(offline.batches(data, args))
    pushes, true_share = (offline.changed(b).sum((1, 2)).eq(3).float() for b in (batch, data[torch.arange(4000)]))
    assert true_share.mean() < 0.05 and pushes.mean() == pytest.approx(1 / 6, abs=0.03)  # of six sizes of change
    assert (weight * pushes).mean().item() == pytest.approx(true_share.mean().item(), rel=0.15)


def test_probes_read_what_is_there_and_nothing_else():
    signal, noise = torch.eye(3)[:, None].expand(3, 300, 3), torch.randn(2, 3, 300, 5)
    args = Args(probe_updates=100)
    assert offline.probe(signal, signal, True, args) == 1
    assert offline.probe(*noise, False, args) == pytest.approx(1 / 3, abs=0.06)


def test_cen_learns_to_ignore_the_spider_and_sees_no_ground_truth(tmp_path):
    flags = "--env-id spiders --total-timesteps 10000 --test-timesteps 1000 --updates 400 --no-probes"
    summary = run(tmp_path, flags.split())
    assert summary["effect_r2"] > 0.9 and summary["pixel_f1"] > 0.95 > 0.9 > summary["changed_f1"]
    assert 0 < summary["unseen_share"] < 0.2
    events = EventAccumulator(str(tmp_path)).Reload()
    assert [point.step for point in events.Scalars("pixel_f1")] == [80, 160, 240, 320, 400]
    assert events.Tags()["images"] == ["effects"] and (tmp_path / "effects.png").exists()
    assert offline.play(Args(), 20, held_out=False).outcomes.numel() == 0


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "flags", ["--env-id montezuma", "--env-id spiders --preset thesis", "--env-id lights --full-size"]
)
def test_other_networks_run(flags, device, tmp_path):
    summary = run(tmp_path, f"{flags} {TINY} --{'no-' * (device == 'cpu')}cuda".split())
    assert summary["device"] == device and 0 <= summary["probe/agent/latent/inverse"] <= 1


def test_same_seed_same_scores(tmp_path):
    first, second, other = (run(tmp_path / str(i), [*TINY.split(), "--seed", seed]) for i, seed in enumerate("112"))
    assert first["effect_r2"] == second["effect_r2"] != other["effect_r2"]


def dots(count=400):
    """Grey 7 x 9 frames. The action lights one of two pixels, and a third blinks by itself."""
    rng = np.random.default_rng(0)
    obs, action = np.zeros((count, 7, 9), np.uint8), rng.integers(2, size=count)
    obs[:, 1, 1] = obs[:, 1, 3] = 100
    obs[:, 5, 7] = 255 * rng.integers(2, size=count)
    next_obs = obs.copy()
    next_obs[:, 5, 7] ^= 255
    next_obs[np.arange(count), 1, 1 + 2 * action] = 255
    return {"observations": obs, "actions": action, "next_observations": next_obs}


@pytest.mark.parametrize("latent", ["map", "vector"])
def test_own_transitions_give_the_right_masks(latent, tmp_path):
    np.savez(path := tmp_path / "my data $HOME.npz", **dots(), notes=np.array([{}]))  # a pickle that is never opened
    flags = ["--data", str(path), "--updates", "200", "--batch-size", "32", "--latent", latent]
    assert run(tmp_path / "run", flags)["held_out_r2"] > 0.95
    expected = dots()["next_observations"] != dots()["observations"]
    expected[:, 5, 7] = False
    assert np.array_equal(np.load(tmp_path / "run/masks.npz")["masks"], expected)
    args = Args(latent=latent)
    offline.CEN(offline.load(args, path), args).load_state_dict(torch.load(tmp_path / "run/cen.pt"))


def test_frames_that_never_repeat_do_not_let_the_normal_branch_learn_the_actions_by_heart(tmp_path):
    arrays = dots(200)
    noise = np.random.default_rng(1).integers(256, size=(200, 2, 9))
    arrays["observations"][:, 3:5] = arrays["next_observations"][:, 3:5] = noise
    np.savez(tmp_path / "data.npz", **arrays)
    summary = run(tmp_path / "run", ["--data", str(tmp_path / "data.npz"), "--updates", "800", "--batch-size", "32"])
    recall = np.load(tmp_path / "run/masks.npz")["masks"][np.arange(200), 1, 1 + 2 * arrays["actions"]].mean()
    assert recall > 0.95 and summary["best_update"] < 800


def test_other_ways_to_save_the_same_transitions(tmp_path):
    def loaded(frames, actions):
        arrays = {key: (actions if key == "actions" else frames)(array) for key, array in dots(10).items()}
        np.savez_compressed(tmp_path / "data.npz", **arrays)
        return offline.load(Args(cuda=False), str(tmp_path / "data.npz"))[torch.arange(10)]

    clean = loaded(np.array, np.array)
    forms = [
        lambda x: x / 255,
        lambda x: x // 5,
        lambda x: x / 127.5 - 1,
        lambda x: x.astype(">i4"),
        lambda x: np.stack([x] * 3, 3),
        np.asfortranarray,
    ]
    for frames in forms:
        assert all(map(torch.equal, loaded(frames, lambda a: a[:, None].astype(np.uint8)), clean))


def test_large_frames_of_odd_sides_keep_their_shape(tmp_path):
    frames = np.random.default_rng(0).integers(256, size=(2, 10, 67, 35, 3), dtype=np.uint8)
    np.savez(tmp_path / "data.npz", observations=frames[0], actions=range(10), next_observations=frames[1])
    run(tmp_path / "run", ["--data", str(tmp_path / "data.npz"), "--updates", "1"])
    assert np.load(tmp_path / "run/masks.npz")["plain_masks"].shape == (10, 67, 35)


@pytest.mark.parametrize(
    "key, array, message",
    [
        ("actions", None, "no 'actions', only ['observations', 'next_observations']"),
        ("actions", np.array([{}] * 10), "'actions' in"),
        ("actions", np.arange(10.0), "'actions' must be integers"),
        ("actions", np.arange(10) - 1, "from -1 to 8"),
        ("actions", np.ones(10, int), "that vary"),
        ("actions", np.arange(4), "shape [10], not [4]"),
        ("observations", np.zeros((10, 3, 7, 9), np.uint8), "not [10, 3, 7, 9]"),
        ("observations", np.zeros((0, 7, 9), np.uint8), "frames, not 0"),
        ("observations", np.full((10, 7, 9), "a"), "<U1"),
        ("next_observations", np.full((10, 7, 9), np.nan), "float64[10, 7, 9] from nan"),
        ("next_observations", np.zeros((10, 7, 8), np.uint8), "must be like 'observations'"),
        ("next_observations", dots(10)["observations"], "no effect"),
    ],
)
def test_bad_transitions_are_named(key, array, message, tmp_path):
    np.savez(tmp_path / "data.npz", **{k: v for k, v in (dots(10) | {key: array}).items() if v is not None})
    with pytest.raises(SystemExit) as exit:
        run(tmp_path / "run", ["--data", str(tmp_path / "data.npz")])
    assert message in str(exit.value) and not (tmp_path / "run").exists()


def test_bad_files_are_named(tmp_path, monkeypatch):
    (path := tmp_path / "data.npz").write_text("frames")
    with pytest.raises(SystemExit, match="is damaged, or not"):
        run(tmp_path / "run", ["--data", str(path)])
    np.lib.format.write_array_header_1_0(header := io.BytesIO(), dict(descr="u1", fortran_order=False, shape=(10**13,)))
    with zipfile.ZipFile(path, "w") as archive:
        for key in offline.KEYS:
            archive.writestr(f"{key}.npy", header.getvalue())
    with pytest.raises(SystemExit, match="'observations' in .* is damaged"):
        run(tmp_path / "run", ["--data", str(path)])
    monkeypatch.setattr(offline, "MAX_FILE_BYTES", 10)
    with pytest.raises(SystemExit, match="over the limit"):
        run(tmp_path / "run", ["--data", str(path)])
