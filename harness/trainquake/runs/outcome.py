"""What can be read from a run that is over."""

from __future__ import annotations

from collections import UserDict
from collections.abc import Callable
from pathlib import Path
from typing import cast

from trainquake.history import store
from trainquake.history.goodput import Goodput
from trainquake.history.timeline import Timeline, without_collections
from trainquake.history.view import History, history_of
from trainquake.judge import facts
from trainquake.judge.finding import Finding
from trainquake.judge.result import FaultResult, RunVerdict
from trainquake.report import html
from trainquake.report.files import write_reports
from trainquake.runs.judging import judge


class _Checks(UserDict[str, Finding]):
    """Makes the baseline that was left out, if `loss-parity` is asked for after all."""

    def __init__(self, outcome: Outcome) -> None:
        self.data, self._outcome = outcome._findings, outcome

    def __getitem__(self, name: str) -> Finding:
        if name == "loss-parity":
            self._outcome._complete()
        return self._outcome._findings[name]


class Outcome:
    def __init__(self, folder: Path, timeline: Timeline) -> None:
        self.folder = folder
        self._timeline = timeline
        #: Set while the baseline is left out of a run that has failed without it.
        self._get_baseline: Callable[[Timeline], None] | None = None
        with without_collections():
            self._result = judge(timeline)

    def __repr__(self) -> str:
        return f"<Run {self._result.name}: {self.verdict}>"

    @property
    def verdict(self) -> RunVerdict:
        """One of "pass", "fail" or "inconclusive"."""
        return self._result.verdict

    @property
    def summary(self) -> str:
        """One sentence on why."""
        return self._result.summary

    @property
    def steps(self) -> int:
        """The last step of the surviving lineage."""
        return self._result.steps

    @property
    def checks(self) -> dict[str, Finding]:
        """Each check's finding by its name, with `verdict`, `summary`, `evidence` and `figures`.

        A run that has failed makes its baseline only when the finding of `loss-parity` is read.
        """
        return cast("dict[str, Finding]", _Checks(self)) if self._get_baseline else self._findings

    @property
    def known_defects(self) -> list[facts.DefectResult]:
        """The known defects that its failure matches, each with `name`, `symptom` and `workaround`."""
        return list(self._result.known_defects)

    @property
    def hangs(self) -> list[facts.HangResult]:
        """Where it stood still, each with a `summary` of who waited for whom, and the ranks' stacks."""
        return list(self._result.hangs)

    @property
    def faults(self) -> list[FaultResult]:
        """Each fault on each victim, with its proof and its recovery, and those that did not land."""
        return list(self._result.faults)

    @property
    def goodput(self) -> Goodput:
        """Where the run's time went."""
        return self._result.goodput

    @property
    def quorums(self) -> list[facts.QuorumResult]:
        """Each stretch of steps that the same replicas made together."""
        return list(self._result.quorums)

    @property
    def heals(self) -> list[facts.HealResult]:
        """Each time that a rank took a peer's state."""
        return list(self._result.heals)

    @property
    def disk_reads(self) -> list[facts.DiskReadResult]:
        """Each time that a rank loaded a file."""
        return list(self._result.disk_reads)

    @property
    def hosts(self) -> list[facts.HostResult]:
        """Each host, with its GPUs and its versions."""
        return list(self._result.hosts)

    @property
    def report(self) -> Path:
        """The path of its HTML page."""
        return self.folder / html.FILE

    @property
    def run_dir(self) -> Path:
        """What `{run_dir}` stood for: the folder of the job's own files."""
        return self.folder / store.JOB

    @property
    def crashes(self) -> list[facts.CrashResult]:
        """Each time that a replica's or a service's processes ended before the job did."""
        return list(self._result.deaths)

    @property
    def metrics(self) -> dict[str, facts.MetricResult]:
        """The last, the least and the greatest value of each metric that the trainer recorded."""
        return dict(self._result.metrics)

    @property
    def history(self) -> History:
        """The run step by step, as your own checks get it."""
        return history_of(self._timeline)

    @property
    def _findings(self) -> dict[str, Finding]:
        return {check.name: check for check in self._result.checks}

    def _complete(self) -> None:
        if (get_baseline := self._get_baseline) is not None:
            self._get_baseline = None
            get_baseline(self._timeline)
            self._judge_again()

    def _judge_again(self) -> None:
        self._result = judge(self._timeline)
        self._write_reports()

    def _write_reports(self) -> None:
        write_reports(self.folder, self._timeline, self._result)
