"""What can be read from a run that is over."""

from __future__ import annotations

from pathlib import Path

from trainquake.history import store
from trainquake.history.goodput import Goodput
from trainquake.history.timeline import Timeline, without_collections
from trainquake.history.view import History, history_of
from trainquake.judge import facts
from trainquake.judge.finding import Finding
from trainquake.judge.proof import Proof
from trainquake.judge.result import FaultResult
from trainquake.judge.verdict import RunVerdict
from trainquake.report import html
from trainquake.report.files import write_reports
from trainquake.runs.judging import judge


class FinishedRun:
    def __init__(self, folder: Path, timeline: Timeline) -> None:
        self.folder = folder
        #: These two are for trainquake's own commands, and may change in any release.
        self.timeline = timeline
        with without_collections():
            self.result = judge(timeline)

    def __repr__(self) -> str:
        return f"<Run {self.result.name}: {self.verdict}>"

    @property
    def verdict(self) -> RunVerdict:
        """One of "pass", "fail" or "inconclusive"."""
        return self.result.verdict

    @property
    def summary(self) -> str:
        """One sentence on why."""
        return self.result.summary

    @property
    def steps(self) -> int:
        """The last step of the surviving lineage."""
        return self.result.steps

    @property
    def checks(self) -> dict[str, Finding]:
        """Each check's finding by its name, with `verdict`, `summary`, `evidence` and `figures`."""
        return {check.name: check for check in self.result.checks}

    @property
    def proof(self) -> Proof:
        """How much it has proved: its `level`, and what was `not_checked`."""
        return self.result.proof

    @property
    def known_defects(self) -> list[facts.DefectResult]:
        """The known defects that its failure matches, each with `name`, `symptom` and `workaround`."""
        return list(self.result.known_defects)

    @property
    def hangs(self) -> list[facts.HangResult]:
        """Where it stood still, each with a `summary` of who waited for whom, and the ranks' stacks."""
        return list(self.result.hangs)

    @property
    def faults(self) -> list[FaultResult]:
        """Each fault on each victim, with its proof and its recovery, and those that did not land."""
        return list(self.result.faults)

    @property
    def goodput(self) -> Goodput:
        """Where the run's time went."""
        return self.result.goodput

    @property
    def quorums(self) -> list[facts.QuorumResult]:
        """Each stretch of steps that the same replicas made together."""
        return list(self.result.quorums)

    @property
    def heals(self) -> list[facts.HealResult]:
        """Each time that a rank took a peer's state."""
        return list(self.result.heals)

    @property
    def disk_reads(self) -> list[facts.DiskReadResult]:
        """Each time that a rank loaded a file."""
        return list(self.result.disk_reads)

    @property
    def hosts(self) -> list[facts.HostResult]:
        """Each host, with its GPUs and its versions."""
        return list(self.result.hosts)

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
        return list(self.result.deaths)

    @property
    def metrics(self) -> dict[str, facts.MetricResult]:
        """The last, the least and the greatest value of each metric that the trainer recorded."""
        return dict(self.result.metrics)

    @property
    def history(self) -> History:
        """The run step by step, as your own checks get it."""
        return history_of(self.timeline)

    def write_reports(self) -> None:
        """Write its `result.json`, its page and its other reports into its folder."""
        write_reports(self.folder, self.timeline, self.result)
