"""Answers under a JSON schema: valid, drafted, and the same as without drafts."""

import json
import math
from dataclasses import replace
from typing import Literal
from unittest import mock

import pydantic
import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from llguidance import LLMatcher, LLTokenizer
from llguidance.numpy import allocate_token_bitmask, fill_next_token_bitmask
from tokenizers import normalizers

import tiny
from drafthead import DraftheadError
from drafthead.inference import Engine
from drafthead.inference.loading import load_core
from drafthead.inference.request import Request, SamplingParams
from drafthead.inference.sampling.grammar import response_grammar
from drafthead.inference.sampling.grammar_state import GrammarState
from drafthead.inference.sampling.json_schema import Refusal, build_grammar
from drafthead.inference.spec_decode import rejection as acceptance
from drafthead.inference.spec_decode.select import head_drafter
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
    matcher = response_grammar(core.target, EOS, under(SCHEMA)).matcher.deep_copy()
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
        core.add([Request(id, (1, 2, 3), params)])
    last = tiny.finish(core)
    assert last[0].completion.token_ids == tiny.reference(model, [1, 2, 3], 40, eos_token_id=None)
    assert last[1].completion.token_ids == masked_reference(core, [1, 2, 3])
    assert last[2].completion is None and "schema cannot be followed" in str(last[2].error)
    assert tiny.is_idle(core)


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
        (
            {"response_format": under({"type": "integer", "multipleOf": 99999.83})},
            "compile in 2 seconds",
        ),
        ({"response_format": under({"enum": [1, 1234567890123456789]})}, "789 would be rounded"),
        ({"response_format": under({"const": {"id": [2**53 + 1]}})}, "993 would be rounded"),
        ({"response_format": under({"type": "integer", "minimum": 10**19})}, "beyond 64-bit"),
        ({"response_format": under({"oneOf": [{"minLength": 1}, {"maxLength": 3}]})}, "Use anyOf"),
        ({"response_format": under({"$ref": "#"})}, "schema cannot be"),
        ({"response_format": under(SCHEMA), "eos_token_id": []}, "needs an EOS"),
    ],
)
def test_what_cannot_be_enforced_is_refused(options, message):
    with pytest.raises(DraftheadError, match=message):
        Engine(make_core(make_model())).generate([[1]], 5, **options)


@pytest.mark.parametrize("num_rows", [258, 270])
def test_a_forced_string_is_spelt_exactly_whatever_the_tokenizer_makes_of_it(num_rows):
    tokenizer = tiny.byte_tokenizer()
    tokenizer.backend_tokenizer.normalizer = normalizers.NFC()
    tokenizer.add_tokens(["<think>", "<picture>"])  # the smaller model has no row for the last
    model = tiny.make_model(vocab_size=num_rows, eos_token_id=256, num_hidden_layers=1)
    engine = Engine(tiny.core_with(model, None, tokenizer=tokenizer, lookup=True))
    value = {"<end>": "<think> <picture>", "name": "e\u0301"}
    (answer,) = engine.generate([[1]], 90, response_format=under({"const": value}))
    assert json.loads(answer.text) == value

    unwritten = dict.fromkeys(range(256, num_rows), 100)
    free = under({"type": "string", "minLength": 30})
    (answer,) = engine.generate([[1]], 9, response_format=free, logit_bias=unwritten)
    assert max(answer.token_ids) < 256


def test_a_long_constant_is_worked_through_once():
    target = make_core(make_model()).target
    text = json.dumps("ab " * 1000)
    grammar = response_grammar(target, EOS, under({"const": json.loads(text)}))
    guide = GrammarState(SamplingParams(eos_ids=EOS, grammar=grammar), 260)
    matcher = guide._matcher = mock.Mock(wraps=guide._matcher)
    tokens = []
    for _ in range(10):
        forced = [node.token for node in guide.walk([0], [0], 5)[1:]]
        guide.extend(forced[:3])
        tokens += forced[:3]
    assert target.decode(tokens) == text[:30]
    assert matcher.compute_ff_tokens.call_count + matcher.compute_bitmask.call_count == 1


def accepts(schema, text, whole=True):
    matcher = LLMatcher(LLTokenizer("byte"), build_grammar([], {"start": schema}), log_level=0)
    return matcher.consume_tokens(list(text.encode())) and (matcher.is_accepting() or not whole)


@given(
    st.sampled_from(["integer", "number"]),
    st.sampled_from(["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"]),
    st.sampled_from([2**53, 10**17, 2**59]) | st.integers(2**52, 2**59),
    st.sampled_from([1, -1]),
)
def test_a_large_bound_is_never_overstepped(kind, key, size, sign):
    bound = sign * size
    inward = 1 if "inimum" in key else -1
    outside = bound if key.startswith("exclusive") else bound - inward
    schema = {"type": kind, key: bound}
    try:
        assert not accepts(schema, str(outside))
    except Refusal:
        assume(False)
    assert accepts(schema, str(bound + 1000 * inward))


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        ({"type": "string", "format": "path"}, "a", 1),
        ({"type": "string", "format": "date"}, "2020-01-31", "a"),
        ({"type": "array", "uniqueItems": False, "minContains": 3, "then": False}, [1, 1], 1),
        ({"type": "object", "propertyNames": {"type": "string"}}, {"a": 1}, 1),
        ({"$ref": "#/x/y", "x": {"y": {"type": "string", "format": "uuid4"}}}, "a", 1),
        ({"properties": {"then": {"type": "null"}}}, {"then": None}, {"then": 1}),
        ({"const": {"format": "path"}}, {"format": "path"}, {}),
        ({"enum": [2**60, 0.1]}, 2**60, 2**60 + 1),
        ({"type": "integer", "minimum": 0, "maximum": 2**64 - 1}, 1234567890123456789, -1),
    ],
)
def test_only_what_constrains_nothing_is_dropped(schema, valid, invalid):
    assert accepts(schema, json.dumps(valid)) and not accepts(schema, json.dumps(invalid))


def test_a_tagged_union_of_pydantics_always_gets_its_tag():
    boat = pydantic.create_model("Boat", kind=(Literal["boat"], "boat"))
    cart = pydantic.create_model("Cart", kind=(Literal["cart"], "cart"))
    trip = pydantic.create_model("Trip", by=(boat | cart, pydantic.Field(discriminator="kind")))
    schema = trip.model_json_schema()
    assert accepts(schema, '{"by": {"kind": "cart"}}') and not accepts(schema, '{"by": {}}')


@pytest.mark.parametrize(("pattern", "has_more"), [("^(a|b)$", False), ("^(a|b|c)$", True)])
def test_a_comma_is_allowed_only_if_a_key_is_left_to_follow_it(pattern, has_more):
    schema = {
        "properties": {"a": {"enum": [4, "x"]}},
        "required": ["a", "b"],
        "patternProperties": {pattern: {"type": "integer"}},
        "additionalProperties": False,
    }
    assert accepts(schema, '{"a": 4, "b": 1}') and not accepts(schema, '{"a": "x", "b": 1}')
    assert accepts(schema, '{"a": 4, "b": 1,', whole=False) == has_more
