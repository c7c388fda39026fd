"""Evaluates task.py with Inspect's mock model, which makes the tool calls in argv[1]. Prints what happened.

It does not import jailer: Inspect has to find the sandbox by its entry point.
"""

import json
import sys

from inspect_ai import eval
from inspect_ai.model import ModelOutput, ModelUsage, get_model
from integrations.framework_rig import loopback_only


def answer(messages, *_):
    calls = json.loads(sys.argv[1])
    done = sum(message.role == "tool" for message in messages)
    if done < len(calls):
        output = ModelOutput.for_tool_call("mockllm", *calls[done])
    else:
        output = ModelOutput.from_content("mockllm", messages[-1].text)
    output.usage = ModelUsage()  # or the mock would download tiktoken's tables to count
    return output


with loopback_only():
    (log,) = eval(
        "task.py", model=get_model("mockllm/model", custom_outputs=answer), epochs=2, display="none"
    )
    assert log.status == "success", log.error.traceback
    told = [
        [m.error.message if m.error else m.text for m in s.messages if m.role == "tool"] for s in log.samples
    ]
    print(json.dumps({"told": told, "accuracy": log.results.scores[0].metrics["accuracy"].value}))
