"""Each script stands alone, and what they share is the same text."""

import ast
import importlib
import json
import re
import shutil
import subprocess
import sys
import tomllib

import pytest
from conftest import ROOT, SCRIPTS, TINY
from experiments import QUICK

PLAIN, INVERSE, CEN = ((ROOT / f"{name}.py").read_text() for name in SCRIPTS)
OTHERS = [ROOT / "cen_offline.py", *sorted(ROOT.glob("related/*.py"))]


def definitions(source):
    """The text of each top-level definition or assignment, with the comments above and inside it."""
    lines, found, end = source.splitlines(), {}, 0
    for node in ast.parse(source).body:
        if not isinstance(node, ast.Import | ast.ImportFrom) and end:
            name = getattr(node, "name", None) or lines[node.lineno - 1].split(" = ")[0]
            found[name] = [line for line in lines[end : node.end_lineno] if line and not re.match("# [-=]{4}", line)]
        end = node.end_lineno
    return found


def test_the_bonus_scripts_only_add_to_plain_ppo():
    plain, cen = definitions(PLAIN), definitions(CEN)
    grown = ["Args", "train", "THESIS: dict[str, Any]", "FOR_CLUSTERS: dict[str, Any]", "upgrade", "gigabytes_needed"]
    assert {name for name in plain if plain[name] != cen[name]} == {*grown, "METHOD"}
    replaced = [line.split()[0] for name in grown for line in plain[name] if line not in cen[name]]
    assert replaced == ["discounts", "run.record(envs.take_episodes(),"]


def test_inverse_and_cen_differ_in_the_embedding_alone():
    inverse, cen = definitions(INVERSE), definitions(CEN)
    assert inverse.keys() - cen.keys() == {"InverseModel", "small_cnn"}
    assert cen.keys() - inverse.keys() == {"CEN", "colour_rarity", "small_cen", "large_cen", "ActionCode", "Residual"}
    differing = {name for name in inverse.keys() & cen.keys() if inverse[name] != cen[name]}
    assert differing == {"Args", "THESIS: dict[str, Any]", "Embedding", "METHOD"}
    lines = [set(script["Args"] + script["THESIS: dict[str, Any]"]) for script in (inverse, cen)]
    assert {re.search(r"\w+", line)[0] for line in lines[0] ^ lines[1]} == {
        "embed",
        "normal_coef",
        "embedding_learning_rate",
    }


@pytest.mark.parametrize(
    "name",
    """RunError new_run_folder check_ranges write_summary device_of optional floats CLUSTERS clusters_rules render
    Layers orthogonal pixels Pixels Flatten Residual ActionCode BFLOAT16""".split(),
)
def test_what_the_other_scripts_share_is_the_same_text(name):
    sources = [CEN, *(path.read_text() for path in OTHERS)]
    copies = [found[name] for found in map(definitions, sources) if name in found]
    assert len(copies) > 1 and all(copy == copies[0] for copy in copies)


def test_inline_dependencies_are_the_packages():
    def inline(source):
        block = re.match(r"# /// script\n(.*?)# ///\n", source, re.DOTALL)
        return tomllib.loads(re.sub(r"(?m)^# ?", "", block[1]))

    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    blocks = [inline(source) for source in (PLAIN, *(path.read_text() for path in OTHERS))]
    assert inline(INVERSE) == inline(CEN) == inline(PLAIN)
    assert {block["requires-python"] for block in blocks} == {project["requires-python"]}
    named = {dependency for block in blocks for dependency in block["dependencies"]}
    assert named <= {*project["dependencies"], *project["optional-dependencies"]["related"]}


@pytest.mark.parametrize("path", OTHERS, ids=lambda path: path.stem)
def test_the_other_scripts_run_alone_and_refuse_bad_flags(path, tmp_path):
    shutil.copy(path, tmp_path / "mine.py")
    subprocess.run([sys.executable, "-E", "mine.py", *QUICK[path.stem].split()], cwd=tmp_path, check=True)
    (summary,) = tmp_path.glob("runs/*__mine__1__*/summary.json")
    assert json.loads(summary.read_text()).keys() > {"format_version", "args", "versions", "device", "wall_seconds"}
    for flags, message in [(["--seed", "-1"], "--seed must be"), (["--run-dir", str(summary.parent)], "not empty")]:
        with pytest.raises(SystemExit, match=message):
            importlib.import_module(path.stem).main(flags)


@pytest.mark.parametrize("name", SCRIPTS)
def test_runs_when_copied_alone(name, tmp_path):
    shutil.copy(ROOT / f"{name}.py", tmp_path / "mine.py")
    done = subprocess.run([sys.executable, "-E", "mine.py", *TINY], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    (folder,) = (tmp_path / "runs").iterdir()
    assert folder.name.startswith("clusters__mine__1__") and folder.name in done.stdout
    assert "Final return" in done.stdout and "100%" in done.stderr


def test_a_script_alone_plays_minigrid_and_byte_images_and_names_the_folder_that_others_need(tmp_path):
    shutil.copy(ROOT / "ppo_lstm.py", tmp_path)
    shutil.copy(ROOT / "tests/conftest.py", tmp_path / "mine.py")
    code = """import sys, ppo_lstm
sys.path.remove("")  # as in an installed command
for env_id in ("BabyAI-GoToObj-v0", "mine:LargeCue-v0", "ALE/Pong-v5"):
    ppo_lstm.main([*sys.argv[1:], "--env-id", env_id])"""
    done = subprocess.run([sys.executable, "-E", "-c", code, *TINY], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.count("Final return") == 2
    assert done.stderr.splitlines()[-1].endswith("copy the folder cen_envs/ beside this script")
