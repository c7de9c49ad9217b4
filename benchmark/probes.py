"""Baselines and probes for a finished run of cen_offline.py: section 4.2 of "Did I do that?", arXiv 2106.00266.

    python benchmark/probes.py RUN_FOLDER

It plays the run's transitions again and trains ADM and an inverse model on them. Then it scores ADM's masks, and asks
of each method how well a small classifier can read from it what changed. The scores go to probes.json in that folder.
"""

import json
import os
import sys
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import tyro
from entmax import sparsemax
from numpy import ndarray
from torch import Tensor, nn

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
import cen_offline as offline  # noqa: E402
from cen_offline import CEN, GAMES, Args, Layers, Metrics, RunError, Transitions, effect_of, relu  # noqa: E402

FORMAT_VERSION = 1


@dataclass
class Flags:
    run_folder: tyro.conf.Positional[str]  # of a finished run of cen_offline.py on one of its worlds
    baseline_updates: int | None = None  # steps on ADM and on the inverse model; None: 600, Atari 1,000, thesis 100,000
    adm_ent_coef: float | None = None  # weight of the entropy of ADM's attention; None: 0.001, thesis 0.05
    probe_updates: int | None = None  # gradient steps on each probe; None: 1,000
    cuda: bool = True  # use the GPU if there is one


# ---- Baselines ----


class Inverse(nn.Module):
    """NGU's inverse model: features of both frames that tell which action came between them."""

    def __init__(self, data: Transitions, args: Args) -> None:
        super().__init__()
        fast_encoder: Callable = offline.map_encoder if args.latent == "map" else offline.vector_encoder
        encoder = offline.published_encoder() if args.preset == "thesis" else fast_encoder(data.frames)
        size = encoder.to(data.frames.device)(data.frames[:2])[0].numel()
        self.encoder = Layers(encoder, offline.Flatten(), nn.LayerNorm(size), nn.Linear(size, 32), last_gain=0.1)
        self.classifier = Layers(nn.Linear(64, 128), relu, nn.Linear(128, len(data.action_names)), last_gain=0.1)

    def latent(self, obs: Tensor, next_obs: Tensor) -> Tensor:
        features = self.encoder(torch.cat([obs, next_obs]))
        return torch.cat(features.chunk(2), 1)

    def forward(self, obs: Tensor, next_obs: Tensor) -> Tensor:
        return self.classifier(self.latent(obs, next_obs)).float()

    def loss(self, obs: Tensor, action: Tensor, next_obs: Tensor, weight: Tensor) -> tuple[Tensor, Metrics]:
        losses = F.cross_entropy(self(obs, next_obs), action, reduction="none")
        return (weight * losses).mean(), {}


class ADM(nn.Module):
    """Attentive Dynamics Model (arXiv 1811.01483): each cell guesses the action, and sparse attention picks cells."""

    THRESHOLD = 0.01  # Table 4

    def __init__(self, data: Transitions, args: Args, ent_coef: float) -> None:
        super().__init__()
        self.ent_coef = ent_coef
        # A cell that saw further could tell the action from anywhere, and attention would have nothing to choose.
        near = (1,) if offline.patch_side(data.frames) > 1 else ()
        self.encoder = (
            offline.published_encoder() if args.preset == "thesis" else offline.map_encoder(data.frames, near)
        )
        _, width, *self.map_shape = self.encoder.to(data.frames.device)(data.frames[:2]).shape
        num_actions = len(data.action_names)
        self.guess = Layers(nn.Conv2d(2 * width, 64, 1), relu, nn.Conv2d(64, num_actions, 1), last_gain=0.1)
        self.attend = Layers(nn.Conv2d(width, 64, 1), relu, nn.Conv2d(64, 1, 1), last_gain=0.01)

    def cells(self, obs: Tensor, next_obs: Tensor) -> tuple[Tensor, Tensor]:
        """Logits [B, A, cells] and attention [B, 1, cells]."""
        before, after = self.encoder(torch.cat([obs, next_obs])).chunk(2)
        logits = self.guess(torch.cat([after - before, after], 1)).float().flatten(2)
        return logits, sparsemax(self.attend(after).float().flatten(2), 2)

    def forward(self, obs: Tensor, next_obs: Tensor) -> Tensor:
        logits, attention = self.cells(obs, next_obs)
        return (logits * attention).sum(2)

    def mask(self, obs: Tensor, next_obs: Tensor) -> Tensor:
        attention = self.cells(obs, next_obs)[1].unflatten(2, self.map_shape)
        return F.interpolate(attention, obs.shape[1:3])[:, 0] > self.THRESHOLD

    def loss(self, obs: Tensor, action: Tensor, next_obs: Tensor, weight: Tensor) -> tuple[Tensor, Metrics]:
        logits, attention = self.cells(obs, next_obs)
        attended = F.cross_entropy((logits * attention).sum(2), action, reduction="none")
        each_cell = F.cross_entropy(logits, action[:, None].expand(-1, logits.shape[2]), reduction="none")
        entropy = -(attention * attention.clamp(min=1e-8).log()).sum((1, 2))
        losses = attended + each_cell.mean(1) - self.ent_coef * entropy
        return (weight * losses).mean(), {}


def train(model: nn.Module, source: Iterator, args: Args) -> None:
    list(offline.fit(model, source, args, pauses=1))


@torch.no_grad()
def score_baselines(cen: CEN, adm: ADM, inverse: Inverse, test: Transitions, rows: slice, args: Args) -> Metrics:
    obs, action, next_obs = test[rows]
    attended = adm.mask(obs, next_obs)
    masks = {"adm_pixel": attended & offline.changed(obs, next_obs), "adm_plain": attended}
    scores = offline.score(cen, test, rows, args, **masks)
    scores = {name: ratio for name, ratio in scores.items() if name.startswith("adm_")}
    for name, model in {"adm": adm, "inverse": inverse}.items():
        scores[f"{name}_accuracy"] = (model(obs, next_obs).argmax(1) == action).sum(), len(action)
    return scores


# ---- Attributes: what a probe is to read ----

UNDEFINED = 2  # in place of the sign of a change, when the entity vanished
RAM = {"agent/x": 42, "agent/y": 43, "agent/state": 52, "skull/x": 47}  # Montezuma's Revenge, from AtariARI
Signs = dict[str, Tensor]  # for each attribute, the sign [N] of its change in each transition


def grid_signs(before: ndarray, after: ndarray, entities: dict[str, str]) -> dict[str, ndarray]:
    """From boards [envs, rows, columns]. A state is a direction, or on and off."""
    y, x = np.indices(before.shape[1:])
    signs = {}
    for name, characters in entities.items():
        was, now = (np.isin(boards, offline.kinds_of(characters)) for boards in (before, after))
        gain = now.astype(int) - was
        turn = (now * after.astype(int) - was * before).sum((1, 2))
        changes = {"x": (gain * x).sum((1, 2)), "y": (gain * y).sum((1, 2))}
        changes["state"] = (turn + 2) % 4 - 2  # from down to left is +1, not -3
        for attribute, change in changes.items():
            signs[f"{name}/{attribute}"] = np.where(gain.sum((1, 2)) == 0, np.sign(change), UNDEFINED)
    return signs


class Watched:
    """A world that also notes, for each real step, how the attributes changed."""

    def __init__(self, world: Any, args: Args, notes: list[dict[str, ndarray]]) -> None:
        self.world, self.game, self.notes = world, GAMES[args.env_id], notes

    def __getattr__(self, name: str) -> Any:
        return getattr(self.world, name)

    def step(self, actions: ndarray) -> ndarray:
        if isinstance(self.world, offline.Montezuma):
            before = self.world.ale.getRAM().astype(int)
            after = self.world.step(actions)
            change = np.sign(self.world.ale.getRAM() - before)
            self.notes.append({name: change[[address]] for name, address in RAM.items()})
        else:
            before = self.world.observe()
            after = self.world.step(actions)
            shape = -1, *self.world.level.shape
            entities = self.game.controlled | self.game.uncontrolled
            self.notes.append(grid_signs(before.reshape(shape), after.reshape(shape), entities))
        return after


def play(args: Args, held_out: bool) -> tuple[Transitions, Signs]:
    notes: list[dict[str, ndarray]] = []
    data = offline.play(args, held_out, lambda world: Watched(world, args, notes))
    return data, {name: torch.from_numpy(np.concatenate([note[name] for note in notes])) for name in notes[0]}


# ---- Probes ----


class Probe(Layers):
    def loss(self, inputs: Tensor, labels: Tensor) -> tuple[Tensor, Metrics]:
        return F.cross_entropy(self(inputs).float(), labels), {}


def probe(inputs: Tensor, test_inputs: Tensor, linear: bool, updates: int) -> float:
    """A classifier's F1 on the test inputs, as a mean over classes. Inputs are [classes, examples, features]."""
    classes, count, _ = inputs.shape
    varies = inputs.amax((0, 1)) > inputs.amin((0, 1))
    varies[0] = True  # a network needs at least one input
    x = inputs[:, :, varies].flatten(0, 1).float()
    mean = x.mean(0)
    scale = 10 / ((x - mean).square().sum(1).mean().sqrt() + 1e-8)  # to vectors of length 10, whatever their width
    x = (x - mean) * scale
    test_x = (test_inputs[:, :, varies].float() - mean) * scale

    width = x.shape[1]
    layers = [nn.Linear(width, classes)] if linear else [nn.Linear(width, 64), relu, nn.Linear(64, classes)]
    model = Probe(*layers, last_gain=0.01).to(x.device)
    draws = torch.randint(len(x), (updates, 64), device=x.device)
    train(model, ((x[rows], rows // count) for rows in draws), Args(updates=updates, learning_rate=1e-2))

    guess = model(test_x).argmax(2)
    truth = torch.arange(classes, device=x.device)[:, None].expand_as(guess)
    return float(np.mean([float(torch.div(*offline.f1(guess == c, truth == c))) for c in range(classes)]))


def balanced(signs: Tensor, classes: list[int], most: int) -> Tensor:
    """Rows at random, [classes, examples]: equally many of each class."""
    groups = [(signs == sign).nonzero()[:, 0] for sign in classes]
    count = min(most, *map(len, groups))
    return torch.stack([rows[torch.randperm(len(rows))[:count]] for rows in groups])


def probe_sources(cen: CEN, untrained: CEN, adm: ADM, inverse: Inverse, args: Args) -> dict[str, Callable]:
    """What the probes may read, each as a function of obs, action and next_obs."""

    def masked(mask: Callable) -> Callable:
        return lambda obs, action, next_obs: effect_of(obs, next_obs) * mask(obs, action, next_obs)[:, None]

    sources = {
        "pixels/cen": masked(lambda obs, action, _: offline.plain_mask(cen.effects(obs, action)[0], args)),
        "pixels/adm": masked(lambda obs, _, next_obs: adm.mask(obs, next_obs)),
        "pixels/no_mask": lambda obs, _, next_obs: effect_of(obs, next_obs),
        "latent/cen": lambda obs, action, _: cen.latents(obs, action)[0],
        "latent/inverse": lambda obs, _, next_obs: inverse.latent(obs, next_obs),
        "latent/untrained_cen": lambda obs, action, _: untrained.latents(obs, action)[0],
        "latent/untrained_normal": lambda obs, action, _: untrained.latents(obs, action)[1],
    }
    if controlled := "".join(GAMES[args.env_id].controlled.values()):  # what a perfect mask would score
        sources["pixels/true_mask"] = masked(lambda obs, _, next_obs: offline.entity_pixels(obs, next_obs, controlled))
    return sources


@torch.no_grad()
def read(source: Callable, data: Transitions, rows: Tensor) -> Tensor:
    parts = [source(*data[part]).half().flatten(1) for part in rows.flatten().split(128)]
    return torch.cat(parts).unflatten(0, rows.shape)


def probe_all(
    sources: dict[str, Callable], data: Transitions, signs: Signs, test: Transitions, test_signs: Signs, updates: int
) -> Metrics:
    """Tables 1 and 2: how well the sign of each change can be read from each source, averaged over an entity."""
    scores: dict[str, list[float]] = {}
    for attribute in signs:
        classes = [sign for sign in (-1, 0, 1) if sign in signs[attribute] and sign in test_signs[attribute]]
        if len(classes) < 2:  # a box has no state, and a light does not move
            continue
        rows = balanced(signs[attribute], classes, 2000)
        test_rows = balanced(test_signs[attribute], classes, 400)
        for name, source in sources.items():
            result = probe(read(source, data, rows), read(source, test, test_rows), "latent" in name, updates)
            scores.setdefault(f"probe/{attribute.split('/')[0]}/{name}", []).append(result)
    return {name: float(np.mean(results)) for name, results in scores.items()}


# ---- The command ----


def read_run(flags: Flags) -> tuple[Args, Any]:
    """The run's flags, and these with every None filled in: by the run's own value if it has one, or its preset's."""
    try:
        summary = json.loads(Path(flags.run_folder, "summary.json").read_text())
        saved, version = summary["args"], summary["format_version"]
        args = Args(**{name: saved[name] for name in asdict(Args())} | {"cuda": flags.cuda})
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise RunError(f"{flags.run_folder} is not a finished run of cen_offline.py ({error!r})") from error
    if version != offline.FORMAT_VERSION:
        raise RunError(f"{flags.run_folder} is of format {version}; this command reads {offline.FORMAT_VERSION}")
    if args.data:
        raise RunError("probes need a world's attributes, and a run on --data has none")
    defaults: dict[str, Any] = {"baseline_updates": 600, "adm_ent_coef": 0.001, "probe_updates": 1000}
    if args.preset == "thesis":
        defaults |= {"baseline_updates": 100_000, "adm_ent_coef": 0.05}
    elif args.env_id == "montezuma":
        defaults |= {"baseline_updates": 1000}
    unset = {name: saved.get(name, value) for name, value in defaults.items() if getattr(flags, name) is None}
    flags = replace(flags, **unset)
    offline.check_ranges(flags, {"probe_updates": 10**6})
    return args, flags


def load_cen(folder: Path, data: Transitions, args: Args) -> CEN:
    """The trained CEN. Random numbers go on from where its training ended, so the baselines share none with it."""
    torch.manual_seed(args.seed)
    cen = offline.on_device(CEN(data, args), args)
    deque(islice(offline.batches(data, args), args.updates), maxlen=0)
    try:
        cen.load_state_dict(torch.load(folder / "cen.pt"))
    except Exception as error:  # damaged bytes can raise almost anything
        raise RunError(f"cannot load {folder / 'cen.pt'}: {error}") from error
    return cen


def study(given: Flags) -> None:
    args, flags = read_run(given)
    folder = Path(flags.run_folder)
    torch.set_flush_denormal(True)  # Adam's averages decay into numbers on which CPUs crawl
    torch.empty(30 << 20, dtype=torch.uint8)  # once glibc has freed a block this big, it reuses smaller ones' pages
    data, signs = play(args, held_out=False)
    test, test_signs = play(args, held_out=True)
    test.unseen = ~torch.isin(test.situations, data.situations)
    cen = load_cen(folder, data, args)

    adm = offline.on_device(ADM(data, args, flags.adm_ent_coef), args)
    inverse = offline.on_device(Inverse(data, args), args)
    source = offline.batches(data, args)
    for model in (adm, inverse):
        train(model, source, replace(args, updates=flags.baseline_updates))
    results = offline.pooled(score_baselines(cen, adm, inverse, test, rows, args) for rows in test.chunks())
    untrained = offline.on_device(CEN(data, args), args)
    sources = probe_sources(cen, untrained, adm, inverse, args)
    results |= probe_all(sources, data, signs, test, test_signs, flags.probe_updates)

    for name, value in results.items():
        if value is not None and (name.startswith("probe") or "/" not in name):
            print(f"{name:<40}{value:8.3f}")
    header = {"format_version": FORMAT_VERSION, "args": asdict(flags)}
    (folder / "saving.tmp").write_text(json.dumps(header | results, indent=2))
    os.replace(folder / "saving.tmp", folder / "probes.json")
    print(f"The results are in {folder / 'probes.json'}")


def main(argv: list[str] | None = None) -> None:
    try:
        study(tyro.cli(Flags, args=argv))
    except (RunError, OSError) as error:
        sys.exit("error: " + " ".join(str(error).split()))
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
