"""Reading an interaction log and preparing it for fitting.

Start with `load`: a reader in `readers` turns files into a `RawLog`, and `prepare` filters and
sorts that into a `Dataset`. Both are defined in `dataset`. `split` holds out validation and test
rows, and `synthetic` generates logs whose ground truth is known.
"""
