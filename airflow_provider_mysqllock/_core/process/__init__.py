"""How the work under a lock is found and stopped. Nothing in here knows of MySQL."""
