"""Each script stands alone, and what they share is the same text."""

import ast
import re
import shutil
import subprocess
import sys
import tomllib

import pytest
from conftest import ROOT, SCRIPTS, TINY

PLAIN, INVERSE, CEN = ((ROOT / f"{name}.py").read_text() for name in SCRIPTS)


def definitions(source):
    """The text of each top-level definition or assignment, with the comments above and inside it."""
    lines, found, end = source.splitlines(), {}, 0
    for node in ast.parse(source).body:
        if not isinstance(node, ast.Import | ast.ImportFrom) and end:
            name = getattr(node, "name", None) or lines[node.lineno - 1].split(" = ")[0]
            found[name] = [line for line in lines[end : node.end_lineno] if line and not line.startswith("# ----")]
        end = node.end_lineno
    return found


def test_the_bonus_scripts_only_add_to_plain_ppo():
    plain, cen = definitions(PLAIN), definitions(CEN)
    assert {name for name in plain if plain[name] != cen[name]} == {
        "Args",
        "THESIS",
        "METHOD",
        "NUM_REWARDS",
        "gigabytes_needed",
        "train",
    }
    replaced = [
        line
        for name in ("Args", "THESIS", "gigabytes_needed", "train")
        for line in plain[name]
        if line not in cen[name]
    ]
    assert [line.split()[0] for line in replaced] == ["gammas", "metrics"]


def test_inverse_and_cen_differ_in_the_embedding_alone():
    def outside_the_embedding(source):
        source = re.sub(r"# ---- Embedding ----.*# ---- Bonus ----", "", source, flags=re.DOTALL)
        source = re.sub(r"ngu_(cen|inverse)|on the embedding of .*", "", source)
        tuned = r" *(normal_coef|(bonus_coef|lifelong_power|embedding_learning_rate):)"  # each embedding has its own
        return [line for line in source.splitlines() if not re.match(tuned, line)]

    assert outside_the_embedding(INVERSE) == outside_the_embedding(CEN)


def test_inline_dependencies_are_the_packages():
    block = re.match(r"# /// script\n(.*?)# ///\n", PLAIN, re.DOTALL)
    inline = tomllib.loads(re.sub(r"(?m)^# ?", "", block[1]))
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert inline == {key: project[key] for key in ("requires-python", "dependencies")}
    assert INVERSE.startswith(block[0]) and CEN.startswith(block[0])


@pytest.mark.parametrize("name", SCRIPTS)
def test_runs_when_copied_alone(name, tmp_path):
    shutil.copy(ROOT / f"{name}.py", tmp_path / "mine.py")
    done = subprocess.run([sys.executable, "-E", "mine.py", *TINY], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    (folder,) = (tmp_path / "runs").iterdir()
    assert folder.name.startswith("clusters__mine__1__") and folder.name in done.stdout
    assert "Final return" in done.stdout and "100%" in done.stderr
