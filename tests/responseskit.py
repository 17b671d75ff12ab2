"""Reading the Responses API's replies."""

import json

RESPONSES = "/v1/responses"
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"type": "function", "name": "get_weather", "parameters": CITY}


def events_in(lines):
    """The events of a stream, each of which must be named for its type."""
    name = None
    for line in lines:
        if line.startswith("event: "):
            name = line.removeprefix("event: ")
        elif line.startswith("data: "):
            event = json.loads(line.removeprefix("data: "))
            assert event["type"] == name
            yield event


def without_keep_alives(events):
    """Those of an answer in the background repeat a number."""
    last = -1
    for event in events:
        if event["type"] != "response.in_progress" or (event["sequence_number"] > last and last in range(2)):
            yield event
        last = event["sequence_number"]


def outline(events):
    """What two tries of one request share: everything but ids and times."""
    return [(event["sequence_number"], event["type"], event.get("delta"), event.get("text")) for event in events]


def texts(response):
    """The reasoning and the answer of an SDK's response."""
    reasoning = "".join(part.text for item in response.output if item.type == "reasoning" for part in item.content)
    return reasoning, response.output_text
