"""Downloading, unpacking and parsing files into typed columns, whatever the data set.

Start with `table.open_table`, which loads files into DuckDB as text. `sources` handles the file
formats, and `kinds` defines how the text of a column is parsed.
"""
