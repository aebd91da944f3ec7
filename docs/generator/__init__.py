"""The parts of docs/generate.py. A page is a function that yields blocks of Markdown."""
