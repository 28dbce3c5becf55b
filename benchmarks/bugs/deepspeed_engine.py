"""A loop on a DeepSpeed engine, saved with save_checkpoint and resumed with load_checkpoint."""

import shutil
import subprocess
import sys
from pathlib import Path

import deepspeed
import tiny_job
import torch
import torch.distributed as dist
from torch.utils.data import default_collate

STEPS = 24
SAVE_EVERY = 6
GLOBAL_BATCH = 4
SAMPLES = 40


def universal(checkpoint: Path) -> Path:
    """Convert a checkpoint to the form that any number of ranks can load."""
    converted = checkpoint.with_name(checkpoint.name.replace("checkpoint", "universal"))
    if dist.get_rank() == 0 and not converted.exists():
        partial = converted.with_suffix(".partial")
        shutil.rmtree(partial, ignore_errors=True)
        convert = [sys.executable, "-m", "deepspeed.checkpoint.ds_to_universal", "--inject_missing_state"]
        workers = ["--num_extract_workers=1", "--num_merge_workers=1"]
        subprocess.run(
            [*convert, *workers, f"--input_folder={checkpoint}", f"--output_folder={partial}"], check=True
        )
        partial.rename(converted)
    dist.barrier()
    return converted


def main() -> None:
    parser = tiny_job.arguments(__doc__)
    parser.add_argument("--stage", type=int, default=0, help="of ZeRO")
    parser.add_argument("--bf16", action="store_true")
    parser.add_argument("--autocast", action="store_true", help="to float16, with torch_autocast")
    parser.add_argument("--universal", action="store_true", help="resume through a universal checkpoint")
    parser.add_argument("--sub-group-size", type=int, default=10**9)
    options = parser.parse_args()

    # Otherwise DeepSpeed compiles collectives of its own at the first start, which takes half a minute.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    dist.init_process_group("gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()
    checkpoint = tiny_job.newest_complete(options.folder)
    model = tiny_job.network()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    engine, *_ = deepspeed.initialize(
        model=model,
        optimizer=optimizer,
        config={
            "train_batch_size": GLOBAL_BATCH,
            "gradient_accumulation_steps": 1,
            "bf16": {"enabled": options.bf16},
            "zero_optimization": {
                "stage": options.stage,
                "sub_group_size": options.sub_group_size,
                "reduce_bucket_size": 1000,
            },
            "checkpoint": {"load_universal": options.universal},
            **({"torch_autocast": {"enabled": True, "dtype": "float16"}} if options.autocast else {}),
        },
    )
    done = 0
    if checkpoint:
        engine.load_checkpoint(
            str(options.folder), (universal(checkpoint) if options.universal else checkpoint).name
        )
        done = tiny_job.step_of(checkpoint)
    if checkpoint and options.universal:
        # A universal load gives all sub-groups one tensor to count steps in, so each step would count twice.
        for state in optimizer.state.values():
            state["step"] = state["step"].clone()

    samples = tiny_job.rows(SAMPLES)
    dtype = torch.bfloat16 if options.bf16 else torch.float32
    for step in range(done + 1, STEPS + 1):
        start = (step - 1) * GLOBAL_BATCH % SAMPLES
        batch = default_collate(samples[start + rank : start + GLOBAL_BATCH : ranks])
        engine.backward(tiny_job.loss_of(engine, {name: value.to(dtype) for name, value in batch.items()}))
        engine.step()
        # Some releases leave the gradients in place when they train in bfloat16 without ZeRO.
        engine.zero_grad()
        if step % SAVE_EVERY == 0:
            checkpoint = options.folder / f"checkpoint-{step}"
            # A save that was cut short may have left the files of more ranks than there are now.
            if rank == 0:
                shutil.rmtree(checkpoint, ignore_errors=True)
            dist.barrier()
            engine.save_checkpoint(str(options.folder), checkpoint.name, save_latest=False)
            dist.barrier()
            if rank == 0:
                tiny_job.mark_complete(checkpoint)
    with torch.no_grad():
        everything = {name: value.to(dtype) for name, value in default_collate(samples).items()}
        print(f"finished at step {engine.global_steps}, loss {tiny_job.loss_of(engine, everything):.6f}")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
