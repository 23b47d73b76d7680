"""Corpora, tables and conversations as sequences of tokens, to train on and to evaluate on."""
