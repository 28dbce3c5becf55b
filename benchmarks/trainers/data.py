"""How a plain job gets its batches. Each way fills the section `fetch`, which sets `x, y`."""

from __future__ import annotations

from trainers.noise import Noise, fresh
from trainers.script import Leaf, Script
from trainers.trainer import DATA_WORDS

#: Those that go through their data in epochs.
WITH_EPOCHS = ("slicing", "loader", "stateful_loader")
#: Their `fetch` may draw noise of its own, in another process or ahead of time.
LOADERS = ("loader", "stateful_loader", "stream")


def pick_data(script: Script, ranks: int) -> str:
    if ranks > 1:
        return script.pick("data", slicing=1, loader=2)
    return script.pick("data", slicing=3, loader=4, stateful_loader=1, stream=1.5, packing=1.5, sampling=2.5)


def add_data(script: Script, kind: str, noise: Noise, ranks: int) -> None:
    in_dataset = 2 if kind in ("loader", "stateful_loader") else 0
    augmentation = script.pick("augmentation", none=5, in_loop=2, in_dataset=in_dataset)
    if kind in WITH_EPOCHS:
        script.constants(PER_EPOCH="EPOCH * ACCUMULATE", ROWS="PER_EPOCH * BATCH" + " * RANKS" * (ranks > 1))
    else:
        script.constants(ROWS=1500)
    if ranks > 1:
        script.variable("shard", "RANK")
    if kind in ("loader", "stateful_loader"):
        _define_dataset(script, noise, augmentation == "in_dataset")
    ways = {
        "slicing": _slicing,
        "loader": _loader,
        "stateful_loader": _stateful_loader,
        "stream": _stream,
        "packing": _packing,
        "sampling": _sampling,
    }
    ways[kind](script, noise, ranks)
    if augmentation == "in_loop":
        normal = noise.generator("augmenter").normal()
        change = f"x.masked_fill({normal} > 1.5, 0)" if kind == "packing" else f"x + 0.1 * {normal}"
        script.add("augment", f"x = {change}")


def _count_batches(script: Script) -> None:
    leaf = script.keep_value("batches_read", "0")
    leaf.words = DATA_WORDS
    if script.maybe("position-from-step", 0.5):
        leaf.save, leaf.load = "", "$batches_read = $step * ACCUMULATE"


def _order_seed(script: Script, noise: Noise, ranks: int) -> str:
    """An unseeded job draws it, and so has to save it."""
    if noise.is_seeded or ranks > 1:
        return "SEED"
    script.keep_value("order_seed", "random.randrange(2**31)").words = DATA_WORDS
    return "$order_seed"


def _slicing(script: Script, noise: Noise, ranks: int) -> None:
    _count_batches(script)
    order = script.pick("order", fixed=1, by_epoch=2, drawn=2 if ranks == 1 else 0)
    script.add("fetch", "epoch, place = divmod($batches_read, PER_EPOCH)")
    if order == "drawn":
        script.keep_value("order", "torch.arange(ROWS)").words = DATA_WORDS
        permutation = noise.generator("shuffler", draws_samples=True).permutation("ROWS")
        script.add("fetch", f"if place == 0:\n    $order = {permutation}")
        rows = "$order"
    elif order == "by_epoch":
        rows = fresh(script, f"{_order_seed(script, noise, ranks)} + epoch").permutation("ROWS")
    else:
        rows = "torch.arange(ROWS)"
    script.add(
        "fetch",
        f"""
        rows = {rows}{"[$shard::RANKS]" if ranks > 1 else ""}[place * BATCH : (place + 1) * BATCH]
        x, y = inputs[rows], targets[rows]
        $batches_read += 1
        """,
    )


def _define_dataset(script: Script, noise: Noise, augments: bool) -> None:
    if not augments:
        script.add("setup", "$dataset = torch.utils.data.TensorDataset(inputs, targets)")
        return
    script.define(f"""
        class Jittered(torch.utils.data.Dataset):
            def __len__(self):
                return ROWS

            def __getitem__(self, row):
                if PIN_NOISE:
                    pin_noise(row)
                x = inputs[row]
                return x + 0.1 * {noise.generator("augmenter", may_be_own=False).normal()}, targets[row]
        """)
    script.add("setup", "$dataset = Jittered()")


def _workers(script: Script, most: int) -> str:
    return f", num_workers={script.dice.randint(1, most)}" if script.maybe("workers", 0.3) else ""


def _loader(script: Script, noise: Noise, ranks: int) -> None:
    _count_batches(script)
    order = "sampler" if ranks > 1 else script.pick("order", fixed=1, shuffle=2, sampler=1)
    seed = "0" if order == "fixed" else _order_seed(script, noise, ranks)
    if order == "sampler":
        replicas = "RANKS" if ranks > 1 else "1"
        script.add(
            "each_epoch",
            f"sampler = torch.utils.data.DistributedSampler(dataset, {replicas}, shard, seed=seed)",
        )
        script.add("each_epoch", "sampler.set_epoch(epoch)")
    elif order == "shuffle":
        script.add("each_epoch", "shuffler = torch.Generator().manual_seed(seed + epoch)")
    options = {"fixed": "", "shuffle": ", shuffle=True, generator=shuffler", "sampler": ", sampler=sampler"}
    script.define(f"""
        def read_batches(dataset, start, seed, shard=0):
            first, skipped = divmod(start, PER_EPOCH)
            for epoch in itertools.count(first):
                <each_epoch>
                loader = torch.utils.data.DataLoader(dataset, BATCH{options[order]}{_workers(script, 2)})
                yield from itertools.islice(loader, skipped if epoch == first else 0, None)
        """)
    shard = ", $shard" if ranks > 1 else ""
    script.add("after_load", f"$batches = read_batches($dataset, $batches_read, {seed}{shard})")
    script.add("fetch", "x, y = next($batches)\n$batches_read += 1")


def _stateful_loader(script: Script, noise: Noise, ranks: int) -> None:
    script.keep_object("loader", "StatefulDataLoader($dataset, BATCH)").words = DATA_WORDS
    script.add("after_load", "$batches = iter($loader)")
    script.add(
        "fetch",
        """
        try:
            x, y = next($batches)
        except StopIteration:
            $batches = iter($loader)
            x, y = next($batches)
        """,
    )


def _stream(script: Script, noise: Noise, ranks: int) -> None:
    _count_batches(script)
    script.define("""
        class Stream(torch.utils.data.IterableDataset):
            def __init__(self, skipped):
                self.skipped = skipped

            def __iter__(self):
                for row in range(self.skipped, ROWS):
                    yield inputs[row], targets[row]
        """)
    loader = f"torch.utils.data.DataLoader(Stream($batches_read * BATCH), BATCH{_workers(script, 1)})"
    script.add("after_load", f"$batches = iter({loader})")
    script.add("fetch", "x, y = next($batches)\n$batches_read += 1")


def _packing(script: Script, noise: Noise, ranks: int) -> None:
    script.constants(CONTEXT=12)
    script.keep_value("next_document", "0").words = DATA_WORDS
    script.variable("leftover", "[]")
    script.keep(Leaf("leftover", "list($leftover)", "$leftover = list($saved)", words=DATA_WORDS))
    script.add(
        "fetch",
        """
        while len($leftover) <= BATCH * CONTEXT:
            $leftover += documents[$next_document]
            $next_document += 1
        block = torch.tensor($leftover[: BATCH * CONTEXT + 1])
        x, y = block[:-1].view(BATCH, CONTEXT), block[1:].view(BATCH, CONTEXT)
        del $leftover[: BATCH * CONTEXT]
        """,
    )


def _sampling(script: Script, noise: Noise, ranks: int) -> None:
    rows = noise.generator("sampler", draws_samples=True).indices("ROWS", "BATCH")
    script.add("fetch", f"rows = {rows}\nx, y = inputs[rows], targets[rows]")
