"""The shown branch of a conversation as a file."""

import json

from deltafin.server.page.chat import Chat
from deltafin.text.markdown import as_markdown
from deltafin.text.picture_parts import picture_part, to_data_url


def json_export(chat: Chat, conversation: str) -> bytes:
    """What `--messages` reads. It has each picture's own file, so the model sees the same again."""
    messages = chat.messages(conversation)
    for message in messages:
        if pictures := message.pop("pictures", ()):
            words = [{"type": "text", "text": message["content"]}] if message["content"] else []
            message["content"] = [picture_part(chat.album.file(each).data) for each in pictures] + words
    text = json.dumps(messages, ensure_ascii=False, indent=2) + "\n"
    return text.encode(errors="backslashreplace")  # a lone surrogate becomes JSON's own escape


def markdown_export(chat: Chat, conversation: str) -> bytes:
    """It has the previews, since few viewers show HEIC. They stand at the end, so that the text can still be read."""
    messages, previews = chat.messages(conversation), list[str]()
    for message in messages:
        links = []
        for picture in message.pop("pictures", ()):
            label = f"Picture {len(previews) + 1}"
            previews.append(f"\n[{label}]: {to_data_url(chat.album.preview(picture))}\n")
            links.append(f"![{label}]\n\n")
        message["content"] = "".join(links) + message["content"]
    text = as_markdown(messages, chat.conversations.get(conversation).title) + "".join(previews)
    return text.encode(errors="replace")
