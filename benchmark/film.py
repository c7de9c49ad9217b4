"""A GIF of one episode of a trained agent, beside what its embedding makes of each step and the bonus that it earns.

python benchmark/film.py runs/NAME
"""

import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import torch
import tyro
from folders import find_script, load_script, read_summary
from PIL import Image

MAX_STEPS, CONTEXT_ENVS = 250, 16


@torch.no_grad()
def pictures_of(embedding: Any, *transitions: torch.Tensor) -> dict[str, torch.Tensor]:
    """Whatever the embedding draws for TensorBoard, as [steps, H, W, 3]."""
    _, metrics = embedding.loss(*transitions, torch.ones(len(transitions[0])))
    drawn = {tag.split("/")[-1]: value for tag, value in metrics.items() if np.ndim(value) and tag != "pictures/frame"}
    return {name.replace("_", " "): value.permute(0, 2, 3, 1).clamp(0, 1) for name, value in drawn.items()}


def watch(script: Any, folder: Path) -> tuple[dict[str, torch.Tensor], dict[str, np.ndarray]]:
    """The pictures and the curves of the first env's first episode. The other envs say what is rare."""
    args = replace(script.parse_args(["--evaluate", str(folder)]), num_envs=CONTEXT_ENVS, cuda=False)
    has_bonus = hasattr(script, "Bonus")
    agent, shape, num_actions, device = script.set_up(args, 1 + has_bonus)
    parts = {"agent": agent} | ({"bonus": script.Bonus(shape, num_actions, args, device)} if has_bonus else {})
    script.restore(folder, args, parts)
    with script.TensorEnvs(args) as envs:
        rollout = script.Player(agent, envs).play(MAX_STEPS)
    length = 1 + int([*rollout.done[0, :-1], True].index(True))
    episode = [column[0, :length] for column in (rollout.obs, rollout.action, rollout.next_obs)]
    pictures, curves = {"frame": episode[2]}, {"return": rollout.reward[0, :length].cumsum(0).numpy()}
    if has_bonus:
        thin = parts["bonus"].thin
        pictures |= pictures_of(parts["bonus"].frozen, thin(episode[0]), episode[1], thin(episode[2]))
        curves["bonus"] = parts["bonus"](rollout, args.bonus_start)[0][0, :length].numpy()
    return pictures, curves


def film(folder: tyro.conf.Positional[Path], script: str | None = None, out: Path | None = None) -> None:
    """Write OUT, by default agent.gif in the run's folder. The SCRIPT that made the run is found by its name."""
    summary = read_summary(folder)
    if "method" not in summary:
        sys.exit(f"error: {folder} is not the folder of a PPO run")
    name = Path(summary["args"]["exp_name"]).name
    fork = folder.resolve() / "../../../forks" / name  # where benchmark.sh keeps its ablations
    names = [script] if script else [str(fork), name, Path(summary["method"]).name]
    paths = [path for path in map(find_script, names) if path and f'"{summary["method"]}"' in path.read_text()]
    if not paths:
        sys.exit(f"error: found no script with the METHOD {summary['method']}; name it with --script")
    module = load_script(paths[0])
    sys.path.append("")  # for an env of the user's
    try:
        pictures, curves = watch(module, folder)
    except module.RunError as error:
        sys.exit("error: " + " ".join(str(error).split()))

    mosaic: Any = [list(pictures), *([name] * len(pictures) for name in curves)]
    size, heights = (max(2.1 * len(pictures), 4), 2.1 + 0.9 * len(curves)), [2.6, *[1] * len(curves)]
    figure, axes = plt.subplot_mosaic(mosaic, figsize=size, height_ratios=heights, dpi=90, layout="constrained")
    moving: list[Any] = []
    for name, images in pictures.items():
        moving.append(axes[name].imshow(images[0], animated=True))
        axes[name].set(title=name, xticks=[], yticks=[])
    for name, values in curves.items():
        axes[name].plot(values, drawstyle="steps-mid", linewidth=1)
        axes[name].set(ylabel=name, xlabel="step" * (name == list(curves)[-1]))
        moving.append(axes[name].axvline(0, color="black", linewidth=1, animated=True))
    canvas: Any = figure.canvas
    canvas.draw()
    background, stills = canvas.copy_from_bbox(figure.bbox), []
    for t in range(len(curves["return"])):
        canvas.restore_region(background)
        for artist, data in zip(moving, [*([x[t]] for x in pictures.values()), *[([t, t], [0, 1])] * 2], strict=False):
            artist.set_data(*data)
            figure.draw_artist(artist)
        stills.append(Image.fromarray(np.array(canvas.buffer_rgba())).convert("RGB"))
    plt.close(figure)
    out = (out or folder / "agent").with_suffix(".gif")
    out.parent.mkdir(parents=True, exist_ok=True)
    stills[0].save(out, save_all=True, append_images=stills[1:], duration=[160] * t + [2000], loop=0)
    print(f"The film, played by {paths[0].name}, is {out}")


if __name__ == "__main__":
    tyro.cli(film)
