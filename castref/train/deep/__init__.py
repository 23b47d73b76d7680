"""The deep cast: every weight is retrained while all five sites are thinned."""
