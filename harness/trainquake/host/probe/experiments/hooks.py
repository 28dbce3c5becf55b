"""Carries out the run's `Experiment` in one process, at the moments that the observer tells it of."""

from __future__ import annotations

from trainquake.host.probe.agent_link.link import Link
from trainquake.host.probe.experiments import entropy, plants, repairs
from trainquake.host.probe.experiments.noise import PinnedNoise
from trainquake.host.probe.experiments.thresholds import NearThresholds
from trainquake.host.probe.state.readings import Readings
from trainquake.host.protocol.settings import SETTINGS


class ExperimentHooks:
    def __init__(self, link: Link, readings: Readings) -> None:
        self._link, self._readings, self._inventory = link, readings, readings.inventory
        self._dumper = repairs.Dumper(link, readings)
        self._noise: PinnedNoise | None = None
        self._repairer: repairs.Repairer | None = None
        self._poisoned: list[str] = []
        self._thresholds: NearThresholds | None = None
        #: The last step that this process has committed, while what it then holds is still to be reported.
        self._to_report: int | None = 0

    def process_begins(self) -> None:
        if SETTINGS.experiment.pins_noise:
            self._noise = PinnedNoise()
        if periods := SETTINGS.experiment.threshold_periods:
            self._thresholds = NearThresholds(self._inventory, periods, SETTINGS.experiment.thresholds_beyond)
        if entropy.start_name() in SETTINGS.experiment.repaired_starts:
            self._repairer = repairs.Repairer(self._link, self._inventory)

    def checkpoint_is_read(self) -> None:
        if self._repairer:
            self._repairer.checkpoint_is_read()

    def pass_begins(self) -> None:
        if self._noise:
            self._noise.pass_begins()

    def about_to_train(self, rank: int) -> None:
        if self._repairer:
            self._repairer.about_to_train()
        if (step := self._to_report) is not None and SETTINGS.experiment.dumps and self._link.is_open:
            self._to_report = None
            if step:
                self._dumper.next_step_begins(rank, step)
            self._link.event("holding", moment="step", step=step, held=self._readings.everything())

    def backward(self, step: int) -> None:
        if step in SETTINGS.experiment.dumps:
            self._dumper.backward()

    def committed(self, rank: int, step: int) -> None:
        experiment = SETTINGS.experiment
        self._to_report = step if step in experiment.dumps else None
        if self._noise:
            lines, choices = self._noise.take_news(), self._noise.seeds.committed(step)
            if lines or choices:
                self._link.event("noise-lines", lines=lines, choices=choices)
        if self._poisoned:
            self._poisoned = plants.poisoned(self._inventory, self._poisoned)
            self._link.event("poisoned", names=self._poisoned)
        if self._thresholds and step >= experiment.counted_from:
            self._thresholds.renew()
        for plant in experiment.plants:
            if (plant.replica, plant.rank, plant.step) == (repairs.own_replica(), rank, step):
                plants.plant(self._inventory, plant.changes)
                if plant.poisons:
                    self._poisoned = plants.poison(self._inventory, plant.poisons)
                    self._link.event("poisoned", names=self._poisoned)
