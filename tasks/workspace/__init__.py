"""The directory that holds all state, and the local servers that use it."""
