"""Utilities that every other package uses and that know nothing about recommendation.

Start with `errors` and `settings`, which define how bad input is reported, and then `seeding`.
`paths` and `serialization` read and write stored files, and `plugins` loads a user's code, which
`user_modules` keeps up to date with their edits.
"""
