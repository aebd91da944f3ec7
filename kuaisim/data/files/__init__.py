"""From files, as people save and ship them, to typed columns."""
