"""What the probe sends, and what becomes of its own mistakes."""

import json
import sys

import numpy
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from trainquake.host.probe.agent_link.encoding import quickest_encoder
from trainquake.host.probe.agent_link.link import Guard
from trainquake.host.protocol.connection import encode

VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters()),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
)


@given(VALUES)
@example([float("nan"), float("-inf")])
@example("caf\udce9\n")
@example(numpy.float64(0.1))
@example(1 << 80)
def test_the_quick_encoder_says_what_the_plain_one_does(value):
    line = quickest_encoder()({"value": value})
    assert line.index(b"\n") == len(line) - 1
    assert repr(json.loads(line)) == repr(json.loads(encode({"value": value})))


def test_a_rank_needs_no_msgspec(monkeypatch):
    monkeypatch.setitem(sys.modules, "msgspec.json", None)
    assert quickest_encoder()({"step": 1}) == b'{"step":1}\n'


def test_a_mistake_of_the_probe_s_is_reported_and_an_interrupt_gets_through():
    reasons = []
    guard = Guard(reasons.append)
    with guard:
        pass
    with guard:
        raise KeyError("lr")
    with pytest.raises(KeyboardInterrupt), guard:
        raise KeyboardInterrupt
    assert len(reasons) == 1
    assert reasons[0].startswith("KeyError in probe/test_probe_link.py:")
