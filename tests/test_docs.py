import os
import re
import subprocess
import sys

import pytest
from conftest import ROOT

ENVIRONMENT, LEVEL, EMBEDDING, LIFT = re.findall(r"```python\n(.*?)```", (ROOT / "docs/forking.md").read_text(), re.S)


@pytest.fixture
def fork(tmp_path):
    (tmp_path / "ppo_lstm_ngu_cen.py").write_text((ROOT / "ppo_lstm_ngu_cen.py").read_text())
    return lambda *arguments: subprocess.check_output([sys.executable, *arguments], cwd=tmp_path, text=True)


def test_add_a_level(fork):
    assert "runs/corridor__" in fork("-c", LEVEL)


def test_from_your_own_world_to_a_figure(tmp_path):
    (tmp_path / "mine.py").write_text(ENVIRONMENT)
    (tmp_path / "my_fork.py").write_text(
        (ROOT / "ppo_lstm_ngu_cen.py").read_text().replace('"ppo_lstm_ngu_cen"', '"mine"')
    )
    for name in ("benchmark.sh", "benchmark"):
        (tmp_path / name).symlink_to(ROOT / name)
    (commands,) = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/forking.md").read_text(), re.S)
    train, film = commands.replace("150000", "2048").replace("--seeds 1 2 3", "--seeds 1").splitlines()
    of_fork = [train.replace(" -- ", " --scripts my_fork -- "), film.replace("ppo_lstm_ngu_cen", "my_fork")]
    path = {"PATH": os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"], "PYTHON": sys.executable}
    subprocess.run(["bash", "-ec", "\n".join([train, film, *of_fork])], cwd=tmp_path, env=os.environ | path, check=True)
    report = tmp_path / "runs/fetch/report"
    assert {path.name for path in report.glob("mine*")} == {"mine-Fetch-v0.png", "mine-Fetch-v0.pdf"}
    assert all(agent in (report / "tables.md").read_text() for agent in ("CEN", "inverse model", "no bonus", "my_fork"))
    assert len(list(tmp_path.glob("runs/fetch/*/*/1/agent.gif"))) == 2


def test_swap_the_embedding(fork, tmp_path):
    fork("-c", EMBEDDING)
    assert b"embedding/worst_pixel" in next(tmp_path.glob("runs/*/events*")).read_bytes()


def test_lift_the_bonus():
    exec(LIFT, names := {})
    assert names["rewards"].shape == (2, 50)


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
