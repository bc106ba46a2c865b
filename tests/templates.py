"""Small chat templates and conversations."""

from tokenizers import processors

import tiny
from drafthead.targets.loading.pretrained import load_target

TOOLS = [{"type": "function", "function": {"name": "f"}}]


def around(body, opening="a:", closing="<end>"):
    """A template that prints each message `m` by `body`."""
    turns = "{% for m in messages %}{{ m.role[0] }}:" + body + closing + "{% endfor %}"
    return "<s>" + turns + "{% if add_generation_prompt %}" + opening + "{% endif %}"


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def call(arguments, name="f", **more):
    return {"type": "function", "function": {"name": name, "arguments": arguments}, **more}


def target_with(template, special=(), stops=()):
    """<end> is 256 and <s> is 257. `stops` are further EOS tokens."""
    tokenizer = tiny.byte_tokenizer(template)
    tokenizer.add_special_tokens({"bos_token": "<s>"})
    tokenizer.add_tokens([*stops, *special], special_tokens=True)
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", 257)]
    )
    eos = [256, *tokenizer.convert_tokens_to_ids(list(stops))]
    model = tiny.make_model(vocab_size=len(tokenizer), eos_token_id=eos, num_hidden_layers=1)
    return load_target(model, tokenizer=tokenizer)
