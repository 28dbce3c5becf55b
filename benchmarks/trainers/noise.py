"""The random generators that a trainer draws from."""

from __future__ import annotations

from dataclasses import dataclass

from trainers.script import Leaf, Script
from trainers.trainer import DATA_WORDS


@dataclass(frozen=True)
class _Library:
    """Texts in which `{g}` is the generator, or the module that has the global one."""

    module: str
    new: str
    get_state: str
    set_state: str
    #: Seeds an own generator from `key`.
    reseed: str
    #: `{k}` indices below `{n}`, a permutation of `{n}`, and noise of the shape of `x`.
    indices: str
    permutation: str
    normal: str


_LIBRARIES = {
    "torch": _Library(
        module="torch.default_generator",
        new="torch.Generator().manual_seed({seed})",
        get_state="{g}.get_state()",
        set_state="{g}.set_state({state})",
        reseed="{g}.manual_seed({seed})",
        indices="torch.randint({n}, ({k},), generator={g})",
        permutation="torch.randperm({n}, generator={g})",
        normal="torch.randn(x.shape, generator={g})",
    ),
    "numpy": _Library(
        module="np.random",
        new="np.random.default_rng({seed})",
        get_state="{g}.bit_generator.state",
        set_state="{g}.bit_generator.state = {state}",
        reseed="{g}.bit_generator.state = np.random.PCG64({seed}).state",
        indices="torch.from_numpy({g}.choice({n}, {k}))",
        permutation="torch.from_numpy({g}.permutation({n}))",
        normal="torch.from_numpy({g}.standard_normal(tuple(x.shape))).float()",
    ),
    "python": _Library(
        module="random",
        new="random.Random({seed})",
        get_state="{g}.getstate()",
        set_state="{g}.setstate({state})",
        reseed="{g}.seed({seed})",
        indices="torch.tensor({g}.choices(range({n}), k={k}))",
        permutation="torch.tensor({g}.sample(range({n}), {n}))",
        normal="torch.tensor([{g}.gauss(0, 1) for _ in range(x.numel())]).view_as(x)",
    ),
}
_GLOBAL_STATES = {
    "torch": ("torch.get_rng_state()", "torch.set_rng_state({state})"),
    "numpy": ("np.random.get_state()", "np.random.set_state({state})"),
    "python": ("random.getstate()", "random.setstate({state})"),
}


@dataclass(frozen=True)
class Generator:
    """Each method gives an expression."""

    library: _Library
    expression: str

    def indices(self, n: str, k: str) -> str:
        return self._fill(self.library.indices, n=n, k=k)

    def permutation(self, n: str) -> str:
        return self._fill(self.library.permutation, n=n)

    def normal(self) -> str:
        return self._fill(self.library.normal)

    def _fill(self, text: str, **values: str) -> str:
        return text.format(g=self.expression, **values).replace(", generator=torch.default_generator", "")


def fresh(script: Script, seed: str) -> Generator:
    """One that is made anew for each use, and so has no state to save."""
    library = script.dice.choice(list(_LIBRARIES.values()))
    return Generator(library, library.new.format(seed=seed))


class Noise:
    """The generators of a plain job. Each one in use becomes a leaf of its checkpoints."""

    def __init__(self, script: Script, ranks: int) -> None:
        self._script, self._ranks = script, ranks
        self.is_seeded = not script.maybe("unseeded", 0.25)
        self._reseeds = self.is_seeded and script.maybe("reseeded-each-step", 0.1)
        self._seed = "SEED + RANK" if ranks > 1 else "SEED"
        if self.is_seeded:
            for function in ("torch.manual_seed", "np.random.seed", "random.seed"):
                script.add("setup", f"{function}({self._seed})")
        if self._reseeds:
            script.add("step_begins", f"torch.manual_seed(1000 * ({self._seed}) + $step)")

    def generator(self, name: str, may_be_own: bool = True, draws_samples: bool = False) -> Generator:
        script = self._script
        kind = script.pick(name, torch=2, numpy=1, python=1)
        library = _LIBRARIES[kind]
        if not (may_be_own and script.maybe(f"own-{name}", 0.5)):
            self.uses_global(kind, draws_samples)
            return Generator(library, library.module)
        seed = f"{self._seed} + {len(script.leaves)}" if self.is_seeded else "random.randrange(2**31)"
        script.variable(name, library.new.format(seed=seed))
        script.add("pins", library.reseed.format(g=f"${name}", seed=f"key + {len(script.leaves)}"))
        setter = library.set_state.replace("{g}", f"${name}")
        self._keep(name, library.get_state.format(g=f"${name}"), setter, draws_samples)
        return Generator(library, f"${name}")

    def uses_global(self, kind: str, draws_samples: bool = False) -> None:
        if not (kind == "torch" and self._reseeds):
            self._keep(f"{kind}_rng", *_GLOBAL_STATES[kind], draws_samples)

    def _keep(self, name: str, getter: str, setter: str, draws_samples: bool) -> None:
        if name not in self._script.leaves:
            save, saved = (
                (f"from_all_ranks({getter})", "$saved[RANK]") if self._ranks > 1 else (getter, "$saved")
            )
            self._script.keep(Leaf(name, save, setter.format(state=saved), matters=False))
        if draws_samples:
            self._script.leaves[name].words, self._script.leaves[name].matters = DATA_WORDS, True
