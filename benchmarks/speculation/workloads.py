"""Real prompts, sampled at temperature 1 until they end. Each round has prompts of its own."""

import calendar
import colorsys
import fnmatch
import inspect
import json
import shlex
import statistics
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from rollout_client import RolloutClient, Sample

MAX_TOKENS = 512
_GROUP = 8

_PROBLEMS = (
    "A bakery sells rolls for 2 dollars and loaves for 5 dollars. On Monday it sells 48 rolls and "
    "13 loaves, and on Tuesday half as many rolls and twice as many loaves. How much does it take "
    "in on the two days together?",
    "A tank holds 900 litres and is one third full. One pipe adds 25 litres a minute, and a leak "
    "loses 5 litres a minute. After how many minutes is the tank full?",
    "A school hires 4 buses with 46 seats each for 158 pupils and 11 teachers. Each empty seat "
    "wastes 7 dollars. How much money is wasted?",
    "A farmer plants 12 rows of 15 apple trees. A fifth of the trees die, and each of the others "
    "gives 30 kilograms of apples. How many crates of 18 kilograms does the harvest fill?",
    "A train covers 120 kilometres at 60 kilometres an hour, waits for 20 minutes, and then covers "
    "135 kilometres at 90 kilometres an hour. How many minutes does the whole journey take?",
)
# Functions of Python's standard library, each with a name in it and a new one.
_EDITS = (
    (colorsys.rgb_to_hsv, "maxc", "largest"),
    (calendar.timegm, "hours", "total_hours"),
    (shlex.split, "lex", "lexer"),
    (fnmatch.filter, "result", "matching"),
    (statistics.median, "data", "values"),
)
_GOODS = (
    ("hammer", "saw", "drill"),
    ("kettle", "toaster", "blender"),
    ("tent", "lantern", "compass"),
    ("stapler", "notebook", "ruler"),
    ("helmet", "pump", "saddle"),
)
_TOOL_PROMPT = (
    "You look after a warehouse. You have one tool, get_stock, which says how many of an item "
    "there are and where. To call it, reply with nothing but a line like this:\n"
    '<tool_call>{"name": "get_stock", "arguments": {"item": "ladder"}}</tool_call>\n'
    "Call it once for each item, and then report what you found."
)
ROUNDS = len(_PROBLEMS)


def _ask(client: RolloutClient, question: str, n: int, seed: int) -> list[Sample]:
    prompt = [{"role": "user", "content": question}]
    return list(client.generate(prompt, n=n, max_tokens=MAX_TOKENS, seed=seed))


def word_problem(client: RolloutClient, number: int, n: int) -> list[Sample]:
    # One sample and a group never get the same problem in one round, nor the same words in any.
    manner = "Solve it step by step." if n > 1 else "Show your working."
    return _ask(client, f"{_PROBLEMS[(number + (n == 1)) % ROUNDS]} {manner}", n, number)


def code_edit(client: RolloutClient, number: int) -> list[Sample]:
    function, old, new = _EDITS[number]
    task = f"Rename `{old}` to `{new}` in this function, and give the whole function again."
    return _ask(client, f"{task}\n\n```python\n{inspect.getsource(function)}```", 1, number)


def tool_loop(client: RolloutClient, number: int) -> list[Sample]:
    """A group of conversations, in which every reply is answered with the next item's stock."""
    goods = _GOODS[number]

    def converse(index: int) -> list[Sample]:
        messages = [
            {"role": "system", "content": _TOOL_PROMPT},
            {"role": "user", "content": f"Check the stock of these: {', '.join(goods)}."},
        ]
        samples: list[Sample] = []
        for turn, item in enumerate(goods):
            samples += client.generate(messages, max_tokens=MAX_TOKENS // 4, seed=8 * index + turn)
            stock = json.dumps({"item": item, "count": 7 * len(item), "shelf": f"B{turn + 2}"})
            messages.append({"role": "assistant", "content": samples[-1].text})
            messages.append({"role": "user", "content": f"<tool_response>{stock}</tool_response>"})
        return samples

    with ThreadPoolExecutor(_GROUP) as pool:
        return [sample for samples in pool.map(converse, range(_GROUP)) for sample in samples]


WORKLOADS: dict[str, Callable[[RolloutClient, int], list[Sample]]] = {
    "code-edit": code_edit,
    "word-problem": partial(word_problem, n=1),
    "word-problem-group": partial(word_problem, n=_GROUP),
    "tool-loop": tool_loop,
}
