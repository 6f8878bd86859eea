"""Of many calls that are alike, judge the first few, and then ever fewer."""

from collections import Counter


class Thinning:
    def __init__(self) -> None:
        self._calls = Counter[object]()

    def is_due(self, key: object) -> bool:
        """Count one more call. The first four are due, and then the 8th, the 16th and so on."""
        self._calls[key] += 1
        return self._calls[key] <= 4 or self._calls[key].bit_count() == 1
