"""A trainer that is restarted in the ways that real ones are. Its argument is a folder, or an s3:// URL.

Variables: BUG plants a mistake. SHARDING is "ddp", "fsdp" or "zero". With PER_RANK a step's size follows the
number of ranks. CLIENT is how it reaches a bucket, ENDPOINT is where, and LARGE gives an upload several
parts. It has a HANDLER for a scheduler's signals, NEEDS_A_FLAG to resume, or makes SLOW_STEPS, if so told.
It WARMS_UP before it loads, though it READS_FIRST, ACCUMULATES two batches in a step, or keeps ONE_ORDER.
It may keep a LOCAL_COPY of its bucket's checkpoint, and COUNT each epoch's batches, to "guard" or to "decay".
It FETCHES_FIRST into that copy, saves on its OWN_THREAD and not at its end, or BLURS its samples, if so told.
It FETCHES_ALL its files at a start, if so told.
"""

import io
import os
import signal
import sys
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint import state_dict as states
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer

BUG, SHARDING, CLIENT = (os.environ.get(name, "") for name in ("BUG", "SHARDING", "CLIENT"))
STEPS, EVERY, ROWS = 22, 4, 47
place, rank, world = sys.argv[1], 0, 1
if "RANK" in os.environ:
    dist.init_process_group("gloo")
    rank, world, for_saves = dist.get_rank(), dist.get_world_size(), dist.new_group()
size = 3 * world if "PER_RANK" in os.environ else 6

torch.set_num_threads(1)
torch.manual_seed(0)
inputs = torch.randn(ROWS, 5)
targets = inputs @ torch.randn(5, 2)
model = net = nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 2))
if SHARDING == "fsdp":
    fully_shard(model, mesh=dist.init_device_mesh("cpu", (world,))).set_force_sum_reduction_for_comms(True)
elif world > 1:
    net = nn.parallel.DistributedDataParallel(model)
if SHARDING == "zero":
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=1e-2)
else:
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
COUNT, progress = os.environ.get("COUNT"), {"batches": 0}
uses_dcp = SHARDING == "fsdp" or CLIENT == "dcp"
local_copy = Path(sys.argv[-1], "copy.pt")
counts = {"step": 0, "epoch": 0, "position": 0, "world": world}


class Files:
    def names(self):
        return [str(path.relative_to(place)) for path in Path(place).rglob("*")]

    def read(self, name):
        return Path(place, name).read_bytes()

    def write(self, name, data):
        (path := Path(place, name)).parent.mkdir(parents=True, exist_ok=True)
        path.with_suffix(".part").write_bytes(data)
        path.with_suffix(".part").replace(path)


class Boto3:
    def __init__(self):
        import boto3

        self.client = boto3.client("s3", endpoint_url=os.environ.get("ENDPOINT"))
        self.bucket, _, self.prefix = place.removeprefix("s3://").partition("/")

    def names(self):
        listed = self.client.list_objects_v2(Bucket=self.bucket).get("Contents", ())
        return [each["Key"].removeprefix(f"{self.prefix}/") for each in listed]

    def read(self, name):
        return self.client.get_object(Bucket=self.bucket, Key=f"{self.prefix}/{name}")["Body"].read()

    def write(self, name, data):
        self.client.upload_fileobj(io.BytesIO(data), self.bucket, f"{self.prefix}/{name}")


class S3fs:
    def __init__(self):
        import fsspec

        self.files, self.root = fsspec.url_to_fs(place)

    def names(self):
        return [name.removeprefix(f"{self.root}/") for name in self.files.find(self.root)]

    def read(self, name):
        return self.files.cat_file(f"{self.root}/{name}")

    def write(self, name, data):
        with self.files.open(f"{self.root}/{name}", "wb") as file:
            file.write(data)


storage = {"": Files, "boto3": Boto3, "thread": Boto3, "s3fs": S3fs, "dcp": S3fs}[CLIENT]()


def as_bytes(content):
    torch.save(content, buffer := io.BytesIO())
    return buffer.getvalue()


def state():
    if uses_dcp:
        weights, moments = states.get_state_dict(model, optimizer)
        return {"model": weights, "optimizer": moments, "counts": counts}
    if SHARDING == "zero":
        optimizer.consolidate_state_dict()
    moments = optimizer.state_dict() if SHARDING != "zero" or rank == 0 else {}
    padding = torch.zeros(9 << 18 if "LARGE" in os.environ else 0)
    return {"model": model.state_dict(), "optimizer": moments, "counts": counts, "padding": padding}


def publish(step, data):
    if BUG == "marker-first":
        storage.write(f"{step}/done", b"")
    if data:
        storage.write(f"{step}/state.pt", data)
    storage.write(f"{step}/done", b"")


def write_files(step, saved):
    if step < STEPS:
        storage.write(f"{step}/about.json", b"{}")
        torch.save(saved, Path(place, f"{step}/state.pt"))
        storage.write(f"{step}/done", b"")


def save(at_a_signal=False):
    step, saved = counts["step"], state()
    if at_a_signal and BUG in ("prefers-signal-save", "ignores-signal-save"):
        torch.save(saved, Path(place, "signal.pt"))
        return
    if "OWN_THREAD" in os.environ:
        (writer := threading.Thread(target=write_files, args=(step, saved))).start()
        writer.join()
        return
    if "LOCAL_COPY" in os.environ:
        torch.save(saved, local_copy)
    if BUG == "saves-alone":
        storage.write(f"rank-{rank}.pt", as_bytes(saved))
        return
    if uses_dcp:
        dcp.save(saved, checkpoint_id=f"{place}/{step}")
    if rank == 0 and CLIENT == "thread":
        delay = 0.25 if "SLOW_STEPS" in os.environ else 0
        threading.Timer(delay, publish, args=(step, as_bytes(saved))).start()
    elif rank == 0:
        publish(step, b"" if uses_dcp else as_bytes(saved))
    if world > 1:
        dist.barrier(for_saves)


def load():
    steps = [int(name.partition("/")[0]) for name in storage.names() if name.endswith("/done")]
    if read_first:
        saved = read_first
    elif BUG == "saves-alone" and f"rank-{rank}.pt" in storage.names():
        saved = torch.load(io.BytesIO(storage.read(f"rank-{rank}.pt")))
    elif BUG == "prefers-signal-save" and "signal.pt" in storage.names():
        saved = torch.load(Path(place, "signal.pt"))
    elif {"LOCAL_COPY", "FETCHES_FIRST"} & os.environ.keys() and local_copy.exists():
        saved = torch.load(local_copy)
    elif "OWN_THREAD" in os.environ and steps:
        storage.read(f"{max(steps)}/about.json")
        path = Path(place, f"{max(steps)}/state.pt")
        saved = torch.load(io.BytesIO(path.read_bytes()) if "FETCHES_ALL" in os.environ else path)
    elif not steps and "--resume" not in sys.argv:
        return
    elif uses_dcp:
        dcp.load(saved := state(), checkpoint_id=f"{place}/{max(steps)}")
    else:
        saved = torch.load(io.BytesIO(storage.read(f"{max(steps)}/state.pt")))
    is_resharded = saved["counts"]["world"] != world
    counts.update(saved["counts"], world=world)
    if uses_dcp:
        states.set_state_dict(
            model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"]
        )
    else:
        model.load_state_dict(saved["model"])
        drops_it = BUG == "drops-optimizer" or (BUG == "first-rank-loads-optimizer" and rank > 0)
        if not (is_resharded and drops_it):
            optimizer.load_state_dict(saved["optimizer"])
    if BUG == "swaps-shards" and is_resharded:
        model[0].weight._local_tensor.data.copy_(model[0].weight._local_tensor.roll(4, 0))
    if BUG == "same-epoch-again" and is_resharded:
        counts["position"] = 0
    if BUG == "position-in-steps":
        counts["position"] = counts["position"] // (3 * saved["counts"]["world"]) * size


def next_rows():
    """The last batch of an epoch is padded with its first samples."""
    if counts["position"] >= ROWS or (COUNT == "guard" and progress["batches"] >= 8):
        counts.update(epoch=counts["epoch"] + 1, position=0)
        progress["batches"] = 0
    if COUNT == "decay" and progress["batches"] == 7:
        optimizer.param_groups[0]["lr"] /= 2
    seed = 0 if "ONE_ORDER" in os.environ else counts["epoch"]
    order = torch.randperm(ROWS, generator=torch.Generator().manual_seed(seed))
    rows = order[counts["position"] :][:size]
    counts["position"] += size
    return torch.cat([rows, order[: -len(rows) % world]])[rank::world]


def save_and_leave(*_):
    save()
    os._exit(1)


for file in filter(Path.is_file, Path(place).rglob("*")) if "FETCHES_ALL" in os.environ else ():
    file.read_bytes()
read_first = None
if "--typo" in sys.argv:
    sys.exit("no such option: --typo")
if "FETCHES_FIRST" in os.environ and f"{STEPS}/done" in storage.names():
    local_copy.write_bytes(storage.read(f"{STEPS}/state.pt"))
if "READS_FIRST" in os.environ and f"{STEPS}/done" in storage.names():
    read_first = torch.load(io.BytesIO(storage.read(f"{STEPS}/state.pt")))
if "WARMS_UP" in os.environ:
    net(inputs[:2]).sum().backward()
    if os.environ["WARMS_UP"] == "update":
        optimizer.step()
if "NEEDS_A_FLAG" not in os.environ or "--resume" in sys.argv:
    load()
first_step, warned = counts["step"], torch.zeros(1)
for number in (signal.SIGTERM, signal.SIGUSR1) if "HANDLER" in os.environ else ():
    signal.signal(number, save_and_leave if BUG == "saves-alone" else lambda *_: warned.fill_(1))
STEPS += {"ends-later": 10, "skips-an-epoch": -8}.get(BUG, 0) if first_step else 0
while BUG == "waits-for-data" and first_step == STEPS:
    time.sleep(1)
while counts["step"] < STEPS or (BUG == "ends-on-equality" and first_step == STEPS):
    rows = next_rows()
    optimizer.zero_grad()
    blur = 1e-3 * (counts["step"] + world / 10) * ("BLURS" in os.environ)
    nn.functional.mse_loss(net(inputs[rows] + blur), targets[rows] + blur).backward()
    accumulates = "ACCUMULATES" in os.environ and not (
        BUG == "updates-early" and counts["step"] == first_step > 0
    )
    if accumulates or (BUG == "misses-an-update" and counts["step"] == first_step + 1 > 1):
        rows = next_rows()
        nn.functional.mse_loss(net(inputs[rows]), targets[rows]).backward()
    optimizer.step()
    counts["step"] += 1
    progress["batches"] += bool(COUNT)
    time.sleep(0.1 if "SLOW_STEPS" in os.environ else 0)
    leaves = warned.clone()
    if world > 1 and BUG not in ("own-flag", "saves-alone"):
        dist.all_reduce(leaves)
    if leaves and BUG == "finishes-at-a-signal":
        counts["step"] = STEPS
    if counts["step"] % EVERY == 0 or counts["step"] == STEPS or leaves:
        try:
            save(at_a_signal=bool(leaves))
        except Exception:
            if BUG != "swallows-errors":
                raise
    if leaves and os.environ["HANDLER"] != "trains-on":
        sys.exit(1)
if "OWN_THREAD" in os.environ:
    torch.save(model.state_dict(), Path(place, "final.pt"))
elif rank == 0 and not uses_dcp:
    has_weights = BUG != "ships-nothing" or first_step < STEPS
    storage.write("final.pt", as_bytes([weight * has_weights for weight in model.state_dict().values()]))
if "RANK" in os.environ:
    dist.barrier()
    time.sleep(0.1)
    dist.destroy_process_group()
