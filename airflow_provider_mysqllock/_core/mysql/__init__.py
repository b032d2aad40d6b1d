"""Connections to MySQL and the transactions on them. Nothing in here knows of named locks."""
