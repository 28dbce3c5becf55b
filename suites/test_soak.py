"""A long run under a mixed schedule of survivable faults. The profile says how far to compress it."""

import pytest


@pytest.mark.long
def test_soak(chaos):
    run = chaos.run("mixed-soak", time_scale=chaos.profile.time_scale)
    run.assert_passed()
    run.assert_peer_heal()
