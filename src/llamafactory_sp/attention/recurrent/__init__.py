"""Layers that mix tokens through a state or a short convolution, over samples that are split or share their starts.

The tokens stay where they are. Only a small summary of each run of tokens, and the few tokens at its edge, travel.

    parts.py        what a layer calls
    shard.py        how the pieces below fit together, for the samples of one ring
    run_forest.py   how the tokens are cut into runs, and which run continues which
    affine.py       the summary: what a stretch of tokens does to the state
    handover.py     from the summaries of all ranks to the state that each run starts from, with forest_scan.py
    halo.py         the tokens before a run that its convolution needs
    roles.py        which runs go into one call, with arrangement.py
    runs.py         runs in the forms that kernels take

convolution.py, delta_rule.py and mamba2.py hold the kernels, and selection.py chooses among them.

In shapes, H counts heads, and G the groups of heads that share their queries and keys. Unlike in attention, K is the
dimension of a key, and V that of a value. A head's state is [K, V].
"""
