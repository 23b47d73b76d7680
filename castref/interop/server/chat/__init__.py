"""What a chat has beyond plain text: tool calls, a model's thinking, and answers in JSON."""
