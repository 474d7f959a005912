"""Decides which rank holds which tokens of a micro-batch. It is pure arithmetic, with no torch and no communication.

Read the modules in this order:

    zigzag.py    how one sample is split over P ranks
    forest.py    a micro-batch as trees of segments, in which samples share their starts
    mask.py      which earlier tokens a token attends to
    blocks.py    the rectangles and triangles of the attention matrix that kernels compute
    plan.py      the `ShardingPlan`: where each token lies, and which blocks each rank computes
    planner.py   how a plan is chosen, with placing.py (split or keep whole) and sharing.py (share or copy a start)
"""
