import json

import numpy as np
import probes
import pytest
import torch
from conftest import DEVICES

import cen_offline as offline
from cen_offline import Args

TINY = "--total-timesteps 200 --test-timesteps 60 --updates 5 --batch-size 4"
QUICK = "--baseline-updates 2 --probe-updates 2"
STAY, LEFT, UP, RIGHT, DOWN = range(5)


def finished_run(folder, flags=""):
    offline.main([*f"{TINY} {flags}".split(), "--run-dir", str(folder)])
    return folder


def probed(folder, flags=QUICK):
    probes.main([str(folder), *flags.split()])
    return json.loads((folder / "probes.json").read_text())


def edit_summary(folder, **args):
    summary = json.loads((folder / "summary.json").read_text())
    summary["args"] |= args
    (folder / "summary.json").write_text(json.dumps(summary))


def test_signs_of_a_walk_to_both_buttons():
    args, notes = Args(env_id="lights"), []
    world = probes.Watched(offline.GridWorld(args, np.random.default_rng(0)), args, notes)
    for action in [DOWN, *[LEFT] * 4, *[RIGHT] * 5]:
        world.imagine(np.full(world.num_envs, UP))
        world.step(np.full(world.num_envs, action))
    assert [signs["light/state"][0] for signs in notes] == [0, 0, 0, 1, 0, 0, 0, 0, 0, 1]
    assert [signs["agent/x"][0] for signs in notes] == [0, -1, -1, 0, 0, 1, 1, 1, 1, 0]
    assert [signs["agent/y"][0] for signs in notes] == [1] + [0] * 9


def test_probes_read_what_is_there():
    signal = torch.eye(3)[:, None].expand(3, 300, 3)
    assert probes.probe(signal, signal, True, 50) == 1


def test_probes_are_scored_on_held_out_play():
    """Every frame is noise, so a probe can learn its training rows by heart and nothing else."""

    def noise():
        frames = torch.randint(256, (90, 8, 8, 3), dtype=torch.uint8)
        signs = {"thing/x": torch.randperm(90) % 3 - 1}
        return offline.Transitions(frames, range(90), torch.arange(90)[:, None].expand(-1, 3)), signs

    sources, training = {"pixels": lambda obs, *_: obs, "latent": lambda obs, *_: obs}, noise()
    assert min(probes.probe_all(sources, *training, *training, 100).values()) > 0.95
    assert max(probes.probe_all(sources, *training, *noise(), 100).values()) < 0.5


def test_the_command_gives_the_probes_other_episodes_to_score_on(tmp_path, monkeypatch):
    calls = []
    monkeypatch.setattr(probes, "probe_all", lambda *inputs: calls.append(inputs) or {})
    probed(finished_run(tmp_path))
    _, data, signs, test, test_signs, _ = calls[0]
    assert [len(x) for x in (data.steps, signs["box/x"], test.steps, test_signs["box/x"])] == [200, 200, 60, 60]


def test_adm_marks_the_pixels_of_the_cells_that_it_attends_to():
    args = Args(full_size=True, total_timesteps=20, cuda=False)
    data = offline.play(args, held_out=False)
    adm, (obs, _, next_obs) = probes.ADM(data, args, 0.0), data[:1]
    liking = torch.zeros(1, 1, 16, 16)
    liking[0, 0, 2, 5] = 10
    adm.attend.forward = lambda _: liking
    assert adm.mask(obs, next_obs)[0].nonzero().tolist() == [[y, x] for y in range(8, 12) for x in range(20, 24)]


def test_adm_is_paid_for_spreading_its_attention():
    args = Args(total_timesteps=20, cuda=False)
    data = offline.play(args, held_out=False)
    adm = probes.ADM(data, args, ent_coef=0.5)
    adm.cells = lambda *_: (torch.zeros(20, 5, 4), torch.full((20, 1, 4), 0.25))
    assert adm.loss(*data[:], 1)[0].item() == pytest.approx(2 * np.log(5) - 0.5 * np.log(4))


def test_the_baselines_learn_and_cen_hides_the_spider_from_a_probe(tmp_path):
    flags = "--env-id spiders --total-timesteps 4000 --test-timesteps 400 --updates 150 --batch-size 32"
    results = probed(finished_run(tmp_path, flags), "--baseline-updates 150 --probe-updates 100")
    assert results["adm_accuracy"] > 0.5 and results["inverse_accuracy"] > 0.5
    assert results["adm_plain_marked/uncontrolled"] < 0.5 and results["adm_pixel_f1"] > results["adm_plain_f1"]
    # Only the run's trained weights give a mask that shows the agent and hides the spider.
    assert results["probe/agent/pixels/cen"] > 0.8
    assert results["probe/spider/pixels/cen"] < results["probe/spider/pixels/no_mask"] - 0.1


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "flags, other", [("--env-id montezuma", "skull"), ("--env-id spiders --preset thesis", "spider")]
)
def test_other_networks_run(flags, other, device, tmp_path):
    cuda = f"--{'no-' * (device == 'cpu')}cuda"
    results = probed(finished_run(tmp_path, f"{flags} {cuda}"), f"{QUICK} {cuda}")
    assert 0 <= results["probe/agent/latent/inverse"] <= 1 and 0 <= results[f"probe/{other}/pixels/adm"] <= 1


def test_a_run_that_saved_these_flags_keeps_them_and_its_summary(tmp_path):
    edit_summary(finished_run(tmp_path), probes=True, baseline_updates=3, adm_ent_coef=0.5, probe_updates=4)
    summary = (tmp_path / "summary.json").read_text()
    results = probed(tmp_path, "--probe-updates 1")
    assert [results["args"][name] for name in ("baseline_updates", "adm_ent_coef", "probe_updates")] == [3, 0.5, 1]
    assert probed(tmp_path, "--probe-updates 1") == results and (tmp_path / "summary.json").read_text() == summary


def test_what_cannot_be_probed_is_named(tmp_path):
    with pytest.raises(SystemExit, match="not a finished run"):
        probed(tmp_path)
    finished_run(tmp_path)
    with pytest.raises(SystemExit, match="--probe-updates must be"):
        probed(tmp_path, "--probe-updates 0")
    (tmp_path / "cen.pt").write_text("weights")
    with pytest.raises(SystemExit, match="cannot load"):
        probed(tmp_path)
    edit_summary(tmp_path, data="mine.npz")
    with pytest.raises(SystemExit, match="a run on --data"):
        probed(tmp_path)
