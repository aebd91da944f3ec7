"""The commands that nothing else depends on: the studies, `watch` and those on speed."""
