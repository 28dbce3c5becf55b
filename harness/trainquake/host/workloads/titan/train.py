"""One rank of TorchTitan's FaultTolerantTrainer."""

from __future__ import annotations

import gc
import math
import os
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from trainquake.host.probe import record, writing_checkpoint
from trainquake.host.workloads.process import run_as_a_process
from trainquake.host.workloads.titan import configs, cpu, guard, planted_bugs, workarounds
from trainquake.host.workloads.titan.release import Release, TrainerParts


def run(given: dict[str, Any]) -> None:
    settings = SimpleNamespace(**given)
    scratch = Path(os.environ["TRAINQUAKE_AGENT"]).with_name("titan")
    _set_environment(settings, scratch)
    # TorchTitan's trainer takes over the collections anyway, and until then they only slow the imports.
    gc.disable()
    with guard.refusing_other_versions():
        trainer = _build(settings, scratch)
    trainer.train()


def _build(settings: SimpleNamespace, scratch: Path) -> Any:
    release = prepared_release(settings.device == "cpu")
    release.start_logging()
    config = configs.config_for(release, settings, scratch)
    with workarounds.for_manager(config, settings.without), planted_bugs.while_building(settings.planted_bug):
        parts = release.parts(config.build())
    if settings.device == "cpu":
        cpu.adapt_model(parts.engine.model_parts)
    workarounds.for_trainer(parts, settings.without, goes_back="checkpoints" in vars(settings))
    _record_losses(parts)
    if "checkpoints" in vars(settings):
        _resume_torchft_too(parts)
    if settings.planted_bug:
        planted_bugs.BUGS[settings.planted_bug](parts)
    return parts.trainer


def prepared_release(is_on_cpu: bool) -> Release:
    release = configs.installed_release()
    release.adapt_imports(is_on_cpu)
    if is_on_cpu:
        cpu.adapt_imports()
    return release


def _set_environment(settings: SimpleNamespace, scratch: Path) -> None:
    # TorchTitan passes torchft no timeout but the collective's. A vote waits for siblings, so it gets longer.
    waits = {
        "TIMEOUT": 4 * settings.collective,
        "QUORUM_TIMEOUT": settings.quorum,
        "CONNECT_TIMEOUT": settings.collective,
    }
    for name, seconds in waits.items():
        os.environ.setdefault(f"TORCHFT_{name}_SEC", str(math.ceil(seconds)))
    if not os.access(os.path.expanduser("~"), os.W_OK):
        # As in many containers. Triton, MIOpen and `datasets` all keep their caches there.
        (scratch / "home").mkdir(parents=True, exist_ok=True)
        os.environ["HOME"] = str(scratch / "home")
    data = configs.data_of(settings)
    if not settings.module and (data is None or (settings.data and os.path.exists(data))):
        os.environ.update(HF_HUB_OFFLINE="1", HF_HOME=str(scratch / "huggingface"))


def _record_losses(parts: TrainerParts) -> None:
    degrees = parts.degrees
    if not degrees.pp_enabled or parts.engine.pp_has_last_stage:
        shares = degrees.dp_replicate * degrees.dp_shard * degrees.cp
        parts.on_each_loss(lambda share: record(loss=share.detach() * shares))


def _resume_torchft_too(parts: TrainerParts) -> None:
    """TorchTitan's checkpoints leave out torchft's step, which would start again at 0."""
    manager, checkpointer = parts.manager, parts.engine.checkpointer
    checkpointer.states["torchft"] = manager
    save = checkpointer.save

    def timed(step: int, last_step: bool = False) -> bool:
        if step % checkpointer.interval or manager.participating_rank() != 0:
            return bool(save(step, last_step))
        with writing_checkpoint(manager.current_step()):
            return bool(save(step, last_step))

    checkpointer.save = timed


def main() -> None:
    run_as_a_process(run)


if __name__ == "__main__":
    main()
