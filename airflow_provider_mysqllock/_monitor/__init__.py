"""What people see of the locks: the page, the commands and the notes of runs."""
