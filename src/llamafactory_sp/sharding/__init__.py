"""Decides which rank holds which tokens of a micro-batch. It is pure arithmetic, with no torch and no communication.

Read the modules in this order:

    zigzag.py    how one sample is split over P ranks
    forest.py    a micro-batch as trees of segments, in which samples share their starts
    mask.py      which earlier tokens a token attends to
    blocks.py    the rectangles and triangles of the attention matrix that kernels compute
    plan.py      the `ShardingPlan`: where each token lies. ring_blocks.py says which blocks each rank computes
    planner.py   how a plan is chosen, with placing.py (split or keep whole) and sharing.py (share or copy a start)

Those plan one fixed group. These balance a whole step, by giving each sample a ring of its own width:

    rings.py     which ranks may form a ring, and what its transfers cost
    widths.py    how the samples of one micro-batch get their rings
    balancing.py what goes into which micro-batch, and when the fixed groups stay
    nesting.py   the `GroupPlan`: a `ShardingPlan` for each ring, and how a shard holds them all

Indexed attention has no ring. key_table.py says where a rank finds the keys that it has gathered.
"""
