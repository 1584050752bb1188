"""A count of steps, so that a search ends at the same point on every machine."""


class OutOfFuel(Exception):
    """The search was given up. That proves nothing about what it looked for."""


class Fuel:
    """The steps that a search may still take."""

    __slots__ = ("left",)

    def __init__(self, steps: int) -> None:
        self.left = steps

    def burn(self, steps: int = 1) -> None:
        self.left -= steps
        if self.left < 0:
            raise OutOfFuel
