"""All that needs a GPU, in ten minutes: the CUDA tests, users' commands, a whole job, and the speed table.

    python benchmarks/gpu.py --data DIRECTORY                    everything
    python benchmarks/gpu.py --data DIRECTORY checks qwen-4k     the checks, and one workload
    python benchmarks/gpu.py --data DIRECTORY --rehearse         on a CPU, with tiny shapes

Results are saved as they come. If the time runs out, the same command continues from there.
"""

import argparse
import os
import shlex
import subprocess
import sys
import tempfile
import time
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import torch
import user_jobs
from compare import Comparison, Contender, add_common_options, peers
from scheduler import run_gated, wait_for_imports
from workloads import ON_GPU, Workload

CHECKS = "checks"
CHECK_TIME_FRACTION = 0.35
TEST_WORKERS = 5
WORKLOADS = [name for name, workload in ON_GPU.items() if workload.peers]
FP8 = Contender("packtune --model.precision=fp8", target=1.6)


def shrink_workload(workload: Workload) -> Workload:
    """For a rehearsal, which needs no peer but TRL."""
    shape = {"qwen3.5-0.8b": "tiny-hybrid", "qwen3-30b-a3b-quarter": "tiny-experts"}.get(workload.model, "tiny")
    teacher = workload.teacher and "tiny-experts"
    rivals = ("trl-padded",) if "unsloth" in workload.peers else workload.peers
    return replace(
        workload, model=shape, teacher=teacher, data=48, samples=2, peers=rivals, warm=2, timed=2, tools=False
    )


@dataclass(frozen=True)
class Session:
    options: argparse.Namespace
    scratch: Path

    def start_checks(self, deadline: float) -> list[Future[bool]]:
        """Starts the CUDA tests and the users' jobs side by side."""
        tests = [sys.executable, "-m", "pytest", "-v", "-m", "cuda", "tests/test_cuda.py", "tests/test_masters.py"]
        jobs = {"tests": [[*tests, f"--numprocesses={min(TEST_WORKERS, os.cpu_count())}", "--dist=worksteal"]]}
        jobs |= user_jobs.build_jobs(self.options.data, self.scratch, self.options.rehearse)
        executor = ThreadPoolExecutor(min(len(jobs), os.cpu_count()))
        return [executor.submit(self._run_check, name, commands, deadline) for name, commands in jobs.items()]

    def _run_check(self, name: str, commands: list[user_jobs.Command], deadline: float) -> bool:
        """Writes the output to NAME.log, which becomes NAME.passed.log if all commands succeed."""
        log = self.options.results / f"{name}.log"
        passed_log = log.with_suffix(".passed.log")
        if not passed_log.exists():
            environment = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONUNBUFFERED": "1"}
            with log.open("w") as output:
                try:
                    for command in commands:
                        print(f"$ {shlex.join(command)}", file=output, flush=True)
                        options = {"cwd": user_jobs.ROOT, "env": environment, "stdout": output, "stderr": output}
                        subprocess.run(command, timeout=deadline - time.monotonic(), check=True, **options)
                except subprocess.SubprocessError as error:
                    outcome = "timed out" if isinstance(error, subprocess.TimeoutExpired) else "FAILED"
                    print(f"{name} {outcome}: see {log}", flush=True)
                    return False
            log.rename(passed_log)
        fallbacks = {line for line in passed_log.read_text().splitlines() if " goes on " in line}
        print(f"{name} passed", *fallbacks, sep="\n  ", flush=True)
        return True

    def build_comparison(self, name: str) -> tuple[Comparison, list[Contender]]:
        """Returns the workload's comparison, and its contenders that have no saved result."""
        workload = shrink_workload(ON_GPU[name]) if self.options.rehearse else ON_GPU[name]
        contenders = [Contender("packtune", target=workload.target), *([FP8] if name == "8b-lora" else [])]
        contenders += peers(workload.peers, self.options.unsloth_python)
        comparison = Comparison(name, workload, self.options.data, self.scratch, self.options.results / f"{name}.json")
        return comparison, [contender for contender in contenders if not comparison.load_saved(contender)]

    def run(self, names: list[str]) -> bool:
        seconds = 60 * self.options.minutes
        deadline = time.monotonic() + seconds
        check_seconds = seconds if names == [CHECKS] else CHECK_TIME_FRACTION * seconds
        checks = self.start_checks(time.monotonic() + check_seconds) if CHECKS in names else []
        comparisons = []
        gated = {}  # these import their libraries during the checks
        for comparison, contenders in map(self.build_comparison, (name for name in names if name != CHECKS)):
            comparisons.append((comparison, contenders))
            if not comparison.workload.is_whole_job:
                gated |= {comparison.start(contender, gated=True): (comparison, contender) for contender in contenders}
        outcomes = [check.result() for check in checks]
        wait_for_imports(gated, deadline)

        for comparison, contenders in comparisons:
            if comparison.workload.is_whole_job:  # its start-up is timed, so nothing else may run
                outcomes += [comparison.run(contender, deadline - time.monotonic()) for contender in contenders]
        memory_gib = torch.cuda.mem_get_info()[0] / 2**30 if torch.cuda.is_available() else 0
        for entry in run_gated(list(gated), memory_gib, deadline):
            comparison, contender = gated[entry]
            outcomes.append(comparison.collect(contender, entry))
        for comparison, _ in comparisons:
            table = comparison.table()
            comparison.saved.with_suffix(".md").write_text(table)
            print(table, flush=True)
            outcomes.append(bool(comparison.results) and comparison.agrees())
        return all(outcomes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_common_options(parser)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join([CHECKS, *WORKLOADS])}")
    parser.add_argument("--results", type=Path, help="a directory; by default runs/gpu, or runs/rehearsal")
    parser.add_argument("--minutes", type=float, default=9.5, help="the time limit")
    parser.add_argument("--rehearse", action="store_true", help="with tiny shapes, on any device")
    options = parser.parse_args()
    if unknown := set(options.parts) - {CHECKS, *WORKLOADS}:
        parser.error(f"no such part: {', '.join(unknown)}")
    if not (torch.cuda.is_available() or options.rehearse):
        parser.error("torch sees no GPU. To try the command without one, add --rehearse.")
    options.data = options.data.resolve()
    options.results = options.results or Path("runs", "rehearsal" if options.rehearse else "gpu")
    options.results.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        passed = Session(options, Path(scratch)).run(options.parts or [CHECKS, *WORKLOADS])
    raise SystemExit(not passed)


if __name__ == "__main__":
    main()
