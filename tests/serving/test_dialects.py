"""Reasoning and tool calls in each dialect, with a template that has its habits and a scripted model."""

import json
from functools import cache
from typing import Annotated, Literal, NamedTuple
from unittest import mock

import openai
import pydantic
import pytest

import tiny
from drafthead import DraftheadError
from drafthead.inference.sampling.grammar_state import GrammarState
from drafthead.targets.chat.dialects import find_dialect, named_dialect

GEMMA_VALUE = (
    "{% macro value(x) %}{% if x is string %}<|\"|>{{ x }}<|\"|>{% elif x is mapping %}{{ '{' }}"
    "{% for k, v in x | dictsort %}{{ k }}:{{ value(v) }}{{ '' if loop.last else ',' }}{% endfor %}}"
    "{% elif x is sequence %}[{% for v in x %}{{ value(v) }}{{ '' if loop.last else ',' }}"
    "{% endfor %}]{% else %}{{ x | tojson }}{% endif %}{% endmacro %}"
)
JSON_CALL = '{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}'
THINK = ("<think>", "</think>")


def template(call, opening="", text="{{ m.content }}", tools="{{ tools | tojson if tools }}"):
    """Prints each call `f` by `call`. Like Qwen3.5's, it refuses a second system message."""
    calls = "{% for c in m.tool_calls %}{% set f = c.function %}" + call + "{% endfor %}"
    return (
        f"{GEMMA_VALUE}{tools}{{% for m in messages %}}"
        "{{ raise_exception('late') if m.role == 'system' and not loop.first }}{{ m.role[0] }}:"
        f"{{% if m.tool_calls %}}{calls}{{% else %}}{text}{{% endif %}}<end>{{% endfor %}}"
        f"{{% if add_generation_prompt %}}a:{opening}{{% endif %}}"
    )


class Habits(NamedTuple):
    dialect: str
    template: str
    special: tuple[str, ...] = ()
    added: tuple[str, ...] = ()
    thought: str = ""  # what the model writes for the reasoning "Hm."
    before_text: str = ""
    several: bool = True
    call: str = ""  # how it writes a call, where its template does not print them


TAGS = ("<tool_call>", "</tool_call>")
HERMES = "<tool_call>\n" + JSON_CALL + "\n</tool_call>{{ '' if loop.last else '\n' }}"
HABITS = {
    "qwen3": Habits("qwen-json", template(HERMES), (), TAGS + THINK, "<think>\nHm.\n</think>\n\n"),
    "qwen3.5": Habits(
        "qwen-xml",
        template(
            "<tool_call>\n<function={{ f.name }}>\n{% for k, v in f.arguments | items %}"
            "<parameter={{ k }}>\n{{ v if v is string else v | tojson }}\n</parameter>\n{% endfor %}"
            "</function>\n</tool_call>{{ '' if loop.last else '\n' }}",
            "<think>\n{{ '\n</think>\n\n' if enable_thinking is false }}",
        ),
        added=TAGS + THINK,
        thought="Hm.\n</think>\n\n",
    ),
    "smollm3": Habits(
        "qwen-json",
        template(
            "{{ m.content }}",
            tools='{% if tools %}{{ tools }}<tool_call>\n{"name": <name>}\n</tool_call>{% endif %}',
        ),
        added=TAGS + THINK,
        thought="<think>\nHm.\n</think>\n",
        call=HERMES,
    ),
    "llama": Habits(
        "llama-3",
        template(JSON_CALL.replace('"arguments"', '"parameters"')),
        ("<|python_tag|>",),
        several=False,
    ),
    "gemma": Habits(
        "gemma-4",
        template("<|tool_call>call:{{ f.name }}{{ value(f.arguments) }}<tool_call|>")
        + "{# <|channel>thought #}",
        ("<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>"),
        thought="<|channel>thought\nHm.\n<channel|>",
    ),
    "ministral": Habits(
        "mistral",
        template("[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}"),
        ("[TOOL_CALLS]", "[ARGS]", "[THINK]", "[/THINK]"),
        thought="[THINK]Hm.[/THINK]",
    ),
    "nemo": Habits(
        "mistral-list",
        template(
            "{{ '[TOOL_CALLS][' if loop.first }}" + JSON_CALL + "{{ ']' if loop.last else ', ' }}"
        ),
        ("[TOOL_CALLS]",),
    ),
    "gpt-oss": Habits(
        "gpt-oss",
        template(
            " to=functions.{{ f.name }}<|channel|>commentary json<|message|>{{ f.arguments | tojson }}",
            text="{{ '<|channel|>final<|message|>' if m.role == 'assistant' }}{{ m.content }}",
            tools="{# <|channel|>analysis<|message|> #}{{ reasoning_effort }}"
            "{% for t in tools or [] %}{{ t.function.name + t.function.description }}{% endfor %}",
        ),
        ("<|channel|>", "<|message|>", "<|end|>", "<|start|>", "<|constrain|>"),
        thought="<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant",
        before_text="<|channel|>final<|message|>",
        several=False,
        call="<|channel|>commentary to=functions.{{ f.name }} <|constrain|>json<|message|>"
        "{{ f.arguments | tojson }}",
    ),
    # Its markers are ordinary text, and a token runs on past the end of one.
    "smollm2": Habits(
        "generic", tiny.CHAT_TEMPLATE, added=("ll>\n{", "ll>!"), several=False, call=HERMES
    ),
    "r1": Habits(
        "generic",
        template("{{ f.name }}({{ f.arguments }})", "<think>\n"),
        thought="Hm.\n</think>\n\n",
        several=False,
        call=HERMES,
    ),
}
THINKERS = [name for name, habits in HABITS.items() if habits.thought]


class Strict(pydantic.BaseModel, extra="forbid", strict=True):
    pass


class Brush(Strict):
    size: Annotated[int, pydantic.Field(ge=1, le=9)]
    tip: Literal["flat", "round"] | None = None


class Paint(Strict):
    """Its keys are in the order of the alphabet, as Gemma's are."""

    brushes: Annotated[list[Brush], pydantic.Field(min_length=1, max_length=2)]
    code: Annotated[str, pydantic.Field(pattern="^[0-9]{2}$")] = "00"
    dry: bool
    note: Annotated[str, pydantic.Field(max_length=24)] | None = None
    what: Literal["a door", "7"]


class Sure(Strict):
    sure: bool


def tool(name, parameters=None, **more):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **more}}


TOOLS = [tool("paint", Paint.model_json_schema()), tool("paint_all")]
PAINT = {"brushes": [{"size": 2, "tip": "flat"}], "dry": True, "note": ' é"}\\\n</p> ', "what": "7"}
CALLS = [("paint", PAINT), ("paint_all", {})]
SURE = {"type": "json_schema", "json_schema": {"schema": Sure.model_json_schema()}}


@pytest.fixture(scope="module")
def model(scripted):
    @cache
    def start(name):
        habits = HABITS[name]
        served = scripted(habits.template, habits.special, habits.added)
        served.habits = habits
        return served

    return start


def written(served, calls):
    """Returns some calls as the model's template prints them."""
    functions = [{"function": {"name": name, "arguments": given}} for name, given in calls]
    own = served.habits.call and template(served.habits.call)
    text = served.core.target.tokenizer.apply_chat_template(
        [{"role": "assistant", "tool_calls": functions}], chat_template=own or None, tokenize=False
    )
    return text.removeprefix("a:")


def parts(choice):
    message = choice.message
    calls = [(c.function.name, json.loads(c.function.arguments)) for c in message.tool_calls or []]
    return getattr(message, "reasoning_content", ""), message.content or "", calls


def ask(served, **options):
    (choice,) = served.chat(**{"tools": TOOLS} | options).choices
    return parts(choice)


def reasoning(served):
    return "Hm." if served.habits.thought else ""


@pytest.mark.parametrize("name", HABITS)
def test_calls_are_read_whole_and_streamed_and_can_be_sent_back(model, name):
    served = model(name)
    assert find_dialect(served.core.target).name == served.habits.dialect
    calls = CALLS if served.habits.several else CALLS[:1]
    served.says(served.habits.thought + written(served, calls))
    (choice,) = served.chat(tools=TOOLS).choices
    assert (parts(choice), choice.finish_reason) == ((reasoning(served), "", calls), "tool_calls")

    messages = [{"role": "user", "content": "Hi"}]
    stream = served.client.chat.completions.stream
    with stream(model=served.model, messages=messages, tools=TOOLS) as events:
        pieces = [event for event in events if event.type == "tool_calls.function.arguments.delta"]
        (streamed,) = events.get_final_completion().choices
    assert parts(streamed) == parts(choice) and len(pieces) > 5

    messages.append(streamed.message.model_dump())
    for call in streamed.message.tool_calls:
        messages.append({"role": "tool", "tool_call_id": call.id, "content": "<end>done"})
    request, prompt = served.prompt_of({"messages": messages, "tools": TOOLS, "max_tokens": 1})
    assert name == "gpt-oss" or written(served, calls) in prompt
    assert prompt.count("<end>") - request.prompt.count(256) == prompt.count("done") == len(calls)
    assert "paint_all" in prompt


@pytest.mark.parametrize("name", HABITS)
@pytest.mark.parametrize("tool_choice", ["auto", "required"])
def test_a_random_model_that_opens_a_call_ends_it_validly(model, name, tool_choice):
    served = model(name)
    opening = written(served, CALLS[:1]).partition("paint")[0] * (tool_choice == "auto")
    served.says(served.habits.thought + opening)
    options = {"n": 3, "temperature": 3, "seed": 0, "parallel_tool_calls": False}
    answer = served.chat(tools=TOOLS[:1], tool_choice=tool_choice, **options)
    texts = set()
    for choice in answer.choices:
        (call,) = choice.message.tool_calls
        assert (call.function.name, choice.finish_reason) == ("paint", "tool_calls")
        Paint.model_validate_json(call.function.arguments)
        texts.add(call.function.arguments)
    assert len(texts) == 3


@pytest.mark.parametrize("name", HABITS)
def test_text_needs_no_mask_and_may_come_before_a_call(model, name):
    served = model(name)
    text = 'A <tool_car, and {"name": "paint_all", "arguments": {}}' + " <tool_call>!" * (
        name == "smollm2"
    )
    said = served.habits.thought + served.habits.before_text + text
    served.says(said + "<end>")
    with mock.patch.object(GrammarState, "_mask") as mask:
        assert ask(served) == (reasoning(served), text, [])
    mask.assert_not_called()
    opening = {"llama": "<|python_tag|>", "gpt-oss": "<|end|><|start|>assistant"}.get(name, "\n")
    served.says(said + opening + written(served, CALLS[1:]))
    assert ask(served) == (reasoning(served), text, CALLS[1:])


@pytest.mark.parametrize("name", HABITS)
def test_an_answer_is_a_call_or_else_fits_the_response_format(model, name):
    served = model(name)
    habits = served.habits
    served.says(habits.thought + written(served, CALLS[:1]))
    assert ask(served, response_format=SURE) == (reasoning(served), "", CALLS[:1])
    served.says(habits.thought + habits.before_text + '{"sure": true}<end>')
    assert ask(served, response_format=SURE) == (reasoning(served), '{"sure": true}', [])
    served.says(habits.thought + "No JSON.")
    thought, content, _ = ask(served, response_format=SURE, tools=[])
    assert thought == reasoning(served) and Sure.model_validate_json(content)


@pytest.mark.parametrize("name", THINKERS)
def test_a_call_within_the_reasoning_is_no_call(model, name):
    served = model(name)
    habits = served.habits
    musing = "Or " + written(served, [("nothing", {}), *CALLS[1:]]).removesuffix("<end>")
    served.says(habits.thought.replace("Hm.", musing) + habits.before_text + "No.<end>")
    answer = served.chat(tools=TOOLS)
    assert parts(answer.choices[0]) == (musing, "No.", [])
    assert (
        0 < answer.usage.completion_tokens_details.reasoning_tokens < answer.usage.completion_tokens
    )


@pytest.mark.parametrize("tool_choice", ["auto", "required"])
def test_drafts_change_no_token_and_a_calls_fixed_parts_are_free(model, serve, tool_choice):
    served = model("qwen3.5")
    served.says("")
    plain = serve(served.core.without_drafter(), max_tokens=400)
    bias = dict.fromkeys(served.core.target.tokenizer.encode("ab</think><tool_call>"), 30)
    options = {"tools": TOOLS[:1], "tool_choice": tool_choice, "parallel_tool_calls": False}
    options |= {"temperature": 3, "seed": 1, "n": 4, "logprobs": True, "logit_bias": bias}
    steps = served.metric("decode_steps_total")
    drafted, expected = served.chat(**options), plain.chat(**options)
    for ours, theirs in zip(drafted.choices, expected.choices, strict=True):
        assert [t.token for t in ours.logprobs.content] == [
            t.token for t in theirs.logprobs.content
        ]
        assert ours.finish_reason == "tool_calls"
    assert served.metric("decode_steps_total") - steps < drafted.usage.completion_tokens / 2


def test_a_draft_cannot_carry_an_answer_past_a_trigger(model):
    served = model("qwen3")
    wrong = "See " + written(served, [("stain", {})])
    served.says(wrong)
    messages = [{"role": role, "content": wrong[:-5]} for role in ("user", "assistant", "user")]
    _, content, calls = ask(served, messages=messages, tools=TOOLS[1:])
    assert (content, calls[0]) == ("See", CALLS[1])


def test_tool_choice_narrows_the_calls(model):
    served = model("qwen3")
    served.says(written(served, CALLS))
    assert ask(served, parallel_tool_calls=False)[2] == CALLS[:1]
    assert ask(served, tool_choice=tool("paint_all"))[2] == CALLS[1:]
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": TOOLS[1:]}}
    assert {name for name, _ in ask(served, tool_choice=allowed)[2]} == {"paint_all"}
    assert ask(served, tool_choice="none") == ("", written(served, CALLS)[:-5], [])


def test_a_call_that_is_cut_short_does_not_finish_as_one(model):
    served = model("qwen3")
    served.says(written(served, CALLS))
    for options, reason in ({"max_tokens": 40}, "length"), ({"stop": "size"}, "stop"):
        (choice,) = served.chat(tools=TOOLS, **options).choices
        assert choice.finish_reason == reason
        assert json.dumps(PAINT).startswith(choice.message.tool_calls[0].function.arguments)


@pytest.mark.parametrize("name", HABITS)
@pytest.mark.parametrize("tool_choice", ["auto", "required"])
def test_a_call_that_is_cut_before_its_arguments_is_no_content(model, name, tool_choice):
    served = model(name)
    said = served.habits.thought + written(served, CALLS[1:])
    served.says(said)
    length = len(served.core.target.tokenizer.encode(said.partition("paint_all")[0] + "paint_all"))
    for options, reason, names in (
        ({"stop": "_all"}, "stop", []),
        ({"max_tokens": length - 1}, "length", []),
        ({"max_tokens": length + 1}, "length", ["paint_all"]),
    ):
        (choice,) = served.chat(tools=TOOLS, tool_choice=tool_choice, **options).choices
        found = [call.function.name for call in choice.message.tool_calls or []]
        assert (choice.message.content or "", choice.finish_reason, found) == ("", reason, names)


def test_text_that_is_cut_where_a_call_might_open_stays_text(model):
    served = model("smollm2")
    served.says("1 < 2")
    assert ask(served, max_tokens=3) == ("", "1 <", [])


@pytest.mark.parametrize(
    "fault", [{"type": "str"}, "string", {"$ref": "#/$defs/no"}, {"$ref": "#/$defs/bad"}]
)
def test_a_fault_in_a_tools_schema_loosens_only_its_own_part(model, fault):
    served = model("qwen3")
    inner = {"properties": {"c": fault, "d": {"const": 4}}, "required": ["d"], "type": "object"}
    schema = {"properties": {"a": {"const": 1}, "b": inner}, "required": ["a", "b"]}
    schema["$defs"] = {"bad": {"type": "int"}}
    served.says(written(served, [("f", {"x": 2, "y": {"c": 3, "z": 5}})]))
    options = {"tool_choice": "required", "parallel_tool_calls": False}
    assert ask(served, tools=[tool("f", schema)], **options)[2] == [
        ("f", {"a": 1, "b": {"c": 3, "d": 4}})
    ]


@pytest.mark.parametrize("name", ["qwen3", "qwen3.5", "gemma"])
def test_what_cannot_be_enforced_is_refused_only_in_a_strict_tool(model, name):
    served = model(name)
    colours = {"type": "array", "items": {"enum": ["red"]}, "uniqueItems": True, "maxItems": 1}
    schema = {"properties": {"a": colours | {"minItems": 1}}, "required": ["a"]}
    served.says(served.habits.thought)
    options = {"tool_choice": "required", "parallel_tool_calls": False}
    assert ask(served, tools=[tool("f", schema)], **options)[2] == [("f", {"a": ["red"]})]
    with pytest.raises(openai.BadRequestError, match="uniqueItems"):
        ask(served, tools=[tool("f", schema, strict=True)])


@pytest.mark.parametrize(
    ("name", "effort", "beginning", "end"),
    [
        ("qwen3.5", "high", "u:", "a:<think>\n"),
        ("qwen3.5", "none", "u:", "a:<think>\n\n</think>\n\n"),
        ("r1", "none", "u:", "a:<think>\n\n</think>\n\n"),
        ("gpt-oss", "high", "high", "a:"),
        ("gpt-oss", "none", "low", "a:"),
    ],
)
def test_reasoning_effort_reaches_the_prompt(model, name, effort, beginning, end):
    messages = [{"role": "user", "content": "Hi"}]
    body = {"messages": messages, "reasoning_effort": effort, "max_tokens": 1}
    _, prompt = model(name).prompt_of(body)
    assert prompt.startswith(beginning) and prompt.endswith(end)


def test_a_marker_within_the_text_stays_text(model):
    served = model("qwen3")
    served.says("Write <think> first.<end>")
    assert ask(served, tools=[]) == ask(served) == ("", "Write <think> first.", [])


def test_messages_are_rearranged_for_a_template_that_refuses_them(model):
    roles = ["system", "developer", "user", "system", "assistant", "tool", "user"]
    messages = [{"role": role, "content": str(index)} for index, role in enumerate(roles)]
    _, prompt = model("qwen3").prompt_of({"messages": messages, "max_tokens": 1})
    assert prompt == "s:0\n\n1<end>u:2\n\n3<end>a:4<end>t:5<end>a:OK.<end>u:6<end>a:"


def own_template(**call):
    fields = {"thinking": {"open": "<hm>", "close": "</hm>"}, "content": {"close": "<end>"}}
    transform = {"type": "function", "function": "{content}"}
    call = {"open": "<call>", "close": "</call>", "content": "json", "transform": transform} | call
    return {"start_anchor": "a:", "fields": fields | {"tool_calls": call | {"repeats": True}}}


@pytest.mark.parametrize("source", ["tokenizer", "file"])
def test_a_response_template_of_ones_own_gets_a_grammar(scripted, tmp_path, source):
    (tmp_path / "own.json").write_text(json.dumps(own_template()))
    settings = {"response_template": own_template()}
    if source == "file":
        settings = {"dialect": named_dialect(str(tmp_path / "own.json"))}
    served = scripted(tiny.CHAT_TEMPLATE, ["<hm>", "</hm>", "<call>", "</call>"], **settings)
    served.says('<hm>Hm.</hm>So.<call>{"name": "stain"')
    assert ask(served, tools=TOOLS[1:], parallel_tool_calls=False) == ("Hm.", "So.", CALLS[1:])


def test_json_arrives_although_it_lacks_the_marker_that_opens_content(scripted):
    own = own_template()
    own["fields"]["content"] = {"open": "<say>"}
    served = scripted(tiny.CHAT_TEMPLATE, response_template=own)
    served.says('<hm>Hm.</hm>{"sure": true}')
    assert ask(served, tools=[], response_format=SURE) == ("Hm.", '{"sure": true}', [])


def test_calls_without_a_grammar_are_read_whole_or_else_come_as_text(scripted):
    call = {"type": "function", "function": {"name": "{name}", "arguments": "{arguments}"}}
    own = own_template(content="python-call-list", transform=call, transform_each=True)
    served = scripted(template("<call>[{{ f.name }}()]</call>"), response_template=own)
    served.says("<call>[paint(dry=True)]</call><end>")
    assert ask(served) == ("", "", [("paint", {"dry": True})])
    assert ask(served, tool_choice=tool("paint_all"))[2] == CALLS[1:]
    served.says("<call>[no</call>!<end>")
    assert ask(served) == ("", "<call>[no</call>!", [])
    assert ask(served, max_tokens=8) == ("", "", [])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (None, "one of qwen-json"),
        ("[]", "one object"),
        ("{grammar: {calls: [NAME], triggers: [NA]}}", "grammar.calls"),
        ("{start_anchor: a}", "fields must be"),
        ("{start_anchor: a, fields: {answer: {}}}", "no field named content"),
    ],
)
def test_a_bad_response_template_is_refused(model, tmp_path, text, cause):
    if text:
        (tmp_path / "own.yaml").write_text(text)
    with pytest.raises(DraftheadError, match=cause):
        find_dialect(model("qwen3").core.target, named_dialect(str(tmp_path / "own.yaml")))
