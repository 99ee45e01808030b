"""Real client libraries against a running server. check.py runs this with their own Python.

    libraries.py URL FOLDER

It writes what lm-eval measured to FOLDER/scores.json.
"""

import asyncio
import json
import sys
import time
from pathlib import Path

from pydantic import BaseModel

URL = sys.argv[1]
FOLDER = Path(sys.argv[2])
OPENAI = {"base_url": f"{URL}/v1", "api_key": "none"}
WEATHER = "What is the weather in Boston?"
CAPITAL = "Name the capital of France, and its country."
QUESTIONS = [
    {"text": "The capital of France is", "choices": ["Paris", "a green spoon"], "label": 0},
    {"text": "Water freezes into", "choices": ["seventeen violins", "ice"], "label": 1},
]
asked = []


class Place(BaseModel):
    city: str
    country: str


def get_weather(city: str) -> str:
    """Get the current weather in a city"""
    asked.append(city)
    return '{"celsius": 17}'


def check_tool_loop(answer):
    assert asked == ["Boston"] and "17" in answer, (asked, answer)
    asked.clear()


def lm_eval():
    import datasets
    from lm_eval import evaluator
    from lm_eval.api.task import ConfigurableTask
    from lm_eval.models.openai_completions import LocalCompletionsAPI

    questions = datasets.DatasetDict({"test": datasets.Dataset.from_list(QUESTIONS)})
    config = {
        "task": "facts",
        "custom_dataset": lambda **_: questions,
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "text",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
        "metric_list": [{"metric": "acc", "aggregation": "mean", "higher_is_better": True}],
    }
    model = LocalCompletionsAPI(
        base_url=f"{URL}/v1/completions", model="any", tokenizer_backend="remote", batch_size=4
    )
    results = evaluator.evaluate(model, {"facts": ConfigurableTask(config=config)})
    assert results["results"]["facts"]["acc,none"] == 1
    scores = [
        {"context": context, "continuation": continuation, "logprob": logprob}
        for sample in results["samples"]["facts"]
        for (context, continuation), (logprob, _) in zip(
            sample["arguments"], sample["filtered_resps"], strict=True
        )
    ]
    (FOLDER / "scores.json").write_text(json.dumps(scores))


def langchain():
    from langchain_core.messages import HumanMessage
    from langchain_core.tools import tool
    from langchain_openai import ChatOpenAI

    model = ChatOpenAI(model="any", temperature=0, max_tokens=60, **OPENAI)
    assert model.with_structured_output(Place).invoke(CAPITAL).city == "Paris"
    weather = tool(get_weather)
    with_tools = model.bind_tools([weather])
    first, *rest = with_tools.stream(WEATHER)
    called = sum(rest, first)
    results = [weather.invoke(call) for call in called.tool_calls]
    check_tool_loop(with_tools.invoke([HumanMessage(WEATHER), called, *results]).content)


def pydantic_ai():
    from pydantic_ai import Agent
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    model = OpenAIChatModel("any", provider=OpenAIProvider(**OPENAI))
    settings = {"temperature": 0, "max_tokens": 60}
    place = Agent(model, output_type=Place, model_settings=settings).run_sync(CAPITAL).output
    assert place.city == "Paris"  # by a forced call
    agent = Agent(model, tools=[get_weather], model_settings=settings)
    check_tool_loop(agent.run_sync(WEATHER).output)


def openai_agents():
    import agents
    from openai import AsyncOpenAI

    agents.set_tracing_disabled(True)
    model = agents.OpenAIResponsesModel("any", AsyncOpenAI(**OPENAI))
    common = {"model": model, "model_settings": agents.ModelSettings(temperature=0, max_tokens=60)}

    async def run():
        typed = agents.Agent("atlas", output_type=Place, **common)
        assert (await agents.Runner.run(typed, CAPITAL)).final_output.city == "Paris"
        agent = agents.Agent("weather", tools=[agents.function_tool(get_weather)], **common)
        result = agents.Runner.run_streamed(agent, WEATHER)
        async for _ in result.stream_events():
            pass
        check_tool_loop(result.final_output)

    asyncio.run(run())


for check in (lm_eval, langchain, pydantic_ai, openai_agents):
    began = time.monotonic()
    check()
    print(f"{check.__name__}: passed in {time.monotonic() - began:.0f} s", flush=True)
