"""When a figure turns red, which night is named, and when it is back."""

import math
import random
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from support import ROOT
from trainquake.report.trends.detection import Detector
from trainquake.report.trends.figures import LOSS, RECOVERY, STEP

sys.path.append(str(ROOT / "benchmarks"))
import trend_alarms
from simulated_nights import NOISES


def noisy(factors, level=10.0, seed=0):
    rng = random.Random(seed)
    return [level * factor * rng.lognormvariate(0, 0.04) for factor in factors]


def colours(values, measure=RECOVERY, confirms=False):
    """A mark for each night: R for red."""
    red = trend_alarms.red_nights(Detector(measure.margins, confirms=confirms), values)
    return "".join("R" if is_red else "." for is_red in red)


@given(st.lists(st.floats(0.9, 1.1), min_size=2, max_size=80), st.data())
def test_a_recovery_four_times_slower_is_red_on_its_first_night_and_on_all_later_ones(noise, data):
    start = data.draw(st.integers(1, len(noise) - 1))
    values = [10 * share * (4 if night >= start else 1) for night, share in enumerate(noise)]
    assert colours(values) == "." * start + "R" * (len(noise) - start)
    assert Detector(RECOVERY.margins, values).shift.began == start


@pytest.mark.parametrize(
    ("factors", "expected"),
    [
        ([1, 1, 1, 4, 4, 1, 1], "...RR.."),
        ([1, 1, 4, 1, 4, 1, 4, 1, 4], "..R.R.R.R"),
        ([1] * 7 + [2, 2, 2, 2, 1], ".........RR."),
        ([1] * 5 + [2] * 5, "........RR"),
        ([1] + [2] * 8, ".......RR"),
        ([1, 1, 1, 2, 1, 2, 2, 1], "........"),
        ([1, 1, 1, 4, 2, 2, 1.5, 1.5], "...RRRRR"),
        ([1, 1, 1, 0.1, 0.1, 1], "......"),
    ],
    ids=[
        "fixed",
        "again and again",
        "doubled",
        "doubled early",
        "doubled at once",
        "outliers",
        "half fixed",
        "better for a while",
    ],
)
def test_it_is_red_until_it_is_back(factors, expected):
    assert colours(noisy(factors)) == expected


def test_a_small_shift_is_found_late_and_its_own_night_is_named():
    values = noisy([1] * 30 + [1.35] * 300)
    assert colours(values).lstrip(".") == "R" * colours(values).count("R")
    shift = Detector(RECOVERY.margins, values).shift
    assert (shift.began, shift.is_gradual) == (30, False) and shift.noticed < 36


@pytest.mark.parametrize(
    ("steady", "rate", "within"), [(0, 1.1, 13), (0, 1.01, 45), (40, 1.01, 30), (40, 1.002, 130)]
)
def test_creep_adds_up_however_slow_it_is(steady, rate, within):
    detector = Detector(
        RECOVERY.margins, noisy([1] * steady + [rate**night for night in range(1, within + 20)])
    )
    assert detector.shift.is_gradual and steady < detector.shift.noticed <= steady + within


def test_an_improvement_that_has_lasted_is_the_level_to_keep():
    assert colours(noisy([1] * 25 + [0.5] * 40 + [0.75] * 40)) == "." * 67 + "R" * 38


def test_a_second_change_on_top_of_the_first_has_its_own_night():
    detector = Detector(RECOVERY.margins, noisy([1] * 5 + [4] * 20 + [16] * 2))
    assert [shift.began for shift in detector.shifts()] == [5, 25]


@pytest.mark.parametrize(
    ("then", "expected"),
    [([8, 4, 4], "RRR"), ([3.8, 3.8, 8], ".RR"), ([3.8, 1], ".."), ([8, 2, 2], "R..")],
    ids=["a jump on a slow night", "a jump on a quick one", "an outlier", "a large outlier"],
)
def test_a_slow_mode_that_it_has_always_had_is_noise_and_a_jump_is_still_seen(then, expected):
    rng = random.Random(0)
    modes = [1, 2, *(rng.choice([1, 1, 2]) for _ in range(300))]
    assert colours(noisy([*modes, *then])) == "." * len(modes) + expected


def test_with_confirmation_one_night_is_not_enough():
    assert colours(noisy([1, 1, 5, 1, 1, 5, 5, 5, 1]), confirms=True) == "......RR."


def test_differences_too_small_to_measure_do_not_count():
    assert colours([0.0, 0.001, 0.0, 0.05, 0.05, 0.05, 0.5]) == "......R"
    assert colours([0.02, 0.02, 0.06], STEP) == "..R"


@pytest.mark.parametrize("level", [-5.0, 5.0])
def test_a_loss_may_have_either_sign(level):
    assert colours([level, level, level - 1, level, level + 1], LOSS) == "....R"


@given(st.lists(st.sampled_from([0.0, -1.0, 1e-9, 1.0, 1.3, 2.0, 5.0, 1e300]), max_size=60), st.booleans())
def test_accepting_always_ends_the_red(values, confirms):
    detector = Detector(RECOVERY.margins, values, confirms)
    for shift in detector.shifts()[-1:]:
        assert math.isfinite(detector.usual)
        assert Detector(RECOVERY.margins, values[detector.settled_from(shift) :], confirms).shift is None


def test_few_steady_nights_of_a_whole_suite_are_red():
    assert trend_alarms.steady(NOISES["quiet"], [7, 8, 9], confirms=False).mean() < 0.05
