import re
import subprocess
import sys

import pytest
from conftest import ROOT, TINY

LEVEL, ENVIRONMENT, EMBEDDING, LIFT = re.findall(r"```python\n(.*?)```", (ROOT / "docs/forking.md").read_text(), re.S)


@pytest.fixture
def fork(tmp_path):
    (tmp_path / "ppo_lstm_ngu_cen.py").write_text((ROOT / "ppo_lstm_ngu_cen.py").read_text())
    return lambda *arguments: subprocess.check_output([sys.executable, *arguments], cwd=tmp_path, text=True)


def test_add_a_level(fork):
    assert "runs/corridor__" in fork("-c", LEVEL)


def test_add_an_environment(fork, tmp_path):
    (tmp_path / "lamps.py").write_text(ENVIRONMENT)
    small = ["--embedding-updates", "1", "--embedding-batch-size", "4"]
    assert "runs/lamps-Lamps-v0__" in fork("ppo_lstm_ngu_cen.py", "--env-id", "lamps:Lamps-v0", *TINY, *small)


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
