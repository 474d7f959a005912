"""Attention kernels, each of which turns a batch of blocks into an output and a log-sum-exp.

interface.py says what a kernel must offer, and selection.py chooses among them. cpu.py is the shortest example, and
tiled.py spells out the mathematics. The private attention functions of torch and flash-attn are called here only.
"""
