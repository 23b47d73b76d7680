"""Text in and out of a model: the tokenizer, chat templates, generation and grammars."""
