"""Puts a script together from pieces of text.

In a piece, `$name` is a variable that lasts from step to step. Where it lives is drawn for each script. A
line that holds only `<name>` stands for all the pieces of that section.
"""

from __future__ import annotations

import random
import re
import textwrap
from collections import defaultdict
from dataclasses import dataclass

#: Each is imported if the script has the pattern.
_STANDARD = "argparse collections contextlib copy datetime hashlib itertools json math os pickle random"
_STANDARD += " shutil signal tempfile threading time types"
_IMPORTS = (
    {rf"(?<![\w.]){name}\.\w": f"import {name}" for name in _STANDARD.split()}
    | {r"\bPath\b": "from pathlib import Path"},
    {
        r"\bfsspec\.": "import fsspec",
        r"\bnp\.": "import numpy as np",
        r"\bsafetensors\.torch": "import safetensors.torch",
        r"\btorch\.": "import torch",
        r"\bdist\.": "import torch.distributed as dist",
        r"\bdcp\.": "import torch.distributed.checkpoint as dcp",
        r"\btorchft\.": "import torchft",
        r"\bnn\.": "from torch import nn",
        r"_optimizer_state_dict": (
            "from torch.distributed.checkpoint.state_dict import"
            " get_optimizer_state_dict, set_optimizer_state_dict"
        ),
        r"\bStatefulDataLoader": "from torchdata.stateful_dataloader import StatefulDataLoader",
        r"\blocal_sgd\.": "from torchft import local_sgd",
    },
)
#: Where small state may live, and what makes that place.
_HOMES = {
    "{}": "",
    "state.{}": "$state = types.SimpleNamespace()",
    'progress["{}"]': "$progress = {}",
    'run["training"]["{}"]': '$run = {"training": {}}',
}
_LAYOUTS = {
    "module": """
        <setup>
        <functions>
        <training>
        """,
    "function": """
        def main():
            <setup>
            <functions>
            <training>


        if __name__ == "__main__":
            main()
        """,
    "class": """
        class Trainer:
            def __init__(self):
                <setup>
            <functions>
            def fit(self):
                <training>


        if __name__ == "__main__":
            Trainer().fit()
        """,
}


@dataclass
class Leaf:
    """One entry of a checkpoint, or of a heal."""

    name: str
    #: An expression. It is empty if the leaf is rebuilt, and so need not be saved.
    save: str
    #: Statements, in which `$saved` is what was saved.
    load: str
    #: Statements that bring it up to date after each update.
    advance: str = ""
    #: Other names of it, and plain words for what it decides.
    aliases: tuple[str, ...] = ()
    words: tuple[str, ...] = ()
    #: Whether a mutation may pick it.
    is_mutable: bool = True
    #: Whether it shapes the training or is shipped, unlike a number for the log.
    matters: bool = True
    is_number: bool = False


class Script:
    def __init__(self, dice: random.Random) -> None:
        self.dice = dice
        self.parts: list[str] = []
        self.leaves: dict[str, Leaf] = {}
        self.sections: dict[str, list[str]] = defaultdict(list)
        self.layout = self.pick("layout", module=1, function=1, **{"class": 1})
        self._homes = dice.sample(list(_HOMES), 2)
        self._places: dict[str, str] = {}

    def pick(self, what: str, **weights: float) -> str:
        """Draws one of the options by its weight, and notes it as a part."""
        (option,) = self.dice.choices(list(weights), list(weights.values()))
        if option != "none":
            self.parts.append(f"{what}={option}")
        return option

    def maybe(self, part: str, chance: float) -> bool:
        if is_drawn := self.dice.random() < chance:
            self.parts.append(part)
        return is_drawn

    def add(self, section: str, text: str) -> None:
        if text:
            self.sections[section].append(tidy(text))

    def define(self, text: str) -> None:
        """A function or a class at the top of the script."""
        self.add("definitions", text)

    def constants(self, **values: object) -> None:
        for name, value in values.items():
            self.add("constants", f"{name} = {value}")

    def variable(self, name: str, first_value: str) -> None:
        """Small state, which may live in a dict or in an attribute."""
        home = self.dice.choice(self._homes)
        if _HOMES[home] and _HOMES[home] not in self.sections["setup"]:
            self.add("setup", _HOMES[home])
        self._places[name] = home.format(name)
        self.add("setup", f"${name} = {first_value}")

    def keep(self, leaf: Leaf) -> Leaf:
        leaf.load, leaf.advance = tidy(leaf.load), tidy(leaf.advance)
        self.leaves[leaf.name] = leaf
        return leaf

    def keep_value(self, name: str, first_value: str, advance: str = "") -> Leaf:
        """A variable that is saved and loaded as it is."""
        self.variable(name, first_value)
        return self.keep(Leaf(name, f"${name}", f"${name} = $saved", advance, is_number=first_value == "0"))

    def keep_object(self, name: str, value: str, advance: str = "") -> Leaf:
        """Something that has a state dict."""
        self.add("setup", f"${name} = {value}")
        return self.keep(Leaf(name, f"${name}.state_dict()", f"${name}.load_state_dict($saved)", advance))

    def write_leaves(self) -> None:
        """Fills the sections `entries`, `loads` and `advances`. It comes after the mutations."""
        for leaf in self.leaves.values():
            self.add("entries", f'"{leaf.name}": {leaf.save},' if leaf.save else "")
            self.add("loads", leaf.load.replace("$saved", f'checkpoint["{leaf.name}"]'))
            self.add("advances", leaf.advance)

    def add_state_functions(self, copied: bool) -> None:
        """`$state_dict()` and `$load_state_dict(checkpoint)`."""
        assigned = re.findall(r"\$(\w+) [-+]?= ", "\n".join(self.sections["loads"]))
        names = ", ".join(name for name in dict.fromkeys(assigned) if self._places.get(name, name) == name)
        scope = {"module": "global", "function": "nonlocal"}.get(self.layout)
        self.add("scope", f"{scope} {names}" if scope and names else "")
        is_method = self.layout == "class"
        functions = f"""
            def state_dict({"self" if is_method else ""}):
                checkpoint = {{
                    <entries>
                }}
                return {"copy.deepcopy(checkpoint)" if copied else "checkpoint"}

            def load_state_dict({"self, " if is_method else ""}checkpoint):
                <scope>
                <loads>
            """
        self.sections["functions"].append(f"\n{tidy(functions)}\n")

    def source(self, docstring: str) -> str:
        self.sections["functions"] = self.sections["functions"] or [""]
        pieces = ["<constants>", "<tables>", *self.sections["definitions"], tidy(_LAYOUTS[self.layout])]
        body = re.sub(r"\$(\w+)", self._place, "\n\n\n".join(map(self._expand, pieces)))
        imports = [
            "\n".join(line for pattern, line in group.items() if re.search(pattern, body))
            for group in _IMPORTS
        ]
        return "\n\n".join([f'"""{tidy(docstring)}\n"""', *imports, body]) + "\n"

    def _place(self, match: re.Match[str]) -> str:
        place = self._places.get(match[1], match[1])
        return f"self.{place}" if self.layout == "class" else place

    def _expand(self, text: str) -> str:
        lines = []
        for line in text.split("\n"):
            if match := re.fullmatch(r"( *)<(\w+)>", line):
                lines += [textwrap.indent(self._expand(piece), match[1]) for piece in self.sections[match[2]]]
            else:
                lines.append(line)
        return "\n".join(lines)


def tidy(text: str) -> str:
    return textwrap.dedent(text).strip()
