"""Switches experiment trackers off, since every start of a job would be a new run on them."""

from __future__ import annotations

import os
from pathlib import Path

from trainquake.host.guard.view import key_of

#: What a command says before the first of its runs.
MANY_STARTS = (
    "The job will be started many times. The usual experiment trackers are switched off unless you have set"
    " their variables, but whatever else it sends or spends, it will do each time."
)
#: Each tracker's documented switch.
_SWITCHES = {
    "WANDB_MODE": "disabled",
    "COMET_START_ONLINE": "0",
    "NEPTUNE_MODE": "offline",
    "CLEARML_OFFLINE_MODE": "1",
    "SWANLAB_MODE": "disabled",
}


def switched_off(run_dir: Path) -> dict[str, str]:
    """The job's own variables override these, and so does a switch in trainquake's environment."""
    switches = {name: os.environ.get(name, off) for name, off in _SWITCHES.items()}
    # MLflow has no switch, and the server that a shell names is the one to be spared. Under {run_dir}, its
    # files would be taken for checkpoints.
    store = f"file:///tmp/mlruns-{key_of(str(run_dir))}"
    return switches | {"MLFLOW_TRACKING_URI": store, "MLFLOW_ALLOW_FILE_STORE": "true"}
