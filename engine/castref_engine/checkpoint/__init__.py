"""Model files: the cast file, Hugging Face folders and the weight formats."""
