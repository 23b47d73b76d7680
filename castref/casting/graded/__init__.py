"""The stages of a graded cast: measure, fit the probes, quantise, set the level, and tune."""
