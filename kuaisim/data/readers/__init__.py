"""One reader for each official data set. Each returns a `RawLog`.

Start with `movielens`, the shortest. `rows`, `features` and `random_log` hold the steps that the
readers share with each other, and with the reader of custom logs.
"""
