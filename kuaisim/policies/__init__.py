"""Every form of policy. Start with `base`, and then read `resolve`."""
