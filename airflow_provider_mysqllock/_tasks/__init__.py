"""What a locked task does around its work: its arguments, its wait, its outcome and its reports."""
