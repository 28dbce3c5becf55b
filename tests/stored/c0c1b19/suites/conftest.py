"""Fixtures for the suites. The `chaos` fixture itself comes with the installed package."""

import pytest


@pytest.fixture
def past_heartbeat(chaos):
    """Seconds after which the others have gone on without a replica that is silent."""
    return 1.5 * chaos.timeouts.heartbeat


@pytest.fixture
def past_join(chaos):
    """Seconds after which they have gone on without one that sends heartbeats and nothing else."""
    return 1.3 * chaos.timeouts.join
