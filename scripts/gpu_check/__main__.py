"""Tests and times the CUDA backend in stages, and writes one file that tells all that happened."""

import argparse
import ctypes
import json
import signal
import sys
import tempfile
from pathlib import Path

import installing
from jobs import Job, Workspace
from report import Failed, Report
from stages import STAGES, Machine, Stage

HERE = Path(__file__).resolve().parent
SETUP = "setup"
NO_GPU = (
    "There is no GPU here, so nothing was checked. NVIDIA's driver is missing or sees none: try nvidia-smi. "
    "--emulate rehearses the stages on the CPU."
)


def parse_arguments() -> argparse.Namespace:
    listing = "\n".join(f"  {stage.name:12}{stage.purpose}" for stage in STAGES)
    parser = argparse.ArgumentParser(
        "scripts/gpu-check",
        description=__doc__,
        epilog=f"stages, the most valuable first:\n{listing}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--stage", choices=[stage.name for stage in STAGES], metavar="NAME", help="run only this one")
    parser.add_argument(
        "--out", type=Path, default=installing.ROOT / "build/gpu-check", metavar="DIR", help="default: build/gpu-check"
    )
    parser.add_argument("--emulate", action="store_true", help="rehearse on tiny models in the PTX emulator")
    parser.add_argument("wheels", nargs="?", type=Path, metavar="WHEELS", help="a folder of wheels that Python lacks")
    arguments = parser.parse_args()
    if arguments.wheels and not any(arguments.wheels.glob("*.whl")):
        parser.error(f"{arguments.wheels} is not a folder with wheels in it")
    try:
        arguments.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"can't make {arguments.out}: {error.strerror}")
    return arguments


def driver_sees_a_gpu() -> bool:
    try:
        return bool(ctypes.CDLL("libcuda.so.1").cuInit(0) == 0)
    except OSError:
        return False


def set_up(report: Report, wheels: Path | None, emulate: bool) -> Machine:
    with report.stage(SETUP) as log, Workspace(log, installing.environment()) as workspace:
        can_run = emulate or driver_sees_a_gpu()
        if can_run or wheels:  # so that wheels can be tried before they travel to a GPU
            for job in installing.jobs(wheels):
                workspace.run(job)
        if not can_run:
            raise Failed(NO_GPU)
        with tempfile.NamedTemporaryFile() as facts:
            command = [sys.executable, str(HERE / "machine.py"), facts.name, *["--emulate"] * emulate]
            workspace.run(Job("Describing the machine", command, prints_figures=True))
            return Machine(**json.load(facts))


def run_stage(report: Report, stage: Stage, machine: Machine) -> None:
    """A job that fails doesn't keep the next from running."""
    with report.stage(stage.name) as log, Workspace(log, installing.environment()) as workspace:
        if reason := stage.why_skipped(machine):
            return log.skip(reason)
        log.note(f"TensorFold {machine.build}, on the {machine.name}")
        failures = []
        for job in stage.jobs(machine):
            try:
                workspace.run(job)
            except Failed as failure:
                failures.append(str(failure))
        if failures:
            raise Failed(" ".join(failures))
        log.verdict = f"Passed on the {machine.name}"


def main() -> int:
    arguments = parse_arguments()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, signal.default_int_handler)
    chosen = [stage for stage in STAGES if arguments.stage in (None, stage.name)]
    report = Report(arguments.out, [SETUP, *(stage.name for stage in STAGES)])
    failures = []
    try:
        machine = set_up(report, arguments.wheels and arguments.wheels.resolve(), arguments.emulate)
        report.forget([stage.name for stage in chosen])
        for stage in chosen:
            try:
                run_stage(report, stage, machine)
            except Failed as failure:
                failures.append(f"{stage.name}: {failure}")
    except Failed as failure:
        failures.append(str(failure))
    except KeyboardInterrupt:
        failures.append("Interrupted.")
    print(f"\n{report.summary()}\n\nAll of it is in {report.path}, which is the file to send.", flush=True)
    for text in failures:
        print(f"Error: {text}", file=sys.stderr)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
