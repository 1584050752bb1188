"""Gives the model a request's `documents`, whether or not its template has a place for them."""

import json
import re
from dataclasses import replace

from wholeturn.conversation.notes import with_note
from wholeturn.core.request import Chat

_USED_IN_TEMPLATE = re.compile(r"\{%[^%]*\bdocuments\b")


def with_documents(chat: Chat, template: str) -> Chat:
    if not chat.documents:
        return chat
    if _USED_IN_TEMPLATE.search(template):
        return replace(chat, template_kwargs={**chat.template_kwargs, "documents": list(chat.documents)})
    lines = (json.dumps(document, ensure_ascii=False) for document in chat.documents)
    return replace(
        chat, messages=with_note(chat.messages, "\n".join(["Answer from these documents:", *lines]))
    )
