"""The `kuaisim` command line. Start with `app`, whose `COMMANDS` leads to each command's function.

A command imports what it needs only when it runs, so that `--help` is instant. `data_output` and
`run_output` lay out results, `output` prints them, and `progress` reports on work as it goes.
"""
