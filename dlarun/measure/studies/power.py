"""Energy per frame above idle, in every round."""

from dlarun.measure.contestant import Contestant, Entry, Round
from dlarun.measure.energy import find_rail, measure_energy
from dlarun.measure.settings import Settings
from dlarun.measure.trial import Trial


class Power(Trial):
    study = "power"

    @classmethod
    def lineup(cls, settings: Settings) -> list[Entry]:
        return [Entry(backend, options={"wait": "block"}) for backend in settings.lineup]

    def admit(self, contestant: Contestant) -> None:
        find_rail([contestant])

    def measure(self, contestant: Contestant) -> None:
        energy, (block,) = measure_energy([contestant])
        contestant.rounds[""].append(Round(block, energy=energy))
