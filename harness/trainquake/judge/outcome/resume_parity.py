"""After a resume from disk, the job's outcome is that of a run with no fault."""

from __future__ import annotations

from trainquake.history.references import Repair
from trainquake.history.resumes import resumes
from trainquake.history.timeline import Timeline
from trainquake.host.plugins import check
from trainquake.judge import wording
from trainquake.judge.finding import Finding, failure, finding
from trainquake.judge.outcome.assessment import Assessment, assess
from trainquake.judge.state.comparison import NUMBER
from trainquake.judge.state.resharding import whole_states
from trainquake.judge.state.restoration import NotRestored
from trainquake.words import counted, few


@check("resume-parity", order=10, diagnosis_order=3)
def resume_parity(run: Timeline) -> Finding:
    has_saves = run.records.started is None or run.records.started.format > 1
    for rank in run.records.ranks if has_saves else ():
        from_disk = rank.ready and rank.ready.step and rank.rounds and not rank.rounds[0].started.peer
        if from_disk and not (rank.resumed or rank.began):
            return finding("inconclusive", f"{rank.label} resumed, and did not report what it held")
    if not (resumed := resumes(run)):
        return finding(
            "skipped", "no rank resumed from a checkpoint" if has_saves else "this run did not record saves"
        )
    if not any(resume.saves or resume.before for resume in resumed):
        return finding(
            "skipped",
            f"the job began at step {resumed[0].event.step}, from a checkpoint that this run did not write",
        )
    found = assess(run)
    if found.failures:
        return _failed(run, found, len(resumed)).warning_of(run, found.warnings)
    if found.doubt:
        return finding("inconclusive", found.doubt, resumes=len(resumed))
    resharded = [resume for resume in resumed if resume.is_resharded]
    if any(whole_states(run, resume) is None for resume in resharded):
        return finding(
            "inconclusive", "the job changed its number of ranks, and not every rank reported its shards"
        )
    evidence = [f"compared with their saves: {', '.join(found.compared)}"]
    if left_out := dict.fromkeys(name for resume in resumed for name in resume.event.held.left_out):
        evidence.append(f"too large or too deep to read: {few(left_out, 30)}")
    summary = f"{counted(len(resumed), 'resume')} from disk; {_what_matched(found)}"
    summary += "; across numbers of ranks, whole tensors were compared" if resharded else ""
    passed = finding("pass", summary, evidence, resumes=len(resumed), bits_compared=found.is_exact)
    _note_proof(passed, found)
    if left_out and not found.is_exact:
        passed.not_checked.append(
            f"state that is too large or too deep to read, such as `{next(iter(left_out))}`"
        )
    if reset := [lost.difference.name for lost in found.lost if _may_act_later(run, lost)]:
        passed.not_checked.append(wording.may_act_later(reset, found.is_exact))
    if rebuilt := [name for name, is_rebuilt in run.references.is_rebuilt.items() if is_rebuilt]:
        passed.evidence.append(f"built anew, and with the fault-free run's rates: {wording.owners(rebuilt)}")
    if tried := [name for name in found.lost_counts if name in run.references.acts_later]:
        passed.evidence.append(f"no experiment showed an update to depend on: {wording.owners(tried)}")
    return passed.warning_of(run, found.warnings)


def _may_act_later(run: Timeline, lost: NotRestored) -> bool:
    """A number, a flag, a string or a container of such that has begun again."""
    is_shown_idle = run.references.effects.get(lost.difference.name) == "none"
    return lost.is_reset and lost.difference.kind == NUMBER and not is_shown_idle


def _failed(run: Timeline, found: Assessment, count: int) -> Finding:
    failed, repair = failure(run, found.failures, resumes=count), run.references.repair
    first = found.failures[0]
    if repair is None:
        if run.references.effects.get(first.part) == "outcome":
            failed.summary += "; a NaN put there in a run with no fault shows that the job goes on using it"
        elif found.has_yet_to_act and not first.facts.get("acts_later"):
            failed.summary += "; the steps of this run were still the fault-free run's, but it may act later"
        return failed
    failed.summary = wording.joined(
        [wording.say(run, first), wording.repair_in_words(repair, found.is_pinned)]
    )
    failed.evidence += _how_it_was_lost(run, found, repair)
    failed.figures |= {"suspects": repair.suspects, "restored": repair.restored}
    if repair.restored and first.kind != "not restored" and failed.cause != "data position":
        failed.cause = f"{wording.owners(repair.restored)} is not restored"
    return failed


def _how_it_was_lost(run: Timeline, found: Assessment, repair: Repair) -> list[str]:
    named = repair.restored or repair.suspects[:4]
    return [wording.say(run, lost.anomaly) for lost in found.lost if lost.difference.name in named]


def _what_matched(found: Assessment) -> str:
    outcome, loaded = found.outcome, f"what was loaded is what was saved in {wording.owners(found.compared)}"
    if outcome is None:
        return f"{loaded}; no later step could be compared with a fault-free run's"
    pinned = "with the noise pinned, " if found.is_pinned else ""
    if outcome.exact_steps:
        files = ", and the job left the same tensors" if outcome.compared_files else ""
        return f"{pinned}{counted(outcome.exact_steps, 'later step')} gave the fault-free run's bits{files}"
    batches = f"{pinned}{counted(outcome.same_batches, 'later step')} had the fault-free run's batches; "
    return (
        f"{loaded}; {batches if outcome.same_batches else ''}bits were not compared, since"
        f" {outcome.not_exact or 'no step had a digest'}"
    )


def _note_proof(passed: Finding, found: Assessment) -> None:
    outcome = found.outcome
    if outcome and outcome.same_batches:
        passed.compared["data"] = "exact"
    if outcome and outcome.exact_steps and not outcome.not_exact:
        passed.compared["updates"] = "exact but for the noise" if found.is_pinned else "exact"
        if not outcome.compared_files:
            passed.not_checked.append("the files that the job leaves at its end")
        others = (warning.part for warning in found.warnings if warning.kind == "other file")
        passed.not_checked += [f"why `{path}` differs" for path in others]
    else:
        why = f" ({outcome.not_exact})" if outcome and outcome.not_exact else ""
        passed.not_checked.append(f"the bits of the steps after a resume{why}")
