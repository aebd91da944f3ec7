"""`kuaisim benchmark`, which runs one algorithm on every setting and sets it beside published rows.

Start with `run.py`. `settings.py` reads the settings' experiment files and puts an algorithm in
them, `results.py` is the form of the published file, and `layout.py` and `figure.py` show results.
"""
