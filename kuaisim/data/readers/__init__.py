"""One reader for each data set, and one for custom logs. Each returns a `RawLog`.

Start with `registry.read_log`, which chooses the reader. `kuairand` is a short example, and `rows`
and `features` hold what the readers share. `schema` defines a custom log's YAML description,
and `guessing` fills in what a description leaves out.
"""
