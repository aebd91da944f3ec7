"""Utilities that every other package uses and that know nothing about recommendation.

Start with `errors` and `settings`, which define how bad input is reported, and then `seeding`.
`paths` and `serialization` read and write stored files, `statistics` has the formulas for
intervals, and `plugins` loads a user's code and follows their edits.
"""
