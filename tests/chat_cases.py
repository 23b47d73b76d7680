"""Tiny models with each family's marks of calls and thinking, and a way to make one write a given text."""

import numpy as np

import castref
import tiny
from castref.text.generation import Completion
from castref.text.thinking import thinking_marks

GEMMA_TOKENS = ["<|turn>", "<turn|>", "<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>']
GEMMA_TOKENS += ["<|tool_response>", "<tool_response|>"]
# For each family: what its template writes before a call, its added tokens, and whether those are special.
FAMILIES = {
    "hermes": ("<tool_call>", ["<tool_call>", "</tool_call>", "<think>", "</think>", "<code>"], False),
    "spelled": ("<tool_call>", [], False),
    "coder": ("<tool_call><function=", ["<tool_call>", "</tool_call>"], False),
    "mistral": ("[TOOL_CALLS]", ["[TOOL_CALLS]"], True),
    "named": ("[TOOL_CALLS][ARGS]", ["[TOOL_CALLS]", "[ARGS]", "[CALL_ID]", "[THINK]", "[/THINK]"], True),
    "granite": ("<|tool_call|>", ["<|tool_call|>"], True),
    "llama": ("ipython", ["<|python_tag|>"], True),
    "gemma": ("<|tool_call>", GEMMA_TOKENS, True),
    "gemma, spelled": ("<|tool_call>", [], False),
    "plain": (None, [], False),
}
TEMPLATE = (
    "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}{{ m.role }}: {{ m.content }}"
    "{% for call in m.tool_calls %}MARK{{ call.id }}{{ call.function.arguments | tojson }}{% endfor %}"
    "{{ m.tool_call_id }}{{ m.reasoning_content }}{{ eos_token }}{% endfor %}assistant:"
)
THINKING = "{% if enable_thinking is false %}<think></think>{% elif opened %}<think>\n{% endif %}"
# As in Gemma 4's, results stand inside the model's turn, and what was said with a call comes after them.
GEMMA = """{{ tools | tojson if tools }}
{%- for m in messages if m.role != 'tool' %}
    {%- set goes_on = m.role == 'assistant' and loop.previtem and loop.previtem.tool_calls %}
    {{- '<|turn>' + m.role + '\\n' if not goes_on }}
    {{- '<|channel>thought\\n' + m.reasoning_content + '\\n<channel|>' if m.reasoning_content and m.tool_calls }}
    {%- for c in m.tool_calls %}<|tool_call>call:{{ c.function.name }}{{ '{' }}
        {%- for key, value in c.function.arguments.items() %}{{ key }}:<|"|>{{ value }}<|"|>{% endfor %}}<tool_call|>
    {%- endfor %}
    {%- for c in m.tool_calls %}
        {%- for r in messages if r.tool_call_id == c.id %}<|tool_response>{{ r.content }}<tool_response|>{% endfor %}
    {%- endfor %}
    {{- m.content + '<turn|>' if m.content }}
{%- endfor %}
{%- if add_generation_prompt and messages[-1].role != 'tool' %}
    {{- '<|turn>assistant\\n' }}{{ '<|channel>thought\\n<channel|>' if not enable_thinking }}
{%- elif add_generation_prompt and enable_thinking %}{{ '<|channel>thought\\n' }}
{%- endif %}"""


def load_family(path, family, template=None):
    mark, added, special = FAMILIES[family]
    tokenizer = tiny.byte_tokenizer()
    (tokenizer.add_special_tokens if special else tokenizer.add_tokens)(added)
    if template is None and family.startswith("gemma"):
        template = GEMMA
    elif template is None:
        template = TEMPLATE.replace("MARK", mark) if mark else tiny.TEMPLATE
        template += {"hermes": THINKING, "spelled": THINKING, "named": "{# [THINK] #}"}.get(family, "")
    tensors, name = tiny.hf_tensors(), "model.embed_tokens.weight"
    size = max(tokenizer.get_vocab_size(), len(tensors[name]))
    tensors[name] = np.resize(tensors[name], (size, tensors[name].shape[1]))
    tiny.write_model_folder(path, tensors, max_position_embeddings=4096, vocab_size=size)
    tokenizer.save(str(path / "tokenizer.json"))
    (path / "chat_template.jinja").write_text(template)
    return castref.load(path, "cpu", threads=1)


def follow(monkeypatch, tokenizer, text):
    """Make every model want to write the text. After a thought that was closed for it, it goes on with the answer."""
    choose, script = Completion.choose, [*tokenizer.encode(text, start=False), 257]
    mark = marks.closing if (marks := thinking_marks(tokenizer.assets)) else "</think>"
    answer = [*tokenizer.encode(text.partition(mark)[2], start=False), 257]
    closing = tokenizer.encode(mark, start=False)

    def following(self, logits):
        rest, tokens = script[len(self.tokens) :], self.tokens
        ends = [end for end in range(len(closing), len(tokens) + 1) if tokens[end - len(closing) : end] == closing]
        if ends and tokens[: ends[0]] != script[: ends[0]]:
            rest = answer[len(tokens) - ends[0] :]
        return choose(self, 1000.0 * (np.arange(len(logits)) == [*rest, 257][0]))

    monkeypatch.setattr(Completion, "choose", following)
    monkeypatch.setattr(Completion, "is_plain", False)
