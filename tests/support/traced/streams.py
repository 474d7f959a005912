"""The clocks of the traced card's streams, which show how much of a transfer the computation hides."""

from collections import defaultdict
from contextlib import contextmanager


class Timeline:
    """Each stream, and each process group's link, does one thing after another. The host is always ahead."""

    def __init__(self):
        self.compute = self.current = Stream()
        self.stalled_seconds = 0
        self._free_at = defaultdict(float)
        self._arrivals = {}

    def wait_until(self, stream, moment):
        if stream is self.compute:
            self.stalled_seconds += max(moment - stream.clock, 0)
        stream.clock = max(stream.clock, moment)

    def run(self, seconds, storages):
        """A kernel starts once the transfers into its tensors have ended."""
        for storage in storages:
            self.wait_until(self.current, self._arrivals.pop(storage, 0))
        self.current.clock += seconds

    def transfer(self, link, seconds, storages, *, blocks):
        """Unless it `blocks` the current stream, only the next kernel on its tensors waits for it."""
        arrivals = [self._arrivals.get(storage, 0) for storage in storages]
        end = self._free_at[link] = max(self._free_at[link], self.current.clock, *arrivals) + seconds
        if blocks:
            self.wait_until(self.current, end)
        else:
            self._arrivals |= dict.fromkeys(storages, end)

    def forget(self, storage):
        self._arrivals.pop(storage, None)

    @contextmanager
    def on(self, stream):
        before, self.current = self.current, stream or self.current
        try:
            yield
        finally:
            self.current = before


class Stream:
    """Stands for `torch.cuda.Stream`."""

    card = None
    cuda_stream = 0

    def __init__(self, *args, **settings):
        self.clock = 0

    def wait_stream(self, other):
        self.card.timeline.wait_until(self, other.clock)

    wait_event = wait_stream

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def synchronize(self):
        self.card.wait("synchronize")

    def query(self):
        return True


class Event(Stream):
    """Stands for `torch.cuda.Event`."""

    def record(self, stream=None):
        self.clock = (stream or self.card.timeline.current).clock

    def wait(self, stream=None):
        (stream or self.card.timeline.current).wait_event(self)

    def elapsed_time(self, end):
        return 1000 * (end.clock - self.clock)
