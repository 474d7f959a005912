"""Fused forms of the work around a layer's matrix products. Each keeps only its inputs for the backward pass."""
