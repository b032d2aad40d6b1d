"""The lock protocol, with all of its SQL."""
