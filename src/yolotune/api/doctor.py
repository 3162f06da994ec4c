"""`yolotune doctor`: finds what slows or endangers a job. It imports no torch."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from yolotune.advice import doctor as rules
from yolotune.api.start.prepare import job_arguments, prepare
from yolotune.domain.result import Finding
from yolotune.inputs.arguments import build_job
from yolotune.inputs.checks import correction
from yolotune.probe import probe_machine
from yolotune.probe.software import with_imports_checked


def doctor(
    data: str | Path | None = None,
    *,
    model: Any = None,
    imgsz: int | None = None,
    epochs: int | None = None,
    device: str | int | Sequence[int] | None = None,
    args: dict[str, Any] | None = None,
) -> tuple[Finding, ...]:
    """Find what slows or endangers this job on this machine. The arguments are those of `yolotune doctor`."""
    typed = job_arguments(args or {}, model=model, imgsz=imgsz, epochs=epochs, device=device)
    unknown_arguments = {key: fix for key in typed if (fix := correction(key))}
    job = build_job(data, {key: value for key, value in typed.items() if key not in unknown_arguments})
    context = prepare(job, probe_machine(), seconds=1.0)[0]
    context = dataclasses.replace(context, software=with_imports_checked(context.software))
    return rules.examine(
        context, unknown_arguments=unknown_arguments, blank_device="device" in typed and job.device is None
    )
