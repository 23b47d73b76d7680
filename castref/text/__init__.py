"""Text in and out: the tokenizer, chat templates, generation and corpora."""
