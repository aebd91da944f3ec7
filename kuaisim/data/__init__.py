"""Reading an interaction log and preparing it for fitting.

Start with `load`, which takes a log through these steps:

1. `load.read_log` chooses a reader. `readers` has one for each official data set, and `custom`
   reads any other log by its description, which `guessing` completes. All use `files`.
2. The reader returns a `RawLog`, which holds the rows as they were read.
3. `prepare` filters, indexes and sorts those into a `Dataset`.

`dataset` defines both forms, and splits the rows for training and testing. `synthetic` generates
logs whose ground truth is known.
"""
