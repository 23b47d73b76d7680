"""The light cast: thresholds at five sites, calibrated rounding and tuned biases. `run.py` has the stages in order."""
