"""The clocks of the traced card's streams, which show how much of a transfer the computation hides."""

from collections import defaultdict
from contextlib import contextmanager

from tests.support.traced.private import FakeTensor, storage_id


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

    def run(self, seconds, tensors):
        """A kernel starts once the transfers into its tensors have ended."""
        self.wait_until(self.current, self._arrival_of(tensors))
        self.current.clock += seconds

    def transfer(self, link, seconds, tensors, *, blocks):
        """Unless it `blocks` the current stream, only the next kernel on its tensors waits for it."""
        end = max(self._free_at[link], self.current.clock, self._arrival_of(tensors)) + seconds
        self._free_at[link] = end
        if blocks:
            self.wait_until(self.current, end)
        else:
            self._note_arrival(tensors, end)

    def pass_on(self, sources, stand_ins):
        """Let tensors that stand for others arrive when those do."""
        self._note_arrival(stand_ins, self._arrival_of(sources))

    def _note_arrival(self, tensors, moment):
        for tensor in _on_card(tensors):
            self._arrivals.setdefault(storage_id(tensor.untyped_storage()), {})[_span_of(tensor)] = moment

    def _arrival_of(self, tensors):
        """Return when the last transfer into their bytes ends. One half of a buffer may be used as the other fills."""
        latest = 0
        for tensor in _on_card(tensors):
            for (start, end), moment in self._arrivals.get(storage_id(tensor.untyped_storage()), {}).items():
                own_start, own_end = _span_of(tensor)
                if own_start < end and start < own_end:
                    latest = max(latest, moment)
        return latest

    def forget(self, storage):
        self._arrivals.pop(storage, None)

    @contextmanager
    def on(self, stream):
        before, self.current = self.current, stream or self.current
        try:
            yield
        finally:
            self.current = before


def _on_card(tensors):
    return [tensor for tensor in tensors if isinstance(tensor, FakeTensor)]


def _span_of(tensor):
    """Return the tensor's first byte in its storage, and the one after its last."""
    reach = sum((length - 1) * stride for length, stride in zip(tensor.shape, tensor.stride(), strict=True))
    first = tensor.storage_offset()
    return first * tensor.element_size(), (first + reach + 1) * tensor.element_size()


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

    def is_capturing(self):
        return False


class Event(Stream):
    """Stands for `torch.cuda.Event`."""

    def record(self, stream=None):
        self.clock = (stream or self.card.timeline.current).clock

    def wait(self, stream=None):
        (stream or self.card.timeline.current).wait_event(self)

    def elapsed_time(self, end):
        return 1000 * (end.clock - self.clock)
