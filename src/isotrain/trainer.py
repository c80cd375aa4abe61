"""The training loop. Every rank runs it, and it never asks how the model is sharded.

What happens inside one update is in training/update.py.
"""

from isotrain import build
from isotrain.launch.ranks import Ranks
from isotrain.launch.signals import stop_requested
from isotrain.runs.job import REVISION, Job
from isotrain.runs.resume import branch_command
from isotrain.runs.saver import Saver
from isotrain.tracking.tracker import Tracker
from isotrain.training.batches import Lookahead
from isotrain.training.diagnosis import NotFinite
from isotrain.training.evaluation import Evaluation
from isotrain.training.update import update


def train(job: Job, ranks: Ranks) -> int:
    """Run to the end or to a pause and return 0, or save early and return the signal that asked."""
    config, settings = job.config, job.config.trainer

    state = build.train_state(config, job.offered, ranks, lenient=job.revision < REVISION)
    saver = Saver(job, state)
    step, monitor = saver.restore(), saver.monitor
    updates = range(step, settings.max_steps)
    batches = Lookahead(build.batches(config, job.data, ranks, updates, saver.bookmark))

    def evaluate() -> Evaluation:
        return state.evaluate(step, build.validation_sets(config, job.data, ranks), job.data)

    def is_over() -> bool:
        return step >= settings.max_steps or monitor.out_of_patience or not batches.next

    def save(metrics: dict[str, float]) -> None:
        with tracker.saving():
            saver.save(step, metrics, batches.bookmark())

    with Tracker(job, ranks, state.sharded.model, step, monitor) as tracker:
        if settings.eval_first and not job.checkpoint:
            monitor.observe(step, metrics := tracker.log_evaluation(evaluate()))
            if monitor.best_step == step:
                save(metrics)

        while not is_over() and step < (settings.pause_at or settings.max_steps):
            step += 1
            try:
                outcome = update(state, step, batches.next, meanwhile=batches.load_next)
            except NotFinite as error:
                saver.wait()
                advice = branch_command(job.folder.path, saver.latest or 0, skip_to=step)
                raise NotFinite(f"{error}\nTo go on past these batches: {advice}") from None
            metrics = {f"train/{name}": value for name, value in outcome.metrics.items()}

            tracker.advance(step, outcome)
            if is_over() or outcome.norms or step % settings.log_every == 0:
                row = metrics | {"lr": outcome.lr, "grad_norm": outcome.grad_norm}
                tracker.log_update(row | state.scaler.metrics() | outcome.norms)

            if is_over() or step % settings.eval_every == 0:
                metrics |= tracker.log_evaluation(evaluate())
                monitor.observe(step, metrics)

            if is_over() or outcome.stop or saver.is_due(step):
                save(metrics)
            if outcome.stop and not is_over():
                saver.wait()
                return max(ranks.gather(stop_requested()))

        saver.wait()
        if is_over():
            saver.export(step)
            tracker.status = "finished"
            tracker.stream_ended = step < settings.max_steps and not batches.next
        else:
            # A pause must not change the run: an extra evaluation is neither logged nor monitored.
            evaluated = step % settings.eval_every == 0
            tracker.unlogged = saver.metrics | ({} if evaluated else evaluate().metrics)
            tracker.status = "paused"
    return 0
