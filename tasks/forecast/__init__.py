"""`icj forecast`: intervals for the next steps of the series in a file."""
