"""DuckDB draws a progress bar for a slow query, which would end up among a command's results."""

import duckdb


def hide_progress_bar(database: duckdb.DuckDBPyConnection) -> None:
    # In a notebook without ipywidgets it is off already, and setting it would raise an error.
    if database.execute("SELECT current_setting('enable_progress_bar')").fetchall()[0][0]:
        database.execute("SET enable_progress_bar = false")
