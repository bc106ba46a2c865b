"""The clients' side of agents_check.py, which sets the server's address in the environment.

A loop passes if the model calls the tool for the right city, and answers with what only the tool
knows. Arguments pick loops by name.
"""

import asyncio
import json
import os
import sys
import time
import traceback
from functools import partial

MODEL = "local"
QUESTION = "What is the weather in Lisbon right now?"
MAX_TURNS = 4
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTION = {"name": "get_weather", "description": "Get the current weather in a city."}
EVENT_LOOP = asyncio.new_event_loop()  # the Agents SDK keeps its connections between runs
cities: list[str] = []


def get_weather(city: str) -> str:
    """Get the current weather in a city."""
    cities.append(city)
    return "It is 23 degrees and foggy."


def openai_chat(stream: bool = False) -> str:
    from openai import OpenAI

    completions = OpenAI().chat.completions
    messages = [{"role": "user", "content": QUESTION}]
    tools = [{"type": "function", "function": FUNCTION | {"parameters": SCHEMA}}]
    request = {"model": MODEL, "messages": messages, "tools": tools}
    for _ in range(MAX_TURNS):
        if stream:
            with completions.stream(**request) as events:
                message = events.get_final_completion().choices[0].message
        else:
            message = completions.create(**request).choices[0].message
        if not message.tool_calls:
            return message.content
        messages.append(message)
        for call in message.tool_calls:
            result = get_weather(**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    return ""


def openai_responses(stream: bool = False) -> str:
    from openai import OpenAI

    responses = OpenAI().responses
    items = [{"role": "user", "content": QUESTION}]
    tools = [{"type": "function", "parameters": SCHEMA} | FUNCTION]
    request = {"model": MODEL, "input": items, "tools": tools}
    for _ in range(MAX_TURNS):
        if stream:
            with responses.stream(**request) as events:
                response = events.get_final_response()
        else:
            response = responses.create(**request)
        if not (calls := [item for item in response.output if item.type == "function_call"]):
            return response.output_text
        items += response.output
        for call in calls:
            result = get_weather(**json.loads(call.arguments))
            items.append(
                {"type": "function_call_output", "call_id": call.call_id, "output": result}
            )
    return ""


def anthropic_messages(stream: bool = False) -> str:
    from anthropic import Anthropic

    client = Anthropic().messages
    messages = [{"role": "user", "content": QUESTION}]
    request = {"model": MODEL, "messages": messages, "tools": [FUNCTION | {"input_schema": SCHEMA}]}
    for _ in range(MAX_TURNS):
        if stream:
            with client.stream(max_tokens=1024, **request) as events:
                message = events.get_final_message()
        else:
            message = client.create(max_tokens=1024, **request)
        used = message.usage.input_tokens + message.usage.cache_read_input_tokens
        assert client.count_tokens(**request).input_tokens == used
        if message.stop_reason != "tool_use":
            return message.content[0].text
        results = [
            {"type": "tool_result", "tool_use_id": use.id, "content": get_weather(**use.input)}
            for use in message.content
            if use.type == "tool_use"
        ]
        messages.append({"role": "assistant", "content": message.content})
        messages.append({"role": "user", "content": results})
    return ""


def langchain() -> str:
    from langchain.agents import create_agent

    agent = create_agent(f"openai:{MODEL}", tools=[get_weather])
    return agent.invoke({"messages": [{"role": "user", "content": QUESTION}]})["messages"][-1].text


def pydantic_ai() -> str:
    from pydantic_ai import Agent

    return Agent(f"openai:{MODEL}", tools=[get_weather]).run_sync(QUESTION).output


def agents_sdk(stream: bool = False) -> str:
    from agents import Agent, Runner, function_tool

    agent = Agent(name="Assistant", model=MODEL, tools=[function_tool(get_weather)])

    async def run() -> str:
        if not stream:
            return (await Runner.run(agent, QUESTION)).final_output
        result = Runner.run_streamed(agent, QUESTION)
        async for _ in result.stream_events():
            pass
        return result.final_output

    return EVENT_LOOP.run_until_complete(run())


def main() -> None:
    for name in "OPENAI_BASE_URL", "ANTHROPIC_BASE_URL":
        if not os.environ.get(name, "").startswith("http://127.0.0.1:"):
            raise SystemExit(f"{name} must be a local server's. Run agents_check.py.")
    loops = {"langchain": langchain, "pydantic_ai": pydantic_ai}
    for loop in openai_chat, openai_responses, anthropic_messages, agents_sdk:
        loops |= {loop.__name__: loop, f"{loop.__name__}_streamed": partial(loop, stream=True)}
    num_failed = 0
    for name in sys.argv[1:] or loops:
        cities.clear()
        started = time.perf_counter()
        try:
            answer = loops[name]()
        except Exception:
            answer = ""
            traceback.print_exc()
        passed = bool(cities) and all("Lisbon" in city for city in cities) and "23" in answer
        num_failed += not passed
        seconds = time.perf_counter() - started
        print(f"{'ok' if passed else 'FAILED':8}{name:30}{seconds:5.1f} s  {cities} {answer!r}")
    raise SystemExit(bool(num_failed))


if __name__ == "__main__":
    main()
