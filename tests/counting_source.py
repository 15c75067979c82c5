"""The least that a streamed source needs, for tests that count its reads."""


class CountingSource:
    """Has only a shape, a dtype and slicing, and records the regions that were read."""

    def __init__(self, values, chunks=None):
        self._values, self.shape, self.dtype = values, values.shape, values.dtype
        self.chunks, self.regions = chunks, []

    def __getitem__(self, region):
        self.regions.append(region)
        return self._values[region].copy()

    @property
    def pass_count(self):
        return sum(self._values[region].size for region in self.regions) / self._values.size
