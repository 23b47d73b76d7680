"""A vocabulary of vector instructions, in which each inner loop is written once for every processor."""
