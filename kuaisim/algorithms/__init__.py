"""The learning algorithms, one to a file, in plain torch.

Start with `base.py`, which defines the interface, and then read `ddpg.py`. To add an algorithm,
write a file and list its class in `registry.py`. `common/` has the parts that algorithms share,
`training/` has the loop that trains them, and `rllib/` runs that loop on Ray.

In shapes, R is the number of rows in a batch.
"""
