"""Try the GPU path, and write one report to paste into a bug report: `make gpu-check`.

Each check has its own process and time limit, so a crash or a hang costs only that check.
"""

import argparse
import contextlib
import json
import os
import platform
import subprocess
import sys
import tempfile
import time
from importlib import metadata
from pathlib import Path

import psutil

ROOT = Path(__file__).resolve().parent.parent
# For each check: its seconds of work on one GPU, and how many processes it starts one after
# another. What a check leaves over goes to the next.
LIMITS = {
    "speed": (240, 2),
    "kill_and_resume": (30, 4),
    "variable_lengths": (120, 3),
    "recovery": (40, 6),
    "offload": (15, 2),
    "exact": (30, 4),
    "groups_and_overlap": (20, 4),
    "eight_bit": (10, 1),
    "cpu_workers": (15, 2),
    "hugging_face": (20, 5),
    "qlora": (30, 5),
    "plan": (50, 3),
    "cuda_tests": (120, 10),
}
LIBRARIES = ("torch", "accelerate", "hydra-core", "transformers", "bitsandbytes", "triton")
OFFLINE = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "HF_HUB_OFFLINE": "1"}


def installed_version(name: str) -> str | None:
    """Of the first on the path, which is the one that an import finds."""
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None


def describe_machine(device: str) -> tuple[list[str], int, float]:
    """The report's first lines, the number of GPUs, and how long a worker takes to start."""
    code = (
        "import json, torch, torch._dynamo, isotrain.build; print(json.dumps([torch.version.cuda, "
        "[torch.cuda.get_device_name(i) for i in range(torch.cuda.device_count())]]))"
    )
    began = time.monotonic()  # in a process of its own, which does not keep the GPUs
    cuda, gpus = json.loads(subprocess.check_output([sys.executable, "-c", code]).splitlines()[-1])
    start_up = time.monotonic() - began
    if device == "cuda" and not gpus:
        sys.exit("torch sees no GPU. To rehearse at a toy size: make gpu-check DEVICE=cpu")
    from isotrain.runs.provenance import provenance

    versions = {name: installed_version(name) or "absent" for name in LIBRARIES}
    ranks = "2 ranks, NCCL" if len(gpus) > 1 else "1 rank"
    return (
        [
            f"- Device: {', '.join(gpus)} ({ranks})"
            if device == "cuda"
            else "- Device: cpu, toy size",
            f"- {platform.platform()}, Python {platform.python_version()}, CUDA {cuda}",
            "- " + ", ".join(f"{name} {version}" for name, version in sorted(versions.items())),
            f"- Commit: {provenance()['git_commit']}",
            f"- A worker starts in {start_up:.0f} s",
        ],
        len(gpus),
        start_up,
    )


def run_check(name: str, device: str, folder: Path, limit: float) -> tuple[str, str, str]:
    """The verdict, a line about it, and what the check printed."""
    command = [sys.executable, "-m", "benchmarks.gpu_check", name, "--device", device]
    with open(folder / f"{name}.log", "w+", errors="replace") as log:
        process = psutil.Popen([*command, "--inside", folder], cwd=ROOT, stdout=log, stderr=log)
        try:
            process.wait(limit)
        except psutil.TimeoutExpired:
            return "FAILED", f"still running after {limit:.0f} s", Path(log.name).read_text()
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                for member in [*process.children(recursive=True), process]:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        member.kill()
        log.seek(0)
        output = log.read()
    if (result := folder / f"{name}.json").exists():
        return (*json.loads(result.read_text()), output)
    return "FAILED", f"exit code {process.returncode}", output


def check_here(name: str, device: str, folder: Path) -> None:
    from benchmarks import gpu_checks

    try:
        result = "ok", getattr(gpu_checks, name)(gpu_checks.Machine(device, folder))
    except gpu_checks.Skipped as reason:
        result = "skipped", str(reason)
    (folder / f"{name}.json").write_text(json.dumps(result))


def check_all(names: list[str], device: str, report: Path, patience: float = 1) -> bool:
    head, gpus, start_up = describe_machine(device)
    lines = [
        "# isotrain gpu-check",
        "",
        *head,
        "",
        "| Check | Result | Seconds | |",
        "|---" * 4 + "|",
    ]
    print("\n".join(lines), flush=True)
    details, deadline = [], time.monotonic()
    report.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        os.environ |= OFFLINE | {"ISOTRAIN_CACHE": f"{folder}/cache"}
        # CUDA's workers cannot fork, so those of a rehearsal do not either.
        os.environ.setdefault("ISOTRAIN_SPAWN", "1")
        factor = patience * (1 if device == "cuda" and gpus == 1 else 3)
        for name in names:
            began = time.monotonic()
            work, starts = LIMITS[name]
            deadline += factor * (work + 2 * starts * start_up)  # imports, and then the device
            verdict, line, output = run_check(name, device, Path(folder), deadline - began)
            lines.append(f"| {name} | {verdict} | {time.monotonic() - began:.0f} | {line} |")
            print(lines[-1], flush=True)
            if verdict == "FAILED":
                details += ["", f"## {name}", "", "````", *output.splitlines()[-80:], "````"]
            report.write_text("\n".join([*lines, *details, ""]))
    print("\n".join([*details, "", f"The report is in {report}"]))
    return not details


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("checks", nargs="*", help=f"from: {', '.join(LIMITS)} (default: all)")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--report", type=Path, default=ROOT / "outputs/gpu-check.md")
    parser.add_argument("--patience", type=float, default=1, help="multiplies the time limits")
    parser.add_argument("--inside", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if set(args.checks) - set(LIMITS):
        parser.error(f"the checks are {', '.join(LIMITS)}")
    if args.inside:
        check_here(args.checks[0], args.device, args.inside)
    elif not check_all(args.checks or list(LIMITS), args.device, args.report, args.patience):
        sys.exit(1)


if __name__ == "__main__":
    main()
