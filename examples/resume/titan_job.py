"""TorchTitan 0.3's ordinary trainer, with FSDP and its distributed checkpoints, on its debug model.

trainquake resume -- torchrun --nproc-per-node=2 titan_job.py --out '{run_dir}'

On GPUs, TorchTitan's own command does as well. This file is for running on a CPU, with nothing to download.
"""

import argparse
import os
import tempfile
from pathlib import Path

import torch

from trainquake.host.workloads.titan import assets, cpu
from trainquake.host.workloads.titan.train import prepared_release

parser = argparse.ArgumentParser()
parser.add_argument("--out", required=True)
parser.add_argument("--async-mode", choices=["disabled", "async"], default="disabled")
args = parser.parse_args()
scratch = Path(tempfile.gettempdir(), f"titan-example-{os.getuid()}")
os.environ.update(HF_HUB_OFFLINE="1", HF_HOME=str(scratch / "huggingface"))
on_a_cpu = not torch.cuda.is_available()
release = prepared_release(on_a_cpu)
release.start_logging()

from torchtitan.models.llama3.config_registry import llama3_debugmodel  # noqa: E402

config = llama3_debugmodel()
config.dump_folder, config.debug.seed, config.debug.enable_structured_logging = args.out, 0, False
config.hf_assets_path, config.dataloader.dataset = assets.tokenizer(scratch), release.dataset(None)
config.model_spec.model.layers = config.model_spec.model.layers[:1]
config.parallelism.spmd_backend, config.activation_checkpoint = "partial_dtensor", None
config.training.steps, config.training.local_batch_size, config.training.seq_len = 14, 2, 32
config.training.disable_cuda_graphs = True
saving = config.checkpoint
saving.enable, saving.interval, saving.keep_latest_k, saving.async_mode = True, 4, 2, args.async_mode
if on_a_cpu:
    release.adapt_model_to_cpu(config)
trainer = config.build()
if on_a_cpu:
    cpu.adapt_model(trainer.model_parts)
try:
    trainer.train()
finally:
    trainer.close()
torch.distributed.destroy_process_group()
