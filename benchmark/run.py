"""Train the chosen scripts over several seeds, here or as a Slurm job array, then report on the runs."""

import importlib
import itertools
import json
import os
import shlex
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

import torch
import tyro
from experiments import EXPERIMENTS, OFFLINE, QUICK, SCRIPTS

HERE = Path(__file__).resolve().parent
HOMES = HERE.parent, HERE.parent / "related"  # of the scripts
sys.path[:0] = map(str, HOMES)


@dataclass
class Args:
    suite: Literal["main", "ablations", "tuning", "offline", "related"] = "main"  # see benchmark/experiments.py
    scripts: tuple[str, ...] = ()  # only these scripts
    envs: tuple[str, ...] = ()  # only experiments on these environments
    experiments: tuple[str, ...] = ()  # only the experiments of these names
    seeds: tuple[int, ...] = ()  # these seeds, instead of each experiment's own
    preset: Literal["fast", "thesis"] = "fast"  # passed to the scripts that have presets
    quick: bool = False  # one seed and a few steps: checks that everything runs, and measures nothing
    jobs: int | None = None  # runs at a time; by default one per core up to 8, and one for the thesis preset on a CPU
    out: Path | None = None  # where the runs and the report go; by default runs/benchmark/PRESET
    publish: bool = False  # write the report into benchmark/results and docs/figures
    slurm: bool = False  # submit a job array and a report job; sbatch takes its options from SBATCH_* variables
    task: int | None = None  # make only the run of this index and no report, as each task of the array does


class Run(NamedTuple):
    folder: Path
    script: str
    env: str
    flags: list[str]


def plan(args: Args, out: Path) -> list[Run]:
    suite = [experiment for experiment in EXPERIMENTS if experiment.suite == args.suite]
    scripts = [Path(script).stem for script in args.scripts]
    choices = [(scripts, [script for e in suite for script in e.scripts])]
    choices += [([*args.envs], [e.env for e in suite]), ([*args.experiments], [e.name for e in suite])]
    for chosen, known in choices:
        if unknown := set(chosen) - set(known):
            sys.exit(f"error: unknown {', '.join(sorted(unknown))}; choose from {', '.join(dict.fromkeys(known))}")
    runs = []
    for e in suite:
        if e.env in (args.envs or [e.env]) and e.name in (args.experiments or [e.name]):
            seeds = dict.fromkeys(args.seeds or e.seeds[: 1 if args.quick else None])
            for script, seed in itertools.product([s for s in e.scripts if s in (scripts or [s])], seeds):
                flags = f"--env-id {e.env} --seed {seed} {e.flags}"
                flags += f" --preset {args.preset}" if script in (*SCRIPTS, OFFLINE) else ""
                flags += f" {QUICK[script]}" if args.quick else ""
                runs.append(Run(out / e.name / script / str(seed), script, e.env, flags.split()))
    return runs or sys.exit("error: no experiment matches all of these choices")


def finished(folder: Path) -> bool:
    if not (folder / "summary.json").exists():
        return False
    summary = json.loads((folder / "summary.json").read_text())
    args = summary["args"]
    # The PPO scripts save as they go. The others write their summary last.
    return "steps" not in summary or summary["steps"] + args["num_envs"] * args["num_steps"] > args["total_timesteps"]


def refuse_stale(run: Run) -> None:
    """A run that was made with other flags or defaults must not pass for this one."""
    if (run.folder / "summary.json").exists():
        saved = json.loads((run.folder / "summary.json").read_text())["args"]
        wanted = vars(importlib.import_module(run.script).parse_args(run.flags))
        if changed := [
            name for name in wanted if name not in ("run_dir", "resume") and wanted[name] != saved.get(name)
        ]:
            sys.exit(f"error: {run.folder} was made with another {', '.join(changed)}; move it or choose another --out")


def make(run: Run, threads: int) -> bool:
    """Skip, continue or start the run. Its output goes to a log beside its folder."""
    if finished(run.folder):
        print(f"skipped {run.folder}", flush=True)
        return True
    (path,) = (path for home in HOMES for path in home.glob(f"{run.script}.py"))
    launcher = [HERE / "visits.py", run.script] if run.env == "empty" else [path]
    started = (run.folder / "checkpoint.pt").exists()
    if run.script not in SCRIPTS and run.folder.exists():  # it cannot resume, so set aside what it left
        run.folder.rename(f"{run.folder}.stopped-{time.time_ns()}")
    flags = ["--resume", str(run.folder)] if started else [*run.flags, "--run-dir", str(run.folder)]
    run.folder.parent.mkdir(parents=True, exist_ok=True)
    with open(f"{run.folder}.log", "a") as log:
        environment = os.environ | {"OMP_NUM_THREADS": str(threads)}
        code = subprocess.call([sys.executable, *map(str, launcher), *flags], stdout=log, stderr=log, env=environment)
    print(f"FAILED {run.folder}: see {log.name}" if code else f"finished {run.folder}", flush=True)
    return code == 0


def submit(count: int, report: list[str], out: Path) -> None:
    """Every task plans the same runs from the same flags, and makes the one of its index."""
    out.mkdir(parents=True, exist_ok=True)
    sbatch = ["sbatch", "--parsable", f"--output={out}/slurm-%j.out"]
    task = (
        shlex.join([sys.executable, str(HERE / "run.py"), *sys.argv[1:], "--no-slurm"]) + " --task $SLURM_ARRAY_TASK_ID"
    )
    job = subprocess.check_output([*sbatch, f"--array=0-{count - 1}", "--wrap", task], text=True).split(";")[0].strip()
    subprocess.check_output([*sbatch, f"--dependency=afterany:{job}", "--wrap", shlex.join(report)])
    print(f"Submitted {count} runs as job array {job}, and their report. Everything goes to {out}")


def main(args: Args) -> None:
    out = (args.out or Path("runs/benchmark", args.preset + "-quick" * args.quick)).absolute()
    runs = plan(args, out)
    report = [sys.executable, str(HERE / "report.py"), "--runs", str(out), *["--publish"] * args.publish]
    if args.jobs is not None and args.jobs < 1:
        sys.exit("error: --jobs must be at least 1")
    if args.quick and args.publish:
        sys.exit("error: --quick measures nothing, so it cannot --publish")
    if args.slurm and not shutil.which("sbatch"):
        sys.exit("error: --slurm needs sbatch, which is not on the PATH")
    if args.task is not None:
        if not 0 <= args.task < len(runs):
            sys.exit(f"error: --task must be from 0 to {len(runs) - 1}")
        refuse_stale(runs[args.task])
        sys.exit(not make(runs[args.task], int(os.environ.get("SLURM_CPUS_PER_TASK", 1))))
    for run in runs:
        refuse_stale(run)
    if args.slurm:
        return submit(len(runs), report, out)
    cores = torch.get_num_threads()
    jobs = args.jobs or (1 if args.preset == "thesis" and not torch.cuda.is_available() else min(cores, 8))
    with ThreadPoolExecutor(jobs) as pool:
        failures = list(pool.map(lambda run: make(run, max(cores // jobs, 1)), runs)).count(False)
    report_code = subprocess.call(report)
    sys.exit(f"error: {failures} of {len(runs)} runs failed" if failures else report_code)


if __name__ == "__main__":
    main(tyro.cli(Args))
