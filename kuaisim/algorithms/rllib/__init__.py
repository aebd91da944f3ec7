"""The one RLlib path: runners -> memory -> learners -> runners, all in columns."""
