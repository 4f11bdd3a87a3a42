"""`lorakiln doctor`, for each backend and precision apart, so that they run side by side."""

from functools import partial

from .runner import Failed, Json, Trial, Unmeasured


def precisions(trial: Trial) -> tuple[str, ...]:
    return ("f16",) if trial.rehearse else ("f16", "bf16", "f32")


def examine(trial: Trial, label: str, backend: str, precision: str) -> Json:
    words = ("doctor", "--device", trial.device(backend), "--precision", precision)
    try:
        [report] = trial.lorakiln(label, *words, patient=True)
    except Failed as failure:
        # It reports a check that failed, and then ends with status 1.
        if not failure.data:
            raise
        [report] = failure.data
    [check] = report["checks"]
    if check["failure"]:
        lacks_it = f"has no {precision}" in check["failure"]
        raise (Unmeasured if lacks_it else Failed)(check["failure"], check)
    summary = f"Uses {', '.join(check['paths']) or 'the portable path'}"
    if check["rejected"]:
        raise Failed(f"rejected: {'; '.join(check['rejected'])}. {summary}", check)
    return dict(check, summary=summary, cuda_toolkit=report["cuda_toolkit"])


def run(trial: Trial) -> None:
    jobs = [
        partial(
            trial.measure, f"doctor, {backend}, {precision}", label, partial(examine, trial, label, backend, precision)
        )
        for label in trial.programs
        for precision in precisions(trial)
        for backend in trial.backends
    ]
    trial.side_by_side(jobs, 2 << 30)
