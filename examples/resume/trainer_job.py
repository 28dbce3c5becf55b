"""Hugging Face's Trainer, resumed as its manual says.

trainquake resume -- python trainer_job.py --out '{run_dir}/ck'

With --workaround it resumes only from a checkpoint that every rank has finished.
"""

import argparse
import shutil
from pathlib import Path

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments, set_seed
from transformers.trainer_utils import get_last_checkpoint

parser = argparse.ArgumentParser()
parser.add_argument("--out", type=Path, required=True)
parser.add_argument("--workaround", action="store_true")
args = parser.parse_args()


class MarkFinished(TrainerCallback):
    def on_save(self, training, state, control, **_):
        trainer.accelerator.wait_for_everyone()
        if state.is_world_process_zero:
            (args.out / f"checkpoint-{state.global_step}" / "finished").touch()
            for old in finished()[:-2]:
                (old / "finished").unlink()
                shutil.rmtree(old)


def finished():
    folders = (each.parent for each in args.out.glob("checkpoint-*/finished"))
    return sorted(folders, key=lambda folder: int(folder.name.rpartition("-")[2]))


set_seed(0)
texts = (torch.randint(64, (96, 1)) + torch.arange(12) * torch.randint(1, 9, (96, 1))) % 64
config = GPT2Config(
    vocab_size=64, n_positions=12, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
)
trainer = Trainer(
    model=GPT2LMHeadModel(config),
    args=TrainingArguments(
        output_dir=str(args.out),
        max_steps=30,
        save_steps=8,
        per_device_train_batch_size=4,
        learning_rate=1e-2,
        use_cpu=not torch.cuda.is_available(),
        disable_tqdm=True,
    ),
    train_dataset=[{"input_ids": text, "labels": text} for text in texts],
    callbacks=[MarkFinished()] if args.workaround else [],
)
if args.workaround:
    newest = next(map(str, reversed(finished())), None)
else:
    newest = get_last_checkpoint(args.out) if args.out.is_dir() else None
trainer.train(resume_from_checkpoint=newest)
