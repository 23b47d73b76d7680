"""Tiny models with each family's marks of calls and thinking, and a way to make one write a given text."""

import numpy as np

import castref
import tiny
from castref.text.generation import Completion

# For each family: what its template writes before a call, its added tokens, and whether those are special.
FAMILIES = {
    "hermes": ("<tool_call>", ["<tool_call>", "</tool_call>", "<think>", "</think>", "<code>"], False),
    "spelled": ("<tool_call>", [], False),
    "coder": ("<tool_call><function=", ["<tool_call>", "</tool_call>"], False),
    "mistral": ("[TOOL_CALLS]", ["[TOOL_CALLS]"], True),
    "named": ("[TOOL_CALLS][ARGS]", ["[TOOL_CALLS]", "[ARGS]", "[CALL_ID]", "[THINK]", "[/THINK]"], True),
    "granite": ("<|tool_call|>", ["<|tool_call|>"], True),
    "llama": ("ipython", ["<|python_tag|>"], True),
    "plain": (None, [], False),
}
TEMPLATE = (
    "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}{{ m.role }}: {{ m.content }}"
    "{% for call in m.tool_calls %}MARK{{ call.id }}{{ call.function.arguments | tojson }}{% endfor %}"
    "{{ m.tool_call_id }}{{ m.reasoning_content }}{{ eos_token }}{% endfor %}assistant:"
)
THINKING = "{% if enable_thinking is false %}<think></think>{% elif opened %}<think>\n{% endif %}"


def load_family(path, family, template=None):
    mark, added, special = FAMILIES[family]
    tokenizer = tiny.byte_tokenizer()
    (tokenizer.add_special_tokens if special else tokenizer.add_tokens)(added)
    if template is None:
        template = TEMPLATE.replace("MARK", mark) if mark else tiny.TEMPLATE
        template += {"hermes": THINKING, "spelled": THINKING, "named": "{# [THINK] #}"}.get(family, "")
    tiny.write_model_folder(path, max_position_embeddings=4096)
    tokenizer.save(str(path / "tokenizer.json"))
    (path / "chat_template.jinja").write_text(template)
    return castref.load(path, "cpu", threads=1)


def follow(monkeypatch, tokenizer, text):
    """Make every model want to write the text. After a thought that was closed for it, it goes on with the answer."""
    choose, script = Completion.choose, [*tokenizer.encode(text, start=False), 257]
    answer = [*tokenizer.encode(text.partition("</think>")[2], start=False), 257]
    closing = tokenizer.encode("</think>", start=False)

    def following(self, logits):
        rest, tokens = script[len(self.tokens) :], self.tokens
        ends = [end for end in range(len(closing), len(tokens) + 1) if tokens[end - len(closing) : end] == closing]
        if ends and tokens[: ends[0]] != script[: ends[0]]:
            rest = answer[len(tokens) - ends[0] :]
        return choose(self, 1000.0 * (np.arange(len(logits)) == [*rest, 257][0]))

    monkeypatch.setattr(Completion, "choose", following)
    monkeypatch.setattr(Completion, "is_plain", False)
