"""What the network interposer costs a Gloo allreduce while no fault is in force: part of `make bench`.

Two pairs of ranks take turns, one with the interposer and a real agent's watcher, and one without. Each
round starts new ones, in alternating order, since no two pairs have quite the same speed.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from targets import leave, report

from trainquake.backends.interposer import network_interposer
from trainquake.host.network import LIBRARY
from trainquake.host.network.watcher import NetworkWatcher
from trainquake.host.protocol.messages import WatchNetwork

#: The bytes of a tensor, and the allreduces in one turn. The large one is DDP's default bucket.
SIZES = {4 << 10: 200, 25 << 20: 3}
TURNS = 15
RANK = """
import sys, time, torch, torch.distributed as dist
torch.set_num_threads(1)
dist.init_process_group("gloo", init_method=sys.argv[1], rank=int(sys.argv[2]), world_size=2)
for line in sys.stdin:
    size, count = map(int, line.split())
    tensor = torch.zeros(size // 4)
    dist.barrier()
    began = time.perf_counter()
    for _ in range(count):
        dist.all_reduce(tensor)
    print(time.perf_counter() - began, flush=True)
"""


class Pair:
    def __init__(self, store: Path, env: dict[str, str]) -> None:
        env = os.environ | {"GLOO_SOCKET_IFNAME": "lo", **env}
        argv = [sys.executable, "-c", RANK, f"file://{store}"]
        pipe = subprocess.PIPE
        self._ranks = [
            subprocess.Popen([*argv, rank], env=env, stdin=pipe, stdout=pipe, bufsize=0) for rank in "01"
        ]

    def turn(self, size: int) -> float:
        for rank in self._ranks:
            assert rank.stdin
            rank.stdin.write(b"%d %d\n" % (size, SIZES[size]))
        return max(float(rank.stdout.readline()) for rank in self._ranks if rank.stdout)

    def close(self) -> None:
        for rank in self._ranks:
            rank.communicate()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=12)
    rounds, costs = parser.parse_args().rounds, {size: list[float]() for size in SIZES}
    with tempfile.TemporaryDirectory() as folder:
        (library := Path(folder, LIBRARY)).write_bytes(network_interposer())
        settings = WatchNetwork(library="", kinds=["partition"], rdma=True, neighbours=[])
        preloaded = {
            "LD_PRELOAD": str(library),
            **NetworkWatcher(folder, settings, False, list, print).variables,
        }
        for number in range(rounds):
            order = (True, False) if number % 2 else (False, True)
            pairs = {has: Pair(Path(folder, f"{number}-{has}"), preloaded if has else {}) for has in order}
            for size in SIZES:
                turns = [{has: pair.turn(size) for has, pair in pairs.items()} for _ in range(TURNS + 1)][1:]
                costs[size].append(100 * (1 - statistics.median(each[False] / each[True] for each in turns)))
            for pair in pairs.values():
                pair.close()
    for size, each in costs.items():
        error = statistics.stdev(each) / rounds**0.5
        report(f"throughput lost at {size:,} bytes, ± {error:.1f}", statistics.mean(each), "%", most=2)
    leave()


if __name__ == "__main__":
    main()
