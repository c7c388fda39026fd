"""Runs the evals in argv[1] with Inspect's mock model, which makes their tool calls. Prints what happened.

It does not import jailer: Inspect has to find the sandbox by its entry point.
"""

import json
import os
import sys
from unittest import mock

from inspect_ai import eval
from inspect_ai.model import ModelOutput, ModelUsage, get_model
from integrations.framework_rig import loopback_only


def run(calls=(), tasks="task.py", env=(), **options):
    def answer(messages, *_):
        done = sum(message.role == "tool" for message in messages)
        if done < len(calls):
            output = ModelOutput.for_tool_call("mockllm", *calls[done])
        else:
            output = ModelOutput.from_content("mockllm", messages[-1].text)
        output.usage = ModelUsage()  # or the mock would download tiktoken's tables to count
        return output

    model = get_model("mockllm/model", custom_outputs=answer, memoize=False)
    with mock.patch.dict(os.environ, env):
        (log,) = eval(tasks, model=model, display="none", **options)
    if log.status != "success":
        return {"error": log.error.traceback}
    told = [
        [m.error.message if m.error else m.text for m in s.messages if m.role == "tool"] for s in log.samples
    ]
    return {"told": told, "accuracy": log.results.scores[0].metrics["accuracy"].value}


with loopback_only():
    print(json.dumps([run(**each) for each in json.loads(sys.argv[1])]))
