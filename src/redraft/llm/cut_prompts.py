"""Tells from a reply's usage that the server read only part of the prompt.

Ollama cuts a prompt that is longer than its context, and answers as if nothing had happened.
"""

from __future__ import annotations

import re

from redraft.llm.request import Reply, Request

# No tokenizer makes fewer tokens than there are words, or than one for five letters of a script
# that has no spaces.
_UNSPACED = "\u0e00-\u109f\u1780-\u17ff\u3040-\u9fff"
_TOKEN_AT_LEAST = re.compile(rf"[{_UNSPACED}]{{1,5}}|[^\s!-/:-@\[-`{{-~{_UNSPACED}]{{1,24}}")
_SMALLEST_CONTEXT = 500
"""A lower count is one of the tokens that were not cached, or is made up."""


def cut_prompt(request: Request, reply: Reply) -> str | None:
    """What to tell a person, if the server read far less than it was sent."""
    usage = reply.usage
    read = usage.input + usage.cache_read  # some servers count the cache apart
    if read < _SMALLEST_CONTEXT or request.settings.get("openai_previous_response_id"):
        return None
    text = "\n".join(each.content for each in request.messages)
    most = len(text.encode(errors="replace")) // 4
    if read >= 0.8 * most or read >= 0.8 * (least := len(_TOKEN_AT_LEAST.findall(text))):
        return None
    return (
        f"The server read only {usage.input:,} tokens of a prompt that has at least {min(least, most):,}, "
        "so its reply is not used. Shorten the input, or raise the server's context length: "
        "OLLAMA_CONTEXT_LENGTH or num_ctx in Ollama, --ctx-size in llama.cpp, --max-model-len in vLLM."
    )
