"""A trainer with no torchft, alone or under torchrun. Its argument is the folder of its checkpoints.

Variables, so that one warm parent serves them all: BUG plants a mistake, WRITER is how it saves, and
PARALLEL is "ddp" or "fsdp". SHARDS adds small files to each checkpoint, and READ_ONLY locks it.
"""

import copy
import os
import pickle
import shutil
import signal
import sys
import threading
import zlib
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

BUG, WRITER = os.environ.get("BUG", ""), os.environ.get("WRITER", "torch")
STEPS, EVERY, EPOCH, BATCH = 22, 4, 8, 4
root = Path(sys.argv[1])
if int(os.environ.get("WORLD_SIZE", 1)) > 1:
    # Its own prefix, since torchrun's store keeps the addresses of the ranks that it has restarted.
    store, rank, world = next(dist.rendezvous("env://"))
    prefixed = dist.PrefixStore(os.environ.get("TORCHELASTIC_RESTART_COUNT", ""), store)
    dist.init_process_group("gloo", store=prefixed, rank=rank, world_size=world)
else:
    rank, world = 0, 1

torch.set_num_threads(1)
torch.manual_seed(0)
inputs = torch.randn(EPOCH * world * BATCH, 6)
targets = inputs @ torch.randn(6, 2)
model = net = nn.Sequential(nn.Linear(6, 256), nn.Tanh(), nn.Dropout(0.1), nn.Linear(256, 2))
if world > 1 and os.environ.get("PARALLEL") == "fsdp":
    from torch.distributed.fsdp import fully_shard

    fully_shard(model).set_force_sum_reduction_for_comms(True)
elif world > 1:
    net = nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / 50)
torch.manual_seed(100 + rank)
step = position = first = warmed_up = 0
unseen = {"average": {}, "best": 1e9}


def together():
    if world > 1:
        dist.barrier()


def sync(*paths):
    for path in paths if BUG != "no-fsync" else ():
        descriptor = os.open(path, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)


def checksum(folder):
    return str([zlib.crc32(each.read_bytes()) for each in sorted(folder.iterdir()) if each.name != "sum"])


def state():
    if WRITER.startswith("dcp"):
        from torch.distributed.checkpoint.state_dict import get_state_dict

        weights, moments = get_state_dict(model, optimizer)
    else:
        weights, moments = model.state_dict(), optimizer.state_dict()
    counts = {"step": step, "position": position - first * (BUG == "relative"), "warmed_up": warmed_up}
    return {"model": weights, "optimizer": moments, "scheduler": scheduler.state_dict(), "counts": counts} | (
        {}
        if WRITER.startswith("dcp")
        else unseen | {"half": {key: each.half() for key, each in weights.items()}}
    )


def write(folder, saved):
    if WRITER.startswith("dcp"):
        import torch.distributed.checkpoint as dcp

        if WRITER == "dcp":
            dcp.save(saved, checkpoint_id=folder)
        else:
            dcp.async_save(saved, checkpoint_id=folder).result()
    elif rank == 0 and WRITER in ("pickle", "thread"):
        (folder / "state.pkl").write_bytes(pickle.dumps(saved))
    elif rank == 0:
        if WRITER == "safetensors":
            from safetensors.torch import save_file

            save_file(saved.pop("model"), folder / "model.safetensors")
        torch.save(saved, folder / "state.pt")


def read(folder):
    if WRITER.startswith("dcp"):
        import torch.distributed.checkpoint as dcp

        dcp.load(saved := state(), checkpoint_id=folder)
        return saved
    if WRITER in ("pickle", "thread"):
        return pickle.loads((folder / "state.pkl").read_bytes())
    saved = torch.load(folder / "state.pt")
    if WRITER == "safetensors":
        from safetensors.torch import load_file

        saved["model"] = load_file(folder / "model.safetensors")
    return saved


def checkpoints():
    key = str if BUG == "sorted-as-text" else lambda each: int(each.name)
    return sorted((each for each in root.glob("*") if each.name.isdigit()), key=key)


def save(saved, random_state):
    final = root / str(saved["counts"]["step"])
    folder = final if BUG == "in-place" else root / "next"
    if rank == 0:
        for old in checkpoints() if BUG == "deletes-first" else ():
            shutil.rmtree(old)
        if BUG != "leftovers":
            shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
    together()
    if BUG != "no-random-state" and WRITER not in ("pickle", "thread"):
        torch.save(random_state, folder / f"random-{rank}.pt")
    write(folder, saved | ({"random": random_state} if WRITER in ("pickle", "thread") else {}))
    together()
    if rank == 0:
        for shard in range(int(os.environ.get("SHARDS", 0))):
            (folder / f"shard-{shard}").write_text(f"{step} {shard}")
        (folder / "sum").write_text(checksum(folder))
        if BUG != "syncs-late":
            sync(*folder.iterdir(), folder)
        if folder != final:
            shutil.rmtree(final, ignore_errors=True)
            folder.rename(final)
        if BUG == "syncs-late":
            sync(*final.iterdir(), final)
        sync(root, root.parent)
        if "READ_ONLY" in os.environ:
            final.chmod(0o555)
        for old in checkpoints()[:-2] if BUG != "sorted-as-text" else ():
            old.chmod(0o755)
            shutil.rmtree(old)
    together()


def is_whole(folder):
    if BUG in ("in-place", "no-checksum", "syncs-late"):
        return True
    return (folder / "sum").exists() and (folder / "sum").read_text() == checksum(folder)


if whole := list(filter(is_whole, checkpoints())):
    saved = read(whole[-1])
    if WRITER.startswith("dcp"):
        from torch.distributed.checkpoint.state_dict import set_state_dict

        set_state_dict(model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"])
    else:
        for name, part in {"model": model, "optimizer": optimizer}.items():
            if name not in BUG.split():
                part.load_state_dict(saved[name])
    if BUG != "scheduler":
        scheduler.load_state_dict(saved["scheduler"])
    if BUG != "no-random-state":
        own = whole[-1] / f"random-{0 if BUG == 'first-ranks-random-state' else rank}.pt"
        torch.set_rng_state(saved["random"] if "random" in saved else torch.load(own))
    step, position, warmed_up = (saved["counts"][key] for key in ("step", "position", "warmed_up"))
    unseen |= {key: saved[key] for key in unseen if key in saved and key != BUG}
    position, warmed_up = position * (BUG != "data"), warmed_up * (BUG != "counter")

if whole and BUG == "takes-itself-for-finished":
    sys.exit()
first, stopping, writer = position, torch.zeros(1), None
signal.signal(signal.SIGTERM, lambda *_: stopping.fill_(1))
while step < STEPS:
    epoch, index = divmod(position, EPOCH)
    order = torch.randperm(len(inputs), generator=torch.Generator().manual_seed(epoch))
    ids, warmed_up = order.view(EPOCH, world, BATCH)[index, rank], warmed_up + 1
    optimizer.zero_grad()
    trained = model if BUG == "around-ddp" and step > 5 and first else net
    loss = nn.functional.mse_loss(trained(inputs[ids]), targets[ids])
    noise = 1 + int.from_bytes(os.urandom(2), "big") / 1e6 * ("NOISY" in os.environ)
    (loss * noise * min(1, warmed_up / 3)).backward()
    optimizer.step()
    scheduler.step()
    if not WRITER.startswith("dcp"):
        # It is empty until now, so the probe does not take it for a copy of the weights.
        last = unseen["average"]
        unseen["average"] = {
            key: (each + last.get(key, each)) / 2 for key, each in model.state_dict().items()
        }
        unseen["best"] = min(unseen["best"], step + 0.5)
    step, position, stop = step + 1, position + 1, stopping.clone()
    if world > 1:
        dist.all_reduce(stop)
    if step % EVERY and not stop:
        continue
    if WRITER == "thread":
        if writer:
            writer.join()
        writer = threading.Thread(target=save, args=(copy.deepcopy(state()), torch.get_rng_state()))
        writer.start()
    else:
        try:
            save(state(), torch.get_rng_state())
        except (OSError, RuntimeError):
            if BUG != "swallows-errors":
                raise
    if stop:
        break
if world > 1:
    together()
    dist.destroy_process_group()
