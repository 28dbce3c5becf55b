"""Writes the tables of known-defects.md from known_defects.toml and open.toml."""

import re
import runpy
import tomllib
from pathlib import Path

from trainquake.stacks.known_defects import known_defects

PAGE = Path(__file__).with_name("known-defects.md")
OPEN = Path(__file__).parents[1] / "benchmarks/bugs/open.toml"
NO_REPORT = "none found"
SUITE = runpy.run_path(str(Path(__file__).parents[1] / "suites/test_known_defects.py"))


def link(url: str) -> str:
    """To an issue or a pull request on GitHub."""
    *_, repository, _, number = url.split("/")
    return f"[{repository}#{number}]({url})"


def open_defects() -> str:
    rows = [
        {
            "Reproducer": f"[`{each['name']}`](../examples/defects/{each['name'].replace('-', '_')}.py)",
            "Release": each["release"],
            "Symptom": each["symptom"].removesuffix("."),
            "Upstream report": link(each["upstream"]) if each["upstream"] else NO_REPORT,
            "`resume --quick`": each["verdict"],
            "Workaround": each.get("workaround", "").removesuffix("."),
        }
        for each in tomllib.loads(OPEN.read_text())["defect"]
    ]
    return "\n".join(as_lines(rows))


def table(name: str) -> str:
    if name == "open":
        return open_defects()
    defects = {key: each for key, each in known_defects().items() if each.table == name}
    rows = [
        {
            "Name": f"`{key}`",
            "Symptom": each.symptom,
            "Check": f"`{each.check}`" if each.check else "all are inconclusive" * bool(each.seen),
            "Seen": each.seen,
            "Present in": ", ".join(SUITE["present_in"](key)) * (key in SUITE["DEFECTS"]),
            "Absent from": ", ".join(SUITE["ABSENT_FROM"].get(key, ())),
            "Reproducer": each.reproducer and f"`{each.reproducer}`",
            "Upstream report": link(each.upstream) if each.upstream else NO_REPORT * (each.upstream == ""),
            "Workaround": each.workaround,
        }
        for key, each in defects.items()
    ]
    code = (f"\nFor `{key}`:\n\n```python\n{each.code}```" for key, each in defects.items() if each.code)
    return "\n".join([*as_lines(rows), *code])


def as_lines(rows: list[dict[str, str]]) -> list[str]:
    """Without the columns that are empty."""
    head = [column for column in rows[0] if any(row[column] for row in rows)]
    lines = [f"| {' | '.join(cells)} |" for cells in (head, *([row[each] for each in head] for row in rows))]
    return [lines[0], "|---" * len(head) + "|", *lines[1:]]


def with_tables(page: str) -> str:
    return re.sub(
        r"(?s)(<!-- table: ([\w-]+) -->\n).*?(<!-- end -->)",
        lambda match: f"{match[1]}\n{table(match[2])}\n\n{match[3]}",
        page,
    )


if __name__ == "__main__":
    PAGE.write_text(with_tables(PAGE.read_text()))
