"""One reader for each layout of log. Each gives a RawLog."""
