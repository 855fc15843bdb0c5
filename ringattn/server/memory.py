"""Bounds the bodies and replies that the service holds for all its clients together."""

from ringattn.server.errors import ApiError

_ALWAYS_GRANTED = 2**20  # bytes of a call, so that large calls cannot shut out ordinary ones


class MemoryBudget:
    """It and its accounts belong to the server's thread."""

    def __init__(self, size: int) -> None:
        self.left = size


class Account:
    """One call's share."""

    def __init__(self, budget: MemoryBudget) -> None:
        self._budget, self._held = budget, 0

    def hold(self, size: int) -> None:
        """The call now holds this many bytes in all."""
        more = size - self._held
        if size > _ALWAYS_GRANTED and more > max(self._budget.left, 0):
            raise ApiError(
                429,
                "The service has no more memory for large bodies and replies. "
                "Try again later, or ask for less.",
            )
        self._budget.left -= more
        self._held = size
