"""`keep_calls`: turns a request and its reply into what is stored of them."""

from __future__ import annotations

from redraft.context.invocation import Invocation
from redraft.llm.request import Reply, Request
from redraft.session.attempt import Usage
from redraft.session.change import Update
from redraft.session.limits import well_formed
from redraft.session.pictures import short_name
from redraft.session.record_head import moment
from redraft.session.transcript import ModelCall, Turn


def turns_of(request: Request) -> tuple[Turn, ...]:
    """A request's messages, with its pictures named and not copied."""
    if request.of_agent:
        return request.of_agent.turns
    return tuple(
        Turn(
            role=each.role,
            content=well_formed(each.content),
            images=tuple(map(short_name, each.images)),
        )
        for each in request.messages
    )


def kept(
    invocation: Invocation, model: str, turns: tuple[Turn, ...], reply: Reply, usage: Usage
) -> Update:
    """The write that keeps one call. It goes with the call's bill."""
    session = invocation.session
    is_apart = session.record.status.final or session.record.rescore
    call = ModelCall(
        attempt=None if is_apart else session.progress.total + 1,
        caller=invocation.caller,
        name=invocation.name.lstrip("@").partition("@")[0],
        model=model,
        messages=turns,
        reply=well_formed(reply.text),
        tool_calls=reply.tool_calls,
        finish_reason=next(iter((reply.finish_reason or "").split()), None),
        usage=usage,
        at=moment(session.now),
        seconds=round(reply.seconds, 3) if reply.seconds else None,
    )
    return Update(said=call)
