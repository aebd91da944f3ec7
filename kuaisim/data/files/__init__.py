"""Downloading, unpacking and parsing files into typed columns, whatever the data set.

Start with `table.open_table`, which loads files into DuckDB as text. `sources` handles the file
formats, and `kinds` defines how the text of a column is parsed. `download`, `archive` and `folders`
find the files. `id_tables` opens the tables that are not logs, such as a ranker's scores.
"""
