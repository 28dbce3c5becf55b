"""A kind of contract for import-linter, which `make lint` runs. pyproject.toml has the contracts."""

import sys

from importlinter import Contract, ContractCheck, fields, output


class StandardLibraryOnly(Contract):
    source = fields.StringField()
    #: Each is "a.package: the libraries that it may import".
    exceptions = fields.ListField(subfield=fields.StringField())

    def check(self, graph, verbose):
        allowed = dict(each.split(": ") for each in self.exceptions)
        wrong = []
        for module in sorted({self.source, *graph.find_descendants(self.source)}):
            extra = " ".join(
                names for place, names in allowed.items() if f"{module}.".startswith(f"{place}.")
            )
            for imported in sorted(graph.find_modules_directly_imported_by(module)):
                is_own = f"{imported}.".startswith(f"{self.source}.")
                if not is_own and imported not in (*sys.stdlib_module_names, *extra.split()):
                    wrong.append(f"{module} imports {imported}")
        return ContractCheck(kept=not wrong, metadata={"wrong": wrong})

    def render_broken_contract(self, check):
        for line in check.metadata["wrong"]:
            output.print_error(line)
