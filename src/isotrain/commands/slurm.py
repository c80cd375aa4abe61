"""Submit a run through submitit: one task per rank, which saves and requeues when told to stop."""

import contextlib
import copy
import math
import os
import re
import shutil
import signal
import subprocess
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from isotrain.commands import recovery
from isotrain.commands.claim import check_same_experiment
from isotrain.commands.execute import execute
from isotrain.config import Config, notebook
from isotrain.config.interpolations import relocate
from isotrain.errors import Fault, Interrupted, RunFailed, UserError, describe, require
from isotrain.launch import hardware, srun
from isotrain.launch.console import log
from isotrain.runs import resume, trust
from isotrain.runs.folder import RunFolder, folder_for_checks
from isotrain.runs.job import Job, prepare

_RECORD = "cluster/job.json"
_SITE_SETTINGS = re.compile("SLURM_CONF|SBATCH_")


def submit(config: Config, overrides: Sequence[str]) -> dict[str, Any]:
    """Queue the run, unless a job has it already. Returns its summary so far."""
    folder = RunFolder(config.run_dir) if config.run_dir else RunFolder.fresh()
    folder.check_writable()
    config = relocate(config, folder.path)
    if names := notebook.targets_in(config):
        raise UserError(f"A queued job cannot see __main__.{min(names)}. Move it to a .py file.")
    saved = folder.config_to_keep()
    job = check(config, saved)

    result = folder.result(job.config.trainer.max_steps)
    if saved:
        check_same_experiment(job, saved, overrides)
    if result:
        log.info(resume.finished_note(folder.path, result))
        return result
    record = folder.read_json(_RECORD)
    if record and (queued := Queued(folder.path / "cluster", **record)).is_alive():
        log.info(f"Job {queued.id} has this run already, and keeps the config that it was given.")
    else:
        with folder.locked():
            queued = _enqueue(config, overrides, folder.path / "cluster")
            folder.write_json(_RECORD, {"executor": queued.executor, "id": queued.id})
        log.info(f"Submitted job {queued.id}. Its output goes to {queued.log}")
    if config.cluster.wait:
        queued.wait()
        if not (folder.result(job.config.trainer.max_steps) or folder.is_paused(config)):
            ended = f"Job {queued.id} ended before the run did. See {queued.log}"
            raise RunFailed(queued.error.read_text() if queued.error.exists() else ended)
    return folder.summary


def check(config: Config, saved: Config | None = None) -> Job:
    """Find mistakes before the wait in the queue, and fill the data's cache without idle GPUs."""
    require("submitit", "slurm")
    _check_options(config)
    ranks = _ranks_per_node(config) * config.cluster.nodes
    with folder_for_checks(config):
        return prepare(Job(copy.deepcopy(config), "cpu", ranks), saved, fetch=True)


def _ranks_per_node(config: Config) -> int:
    nodes, gpus = config.cluster.nodes, config.cluster.gpus_per_node
    if config.device == "cuda" and not gpus:
        raise UserError("device=cuda on a cluster needs cluster.gpus_per_node.")
    if config.num_processes == "auto":
        return gpus or (hardware.default_cpu_processes(config) if nodes == 1 else 1)
    each, left = divmod(config.num_processes, nodes)
    if left or each != (gpus or each):
        raise UserError(
            f"num_processes={config.num_processes} does not match cluster.nodes={nodes} with "
            f"cluster.gpus_per_node={gpus}. Use num_processes=auto."
        )
    return each


def _check_options(config: Config) -> None:
    cluster, warning = config.cluster, config.checkpoint.grace_period
    if cluster.executor == "slurm" and not shutil.which("sbatch"):
        raise UserError("cluster=slurm finds no sbatch here. To rehearse, use cluster=local.")
    if cluster.executor == "local" and cluster.nodes > 1:
        raise UserError("cluster=local has one node. Use cluster.nodes=1, or cluster=slurm.")
    if warning >= 60 * cluster.time:
        raise UserError(
            f"checkpoint.grace_period={warning} s leaves nothing of cluster.time={cluster.time} "
            "minutes. Shorten the one, or lengthen the other."
        )
    # submitit quotes values, but a line break would end the #SBATCH comment and start a command.
    for name, value in {"partition": cluster.partition, **cluster.options}.items():
        if not re.fullmatch(r"[a-z][a-z_-]*", str(name)) or not str(value).isprintable():
            raise UserError(f"cluster: {name!r} = {value!r} cannot be an sbatch option.")
    if config.run_dir and (set(config.run_dir) & set("%\\") or not config.run_dir.isprintable()):
        raise UserError(f"SLURM cannot log to {config.run_dir!r}. Leave out %, \\ and line breaks.")


def _executor(config: Config, folder: Path) -> Any:
    import submitit

    cluster = config.cluster
    ranks, cpus = _ranks_per_node(config), cluster.cpus_per_task
    executor: Any
    if cluster.executor == "local":
        executor = submitit.LocalExecutor(folder, max_num_timeout=cluster.requeues)
        executor.update_parameters(tasks_per_node=ranks, timeout_min=cluster.time)
    else:
        executor = submitit.SlurmExecutor(folder, max_num_timeout=cluster.requeues)
        options = {name.replace("-", "_"): v for name, v in cluster.options.items()}
        options = {"requeue": True, **options}
        executor.update_parameters(
            job_name="isotrain",
            nodes=cluster.nodes,
            ntasks_per_node=ranks,
            time=cluster.time,
            partition=cluster.partition,
            cpus_per_task=cpus,
            # SLURM 22.05 does not hand the job's --cpus-per-task on to srun.
            srun_args=["--kill-on-bad-exit=1", *[f"--cpus-per-task={cpus}"] * bool(cpus)],
            additional_parameters={k: v for k, v in options.items() if v is not False},
        )
    if cluster.gpus_per_node:
        executor.update_parameters(gpus_per_node=cluster.gpus_per_node)
    warning = math.ceil(config.checkpoint.grace_period)
    executor.update_parameters(signal_delay_s=warning, stderr_to_stdout=True)
    return executor


def _gpus(config: Config) -> str | None:
    """Those of a local job. submitit would take the machine's first, whichever are visible."""
    visible, count = os.environ.get("CUDA_VISIBLE_DEVICES"), config.cluster.gpus_per_node
    if config.cluster.executor != "local" or visible is None:
        return None
    if len(names := list(filter(None, visible.split(",")))) < count:
        raise UserError(f"cluster.gpus_per_node={count}, but CUDA_VISIBLE_DEVICES is '{visible}'.")
    return ",".join(names[:count])


def _enqueue(config: Config, overrides: Sequence[str], folder: Path) -> "Queued":
    import submitit

    name = config.cluster.executor
    folder.mkdir(exist_ok=True)
    folder.chmod(0o700)  # the queued task holds the command as typed, with any credentials
    try:
        executor, task = (
            _executor(config, folder),
            Task(config, list(overrides), _gpus(config), trust.consent.get()),
        )
        # A job that is submitted from another must not take over its ranks and resources.
        kept = {key: value for key, value in os.environ.items() if _SITE_SETTINGS.match(key)}
        with submitit.helpers.clean_env():
            os.environ |= kept
            return Queued(folder, name, executor.submit(task).job_id)
    except (RuntimeError, FileNotFoundError) as error:
        raise UserError(f"The job was not submitted. {' '.join(str(error).split())}") from None


@dataclass
class Queued:
    """A job that was submitted, by this process or by an earlier one."""

    folder: Path
    executor: str
    id: str

    @property
    def log(self) -> Path:
        return self.folder / f"{self.id}_0_log.out"

    @property
    def error(self) -> Path:
        return self.folder / f"{self.id}_error.txt"

    def state(self) -> str:
        """From squeue: submitit asks sacct, which a cluster without accounting lacks."""
        command = ["squeue", "--noheader", "--format=%T", f"--jobs={self.id}"]
        answer = subprocess.run(command, capture_output=True, text=True)
        # A controller that does not answer has not lost the job.
        silent = answer.returncode and "Invalid job id" not in answer.stderr
        return "UNKNOWN" if silent else answer.stdout.strip()

    def is_alive(self) -> bool:
        if self.executor == "slurm":
            return bool(self.state())
        with contextlib.suppress(psutil.Error):
            return str(self.folder) in psutil.Process(int(self.id)).cmdline()
        return False

    def wait(self) -> None:
        """Return when the job has ended. A signal cancels it, which saves the run.

        A closed terminal only ends the waiting.
        """
        from isotrain.launch.signals import catching_signals, stop_requested

        cancelled = False
        with catching_signals():
            while self.is_alive():
                if stop_requested() == signal.SIGHUP:
                    raise Interrupted(signal.SIGHUP)
                if stop_requested() and not cancelled:
                    log.info(f"Cancelling job {self.id}, which saves first.")
                    cancelled = True
                    if self.executor == "slurm":
                        subprocess.run(["scancel", self.id])
                    else:
                        os.kill(int(self.id), signal.SIGTERM)
                time.sleep(5 if self.executor == "slurm" else 0.1)
        if cancelled:
            raise Interrupted(stop_requested())


@dataclass
class Task:
    """What each of a job's tasks runs."""

    config: Config
    overrides: list[str]
    gpus: str | None
    consent: trust.Consent

    def __call__(self) -> None:
        trust.consent.set(self.consent)
        if self.gpus is not None:
            os.environ["CUDA_VISIBLE_DEVICES"] = self.gpus

        import submitit
        import torch

        from isotrain.launch.signals import catching_signals

        job, cluster = submitit.JobEnvironment(), self.config.cluster
        queued = Queued(job.paths.folder, cluster.executor, job.job_id)
        submitit.helpers.TorchDistributedEnvironment().export(set_cuda_visible_devices=False)
        srun.use_own_gpu()
        if job.num_nodes == 1:
            os.environ["MASTER_ADDR"] = "127.0.0.1"
            os.environ |= hardware.LOOPBACK
        share = cluster.cpus_per_task or max(1, hardware.cores() * job.num_nodes // job.num_tasks)
        torch.set_num_threads(int(os.environ.setdefault("OMP_NUM_THREADS", str(share))))
        try:
            with catching_signals():  # submitit's handler would requeue at once, without a save
                execute(self.config, self.overrides)
        except Interrupted as stop:
            # SIGTERM is a pre-emption's warning, unless SLURM is already ending the job.
            warned = stop.signal_number == signal.SIGUSR2
            if warned or (cluster.executor == "slurm" and queued.state() == "RUNNING"):
                signal.raise_signal(signal.SIGUSR2)  # submitit counts time-outs, and requeues
        except Exception as error:
            if isinstance(error, Fault) and self._deserves_restart():
                print(error, flush=True)
                signal.raise_signal(signal.SIGUSR2)  # rank 0 requeues, so the others must not fail
                return
            # The first rank to fail has the cause; the others only lose their peer.
            with contextlib.suppress(OSError), open(queued.error, "x") as file:
                file.write(describe(error))
            raise SystemExit(f"Error: {describe(error)}") from None

    def _deserves_restart(self) -> bool:
        """A lost peer may be a node that has failed, or a rank with an error of its own."""
        from isotrain.commands import launcher

        time.sleep(1)  # for that rank to say so
        folder = RunFolder(str(self.config.run_dir))
        so_far = recovery.restarts_in_a_row(folder, launcher.launch_id(self.overrides))
        cause = launcher.stored_failure(folder)
        return isinstance(cause, Fault | None) and so_far < self.config.max_restarts

    def checkpoint(self) -> Any:
        """submitit requeues a callable that has this method. The run folder holds the state."""
        import submitit

        return submitit.helpers.DelayedSubmission(self)
