"""What a chat has beyond plain text: calls of tools, a model's thinking, and answers in JSON."""
