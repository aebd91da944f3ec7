"""Loading a user's classes and functions, and following their edits. Start with `loading`."""
