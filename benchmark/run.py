"""Train the chosen scripts over several seeds, here or as a Slurm job array, then report on the runs."""

import itertools
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

import filelock
import torch
import tyro
from experiments import EXPERIMENTS, FORKS, OFFLINE, SCRIPTS, THREE, Experiment, Suite, fork_text, quick_flags
from folders import HERE, find_script, finished, load_script, read_summary


@dataclass
class Args:
    """Flags after a lone -- go to every run."""

    suite: Suite = "main"
    scripts: tuple[str, ...] = ()  # only these scripts of the suite; or your own, by name or path
    envs: tuple[str, ...] = ()  # only the suite's experiments on these environments; or your own
    experiments: tuple[str, ...] = ()  # only the experiments of these names; see benchmark/experiments.py
    seeds: tuple[int, ...] = ()  # these seeds, instead of each experiment's own
    preset: Literal["fast", "thesis"] = "fast"  # passed to the scripts that have presets
    quick: bool = False  # one seed and a few steps: checks that everything runs, and measures nothing
    cuda: bool = True  # let the runs use the GPU if there is one
    jobs: int | None = None  # runs at a time; by default one per core up to 8, and one for the thesis preset on a CPU
    out: Path | None = None  # where the runs and the report go; by default runs/benchmark/PRESET
    publish: bool = False  # write the report into benchmark/results and docs/figures
    slurm: bool = False  # submit a job array and a report job
    sbatch: str = ""  # options for the array's tasks alone, as in --sbatch="--gres=gpu:1 --cpus-per-task=4"
    task: int | None = None  # make only the run of this index and no report, as each task of the array does


class Run(NamedTuple):
    folder: Path
    script: Path
    experiment: Experiment
    flags: list[str]
    quick: bool


def choose(args: Args) -> list[Experiment]:
    """The chosen part of the suite, and then any script on any env that the suite does not pair it with."""
    suite = [experiment for experiment in EXPERIMENTS if experiment.suite == args.suite]
    known = dict.fromkeys(e.name for e in suite)
    if unknown := set(args.experiments) - known.keys():
        sys.exit(f"error: unknown {', '.join(sorted(unknown))}; choose from {', '.join(known)}")
    suite = [e for e in suite if e.name in (args.experiments or [e.name]) and e.env in (args.envs or [e.env])]
    scripts = [script.removesuffix(".py") for script in args.scripts]
    chosen = [e._replace(scripts=tuple(s for s in e.scripts if s in (scripts or [s]))) for e in suite]
    own_scripts = [script for script in scripts if not any(script in e.scripts for e in suite)]
    envs = args.envs or ([e.env for e in suite] if args.experiments else ["clusters"])
    for env in dict.fromkeys(envs):
        listed = [e for e in suite if e.env == env]  # then it gives the name, the length and the seeds
        own = Experiment("own", re.sub(r"[^\w.-]+", "-", env).lstrip("-."), env, (), THREE)
        wanted = (scripts or SCRIPTS * (not listed)) if args.envs else own_scripts
        missing = tuple(script for script in wanted if not any(script in e.scripts for e in listed))
        chosen.append([*listed, own][0]._replace(scripts=missing))
    return chosen


def script_path(name: str, out: Path) -> Path:
    if name not in FORKS:
        return find_script(name) or sys.exit(f"error: there is no script {name}.py, here or in {HERE.parent}")
    path, text = out / "forks" / f"{name}.py", fork_text(name)
    if not path.exists() or path.read_text() != text:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    return path


def plan(args: Args, own_flags: list[str], out: Path) -> list[Run]:
    runs = []
    for e in choose(args):
        seeds = dict.fromkeys(args.seeds or e.seeds[: 1 if args.quick else None])
        for name, seed in itertools.product(dict.fromkeys(e.scripts), seeds):
            script = script_path(name, out)
            flags = ["--env-id", e.env, "--seed", str(seed), *e.flags.split()]
            flags += FORKS[name].flags.split() if name in FORKS else []
            flags += ["--preset", args.preset] if e.suite != "related" else []
            flags += quick_flags(script).split() if args.quick else []
            runs.append(Run(out / e.name / script.stem / str(seed), script, e, flags + own_flags, args.quick))
    if len({run.folder for run in runs}) < len(runs):
        sys.exit("error: two of these scripts or envs have the same name, and would share a folder")
    return runs or sys.exit("error: no experiment matches all of these choices")


def refuse_stale(runs: list[Run]) -> None:
    """A run that was made with other flags or defaults must not pass for this one."""
    scripts = {path: load_script(path) for path in {run.script for run in runs if read_summary(run.folder)}}
    for run in runs:
        if saved := read_summary(run.folder).get("args"):
            wanted = vars(scripts[run.script].parse_args(run.flags))
            changed = [name for name in wanted if name not in ("run_dir", "resume") and wanted[name] != saved.get(name)]
            if changed:
                names = ", ".join(changed)
                sys.exit(f"error: {run.folder} was made with another {names}; move it or choose another --out")


def next_command(run: Run) -> list[str | Path] | None:
    """What is left to do: start or continue the run, or probe it."""
    if finished(run.folder):
        needs_probes = (
            run.script.stem == OFFLINE and run.experiment.probes and not (run.folder / "probes.json").exists()
        )
        quick = "--baseline-updates 2 --probe-updates 2" if run.quick else ""
        return [HERE / "probes.py", run.folder, *quick.split()] if needs_probes else None
    launcher: list[str | Path] = [HERE / "visits.py", run.script] if run.experiment.env == "empty" else [run.script]
    if (run.folder / "checkpoint.pt").exists():
        return [*launcher, "--resume", run.folder]
    if run.folder.exists():  # it cannot resume, so set aside what it left
        run.folder.rename(f"{run.folder}.stopped-{time.time_ns()}")
    return [*launcher, *run.flags, "--run-dir", run.folder]


def make(runs: list[Run], jobs: int, environment: dict[str, str]) -> int:
    """Returns how many runs failed. Each writes to a log beside its folder. If we are stopped, they save and stop."""
    waiting, running, failures = list(runs), dict[subprocess.Popen, Run](), 0
    started, locks = set(), {run.folder: filelock.FileLock(f"{run.folder}.lock", timeout=0) for run in runs}
    try:
        while waiting or running:
            while waiting and len(running) < jobs:
                run = waiting.pop(0)
                run.folder.parent.mkdir(parents=True, exist_ok=True)
                locks[run.folder].acquire()  # or a second benchmark would take a live run for a stopped one
                if (command := next_command(run)) is None:
                    locks[run.folder].release(force=True)
                    print("finished" if run.folder in started else "skipped", run.folder, flush=True)
                    continue
                started.add(run.folder)
                with open(f"{run.folder}.log", "a") as log:
                    # In a session of its own, a run gets our one signal, and not a second from the terminal.
                    options: dict = dict(stdout=log, stderr=log, env=environment, start_new_session=True)
                    running[subprocess.Popen([sys.executable, *command], **options)] = run
            time.sleep(0.05)
            for process in [process for process in running if process.poll() is not None]:
                run = running.pop(process)
                if process.returncode or not finished(run.folder):
                    failures += 1
                    last_line = Path(f"{run.folder}.log").read_text(errors="replace").strip().splitlines()[-1:]
                    print(f"FAILED {run.folder}, see {run.folder}.log:", *last_line, flush=True)
                else:
                    waiting.insert(0, run)
    finally:
        for process in running:
            process.terminate()
        for process in running:
            process.wait()
    return failures


def submit(args: Args, count: int, report: list[str], out: Path) -> None:
    """Every task plans the same runs from the same flags, and makes the one of its index."""
    out.mkdir(parents=True, exist_ok=True)
    sbatch = ["sbatch", "--parsable", f"--output={out}/slurm-%j.out"]
    task = f"exec {shlex.join([sys.executable, str(HERE / 'run.py')])} --task $SLURM_ARRAY_TASK_ID "
    array = [*shlex.split(args.sbatch), f"--array=0-{count - 1}", "--wrap", task + shlex.join(sys.argv[1:])]
    job = subprocess.check_output([*sbatch, *array], text=True).split(";")[0].strip()
    no_gpu = {name: value for name, value in os.environ.items() if not re.match("SBATCH_.*(GRES|GPU)", name)}
    subprocess.check_output([*sbatch, f"--dependency=afterany:{job}", "--wrap", shlex.join(report)], env=no_gpu)
    print(f"Submitted {count} runs as job array {job}, and their report. Everything goes to {out}")


def environment(args: Args, threads: int) -> dict[str, str]:
    if args.preset == "fast":
        threads = 1  # more only wait for each other, and beside other work they all but stop
    path = os.pathsep.join([*filter(None, [os.environ.get("PYTHONPATH")]), str(HERE.parent)])  # a fork finds cen_envs
    hidden = {} if args.cuda else {"CUDA_VISIBLE_DEVICES": ""}
    return os.environ | {"OMP_NUM_THREADS": str(threads), "PYTHONPATH": path} | hidden


def main(args: Args, own_flags: list[str]) -> None:
    if args.jobs is not None and args.jobs < 1:
        sys.exit("error: --jobs must be at least 1")
    if args.publish and (args.quick or args.seeds or args.preset != "fast" or own_flags):
        sys.exit("error: --publish is for the experiments as they are listed, with no other seeds, preset or flags")
    if args.slurm and args.task is None and not shutil.which("sbatch"):
        sys.exit("error: --slurm needs sbatch, which is not on the PATH")
    out = (args.out or Path("runs/benchmark", args.preset + "-quick" * args.quick)).absolute()
    runs = plan(args, own_flags, out)
    if args.task is not None:
        if not 0 <= args.task < len(runs):
            sys.exit(f"error: --task must be from 0 to {len(runs) - 1}")
        refuse_stale([runs[args.task]])
        sys.exit(make([runs[args.task]], 1, environment(args, int(os.environ.get("SLURM_CPUS_PER_TASK", 1)))))
    refuse_stale(runs)
    report = [sys.executable, str(HERE / "report.py"), "--runs", str(out), *["--publish"] * args.publish]
    if args.slurm:
        return submit(args, len(runs), report, out)
    cores, has_gpu = torch.get_num_threads(), args.cuda and torch.cuda.is_available()
    jobs = args.jobs or (1 if args.preset == "thesis" and not has_gpu else min(cores, 8))
    failures = make(runs, jobs, environment(args, max(cores // jobs, 1)))
    report_code = subprocess.call(report, env=environment(args, 1)) if failures < len(runs) else 1
    sys.exit(f"error: {failures} of {len(runs)} runs failed" if failures else report_code)


if __name__ == "__main__":
    for stop in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(stop) != signal.SIG_IGN:  # as under nohup
            signal.signal(stop, signal.default_int_handler)
    end = [*sys.argv, "--"].index("--")
    try:
        main(tyro.cli(Args, args=sys.argv[1:end]), sys.argv[end + 1 :])
    except filelock.Timeout as error:
        sys.exit(f"error: another benchmark is making these runs, and holds {error.lock_file}")
    except KeyboardInterrupt:
        print("Stopped. The same command continues the runs.", file=sys.stderr)
        sys.exit(130)
