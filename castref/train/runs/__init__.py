"""What every run has: its text, its loop, its log and its resume file."""
