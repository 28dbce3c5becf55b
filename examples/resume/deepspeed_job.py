"""A loop on a DeepSpeed engine, with ZeRO.

trainquake resume -- torchrun --nproc-per-node=2 deepspeed_job.py --out '{run_dir}/ck' --stage 2

On a machine with no GPU, set DS_ACCELERATOR=cpu. --lose plants a mistake.
"""

import argparse
import itertools
from pathlib import Path

import deepspeed
import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

parser = argparse.ArgumentParser()
parser.add_argument("--out", type=Path, required=True)
parser.add_argument("--stage", type=int, choices=(1, 2, 3), default=2)
parser.add_argument("--lose", choices=("scheduler", "shard", "position"))
args = parser.parse_args()

# On a CPU it would compile collectives of its own, for minutes.
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
deepspeed.init_distributed("nccl" if torch.cuda.is_available() else "gloo")
torch.manual_seed(0)
inputs = torch.randn(96, 8)
data = TensorDataset(inputs, inputs @ torch.randn(8, 1))
model = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 1))
config = {
    "train_micro_batch_size_per_gpu": 4,
    "zero_optimization": {"stage": args.stage, "reduce_bucket_size": 10_000, "allgather_bucket_size": 10_000},
    "optimizer": {"type": "Adam", "params": {"lr": 1e-2, "torch_adam": True}},
    "scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": 1e-2, "warmup_num_steps": 40}},
}
engine, *_ = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)

path, saved = engine.load_checkpoint(args.out, load_lr_scheduler_states=args.lose != "scheduler")
step = saved["step"] if path else 0
position = 0 if args.lose == "position" else step
if args.lose == "shard" and engine.global_rank == 1:
    engine.basic_optimizer.state.clear()

sampler = DistributedSampler(data)
loader = DataLoader(data, batch_size=4, sampler=sampler, generator=torch.Generator())
while step < 30:
    epoch, done = divmod(position, len(loader))
    sampler.set_epoch(epoch)
    for batch, targets in itertools.islice(loader, done, done + 30 - step):
        engine.backward(nn.functional.mse_loss(engine(batch.to(engine.device)), targets.to(engine.device)))
        engine.step()
        step, position = step + 1, position + 1
        if step % 8 == 0:
            engine.save_checkpoint(args.out, client_state={"step": step})
torch.distributed.barrier()
torch.distributed.destroy_process_group()
