"""The suites' order and fixtures. The `chaos` fixture itself comes with the installed package."""

import pytest

#: Tests run in this order, and those with none of these markers before the last.
TURNS = {
    "smoke": "one test of each family of faults, so that the first half hour tries them all",
    "long": "begins early, so that it does not run on alone at the end",
    "many_gpus": "needs most of a node, so no other test would fit beside it",
}


def pytest_configure(config):
    for name, meaning in TURNS.items():
        config.addinivalue_line("markers", f"{name}: {meaning}")


def pytest_collection_modifyitems(items):
    def turn(item):
        smoke, long, many_gpus = (bool(item.get_closest_marker(name)) for name in TURNS)
        return not smoke, not long, many_gpus

    items.sort(key=turn)


@pytest.fixture
def sharded(chaos):
    """Keys of a `Job` that give TorchTitan's FSDP two ranks, if the profile gives it one."""
    job = chaos.profile.job
    return {"ranks_per_replica": max(2, job.ranks_per_replica or 1)} if job.workload == "titan" else {}


@pytest.fixture
def past_heartbeat(chaos):
    """Seconds after which the others have gone on without a replica that is silent."""
    return 1.5 * chaos.timeouts.heartbeat


@pytest.fixture
def past_join(chaos):
    """Seconds after which they have gone on without one that sends heartbeats and nothing else."""
    return 1.3 * chaos.timeouts.join
