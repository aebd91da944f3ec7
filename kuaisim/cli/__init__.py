"""The `kuaisim` command line. Start with `app`, whose `COMMANDS` leads to each command's function.

A command imports what it needs only when it runs, so that `--help` is instant. `run_output` lays
out an experiment's results, `output` prints, and `progress` reports on work as it goes.
"""
