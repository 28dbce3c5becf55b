"""What `[job.options]` takes for tiny-llama."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from trainquake.errors import BadInput
from trainquake.scenario.base import Model
from trainquake.scenario.models import Job
from trainquake.scenario.values import Count, Duration, ProcessGroup, Text, Whole, one_of

MAX_TEXT_BYTES = 1_000_000_000
MIN_SAMPLES = 20
#: Each is named after the defect that it goes around.
WORKAROUNDS = (
    "ddp-survivor-crash",
    "lighthouse-restart",
    "rccl-watchdog",
    "unsaved-scheduler",
    "first-step-scale",
    "streaming-unrepeatable",
    "split-donors",
)


class TinyLlamaOptions(Model):
    text: Text | None = None
    dim: Annotated[Count, Field(le=8192)] = 32
    layers: Annotated[Count, Field(le=128)] = 2
    heads: Count = 2
    context: Annotated[Count, Field(le=8192)] = 32
    batch: Annotated[Count, Field(le=4096)] = 4
    lr: Annotated[float, Field(ge=0)] = 5e-3
    warmup: Count = 10
    outer_lr: Annotated[float, Field(ge=0)] = 0.7
    outer_momentum: Annotated[float, Field(gt=0, lt=1)] = 0.5
    fragments: Count = 1
    fragment_sync_delay: Annotated[Whole, Field(ge=0)] = 0
    evaluate_every: Count = 10
    pause: Duration = 0.0
    process_group: ProcessGroup | None = None
    without: list[Annotated[str, one_of(WORKAROUNDS, "workaround")]] = Field(default_factory=list)


def resolve(job: Job, folder: Path) -> dict[str, Any]:
    try:
        options = TinyLlamaOptions(**job.options)
        _check_shape(options, job)
        text = None if options.text is None else _text_file(options, folder)
    except BadInput as error:
        raise BadInput(problems=[(f"options.{key}", text) for key, text in error.problems]) from None
    return {**options.model_dump(), "text": text}


def _check_shape(options: TinyLlamaOptions, job: Job) -> None:
    assert job.sync_every is not None
    if options.dim % (2 * options.heads):
        raise BadInput(f"must be a multiple of twice the heads, so of {2 * options.heads}", "dim")
    if job.sync != "diloco":
        if options.fragments > 1 or options.fragment_sync_delay:
            key = "fragments" if options.fragments > 1 else "fragment_sync_delay"
            raise BadInput('is for streaming DiLoCo; set job.sync = "diloco"', key)
        return
    if options.fragments > options.layers + 2:
        raise BadInput(f"can be at most layers + 2, which is {options.layers + 2}", "fragments")
    if job.sync_every % options.fragments:
        raise BadInput(f"must divide job.sync_every, which is {job.sync_every}", "fragments")
    if options.fragment_sync_delay >= (between := job.sync_every // options.fragments):
        raise BadInput(f"must be below sync_every / fragments, which is {between}", "fragment_sync_delay")


def _text_file(options: TinyLlamaOptions, folder: Path) -> str:
    path = folder / os.path.expanduser(options.text or "")
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):
        raise BadInput(f"{path} is not a readable file; paths are relative to the scenario", "text")
    least = MIN_SAMPLES * (options.context + 1)
    if not least <= (size := path.stat().st_size) <= MAX_TEXT_BYTES:
        raise BadInput(f"{path} has {size:,} bytes; give from {least:,} bytes to 1 GB", "text")
    return str(path)
