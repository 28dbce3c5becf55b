"""Writes the tables of known-defects.md from the table that trainquake matches failures against."""

import re
import runpy
from pathlib import Path

from trainquake.stacks.known_defects import known_defects

PAGE = Path(__file__).with_name("known-defects.md")
SUITE = runpy.run_path(str(Path(__file__).parents[1] / "suites/test_known_defects.py"))


def table(name: str) -> str:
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
            "Workaround": each.workaround,
        }
        for key, each in defects.items()
    ]
    head = [column for column in rows[0] if any(row[column] for row in rows)]
    lines = [f"| {' | '.join(cells)} |" for cells in (head, *([row[each] for each in head] for row in rows))]
    lines.insert(1, "|---" * len(head) + "|")
    code = (f"\nFor `{key}`:\n\n```python\n{each.code}```" for key, each in defects.items() if each.code)
    return "\n".join([*lines, *code])


def with_tables(page: str) -> str:
    return re.sub(
        r"(?s)(<!-- table: ([\w-]+) -->\n).*?(<!-- end -->)",
        lambda match: f"{match[1]}\n{table(match[2])}\n\n{match[3]}",
        page,
    )


if __name__ == "__main__":
    PAGE.write_text(with_tables(PAGE.read_text()))
