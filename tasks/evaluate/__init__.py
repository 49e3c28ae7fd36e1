"""`icj evaluate`: the coverage of a file's intervals, or of a table under cross-validation."""
