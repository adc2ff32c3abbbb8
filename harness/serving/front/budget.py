"""How often, and how soon, a failed engine is started again."""

_FIRST_PAUSE_S = 0.25
LONGEST_PAUSE_S = 15.0


class RestartBudget:
    def __init__(self, restarts: int, refill_s: float) -> None:
        self._restarts = restarts
        self._refill_s = refill_s
        self.spent = 0

    def spend(self, healthy_s: float) -> float | None:
        """The pause before the next start, or None if there is to be none.

        `healthy_s` is how long the engine that has just failed had been serving.
        """
        self.spent = max(0, self.spent - int(healthy_s / self._refill_s))
        if self.spent >= self._restarts:
            return None
        self.spent += 1
        return min(LONGEST_PAUSE_S, _FIRST_PAUSE_S * 2 ** min(self.spent - 1, 16))
