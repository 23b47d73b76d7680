"""castref for other tools: an OpenAI-style server, lm-evaluation-harness, and transformers."""
