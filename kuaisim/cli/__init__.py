"""The `kuaisim` command line. Start with `app`, which lists the commands.

A command imports what it needs only when it runs, so that `--help` is instant. `comparison`,
`leaderboard` and `reports` lay out results, and `output` and `progress` print them.
"""
