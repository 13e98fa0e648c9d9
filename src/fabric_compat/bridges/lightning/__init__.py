"""Lightning's own removed helpers and old signatures. Unlike the other folders, these are not in the table."""
