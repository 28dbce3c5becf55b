"""How often `trainquake compare` is red on steady nights, and how soon it is red after a change.

The nights are simulated, and go through the detector and the margins that `compare` uses.
"""

import argparse
from dataclasses import dataclass

import numpy as np
from simulated_nights import NOISES, simulate
from targets import leave, report

from trainquake.report.trends.detection import Detector
from trainquake.report.trends.figures import LOSS, MEASURES, RECOVERY, STEP

TESTS, NIGHTS = 40, 120
#: A change comes after 3 to 60 steady nights, and is followed for this many.
FOLLOWED = 60
#: Each change is made to every test of this many suites.
CHANGED_SUITES = 10
#: Each with its factor on the nights since it began, counted from 1.
CHANGES = {
    "recovery 4x": (RECOVERY, lambda night: 4.0),
    "recovery 2x": (RECOVERY, lambda night: 2.0),
    "recovery 1.5x": (RECOVERY, lambda night: 1.5),
    "recovery creeping 5% a night": (RECOVERY, lambda night: 1.05**night),
    "recovery creeping 2% a night": (RECOVERY, lambda night: 1.02**night),
    "recovery creeping 1% a night": (RECOVERY, lambda night: 1.01**night),
    "step 3x": (STEP, lambda night: 3.0),
    "step 1.25x": (STEP, lambda night: 1.25),
    "loss 1.05x": (LOSS, lambda night: 1.05),
}


def red_nights(detector, values):
    return [detector.add(float(value)) or detector.shift is not None for value in values]


def steady(noise, seeds, confirms):
    """For each suite and night, whether any figure of any test was red."""
    return np.array(
        [
            np.any(
                [
                    red_nights(Detector(measure.margins, confirms=confirms), test[measure.name])
                    for test in simulate(noise, seed, TESTS, NIGHTS)
                    for measure in MEASURES
                ],
                axis=0,
            )
            for seed in seeds
        ]
    )


@dataclass
class Trial:
    #: The first red night, counted from 1, and how many later ones were not red.
    delay: float
    lapses: int
    #: How far off the night that it names is, and whether it calls the change gradual.
    error: float
    is_gradual: bool
    #: The first night that was not red, once the change had been taken back.
    recovery: float


def trial(measure, factor, values, start, confirms):
    detector = Detector(measure.margins, map(float, values[:start]), confirms)
    changed = [values[start + night] * factor(night + 1) for night in range(FOLLOWED)]
    red = red_nights(detector, changed)
    shift = detector.shift
    after = red_nights(detector, values[start + FOLLOWED :])
    return Trial(
        delay=red.index(True) + 1 if any(red) else np.inf,
        lapses=red[red.index(True) :].count(False) if any(red) else 0,
        error=abs(shift.began - start) if shift else np.inf,
        is_gradual=bool(shift and shift.is_gradual),
        recovery=after.index(False) + 1 if not all(after) else np.inf,
    )


def trials(noise, seeds, measure, factor, confirms):
    for seed in seeds:
        starts = np.random.default_rng([seed, 1]).integers(3, 61, TESTS)
        for test, start in zip(simulate(noise, seed, TESTS, 90 + FOLLOWED), starts, strict=True):
            yield trial(measure, factor, test[measure.name], start, confirms)


def summary(found):
    def quantile(name, share):
        return np.quantile([getattr(each, name) for each in found], share, method="higher")

    def share(holds):
        return f"{np.mean([holds(each) for each in found]):.1%}"

    return (
        f"red on night {quantile('delay', 0.5):g} (90%: {quantile('delay', 0.9):g});"
        f" never {share(lambda each: each.delay == np.inf)}; lapsed {share(lambda each: each.lapses > 0)};"
        f" named the night {share(lambda each: each.error == 0)}, off by {quantile('error', 0.5):g};"
        f" gradual {share(lambda each: each.is_gradual)};"
        f" back on night {quantile('recovery', 0.5):g} (90%: {quantile('recovery', 0.9):g})"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=1000, help="that of the first suite")
    parser.add_argument("--count", type=int, default=80, help="how many suites")
    parser.add_argument("--noise", choices=NOISES, default="usual")
    parser.add_argument("--confirm", action="store_true", help="as for trainquake compare")
    options = parser.parse_args()
    noise, seeds = NOISES[options.noise], range(options.seed, options.seed + options.count)
    has_targets = options.noise != "harsh"
    red = steady(noise, seeds, options.confirm)
    # Without --confirm, a single night that is as slow as a regression is red by design.
    most = 3 if has_targets and options.confirm else None
    report(f"red nights, of {red.size:,} steady ones", 100 * red.mean(), "%", most=most)
    report("    in a suite's first 20", 100 * red[:, :20].mean(), "%")
    report("    after those", 100 * red[:, 20:].mean(), "%")
    for name, (measure, factor) in CHANGES.items():
        found = list(trials(noise, seeds[:CHANGED_SUITES], measure, factor, options.confirm))
        print(f"       {name}: {summary(found)}", flush=True)
        if name in ("recovery 4x", "step 3x"):
            report("    red on its first night", 100 * np.mean([each.delay == 1 for each in found]), "%")
            held = np.mean([each.delay <= 2 and not each.lapses for each in found])
            report("    on its second and all later ones", 100 * held, "%", least=99 if has_targets else None)
    leave()


if __name__ == "__main__":
    main()
