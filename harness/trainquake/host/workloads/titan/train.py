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
from trainquake.host.workloads.titan import configs, guard, workarounds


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
    import torch.distributed

    from trainquake.host.workloads.titan import cpu

    if settings.device == "cpu":
        cpu.adapt_imports()
    # TorchTitan 0.3.0 calls it by the name that it has from torch 2.14 on.
    if not hasattr(torch.distributed, "set_timeout"):
        vars(torch.distributed)["set_timeout"] = torch.distributed.distributed_c10d._set_pg_timeout
    from torchtitan.tools.logging import init_logger

    init_logger()
    config = final_config(settings, scratch)
    with workarounds.for_manager(config, settings.without):
        trainer = config.build()
    if settings.device == "cpu":
        cpu.adapt_trainer(trainer)
    workarounds.for_trainer(trainer, settings.without, goes_back="checkpoints" in vars(settings))
    _record_losses(trainer)
    if "checkpoints" in vars(settings):
        _resume_torchft_too(trainer)
    return trainer


def final_config(settings: SimpleNamespace, scratch: Path) -> Any:
    from trainquake.host.workloads.titan import cpu

    config = configs.config_for(settings, scratch)
    if settings.device == "cpu":
        cpu.adapt_config(config)
    workarounds.for_config(config, settings.without, settings.quorum)
    return configs.with_flags(config, settings.flags)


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
    is_local = os.path.exists(settings.data) if settings.data else settings.size == "debug"
    if is_local and not settings.module:
        os.environ.update(HF_HUB_OFFLINE="1", HF_HOME=str(scratch / "huggingface"))


def _record_losses(trainer: Any) -> None:
    """Each call gives one rank's share of its replica's loss."""
    forward_backward, dims = trainer.forward_backward_step, trainer.parallel_dims
    shares = dims.dp_replicate * dims.dp_shard * dims.cp * trainer.gradient_accumulation_steps

    def recorded(**arguments: Any) -> Any:
        loss = forward_backward(**arguments)
        if not dims.pp_enabled or trainer.pp_has_last_stage:
            record(loss=loss.detach() * shares)
        return loss

    trainer.forward_backward_step = recorded


def _resume_torchft_too(trainer: Any) -> None:
    """TorchTitan's checkpoints leave out torchft's step, which would start again at 0."""
    manager, checkpointer = trainer.ft_manager.manager, trainer.checkpointer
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
