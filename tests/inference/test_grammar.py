"""Answers under a JSON schema: valid, drafted, and the same as without drafts."""

import json
import math
from dataclasses import replace

import pytest
import torch
from llguidance.numpy import allocate_token_bitmask, fill_next_token_bitmask

import tiny
from drafthead import DraftheadError
from drafthead.inference import Engine
from drafthead.inference.loading import load_core
from drafthead.inference.request import Request, SamplingParams
from drafthead.inference.sampling.grammar import response_grammar
from drafthead.inference.spec_decode import rejection as acceptance
from drafthead.inference.spec_decode.head_drafter import head_drafter
from drafthead.targets.loading.pretrained import load_target

TOKENIZER = tiny.byte_tokenizer()
EOS = frozenset([256])
SCHEMA = {
    "type": "object",
    "properties": {
        "colour": {"enum": ["red", "green", "grey"]},
        "code": {"type": "string", "pattern": "^[a-f]{2,6}$"},
        "sizes": {
            "type": "array",
            "items": {"type": "integer", "minimum": 0, "maximum": 99},
            "maxItems": 2,
        },
    },
    "required": ["colour", "code", "sizes"],
    "additionalProperties": False,
}
PROMPTS = [[1, 2, 3], [40], [7, 7]]


def under(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


def make_model(family="llama"):
    return tiny.make_model(family, vocab_size=260, eos_token_id=256, num_hidden_layers=4)


def make_core(model, drafter=None, nodes=5, **options):
    return tiny.core_with(model, drafter, nodes, tokenizer=TOKENIZER, **options)


def head(model):
    return head_drafter(
        tiny.random_head(model, vocab=200).freeze(torch.float32), load_target(model)
    )


def masked_reference(core, prompt):
    """transformers' own `generate`, with llguidance's own mask for each token."""
    matcher = response_grammar(core.target, EOS, under(SCHEMA))
    bits = allocate_token_bitmask(1, 260)

    def allowed(_, text):
        if len(text) > len(prompt):
            assert matcher.consume_token(int(text[-1]))
        fill_next_token_bitmask(matcher, bits)
        return [token for token in range(260) if int(bits[0, token // 32]) >> token % 32 & 1]

    return tiny.reference(
        core.target.model, prompt, 90, prefix_allowed_tokens_fn=allowed, pad_token_id=256
    )


@pytest.mark.parametrize("family", ["llama", "lfm2"])
def test_drafted_answers_are_those_of_masked_generate_and_forced_tokens_cost_no_step(family):
    model = make_model(family)
    core = make_core(model, head(model), lookup=True)
    answers = Engine(core).generate(PROMPTS[:2], 90, response_format=under(SCHEMA))
    assert tiny.ids(answers) == [masked_reference(core, prompt) for prompt in PROMPTS[:2]]
    for answer in answers:
        assert list(json.loads(answer.text)) == SCHEMA["required"]
        assert answer.tau > 2.5


@pytest.mark.parametrize("builder", ["search", "top-k on a device"])
def test_seeded_answers_are_those_of_plain_decoding_and_right_drafts_are_accepted(
    builder, monkeypatch
):
    model = make_model()
    options = {
        "temperature": 1.5,
        "top_k": 4,
        "top_p": 0.9,
        "seed": 3,
        "response_format": under(SCHEMA),
    }
    plain = Engine(load_core(None, model, tokenizer=TOKENIZER)).generate(PROMPTS, 90, **options)
    assert [answer.tau for answer in plain] == [1, 1, 1]
    if builder != "search":
        monkeypatch.setattr(
            "drafthead.inference.spec_decode.planner.needs_static_shapes", lambda device: True
        )
        monkeypatch.setattr(acceptance, "may_look", lambda x: False)
    texts = [prompt + answer.token_ids for prompt, answer in zip(PROMPTS, plain, strict=True)]
    steps = []
    for ranks in (0,), (0, 1, None), (None,):
        drafted = Engine(make_core(model, tiny.Scripted(texts, 260, ranks))).generate(
            PROMPTS, 90, **options
        )
        assert tiny.ids(drafted) == tiny.ids(plain)
        steps.append(sum(answer.steps for answer in drafted))
    assert steps[0] < steps[2]


def test_the_ratio_rule_draws_from_the_masked_distribution():
    model = make_model()
    schema = {"enum": ["a", "b", "c"]}
    engine = Engine(make_core(model, head(model), 3, acceptance="ratio"))
    answers = engine.generate(
        [[1]] * 240, 9, temperature=1, top_k=0, seed=0, response_format=under(schema)
    )
    letters = TOKENIZER.convert_tokens_to_ids(["a", "b", "c"])
    expected = model(torch.tensor([[1, *TOKENIZER.encode('"')]])).logits[0, -1, letters].softmax(-1)
    shares = [sum(answer.text == f'"{letter}"' for answer in answers) / 240 for letter in "abc"]
    assert sum(shares) == pytest.approx(1)
    assert shares == pytest.approx(expected.tolist(), abs=0.09)


def test_a_grammar_changes_nothing_for_its_neighbours_even_when_it_fails():
    model = make_model()
    core = make_core(model, head(model))
    guided = SamplingParams(
        90, eos_ids=EOS, grammar=response_grammar(core.target, EOS, under(SCHEMA))
    )
    # As in "sizes".
    stuck = replace(guided, logit_bias={TOKENIZER.convert_tokens_to_ids("z"): -math.inf})
    for id, params in enumerate([SamplingParams(40), guided, stuck]):
        core.add(Request(id, (1, 2, 3), params))
    last = {output.request_id: output for _ in range(60) for output in core.step()}
    assert last[0].completion.token_ids == tiny.reference(model, [1, 2, 3], 40, eos_token_id=None)
    assert last[1].completion.token_ids == masked_reference(core, [1, 2, 3])
    assert last[2].completion is None and "schema cannot be followed" in str(last[2].error)
    assert not core.runner.states


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"response_format": SCHEMA}, "response_format must be"),
        ({"response_format": {"type": "json_object", "schema": SCHEMA}}, "response_format must be"),
        (
            {
                "response_format": under(
                    {"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}
                )
            },
            "unique",
        ),
        ({"response_format": under({"const": "x" * 70000})}, "the limit is 65,536"),
        ({"response_format": under({"const": {1, 2}})}, "not JSON"),
        ({"response_format": under({"type": "integer", "multipleOf": 9999.83})}, "multipleOf"),
        ({"response_format": under({"$ref": "#"})}, "schema cannot be"),
        ({"response_format": under(SCHEMA), "eos_token_id": []}, "needs an EOS"),
    ],
)
def test_what_cannot_be_enforced_is_refused(options, message):
    with pytest.raises(DraftheadError, match=message):
        Engine(make_core(make_model())).generate([[1]], 5, **options)
