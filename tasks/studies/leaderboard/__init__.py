"""Every contender on every data set, ranked."""
