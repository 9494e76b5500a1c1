"""Made-up conversations that show what a chat template writes and what it drops."""

from d3ds.data.chat.conversations import Conversation
from d3ds.data.chat.turns import Message

MARK = "d3dsMark"
"""A probe holds this word in the part that it tests."""


def probe(*messages: Message, tool: str | None = None) -> Conversation:
    parameters = {"type": "object", "properties": {}, "required": []}
    function = {"name": tool, "description": "A tool.", "parameters": parameters}
    tools = [{"type": "function", "function": function}] if tool else []
    return Conversation(list(messages), tools)


def calling(*arguments: str) -> Message:
    """Make an answer that calls a tool once for each argument."""
    functions = ({"name": "tool", "arguments": {"x": argument}} for argument in arguments)
    calls = [
        {"id": str(123456789 + number), "type": "function", "function": function}
        for number, function in enumerate(functions)
    ]
    return {"role": "assistant", "content": "", "tool_calls": calls}


SYSTEM = {"role": "system", "content": "Be brief."}
QUESTION = {"role": "user", "content": "Why?"}
ANSWER = {"role": "assistant", "content": "Because."}
RESULT = {"role": "tool", "content": "Fine.", "name": "tool", "tool_call_id": "123456789"}
CALL = calling("y")

REASONING = probe(QUESTION, ANSWER | {"reasoning_content": MARK})
CALL_REASONING = probe(QUESTION, CALL | {"reasoning_content": MARK}, tool="tool")
THINK_BLOCK = probe(QUESTION, ANSWER | {"content": f"<think>\n{MARK}\n</think>\n\nBecause."})
ARGUMENT = probe(QUESTION, calling(MARK), tool="tool")
