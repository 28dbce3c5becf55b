"""Without ZeRO, the loss scale of float16 torch_autocast is not saved, so a resume skips updates."""

import os
import sys
import tempfile

import deepspeed
import torch
import torch.distributed as dist


def train(folder: str, resume: bool) -> list[int]:
    """Return those of steps 9 to 16 that changed the weights."""
    torch.manual_seed(0)
    model = torch.nn.Linear(4, 1)
    engine, *_ = deepspeed.initialize(
        model=model,
        optimizer=torch.optim.SGD(model.parameters(), lr=0.01),
        config={"train_batch_size": 1, "torch_autocast": {"enabled": True, "dtype": "float16"}},
    )
    scaler = engine.torch_autocast_z0_gradscaler
    if resume:
        _, client_state = engine.load_checkpoint(folder)
        if "--workaround" in sys.argv:
            scaler.load_state_dict(client_state["scaler"])
    updated = []
    for step in range(engine.global_steps + 1, 17):
        before = model.weight.clone()
        engine.backward((engine(torch.ones(1, 4)).float() - 10).square().mean())
        engine.step()
        if step > 8 and not torch.equal(before, model.weight):
            updated.append(step)
        if step == 8:
            engine.save_checkpoint(folder, client_state={"scaler": scaler.state_dict()})
    return updated


def main() -> int:
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
    # Otherwise DeepSpeed compiles collectives of its own for the CPU.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    with tempfile.TemporaryDirectory() as folder:
        dist.init_process_group("gloo", f"file://{folder}/store", rank=0, world_size=1)
        expected = train(folder, resume=False)
        got = train(folder, resume=True)
        dist.destroy_process_group()
    print(f"steps that updated, uninterrupted: {expected}")
    print(f"steps that updated, resumed:       {got}")
    return 0 if got == expected else 1


if __name__ == "__main__":
    sys.exit(main())
