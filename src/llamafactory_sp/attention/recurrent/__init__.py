"""Layers that mix tokens through a state or a short convolution, over samples that are split in zigzag order.

The tokens stay where they are. Only a small summary of each chunk, and the few tokens at its edge, travel.

    parts.py       what a layer calls
    shard.py       how the pieces below fit together, for the samples of one ring
    affine.py      the summary: what a stretch of tokens does to the state
    handover.py    from the summaries of all ranks to the state that each chunk starts from
    halo.py        the tokens before a chunk that its convolution needs
    runs.py        the shard as runs of tokens, in the forms that kernels take

convolution.py, delta_rule.py and mamba2.py hold the kernels, and selection.py chooses among them.

In shapes, H counts heads, and G the groups of heads that share their queries and keys. Unlike in attention, K is the
dimension of a key, and V that of a value. A head's state is [K, V].
"""
