"""Which slices get figures of their own."""

from keepgate.monitor.tallies import BUCKETS, EVERY_SLICE, OTHER_SLICES


class SliceRegistry:
    """First come, first served; a slice gives up its place after a whole window of silence.

    Only the order of the log matters, never the clock, so every replica picks the same slices.
    """

    def __init__(self, limit: int, places: dict[str, tuple[int, int]] | None = None) -> None:
        self._limit = limit
        self.places = dict(places or {})
        """For each name: the first decision counted under it, and its newest bucket."""

    def admit(self, name: str | None, sequence: int, bucket: int) -> str | None:
        """Where to count a new decision."""
        if not name:
            return EVERY_SLICE
        place = self.places.get(name)
        if place is None:
            if len(self.places) >= self._limit and not self._free_a_place(bucket):
                return OTHER_SLICES
            self.places[name] = (sequence, bucket)
        elif place[1] < bucket:
            self.places[name] = (place[0], bucket)
        return name

    def find(self, name: str | None, sequence: int) -> str | None:
        """Where an earlier decision was counted."""
        if not name:
            return EVERY_SLICE
        place = self.places.get(name)
        return name if place is not None and place[0] <= sequence else OTHER_SLICES

    def _free_a_place(self, bucket: int) -> bool:
        for name, (_, newest) in self.places.items():
            if newest < bucket - BUCKETS:
                del self.places[name]
                return True
        return False
