"""One reader for each official data set. Each returns a `RawLog`.

Start with `movielens`, the shortest. `rows` and `features` hold the steps that the readers
share with each other, and with the reader of custom logs.
"""
