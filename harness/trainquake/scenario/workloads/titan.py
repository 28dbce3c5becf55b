"""What `[job.options]` takes for titan."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from trainquake.errors import BadInput
from trainquake.scenario.backend_configs import Name, Words
from trainquake.scenario.base import Model
from trainquake.scenario.models import Job
from trainquake.scenario.values import Count, ProcessGroup, Whole, one_of

#: Each is named after the defect that it goes around. See `workarounds.py`.
WORKAROUNDS = (
    "titan-stale-lr",
    "titan-scheduler-drift",
    "titan-no-heal-state",
    "titan-fused-qkv",
    "titan-donor-race",
    "titan-spmd-types",
    "titan-init-sync",
    "titan-heal-locks",
    "titan-late-compile",
    "titan-data-position",
    "titan-healed-step",
    "titan-tensor-parallel",
    "titan-pipeline-step",
    "lighthouse-restart",
    "rccl-watchdog",
)
#: See `planted_bugs.py`.
PLANTED_BUGS = (
    "divided-by-all-replicas",
    "summed-not-averaged",
    "mean-a-third-too-small",
    "shrunk-after-the-vote",
    "one-shard-lost",
    "gradient-kept-after-abort",
    "scheduler-steps-on-abort",
    "optimizer-steps-on-abort",
    "same-shard-for-all",
    "optimizer-not-healed",
    "scheduler-not-healed",
    "one-weight-not-healed",
    "healed-through-bfloat16",
)
_OF_OUR_CONFIG = (
    *("size", "tokenizer", "data", "layers", "batch", "context", "lr", "warmup"),
    *("dtype", "tensor_parallel", "pipeline_parallel", "pipeline_schedule"),
)


class TitanOptions(Model):
    size: Annotated[str, one_of(("debug", "8b"), "size")] = "debug"
    #: Paths on the hosts. The workload makes its own if these are not given.
    tokenizer: Name | None = None
    data: Name | None = None
    #: Only that many of the size's layers.
    layers: Count | None = None
    batch: Count | None = None
    context: Count | None = None
    lr: Annotated[float, Field(gt=0)] | None = None
    warmup: Count | None = None
    #: Of the weights, the optimizer's state and the gradients that are reduced.
    dtype: Annotated[str, one_of(("float32", "bfloat16"), "dtype")] = "float32"
    #: FSDP gets what these two leave of a replica's ranks.
    tensor_parallel: Count = 1
    pipeline_parallel: Count = 1
    #: The second gives each rank two stages.
    pipeline_schedule: Literal["1F1B", "Interleaved1F1B"] = "1F1B"
    fragments: Count = 1
    fragment_sync_delay: Annotated[Whole, Field(ge=0)] = 0
    #: Your own config, as TorchTitan's --module and --config name it.
    module: Name | None = None
    config: Name | None = None
    flags: Words = Field(default_factory=list)
    process_group: ProcessGroup | None = None
    planted_bug: Annotated[str, one_of(PLANTED_BUGS, "planted bug")] | None = None
    without: Annotated[list[Annotated[str, one_of(WORKAROUNDS, "workaround")]], Field(default_factory=list)]


def resolve(job: Job, folder: Path) -> dict[str, Any]:
    try:
        options = TitanOptions(**job.options)
        _check(options, job)
    except BadInput as error:
        raise BadInput(problems=[(f"options.{key}", text) for key, text in error.problems]) from None
    return options.model_dump()


def _check(options: TitanOptions, job: Job) -> None:
    if bool(options.module) != bool(options.config):
        raise BadInput("is missing; module and config go together", "config" if options.module else "module")
    for key in _OF_OUR_CONFIG if options.module else ():
        if key in options.model_fields_set:
            raise BadInput("is for the built-in config; set it in your own, or in flags", key)
    split = options.tensor_parallel * options.pipeline_parallel
    if job.ranks_per_replica and job.ranks_per_replica % split:
        raise BadInput(
            f"tensor_parallel times pipeline_parallel is {split}, which must divide job.ranks_per_replica,"
            f" and that is {job.ranks_per_replica}",
            "tensor_parallel" if options.tensor_parallel > 1 else "pipeline_parallel",
        )
    if options.pipeline_parallel == 1 and options.pipeline_schedule != "1F1B":
        raise BadInput("needs a pipeline; set options.pipeline_parallel", "pipeline_schedule")
    if job.sync != "diloco" and (options.fragments > 1 or options.fragment_sync_delay):
        key = "fragments" if options.fragments > 1 else "fragment_sync_delay"
        raise BadInput('is for streaming DiLoCo; set job.sync = "diloco"', key)
    if (job.sync_every or 1) % options.fragments:
        raise BadInput(f"must divide job.sync_every, which is {job.sync_every}", "fragments")
