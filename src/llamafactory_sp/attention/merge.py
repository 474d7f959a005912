"""Combining attention over two sets of keys into attention over both."""

import torch

from llamafactory_sp.attention.kernels.interface import Attended


def merge(total: Attended, part: Attended) -> Attended:
    """The result has the type of `total`. Only differences of scores are exponentiated, so nothing overflows."""
    share = torch.sigmoid(part.lse - total.lse).unsqueeze(-1)
    output = torch.lerp(total.output, part.output.to(total.output), share.to(total.output))
    return Attended(output, torch.logaddexp(total.lse, part.lse))
