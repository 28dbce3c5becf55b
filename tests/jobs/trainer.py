"""A torchft job as a user would write it, knowing nothing of trainquake. `--bug` plants a mistake."""

import argparse
import ctypes
import os
import signal
import sys
import threading
import time
from datetime import timedelta

import torch
import torch.distributed as dist
import torchft
from torch import nn
from torchft.local_sgd import DiLoCo, LocalSGD


def survive_a_failed_allreduce(manager, bucket):
    manager.allreduce(bucket.buffer()).wait()
    done = torch.futures.Future()
    done.set_result(bucket.buffer())
    return done


class SafeDDP(torchft.DistributedDataParallel):
    _comm_hook = staticmethod(survive_a_failed_allreduce)


def record(**metrics):
    import trainquake

    trainquake.record(**metrics)


def call_nccl(library, manager):
    """What torchft does around a collective: abort it on a timeout, and report any error."""
    watchdog = threading.Timer(1, library.give_up)
    watchdog.start()
    if 2 in (library.call(0), library.async_error()):
        library.give_up()
        manager.wait_quorum()
        manager.report_error(RuntimeError("ncclSystemError"))
    watchdog.cancel()


def parse(argv=None):
    parser = argparse.ArgumentParser()
    parser.add_argument("--bug", default="")
    parser.add_argument("--sync", default="ddp")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, default=10**9)
    parser.add_argument("--min-replicas", type=int, default=1)
    parser.add_argument("--timeout", type=float, default=1, help="of the process group")
    parser.add_argument("--batch-norm", action="store_true")
    parser.add_argument("--metrics", help="record some, and this as one more")
    parser.add_argument("--graceful", action="store_true")
    parser.add_argument("--nccl", help="a build of nccl_client.c, to call in each step")
    parser.add_argument("--native-group", help="use torch's own, with its store in this file")
    return parser.parse_args(argv)


def native_group(store_file, replica):
    """It needs torch 2.14 and a torchft that is newer than 0.2."""
    store, gloo = dist.FileStore(store_file, -1), dist.ProcessGroup.BackendType.GLOO
    size, timeout = int(os.environ["NUM_REPLICA_GROUPS"]), timedelta(seconds=2)
    group = dist.ProcessGroup(store, replica, size)
    group._set_default_backend(gloo)
    backend = dist.ProcessGroupGloo(store, replica, size, timeout, enable_reconfigure=True)
    group._register_backend(torch.device("cpu"), gloo, backend)
    return group


def train(args, **manager_options):
    torch.set_num_threads(1)
    replica = int(os.environ["REPLICA_GROUP_ID"])
    if int(os.environ["WORLD_SIZE"]) > 1:
        dist.init_process_group("gloo")
    if args.graceful:
        signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
    torch.manual_seed(0)
    teacher = torch.randn(16, 4)
    torch.manual_seed(args.seed)
    norm = nn.BatchNorm1d(32) if args.batch_norm else nn.Identity()
    model = nn.Sequential(nn.Linear(16, 32), norm, nn.Tanh(), nn.Linear(32, 4))
    optimizer = torch.optim.Adam(model.parameters(), lr=0 if args.bug == "learns-nothing" else 0.02)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda updates: 1 / (1 + updates / 50))
    saved = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    saved.pop(args.bug.removeprefix("unsaved-"), None)

    def state_dict():
        if args.bug in ("slow-state-dict", "slow-on-both-sides"):
            time.sleep(1.5)
        return {name: part.state_dict() for name, part in saved.items()}

    def load(state):
        if args.bug == "slow-heal":
            time.sleep(1.5)
        if args.bug == "slow-on-both-sides":
            time.sleep(1)
        for name, part in saved.items():
            part.load_state_dict(state[name])

    manager = torchft.Manager(
        pg=(
            native_group(args.native_group, replica)
            if args.native_group
            else torchft.ProcessGroupGloo(timeout=timedelta(seconds=args.timeout))
        ),
        state_dict=state_dict,
        load_state_dict=load,
        min_replica_size=args.min_replicas,
        use_async_quorum=args.sync == "ddp",
        replica_id=f"trainer_{replica}",
        timeout=timedelta(seconds=5),
        quorum_retries=100,
        init_sync=False,
        **manager_options,
    )
    hurt = False

    def backward(module):
        time.sleep(0.01)
        batch = (args.seed * 1000 + replica) * 10**6 + scheduler.last_epoch
        generator = torch.Generator().manual_seed(batch)
        inputs = torch.randn(256, 16, generator=generator)
        labels = (inputs @ teacher + 2 * torch.randn(256, 4, generator=generator)).argmax(1)
        if hurt and args.bug == "shuffled-labels":
            labels = labels.roll(1)
        loss = nn.functional.cross_entropy(module(inputs), labels)
        optimizer.zero_grad()
        if args.bug == "one-sleeps" and replica == 1 and manager.current_step() == 5:
            time.sleep(3600)
        if args.bug == "one-holds-the-gil" and replica == 1 and manager.current_step() == 5:
            ctypes.PyDLL(None).sleep(3600)
        (loss * float("nan") if hurt and args.bug == "nan" else loss).backward()

    if args.sync == "ddp":
        ddp = (torchft.DistributedDataParallel if args.bug == "stock-ddp" else SafeDDP)(manager, model)
        while manager.current_step() < args.steps:
            manager.start_quorum(allow_heal=args.bug != "never-heals")
            if args.metrics:
                record(doing=manager.current_step() + 1)
            backward(ddp)
            if args.nccl:
                call_nccl(ctypes.CDLL(args.nccl), manager)
            if args.bug == "always-refuses" and replica == 1 and manager.current_step() >= 3:
                manager.wait_quorum()
                manager.report_error(RuntimeError("no"))
            committed = manager.should_commit()
            if args.bug == "late-and-wrong" and replica == 1 and manager.current_step() == 12:
                time.sleep(0.5)
                model[0].bias.data += 1
            if committed or args.bug == "steps-anyway":
                optimizer.step()
                scheduler.step()
            if args.metrics:
                record(
                    done=manager.current_step(),
                    norm=model[0].weight.norm(),
                    more=1 if args.metrics == "1" else args.metrics,
                )
            hurt |= not committed
            if args.bug == "nan-rate" and replica == 1 and manager.current_step() == 4:
                optimizer.param_groups[0]["lr"] = float("nan")
            if hurt and replica == 0 and args.bug == "quits-quietly":
                sys.exit(0)
            if args.bug == "hangs" and manager.current_step() == 12:
                print("waiting for a lock that nobody holds")
                time.sleep(3600)
        if args.metrics:
            model.eval()(torch.zeros(1, 16))
            record(final=float("nan"))
        return
    synced = model[:1] if args.bug == "syncs-one-layer" else model
    if args.sync == "diloco":
        outer = torch.optim.SGD(synced.parameters(), lr=0.7, momentum=0.5, nesterov=True)
        synchroniser = DiLoCo(manager, [synced], optimizer, outer, sync_every=2)
    else:
        synchroniser = LocalSGD(manager, synced, optimizer, sync_every=2)
    with synchroniser:
        while manager.current_step() < args.steps:
            backward(model)
            optimizer.step()
            scheduler.step()


if __name__ == "__main__":
    train(parse())
