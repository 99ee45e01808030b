"""What takes the place of the guide's other programs, which a test cannot install.

Each client's stand-in sends that client's kind of request, to the address and with the key that the
guide gives it. tests/clients runs the real lm-eval.
"""

import argparse
import os
import tomllib

import anthropic
import openai
from paths import ROOT

HELLO = [{"role": "user", "content": "Hello"}]


def _openai(base_url, api_key="none", context_length=None):
    client = openai.OpenAI(base_url=base_url, api_key=api_key, max_retries=0)
    [model] = client.models.list()
    assert context_length in (None, model.context_length), "the guide's numbers must agree"
    return client


def claude_code():
    with anthropic.Anthropic(max_retries=0) as client:  # it reads the same two variables
        model = os.environ["ANTHROPIC_MODEL"]
        assert client.messages.create(model=model, messages=HELLO, max_tokens=4).stop_reason
        length = int(os.environ["CLAUDE_CODE_MAX_CONTEXT_TOKENS"])
        assert client.models.retrieve(model).context_length == length


def open_webui(verb):
    with _openai(os.environ["OPENAI_API_BASE_URL"], os.environ["OPENAI_API_KEY"]) as client:
        assert client.chat.completions.create(model="any", messages=HELLO).choices


def lm_eval(*arguments):
    parser = argparse.ArgumentParser()
    for flag in ("--model", "--tasks", "--model_args"):
        parser.add_argument(flag, required=True)
    options = dict(pair.split("=") for pair in parser.parse_args(arguments).model_args.split(","))
    base_url = options["base_url"].removesuffix("/completions")
    with _openai(base_url, context_length=int(options["max_length"])) as client:
        body = {"model": options["model"], "prompt": "Hello", "echo": True, "logprobs": 1}
        scored = client.post("/completions", body=body, cast_to=object)
        assert scored["choices"][0]["logprobs"]["token_logprobs"]


def use_config(config):
    """A config file of Codex or of opencode."""
    if "model_providers" in config:
        provider = config["model_providers"][config["model_provider"]]
        assert provider["wire_api"] == "responses"
        with _openai(provider["base_url"], context_length=config["model_context_window"]) as client:
            assert client.responses.create(model=config["model"], input="Hello").usage
    else:
        name, model = config["model"].split("/")
        provider = config["provider"][name]
        limit = provider["models"][model]["limit"]
        with _openai(provider["options"]["baseURL"], context_length=limit["context"]) as client:
            options = {"model": model, "messages": HELLO, "max_tokens": limit["output"]}
            assert client.chat.completions.create(**options).choices


def pip(verb, *arguments):
    """The command must install an extra that exists, or the torch that `scripts/start` installs."""
    assert verb == "install"
    if arguments[0] == "--index-url":
        script = (ROOT / "scripts" / "environment.sh").read_text()
        _, index, requirement = arguments
        package, version = requirement.split("==")
        assert package == "torch[device-gfx1151]"
        assert f"{index}}}" in script and f"ROCM_TORCH={version}\n" in script
    else:
        project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
        assert arguments in [(f".[{extra}]",) for extra in project["optional-dependencies"]]


def run_the_tests():
    """That is what is running now."""
    assert os.access(ROOT / "scripts" / "test", os.X_OK)


PROGRAMS = {
    "claude": claude_code,
    "open-webui": open_webui,
    "lm_eval": lm_eval,
    "pip": pip,
    "scripts/test": run_the_tests,
}
