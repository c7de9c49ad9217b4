import importlib.util
import io
import itertools
import json
import re
import shutil
import zipfile
from dataclasses import asdict
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from conftest import DEVICES, ROOT
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import cen_offline as offline
from cen_offline import LEGEND, PALETTE, Args

TINY = "--total-timesteps 200 --test-timesteps 60 --updates 5 --batch-size 4"
STAY, LEFT, UP, RIGHT, DOWN = range(5)
ALL = slice(None)


def run(folder, flags):
    offline.main([*flags, "--run-dir", str(folder)])
    return json.loads((folder / "summary.json").read_text())


def world_of(env_id, seed=0):
    return offline.GridWorld(Args(env_id=env_id), np.random.default_rng(seed))


def text(board, width):
    return ["".join(LEGEND[kind] for kind in row) for row in board.reshape(-1, width)]


def held_out(env_id, steps):
    args = Args(env_id=env_id, test_timesteps=steps, cuda=False)
    return offline.play(args, held_out=True), args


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
    ours.rng, ours.max_steps = Draws(), 10**6
    for action in rng.integers(5, size=3000):
        reward, done, _ = player.step_multi(np.array([[action]], np.int32), True)
        expected = np.full((6, 6), ".")
        for thing in (thing for thing in real.get_state()["Objects"] if thing["Name"][0] != "_"):
            spider = dict(LEFT="<", UP="^", NONE="^", RIGHT=">", DOWN="v")[thing["Orientation"]]
            expected[*thing["Location"][::-1]] = dict(wall="w", gnome="A", gem="*", spider=spider)[thing["Name"]]
        boards = [text(board, 6) for board in ours.step(np.full(ours.num_envs, action))[:3]]
        draw = boards.index(["".join(row) for row in expected])
        draws += [draw] * (boards[0] != boards[2])
        assert (ours.steps[draw] == 0) == done
        ours.boards[:], ours.steps[:] = ours.boards[draw], ours.steps[draw]
        if done:
            ends.add(reward)
            real.reset()
    assert ends == {-1, 1} and np.bincount(draws) / len(draws) == pytest.approx([1 / 3] * 3, abs=0.06)


def test_a_button_turns_on_its_far_light_and_both_end_the_episode():
    world = world_of("lights")
    boards = [text(world.step(np.full(world.num_envs, a))[0], 11) for a in [DOWN, *[LEFT] * 4, *[RIGHT] * 5]]
    assert boards[2][1::4] == ["w.m.....l.w", "w.pA....q.w"]
    assert boards[3][1::4] == boards[4][1::4] == ["w.m.....L.w", "w.PA....q.w"]
    assert boards[-1][1::4] == ["w.M.....L.w", "w.P....AQ.w"]
    assert text(world.observe()[0], 11) == offline.LIGHTS.split()


def test_a_box_is_lost_next_to_the_wall_and_time_runs_out():
    world = world_of("clusters")
    boards = [text(world.step(np.full(world.num_envs, a))[0], 13) for a in [UP, UP, LEFT, LEFT, DOWN] + [STAY] * 246]
    assert ["".join(board).count("1") for board in boards[3:5]] == [5, 4]
    assert boards[249] == boards[4] and boards[250] == offline.CLUSTERS.split()


def test_exact_effect_of_a_first_step():
    """At the start of Clusters, three actions walk and two stay."""
    test, args = held_out("clusters", 20)
    exact, truth = offline.exact(test, ALL, args)
    obs, actions, next_obs = test[ALL]
    for row, action in enumerate(actions.tolist()):
        expected = np.zeros((10, 13))
        cells = [(8, 9), (8, 8), (7, 9), (8, 10), (8, 9)]  # down is a wall
        expected[cells[action]] += 1
        for cell in cells:
            expected[cell] -= 1 / 5
        assert exact[row].numpy() == pytest.approx(np.stack([expected] * 3), abs=1e-6)
        assert truth[row].nonzero().tolist() == sorted(map(list, {cells[0]} ^ {cells[action]}))
        assert offline.entity_pixels(obs, next_obs, "12")[row].sum() == 8


@pytest.mark.parametrize("env_id", ["spiders", "clusters", "lights", "montezuma"])
def test_trying_other_actions_leaves_the_game_alone(env_id):
    test, args = held_out(env_id, 100 if env_id == "montezuma" else 2000)
    obs, action, next_obs = test[ALL]
    assert torch.equal(test.outcomes.gather(0, action[None])[0], test.steps[:, 2])
    exact, truth = offline.exact(test, ALL, args)
    assert truth.any() and exact.abs().max() <= 1
    if env_id == "spiders":  # it does the same in every counterfactual, so far from the avatar nothing is controlled
        near = torch.nn.functional.max_pool2d((obs == 255).all(3).float(), 5, 1, 2) > 0
        assert (offline.changed(obs, next_obs) & ~near).any()
        assert not exact.abs().sum(1)[~near].any() and not truth[~near].any()
    if env_id == "montezuma":
        assert torch.equal(obs[1:], next_obs[:-1])
        before, after, others = map(offline.colours, (obs, next_obs, test.frames[test.outcomes]))
        varies = (others != after).any(0)
        assert not truth[~varies].any()
        for row, y, x in varies.nonzero().tolist():
            options = others[:, row, y, x].tolist()
            usual = max(options, key=lambda colour: (options.count(colour), colour == before[row, y, x]))
            assert truth[row, y, x] == (after[row, y, x] != usual)


def test_held_out_play_is_other_episodes_and_training_gets_no_counterfactuals():
    args = Args(total_timesteps=200, test_timesteps=200)
    data, test = offline.play(args, held_out=False), offline.play(args, held_out=True)
    assert (data[ALL][1] == test[ALL][1]).float().mean() < 0.4 and data.outcomes.numel() == 0
    pairs = [(obs.numpy().tobytes(), int(a)) for part in (data, test) for obs, a, _ in zip(*part[ALL], strict=True)]
    hashes = torch.cat([data.situations, test.situations]).tolist()
    assert len(set(pairs)) == len(set(hashes)) == len(set(zip(pairs, hashes, strict=True)))


def test_scores_of_an_oracle_and_of_nothing():
    test, args = held_out("spiders", 1000)
    exact, truth = offline.exact(test, ALL, args)
    test.unseen = torch.zeros(1000, dtype=torch.bool)

    def scores_of(factor):
        halves = slice(300), slice(300, None)
        oracles = [SimpleNamespace(effects=lambda *_, rows=rows: (factor * exact[rows], None)) for rows in halves]
        return offline.pooled(offline.score(cen, test, rows, args) for cen, rows in zip(oracles, halves, strict=True))

    perfect, half, nothing = map(scores_of, (1, 0.5, 0))
    assert [scores["effect_r2"] for scores in (perfect, half, nothing)] == pytest.approx([1, 0.75, 0])
    assert half["effect_r2/spider"] == pytest.approx(0.75) and half["effect_r2/unseen"] is None
    assert perfect["plain_f1"] < 0.6 and nothing["exact_f1"] == perfect["pixel_f1"] > 0.98
    assert (nothing["pixel_f1"], nothing["pixel_clean/empty"], nothing["pixel_marked/uncontrolled"]) == (0, 1, 0)
    assert "pixel_f1/gem" in perfect and "pixel_f1/spider" not in perfect
    moved = offline.changed(*test[ALL][::2])
    precision, recall = (moved & truth).sum() / moved.sum(), (moved & truth).sum() / truth.sum()
    assert perfect["changed_f1"] == pytest.approx(2 / (1 / precision + 1 / recall)) and precision < 0.9


def test_the_loss_is_equation_5():
    test, args = held_out("spiders", 20)
    args.normal_coef, weight = 0.3, torch.rand(20)
    cen, (obs, action, next_obs) = offline.CEN(test, args), test[ALL]
    controlled, normal = torch.randn(2, 20, 3, 6, 6)
    cen.effects = lambda *_: (controlled, normal)
    effect = (next_obs / 255 - obs / 255).permute(0, 3, 1, 2)
    each = [(controlled[i] + normal[i]).dist(effect[i]) ** 2 + 0.3 * normal[i].dist(effect[i]) ** 2 for i in range(20)]
    torch.testing.assert_close(cen.loss(obs, action, next_obs, weight)[0], weight @ torch.stack(each) / 20)


def test_weights_undo_the_balanced_replay():
    args = Args(total_timesteps=4000, batch_size=2000, replay_balance=1, cuda=False)
    data = offline.play(args, held_out=False)
    *batch, weight = next(offline.batches(data, args))
    pushes, true_share = (offline.changed(*b[::2]).sum((1, 2)).eq(3).float() for b in (batch, data[ALL]))
    assert true_share.mean() < 0.05 and pushes.mean() == pytest.approx(1 / 6, abs=0.03)  # of six sizes of change
    assert (weight * pushes).mean().item() == pytest.approx(true_share.mean().item(), rel=0.15)


@pytest.mark.parametrize("anneal, expected", [(True, [1, 0.75, 0.5, 0.25]), (False, [1, 1, 1, 1])])
def test_muon_moves_the_kernels_and_adam_the_rest_at_falling_rates(anneal, expected):
    """On a constant gradient, Adam's step is its rate, and Muon's has singular values near its rate."""
    args = Args(updates=4, learning_rate=0.01, anneal=anneal, cuda=False)
    conv = offline.on_device(torch.nn.Conv2d(2, 4, 3), args)
    slope = torch.randn(4, 2, 3, 3)
    conv.loss = lambda: ((conv.weight * slope).sum() + conv.bias.sum(), {})
    states = [torch.cat([conv.bias[:, None], conv.weight.flatten(1)], 1)]
    for _ in offline.fit(conv, iter([()] * 4), args, pauses=4):
        states.append(torch.cat([conv.bias[:, None], conv.weight.flatten(1)], 1))
    for step, left in zip(-torch.stack(states).diff(dim=0).detach(), expected, strict=True):
        assert step[:, 0] == pytest.approx([0.01 * left] * 4, rel=1e-3)
        assert torch.linalg.svdvals(step[:, 1:]) == pytest.approx([0.04 * left] * 4, rel=0.4)
        assert torch.cosine_similarity(step[:, 1:].flatten(), slope.flatten(), 0) > 0.8


def test_batch_norm_learns_during_updates_and_rests_at_pauses():
    model, modes = torch.nn.BatchNorm1d(1).eval(), []
    model.loss = lambda: (modes.append(model.training) or model.bias.sum(), {})
    for _ in offline.fit(model, iter([()] * 4), Args(updates=4), pauses=2):
        modes.append(model.training)
    assert modes == [True, True, False] * 2


def test_cen_learns_to_ignore_the_spider(tmp_path):
    summary = run(tmp_path, "--env-id spiders --total-timesteps 10000 --test-timesteps 1000 --updates 400".split())
    assert summary["effect_r2"] > 0.9 and summary["pixel_f1"] > 0.95 > 0.9 > summary["changed_f1"]
    assert 0 < summary["unseen_share"] < 0.2
    events = EventAccumulator(str(tmp_path)).Reload()
    assert [point.step for point in events.Scalars("pixel_f1")] == [80, 160, 240, 320, 400]
    assert events.Tags()["images"] == ["effects"] and (tmp_path / "effects.png").exists()


def test_the_picture_shows_steps_on_which_something_happened_and_their_actions(monkeypatch):
    test, args = held_out("clusters", 200)
    idle = test.steps[:, 0] == test.steps[:, 2]
    rows = torch.cat([idle.nonzero()[:, 0].repeat(5), (~idle).nonzero()[:6, 0]])
    test.steps, test.outcomes = test.steps[rows], test.outcomes[:, rows]
    cen, tiles, tile = offline.CEN(test, args), [], offline.tile
    monkeypatch.setattr(offline, "tile", lambda *both: tiles.append(both) or tile(*both))
    offline.picture(cen, test, args)
    changes = [image[0] for image, caption in tiles if caption == "whole change"]
    actions = [caption.removeprefix("action: ") for _, caption in tiles if caption.startswith("action")]
    moves = {-1: "left", -13: "up", 1: "right", 13: "down"}
    assert len(changes) == 6 and [moves[int(x.argmax() - x.argmin())] for x in changes] == actions
    assert not np.array_equal(tile(changes[0], "left"), tile(changes[0], "up"))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "flags", ["--env-id montezuma", "--env-id spiders --preset thesis", "--env-id lights --full-size"]
)
def test_other_networks_run(flags, device, tmp_path):
    summary = run(tmp_path, f"{flags} {TINY} --{'no-' * (device == 'cpu')}cuda".split())
    assert summary["device"] == device and summary["effect_r2"] <= 1


def test_same_seed_same_scores(tmp_path):
    first, second, other = (run(tmp_path / str(i), [*TINY.split(), "--seed", seed]) for i, seed in enumerate("112"))
    assert first["effect_r2"] == second["effect_r2"] != other["effect_r2"]


@pytest.mark.parametrize(
    "given, updates",
    [({}, 5000), ({"env_id": "montezuma"}, 10_000), ({"env_id": "montezuma", "preset": "thesis"}, 100_000)],
)
def test_python_the_command_line_and_its_help_agree(given, updates, capsys):
    flags = [f"--{name}={value}" for name, value in given.items()]
    assert asdict(offline.parse_args(flags)) == asdict(Args(**given)) and Args(**given).updates == updates
    assert offline.parse_args([*flags, "--updates", "5000", "--no-probes"]) == Args(**given, updates=5000)
    with pytest.raises(SystemExit):
        offline.parse_args([*flags, "--help"])
    assert re.search(r"steps on CEN\W+default:\W+(\d+)", capsys.readouterr().out)[1] == str(updates)


def test_bad_flags_are_named(tmp_path):
    with pytest.raises(TypeError, match="update"):
        Args(update=1)
    with pytest.raises(SystemExit, match="need --full-size"):
        offline.main(["--preset", "thesis", "--no-full-size"])
    np.savez(tmp_path / "data.npz", **dots(10))
    with pytest.raises(SystemExit, match="64 x 64 for the thesis"):
        run(tmp_path / "run", ["--preset", "thesis", "--data", str(tmp_path / "data.npz")])


@pytest.fixture(scope="module")
def format1(tmp_path_factory):
    shutil.unpack_archive(ROOT / "tests/format1/runs.tar.xz", folder := tmp_path_factory.mktemp("format1"))
    return folder


@pytest.mark.parametrize("name", ["map", "vector", "thesis"])
def test_the_documented_snippet_loads_released_weights(name, format1, monkeypatch):
    monkeypatch.setattr(offline, "BFLOAT16", False)
    (snippet,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/offline.md").read_text(), re.S)
    run_folder = format1 / f"offline-{name}"
    snippet = snippet.replace("transitions.npz", f"{run_folder}.npz").replace("runs/NAME", str(run_folder))
    flag = "preset" if name == "thesis" else "latent"
    exec(snippet.replace("Args(", f"Args({flag}='{name}', "), names := {})
    for effect, expected in zip(
        (names["controlled"], names["normal"]), torch.load(run_folder / "expected.pt"), strict=True
    ):
        torch.testing.assert_close(effect[:2, :, :6, :6], expected, rtol=1e-4, atol=1e-4 * float(expected.abs().max()))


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
    arrays = dots(300)
    noise = np.random.default_rng(1).integers(256, size=(300, 2, 9))
    arrays["observations"][:, 3:5] = arrays["next_observations"][:, 3:5] = noise
    np.savez(tmp_path / "data.npz", **arrays)
    summary = run(tmp_path / "run", ["--data", str(tmp_path / "data.npz"), "--updates", "800", "--batch-size", "32"])
    recall = np.load(tmp_path / "run/masks.npz")["masks"][np.arange(300), 1, 1 + 2 * arrays["actions"]].mean()
    assert recall > 0.95 and summary["best_update"] < 800


def loaded(tmp_path, arrays):
    np.savez_compressed(tmp_path / "data.npz", **arrays)
    return offline.load(Args(cuda=False), str(tmp_path / "data.npz"))[ALL]


def test_other_ways_to_save_the_same_transitions(tmp_path):
    obs, action, next_obs = dots(10).values()
    clean = loaded(tmp_path, dots(10))
    assert np.array_equal(clean[0][..., 2], obs) and np.array_equal(clean[2][..., 0], next_obs)
    forms = [
        lambda x: x / 255,
        lambda x: x // 5,
        lambda x: x / 127.5 - 1,
        lambda x: x.astype(">i4"),
        lambda x: x.astype(np.float16),
        lambda x: np.stack([x] * 3, 3),
        np.asfortranarray,
    ]
    files = [(form(obs), action[:, None].astype(np.uint8), form(next_obs)) for form in forms]
    files += [(obs, action.astype(np.float32), next_obs), (obs, action, next_obs.astype(np.int64))]
    for arrays in files:
        assert all(map(torch.equal, loaded(tmp_path, dict(zip(offline.KEYS, arrays, strict=True))), clean))


def hot_pixels(arrays):
    for key in ("observations", "next_observations"):
        arrays[key] = arrays[key].astype(np.int32) * 4
    arrays["observations"][3, 0, 0], arrays["next_observations"][7, 6, 0] = 65_535, -30_000
    return arrays


def far_walls(arrays):
    for key in ("observations", "next_observations"):
        arrays[key] = arrays[key] // 60 + 1  # ids 1, 2 and 5
        arrays[key][:, 2:5] = 255
    return arrays


@pytest.mark.parametrize("spoil", [hot_pixels, far_walls])
def test_far_off_values_leave_the_masks_as_they_are(spoil, tmp_path):
    np.savez(tmp_path / "data.npz", **spoil(dots()))
    run(tmp_path / "run", ["--data", str(tmp_path / "data.npz"), "--updates", "200", "--batch-size", "32"])
    expected = dots()["next_observations"] != dots()["observations"]
    expected[:, 5, 7] = False
    masks = np.load(tmp_path / "run/masks.npz")["masks"]
    assert np.array_equal(masks[:, 1:6], expected[:, 1:6])  # the rows without a hot pixel


def test_far_off_values_stay_distinct_and_a_bright_sprite_is_not_one(tmp_path):
    assert loaded(tmp_path, far_walls(dots(10)))[2].unique().tolist() == [0, 53, 212, 255]
    noise = np.random.default_rng(0).integers(4, size=(2, 100, 7, 9))
    noise[1, ::4, 1, 1] = 255
    arrays = dict(zip(offline.KEYS, (noise[0], np.arange(100) % 4, noise[1]), strict=True))
    assert np.array_equal(loaded(tmp_path, arrays)[2][..., 0], noise[1])


def test_ctrl_c_still_writes_the_masks(tmp_path, monkeypatch):
    def interrupted(*inputs, batches=offline.batches):
        yield from itertools.islice(batches(*inputs), 3)
        raise KeyboardInterrupt

    monkeypatch.setattr(offline, "batches", interrupted)
    np.savez(tmp_path / "data.npz", **dots(20))
    assert run(tmp_path / "run", ["--data", str(tmp_path / "data.npz"), "--updates", "100"])["best_update"] == 2
    assert np.load(tmp_path / "run/masks.npz")["masks"].shape == (20, 7, 9)


def test_large_frames_of_odd_sides_keep_their_shape(tmp_path):
    frames = np.random.default_rng(0).integers(256, size=(2, 10, 67, 35, 3), dtype=np.uint8)
    np.savez(tmp_path / "data.npz", observations=frames[0], actions=range(10), next_observations=frames[1])
    run(tmp_path / "run", ["--data", str(tmp_path / "data.npz"), "--updates", "1"])
    assert np.load(tmp_path / "run/masks.npz")["plain_masks"].shape == (10, 67, 35)


@pytest.mark.parametrize(
    "key, array, message",
    [
        ("actions", None, "no item named 'actions.npy'"),
        ("actions", np.array([{}] * 10), "'actions' in"),
        ("actions", np.arange(10) / 2, "'actions' must be 10 whole numbers"),
        ("actions", np.arange(10) - 1, "from -1 to 8"),
        ("actions", np.ones(10, int), "that vary"),
        ("actions", np.arange(4), "not int64[4]"),
        ("observations", np.zeros((10, 3, 7, 9), np.uint8), "not uint8[10, 3, 7, 9]"),
        ("observations", np.zeros((0, 7, 9), np.uint8), "not uint8[0, 7, 9]"),
        ("observations", np.zeros((9, 7, 9), np.uint8), "10 to 1,000,000 frames"),
        ("observations", np.zeros((10, 257, 1), np.uint8), "up to 256 x 256"),
        ("next_observations", dots(10)["next_observations"] / 255, "must be like 'observations'"),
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
    with pytest.raises(SystemExit, match="cannot read .* not a zip file"):
        run(tmp_path / "run", ["--data", str(path)])
    np.lib.format.write_array_header_1_0(header := io.BytesIO(), dict(descr="u1", fortran_order=False, shape=(10**13,)))
    with zipfile.ZipFile(path, "w") as archive:
        for key in offline.KEYS:
            archive.writestr(f"{key}.npy", header.getvalue())
    with pytest.raises(SystemExit, match="cannot read 'observations' in"):
        run(tmp_path / "run", ["--data", str(path)])
    monkeypatch.setattr(offline, "MAX_FILE_BYTES", 10)
    with pytest.raises(SystemExit, match="over the limit"):
        run(tmp_path / "run", ["--data", str(path)])
