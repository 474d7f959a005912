"""Attention over samples that are spread over the ranks of a group.

Read the modules in this order:

    micro_batch.py   what a layer calls; it picks a backend and connects the result to autograd
    schedule.py      from a sharding plan to one rank's kernel calls at each ring step, with calls.py
    ring.py          the ring's forward and backward pass, with relay.py and transport.py to move the keys
    merge.py         how results over different keys combine into one, with running_total.py and sinks.py
    ulysses.py       the other backend, which trades heads for tokens through exchange.py
    kernels/         the fused kernels behind one interface
    indexed/         the same job for layers whose queries pick their keys
    recurrent/       the same job for layers that carry a state

In shapes, P is the number of ranks and T/P the local length of one rank's shard. H counts query heads, K counts KV
heads, and D is head_dim. Code that does not care whose tokens it has, such as a kernel, writes just T.
"""
