"""The golden conversations with pictures, in the words of each API."""

import copy

from visionkit import GOLDEN, data_url

CASES = GOLDEN["prompts"]


def image_part(url, **more):
    return {"type": "image_url", "image_url": {"url": url, **more}}


def as_chat(name, url_of=data_url):
    request = copy.deepcopy(CASES[name]["request"])
    for message in request["messages"]:
        for part in message["content"] if isinstance(message["content"], list) else ():
            if part["type"] == "image_url":
                part["image_url"]["url"] = url_of(part["image_url"]["url"])
    return request


def as_responses(name, url_of=data_url):
    def part_of(part):
        if part["type"] == "text":
            return {"type": "input_text", "text": part["text"]}
        return {"type": "input_image", "image_url": part["image_url"]["url"], "detail": "auto"}

    items = []
    for message in as_chat(name, url_of)["messages"]:
        content = message["content"] if isinstance(message["content"], str) else [*map(part_of, message["content"])]
        if message["role"] == "user":
            items.append({"role": "user", "content": content})
        elif message["role"] == "tool":
            items.append({"type": "function_call_output", "call_id": message["tool_call_id"], "output": content})
        else:
            items += [{"type": "function_call", "call_id": c["id"], **c["function"]} for c in message["tool_calls"]]
    return {"input": items, "reasoning": {"effort": "none"}}


def as_messages(name):
    def block_of(part):
        if part["type"] == "text":
            return part
        data = part["image_url"]["url"].partition(",")[2]
        return {"type": "image", "source": {"type": "base64", "media_type": "image/gif", "data": data}}

    messages = []
    for message in as_chat(name)["messages"]:
        content = message["content"] if isinstance(message["content"], str) else [*map(block_of, message["content"])]
        if message["role"] == "tool":
            content = [{"type": "tool_result", "tool_use_id": message["tool_call_id"], "content": content}]
        elif message["role"] == "assistant":
            calls = message["tool_calls"]
            content = [{"type": "tool_use", "id": c["id"], "name": c["function"]["name"], "input": {}} for c in calls]
        messages.append({"role": "assistant" if message["role"] == "assistant" else "user", "content": content})
    return {"messages": messages, "thinking": {"type": "disabled"}}
