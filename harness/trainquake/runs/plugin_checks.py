"""Runs the users' own checks. This happens when a run is made, or when its user names the file."""

from __future__ import annotations

import contextlib
import sys
import traceback
from collections.abc import Callable, Iterable

from trainquake.controller.secrets import Redactor
from trainquake.errors import BadInput
from trainquake.history.store import PluginVerdict, PluginVerdicts
from trainquake.history.timeline import Timeline
from trainquake.history.view import History, history_of
from trainquake.host.plugins import Inconclusive, NotApplicable
from trainquake.host.plugins.injection import describe_error
from trainquake.scenario.plugins import PluginCheck, check_named


def run_plugin_checks(run: Timeline, checks: Iterable[PluginCheck]) -> PluginVerdicts:
    history, redactor, verdicts = history_of(run), Redactor.of(run.plan), PluginVerdicts()
    for each in checks:
        if each.name in run.plan.expect.skip:
            continue
        try:
            if (check := check_named(each)) is None:
                raise BadInput(f"{each.file} no longer declares it")
            # Standard output may be a result in JSON.
            with contextlib.redirect_stdout(sys.stderr):
                said = _verdict(check.function, history)
        except BadInput as error:
            said = PluginVerdict("inconclusive", str(error))
        verdicts.checks[each.name] = PluginVerdict(
            said.verdict, redactor.text(said.summary)[:1000], redactor.data(said.evidence)
        )
    return verdicts


def _verdict(function: Callable[[History], object], history: History) -> PluginVerdict:
    # Here, since most runs have no such check.
    import pytest

    if sys.flags.optimize:
        return PluginVerdict("inconclusive", "Python was started with -O, which turns off every assert")
    if not history.steps:
        return PluginVerdict("inconclusive", "the job finished no step, so there is nothing to check")
    try:
        result = function(history)
    except (AssertionError, pytest.fail.Exception) as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        summary = str(error).strip().partition("\n")[0] or f"this does not hold: {frame.line}"
        return PluginVerdict("fail", summary, _traceback(error))
    except Inconclusive as error:
        return PluginVerdict("inconclusive", str(error) or "it gave no reason")
    except (NotApplicable, pytest.skip.Exception) as error:
        return PluginVerdict("skipped", str(error) or "it does not apply")
    except KeyboardInterrupt:
        raise
    except BaseException as error:
        hint = _missing_metric(error, history) if isinstance(error, KeyError) else ""
        return PluginVerdict(
            "inconclusive", f"the check crashed: {describe_error(error)}{hint}", _traceback(error)
        )
    if result is None or isinstance(result, str):
        return PluginVerdict("pass", result or "none of its assertions failed")
    # Such as False, or a generator whose body never ran.
    problem = f"the check returned {type(result).__name__}, which is no verdict"
    return PluginVerdict("inconclusive", f"{problem}; use assert, and return nothing or a sentence")


def _traceback(error: BaseException) -> list[str]:
    own = error.__traceback__ and error.__traceback__.tb_next
    return "".join(traceback.format_exception(type(error), error, own)).splitlines()


def _missing_metric(error: KeyError, history: History) -> str:
    name = str(error.args[0]) if error.args else ""
    having = [step.number for step in history.steps if name in step.metrics]
    if having:
        return f"; {name} was recorded at {len(having):,} of {len(history.steps):,} steps"
    known = sorted({each for step in history.steps for each in step.metrics})
    return f"; the metrics that were recorded are: {', '.join(known) or 'none'}"
