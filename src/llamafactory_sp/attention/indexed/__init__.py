"""Indexed attention, in which an indexer scores all earlier tokens for each query, and attention sees the best few.

The best may lie on any rank, and the keys of these models are narrow. So there is no ring: a rank gathers the keys of
its samples into a table (see sharding/key_table.py), and attends to the rows that its queries have picked.

Read the modules in this order:

    interface.py   the sizes of such a layer, and what its kernels take and return
    shard.py       what a layer calls, for one rank and one micro-batch
    gathering.py   from the shards to the table, and from the table's gradient back
    picking.py     from the indexer's scores to the picks, a tile of queries at a time
    attending.py   attention over the picks, a tile of queries at a time, and its backward pass
    plain.py       the kernels in plain torch, which run anywhere
    selection.py   choosing faster ones by the self-check: those of cudnn.py and triton_kernels.py

In shapes, N counts the table's rows, W is their width, and S is the most picks that a query has.
"""
