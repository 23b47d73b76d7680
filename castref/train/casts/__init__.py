"""What is particular to casting: its options, its teacher, and each kind of cast."""
