"""Triton's kernels on the traced card."""

from tests.support.traced.costs import bytes_of, tensors_in


def install(card):
    """Each launch counts as one kernel that moves its tensors once."""
    import triton

    def run(kernel, *args, **settings):
        tensors = tensors_in(args, settings)
        card.launch(kernel.__name__, bytes_of(tensors), tensors)

    triton.JITFunction.run = run
