"""The last level of `dlarun validate`: the checks that surround every benchmark, without the timing."""

from contextlib import suppress
from typing import Any

from dlarun.board.turns import board_turn
from dlarun.builder.bundle import Bundle
from dlarun.commands.validate_files import NO_MODEL, Findings, Job
from dlarun.errors import FileError, UsageError
from dlarun.measure.agreement import check_agreement
from dlarun.measure.checking import Cases, keep_input, make_cases
from dlarun.measure.contestant import Contestant, Entry
from dlarun.measure.subject import Subject
from dlarun.reporting.progress import step


def check_numbers(job: Job) -> Findings:
    if job.kind == "loadable" and job.loadable.from_open_compiler:
        return Findings(unchecked="It is for the open NVDLA hardware, which no backend runs.")
    if job.kind == "bundle":
        bundle = job.bundle
    elif job.onnx is None:
        return Findings(unchecked=NO_MODEL)
    else:
        bundle = job.resolve(job.onnx, job.model_shapes)
        job.require_runnable(bundle, bundle.backends[0])
    if bundle.reference_model is None:
        return Findings(
            unchecked="Its INT8 inputs and outputs have no scales. Give them with --scale NAME=SCALE."
        )

    subject = Subject(bundle.name, bundle, _cases(job, bundle), job.settings, rebuild=lambda **_: bundle)
    backends = job.settings.backends or bundle.backends
    contestants = [Contestant(subject, Entry(backend)) for backend in backends]
    with board_turn():
        for contestant in contestants:
            _run(job, contestant)
    check_agreement([one for one in contestants if one.error is None and one.dla_outputs])

    rows = [_row(contestant) for contestant in contestants]
    unbuilt = [
        f"{name} was not built: {why}" for name, why in bundle.failures.items() if name not in backends
    ]
    passed = any(row["status"] == "passed" for row in rows)
    not_run = _grouped(rows, "not run")
    unchecked = None if passed else " ".join(not_run)
    return Findings(_grouped(rows, "failed"), (not_run if passed else []) + unbuilt, unchecked, rows)


def _cases(job: Job, bundle: Bundle) -> Cases:
    cases = make_cases(bundle, job.inputs, emulate=job.settings.emulate)
    if job.kind != "bundle" or job.onnx is None or cases.references is None:
        return cases
    from dlarun.model.load import load_model
    from dlarun.model.reference import Reference

    reference = Reference(load_model(job.onnx, job.model_shapes))
    return cases._replace(references=[reference.run(feeds) for feeds in cases.inputs])


def _run(job: Job, contestant: Contestant) -> None:
    subject, backend = contestant.subject, contestant.backend
    try:
        with step(f"Checking {backend}"), contestant.attempt():
            if backend not in subject.bundle.backends:
                subject.require(backend)  # says why not
            job.require_runnable(subject.bundle, backend)
            contestant.host(contestant.session_class)
            contestant.check()
            contestant.release()
    finally:
        contestant.dismiss()
    if isinstance(contestant.error, UsageError):  # such as a missing core: no fault of the file
        raise contestant.error


def _row(contestant: Contestant) -> dict[str, Any]:
    judgement, kept = contestant.judgement, None
    reason = str(contestant.error) if contestant.error else None
    if contestant.status == "failed":
        status = "failed"
        if judgement and judgement.valid is False:
            with suppress(FileError):  # the reason says that it could not be kept
                kept = str(keep_input(contestant.subject.cases.inputs[judgement.failing or 0]))
    elif contestant.status == "ok" and judgement and judgement.valid:
        status = "passed"
    else:
        status, reason = (
            "not run",
            reason or f"the numbers cannot be judged: {judgement and judgement.reason}.",
        )
    return {
        "backend": contestant.backend,
        "emulated": contestant.emulated,
        "status": status,
        "reason": reason,
        "accuracy": judgement.to_json() if judgement else None,
        "failing_input": kept,
    }


def _grouped(rows: list[dict[str, Any]], status: str) -> list[str]:
    """Backends tend to fail alike, so each reason is given once."""
    backends: dict[str, list[str]] = {}
    for row in rows:
        if row["status"] == status:
            backends.setdefault(row["reason"], []).append(row["backend"])
    return [f"{', '.join(names)}: {reason}" for reason, names in backends.items()]
