"""Finding scripts, and reading the run folders that they write."""

import importlib.util
import json
import sys
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
HOMES = Path(), HERE.parent, HERE.parent / "related"  # where a script's name is looked up, in this order
sys.path.append(str(HERE.parent))  # for cen_envs


def find_script(name: str) -> Path | None:
    """A name, with or without .py, or a path."""
    paths = (home / f"{name.removesuffix('.py')}.py" for home in HOMES)
    return next((path.absolute() for path in paths if path.is_file()), None)


def load_script(path: Path) -> Any:
    spec: Any = importlib.util.spec_from_file_location(f"script_{path.stem}", path)
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.parent))
    spec.loader.exec_module(module)
    return module


def read_summary(folder: Path) -> dict[str, Any]:
    path = folder / "summary.json"
    return json.loads(path.read_text(encoding="utf-8-sig")) if path.exists() else {}


def finished(folder: Path) -> bool:
    """The PPO scripts save as they go, and evaluate at the end. The others write their summary last."""
    summary = read_summary(folder)
    if "steps" not in summary:
        return bool(summary)
    args = summary["args"]
    trained = summary["steps"] + args["num_envs"] * args["num_steps"] > args["total_timesteps"]
    return trained and summary.get("final_episodes") != 0


def seed_folders(root: Path, pattern: str) -> list[Path]:
    """The finished runs among root/pattern/SEED. A folder with any other name, such as 1.old, was set aside."""
    folders = [folder for folder in root.glob(f"{pattern}/*/") if folder.name.isdecimal() and finished(folder)]
    return sorted(folders, key=lambda folder: (folder.parent, int(folder.name)))
