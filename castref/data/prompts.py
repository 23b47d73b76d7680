"""Openings for the text that a light cast samples.

Left to itself, a chat model writes only chats and a base model hardly any code. Weights that are rounded for one kind
of text do badly on the others, so these few words steer the samples to many kinds.
"""

_PROSE = [
    "The history of",
    "In 1874 the",
    "She opened the door and",
    "Researchers have found that",
    "The album was released in",
    "According to officials,",
    "The river",
    "Born in",
    "During the war, the",
    "The species is",
    "Once upon a time",
    "The team won",
    '"I never',
    "The film follows",
    "Theorem. Let",
    "The government of",
    "Patients with",
    "The church was built",
    "On Tuesday, the company",
    "His first novel",
    "The storm",
    "To make the sauce,",
    "The court held that",
    "The game is set in",
    "Question: If",
    "The ship was",
    "I have been",
    "The town lies",
    "When the temperature",
    "In the election of",
    "Dear",
    "The road begins",
    "El gobierno de",
    "Chapter 3",
    "The king",
    "Prices rose",
    "The episode",
    "Die Stadt",
    "Our results show",
    "The song",
]
_CODE = [
    "import os\n",
    "def ",
    "#include <",
    "class ",
    "function ",
    '{\n  "',
    "from typing import",
    "package main\n",
    "    def __init__(self",
    "SELECT",
]
_PROSE_PER_CODE = len(_PROSE) // len(_CODE)

# Interleaved, so that a short run meets every kind.
PROMPTS = [
    prompt
    for index, code in enumerate(_CODE)
    for prompt in (*_PROSE[index * _PROSE_PER_CODE : (index + 1) * _PROSE_PER_CODE], code.rstrip(" "))
]
