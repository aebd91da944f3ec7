"""Reading a user's own log by its description.

Start with `reader.read_custom`. `description` defines the keys, and `conditions` parses those that
hold formulas. `applying` turns the log's files into a row for each item shown, with the help
of `events` and `slates`, and `features` reads the tables of users and items.
"""
