# How each family writes its reasoning and its tool calls.
#
# Each entry is a response template in transformers' format, with one key more: `grammar` gives the
# exact text that a call is held to. `Syntax` in dialects.py describes it.

qwen-json:
  start_anchor: "<|im_start|>assistant\n"
  fields:
    reasoning_content: &think {open: <think>, close: </think>}
    content: {}
    tool_calls: &tagged_json
      open: <tool_call>
      close: </tool_call>
      content: json
      repeats: true
      transform: {type: function, function: "{content}"}
  grammar:
    triggers: [<tool_call>]
    calls:
      - "<tool_call>\n{\"name\": \"NAME\", \"arguments\": ARGUMENTS}\n</tool_call>"
    further_call: "\n<tool_call>\n{\"name\": \"NAME\", \"arguments\": ARGUMENTS}\n</tool_call>"

qwen-xml:
  start_anchor: "<|im_start|>assistant\n"
  fields:
    reasoning_content: *think
    content: {}
    tool_calls:
      open_pattern: '<tool_call>\n<function=(?P<name>[^>]+)>\n'
      close: "</function>\n</tool_call>"
      content: xml-inline
      content_args: {tag_pattern: '<parameter=(?P<key>[^>]+)>\n(?P<value>.*?)\n</parameter>'}
      repeats: true
      transform: &named {type: function, function: {name: "{name}", arguments: "{content}"}}
  grammar:
    triggers: [<tool_call>]
    calls:
      - "<tool_call>\n<function=NAME>\nARGUMENTS</function>\n</tool_call>"
    further_call: "\n<tool_call>\n<function=NAME>\nARGUMENTS</function>\n</tool_call>"
    arguments: xml

llama-3:
  start_anchor: "<|start_header_id|>assistant<|end_header_id|>\n\n"
  fields:
    reasoning_content: *think
    content: {}
    tool_calls:
      open_pattern: '\A(?:<\|python_tag\|>)?\{(?:"type": "function", )?"name": "(?P<name>[^"]+)", "parameters": '
      close_pattern: '\}\s*\Z'
      content: json
      repeats: true
      transform: *named
  grammar:
    triggers: ['{"name": "', '{"type": "function"', <|python_tag|>]
    calls:
      - '{"name": "NAME", "parameters": ARGUMENTS}'
      - '{"type": "function", "name": "NAME", "parameters": ARGUMENTS}'
      - '<|python_tag|>{"name": "NAME", "parameters": ARGUMENTS}'
      - '<|python_tag|>{"type": "function", "name": "NAME", "parameters": ARGUMENTS}'

gemma-4:
  start_anchor: ["<|turn>model\n", "<tool_response|>"]
  fields:
    reasoning_content: {open: "<|channel>thought\n", close: "<channel|>"}
    content: {close: ["<|tool_response>", "<turn|>"]}
    tool_calls:
      open_pattern: '<\|tool_call>call:(?P<name>[^{]+)(?=\{)'
      close: "<tool_call|>"
      content: json
      content_args: {unquoted_keys: true, string_delims: [['<|"|>', '<|"|>']]}
      repeats: true
      transform: *named
  grammar:
    triggers: ["<|tool_call>"]
    calls: ["<|tool_call>call:NAMEARGUMENTS<tool_call|>"]
    further_call: "<|tool_call>call:NAMEARGUMENTS<tool_call|>"
    arguments: gemma

mistral:
  start_anchor: ["[/INST]", "[/TOOL_RESULTS]"]
  fields:
    reasoning_content: {open: "[THINK]", close: "[/THINK]"}
    content: {}
    tool_calls:
      open_pattern: '\[TOOL_CALLS\](?P<name>[^\[]+)(?:\[CALL_ID\]\w+)?\[ARGS\]'
      close_pattern: '(?=\[TOOL_CALLS\])'
      content: json
      repeats: true
      transform: *named
  grammar:
    triggers: ["[TOOL_CALLS]"]
    calls: ["[TOOL_CALLS]NAME[ARGS]ARGUMENTS"]
    further_call: "[TOOL_CALLS]NAME[ARGS]ARGUMENTS"

# Mistral 7B, Nemo and Small up to 3.1.
mistral-list:
  start_anchor: ["[/INST]", "[/TOOL_RESULTS]"]
  fields:
    content: {}
    tool_calls:
      open: "[TOOL_CALLS]"
      content: json
      transform: {type: function, function: {name: "{name}", arguments: "{arguments}"}}
      transform_each: true
  grammar:
    triggers: ["[TOOL_CALLS]"]
    calls:
      - '[TOOL_CALLS][{"name": "NAME", "arguments": ARGUMENTS}'
      - '[TOOL_CALLS] [{"name": "NAME", "arguments": ARGUMENTS}'
    further_call: ', {"name": "NAME", "arguments": ARGUMENTS}'
    after_calls: "]"

gpt-oss:
  start_anchor: "<|start|>assistant"
  fields:
    reasoning_content: {open: "<|channel|>analysis<|message|>", close: "<|end|>"}
    content:
      close:
        - "<|start|>assistant"
        - "<|channel|>final<|message|>"
        - "<|channel|>final <|constrain|>json<|message|>"
        - "<|channel|>commentary<|message|>"
        - "<|channel|>analysis"
        - "<|end|>"
    tool_calls:
      open_pattern: '(?:<\|channel\|>commentary)? to=functions\.(?P<name>[^ <]+).*?<\|message\|>'
      close: "<|call|>"
      content: json
      repeats: true
      transform: *named
  grammar:
    triggers: ["<|channel|>commentary to=functions.", " to=functions."]
    calls:
      - "<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>ARGUMENTS"
      - " to=functions.NAME<|channel|>commentary json<|message|>ARGUMENTS"
    after_reasoning: "<|start|>assistant"
    before_text: "<|channel|>final<|message|>"

# For every other model, which is told of this form in its system message.
generic:
  start_anchor: assistant
  fields:
    reasoning_content: *think
    content: {}
    tool_calls: *tagged_json
  grammar:
    triggers: [<tool_call>, '{"name": "']
    calls:
      - "<tool_call>\n{\"name\": \"NAME\", \"arguments\": ARGUMENTS}\n</tool_call>"
      - '{"name": "NAME", "arguments": ARGUMENTS}'
