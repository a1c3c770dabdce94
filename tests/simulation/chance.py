"""The one source of randomness, and the mix of trouble that a schedule draws from it."""

from dataclasses import dataclass


class Dice:
    """A roll of zero is always the harmless choice, which is what Hypothesis shrinks towards."""

    def __init__(self, random):
        self.below = random.randrange

    def chance(self, percent):
        return percent > 0 and self.below(100) >= 100 - percent

    def pick(self, items):
        return items[self.below(len(items))] if len(items) > 1 else items[0]

    def weighted(self, weights):
        roll = self.below(sum(weights.values()))
        for item, weight in weights.items():
            if (roll := roll - weight) < 0:
                return item


@dataclass(frozen=True)
class Mix:
    """How many runs to start, and percentages. Each schedule leaves out some trouble, so that runs reach the rest."""

    starts: int = 0
    crashes: int = 0
    outages: int = 0
    switches: int = 0
    bad_broker: int = 0
    bad_steps: int = 0
    operators: int = 0
    freezes: int = 0
    old_code: int = 0
    debounces: int = 0
    spawns: int = 0
    handled: int = 0

    @classmethod
    def draw(cls, dice):
        return cls(
            starts=dice.pick((1, 1, 1, 2, 2, 4)),
            crashes=dice.pick((0, 2, 6)),
            outages=dice.pick((0, 0, 3, 8)),
            switches=dice.pick((0, 8, 20, 40)),
            bad_broker=dice.pick((0, 10, 25)),
            bad_steps=dice.pick((0, 15, 30, 45)),
            operators=dice.pick((0, 5, 15)),
            freezes=dice.pick((0, 10)),
            old_code=dice.pick((0, 0, 0, 20)),
            debounces=dice.pick((0, 0, 0, 0, 0, 80)),
            spawns=dice.pick((15, 60, 100)),
            handled=dice.pick((0, 5, 12)),
        )


CALM = Mix()
