"""Says whether torch's NCCL watchdog will end a survivor when torchft's group loses a peer."""

from __future__ import annotations

from collections.abc import Iterator, Mapping


def exposures(env: Mapping[str, str]) -> Iterator[str]:
    """`env` is the environment as torchft builds its group, which is when torch reads it."""

    def setting(name: str, default: str) -> str:
        return env.get(f"TORCH_NCCL_{name}", env.get(f"NCCL_{name}", default)).strip().lower()

    def is_on(name: str, default: str) -> bool:
        return setting(name, default) not in ("0", "n", "no", "f", "false")

    # With blocking waits there is no watchdog.
    if is_on("BLOCKING_WAIT", "0"):
        return
    if (mode := setting("ASYNC_ERROR_HANDLING", "3")) in ("1", "3"):
        yield (
            f"torchft's group was built with TORCH_NCCL_ASYNC_ERROR_HANDLING at {mode}, so torch's watchdog"
            " may abort the survivors when a peer dies. Set it to 0 in the trainer, once the replica's own"
            " groups are built: torchrun and TorchTitan both set it"
        )
    if is_on("DUMP_ON_TIMEOUT", "1") and is_on("ENABLE_MONITORING", "1"):
        yield (
            "TORCH_NCCL_DUMP_ON_TIMEOUT is on, so torch's monitor may abort a survivor some minutes after"
            " an error in torchft's group. Set it to 0, and under TorchTitan also comm.trace_buf_size"
        )
