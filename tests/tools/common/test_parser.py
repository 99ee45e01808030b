"""Other engines' flags work, and any other slip gets one line."""

import pytest

from dsv41_stream.tools.cli import main, verb_parser


def parsed(line):
    verb, *arguments = line.split()
    return vars(verb_parser(verb).parse_args(arguments))


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (
            "run -m a -c 8192 -t 4 -md d --mmproj v --temp 0.5 -s 3 --repeat-penalty 1.1 -sys S",
            "run a --context-length 8K --threads 4 --draft d --vision v --temperature 0.5 --seed 3 "
            "--repetition-penalty 1.1 --system S",
        ),
        ("run -n -1 -c 0 -t -1 --seed -1 --top-k -1", "run"),
        ("run --n-predict=5 --ctx-size=64 -t2", "run -n 5 --context-length 64 --threads 2"),
        ("serve -np 3 --no-cache-prompt", "serve --contexts 3 --no-reuse"),
        (
            "serve --model a --max-model-len 32k --max-num-seqs 2 --served-model-name b",
            "serve a --context-length 32768 --contexts 2 --alias b",
        ),
        ("doctor -m a", "doctor a"),
        ("bench -c 64 --parallel 2", "bench --context-length 64 --parallel 2"),
    ],
)
def test_the_flags_of_llama_cpp_and_vllm(theirs, ours):
    assert parsed(theirs) == parsed(ours)


@pytest.mark.parametrize(
    ("line", "remedy"),
    [
        ("run --mem-buget 96G", "Did you mean --mem-budget?"),
        ("serve --max_model_len=4", "Did you mean --max-model-len?"),
        ("run -temp 0", "Did you mean --temp?"),
        ("run -ngl 99", "no flag -ngl. The nearest is --backend."),
        ("serve -ctk q8_0", "The nearest is --kv."),
        ("run -fa on", "-fa is not needed"),
        ("run --zzz", "no flag --zzz. See `dsv41-stream run --help`."),
        ("run --think hihg", "Did you mean high?"),
        ("run -c many", "--context-length: 'many' is not a count"),
        ("run -n", "--max-tokens: expected one argument."),
        ("run a.gguf why", "A prompt goes after -p"),
        ("run a -m b", "Name the model once"),
        ("synth", "required"),
        ("server", "Did you mean serve?"),
        ("chat", "The nearest is run."),
        ("-m a", "The verb comes first"),
    ],
)
def test_a_slip_gets_one_line(line, remedy, capsys):
    assert main(line.split()) == 2
    output, errors = capsys.readouterr()
    assert not output and errors.count("\n") == 1 and remedy in errors
