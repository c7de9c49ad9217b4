"""A GIF of one episode of a trained CEN agent, beside the controlled effect that its CEN predicts for each action."""

import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
import ppo_lstm_ngu_cen as cen

WIDTH, HEIGHT, CAPTION = 312, 240, 26
MAX_STEPS = 250


@torch.no_grad()
def film(folder: Path, path: Path) -> None:
    checkpoint = cen.load_checkpoint(str(folder))
    args = replace(cen.Args(**checkpoint["args"]), num_envs=1, cuda=False)
    envs, agent, shape, num_actions = cen.set_up(args)
    bonus = cen.Bonus(shape, num_actions, args, torch.device("cpu"))
    cen.restore(str(folder), {"agent": agent, "bonus": bonus})
    player, score, pictures = cen.Player(agent, envs, [args.seed]), 0.0, []
    for t in range(1, MAX_STEPS + 1):
        step, _ = player.play(1)
        score += step.reward.item()
        controlled, _ = bonus.frozen.effects(step.obs[:, 0], step.action[:, 0])
        # A trained agent's actions are mostly the normal ones, so their effects are faint. Grey is no effect.
        effect = (128 + 127 * controlled[0].permute(1, 2, 0) / controlled.abs().max().clamp(min=0.15)).byte()
        picture = Image.new("RGB", (2 * WIDTH + 8, HEIGHT + CAPTION), "white")
        panels = [(step.next_obs[0, 0], f"step {t}, return {score:g}"), (effect, "CEN's controlled effect, rescaled")]
        for i, (pixels, caption) in enumerate(panels):
            panel = Image.fromarray(np.asarray(pixels)).resize((WIDTH, HEIGHT), Image.Resampling.NEAREST)
            picture.paste(panel, (i * (WIDTH + 8), CAPTION))
            ImageDraw.Draw(picture).text((i * (WIDTH + 8) + 4, 3), caption, "black", font_size=16)
        pictures.append(picture)
        if step.done:
            break
    pictures[0].save(path, save_all=True, append_images=pictures[1:], duration=[160] * (t - 1) + [2000], loop=0)
