"""A ready-made post step that tells another service of each result."""

from __future__ import annotations

import base64
import hmac
import time
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from pydantic_core import to_json

from redraft.core.ids import digest
from redraft.core.interruptions import RetryLater

if TYPE_CHECKING:
    from redraft.core.result import Result
    from redraft.engine.context import Context

SIGNATURE_HEADER = "Redraft-Signature"
_STANDARD_SECRET = "whsec_"
_SECONDS = 10


async def webhook(input: Any, ctx: Context) -> None:
    """POST the signed `Result` to `REDRAFT_WEBHOOK_URL`: `job.step(webhook, phase="post")`.

    The body also has the `event`. It does nothing while that setting is empty. A result may arrive
    more than once.
    """
    import httpx2

    settings = ctx.settings
    if not settings.webhook_url:
        return
    if not settings.webhook_secret:
        raise RetryLater("REDRAFT_WEBHOOK_URL is set, so REDRAFT_WEBHOOK_SECRET must be too.")
    result, now = ctx.result, int(time.time())
    body = to_json({"event": ctx.event, **result.model_dump(mode="json")})
    secret = settings.webhook_secret.get_secret_value()
    headers = {
        "Content-Type": "application/json",
        SIGNATURE_HEADER: f"t={now},v1={_sign(body, now, secret)}",
        **_standard_headers(result, body, now, secret),
    }
    # Redirects are not followed, so a result goes nowhere but to the operator's URL.
    async with httpx2.AsyncClient(timeout=_SECONDS, follow_redirects=False) as http:
        response = await http.post(settings.webhook_url, content=body, headers=headers)
    if not response.is_success:
        raise ConnectionError(f"The webhook answered {response.status_code}.")


vars(webhook)["takes_json"] = True  # so a result goes out whatever the job's types have become


def verify_webhook(
    body: bytes, signature: str | None, secret: str, *, max_age: float = 300
) -> bool:
    """Whether `signature`, the `Redraft-Signature` header, is recent and is that of `body`."""
    parts = dict(part.partition("=")[::2] for part in (signature or "").split(","))
    sent = parts.get("t", "")
    if not (sent.isascii() and sent.isdigit() and len(sent) < 16):
        return False
    expected = _sign(body, int(sent), secret).encode()
    genuine = hmac.compare_digest(expected, parts.get("v1", "").encode(errors="replace"))
    return genuine and abs(time.time() - int(sent)) <= max_age


def _sign(body: bytes, sent: int, secret: str) -> str:
    return hmac.new(secret.encode(), b"%d.%b" % (sent, body), "sha256").hexdigest()


def _standard_headers(result: Result, body: bytes, sent: int, secret: str) -> dict[str, str]:
    """Those of Standard Webhooks. Each delivery of one result has the same id."""
    id = f"msg_{digest(f'{result.session_id} {result.created_at} {result.revision}', 16)}"
    key = secret.encode()
    if secret.startswith(_STANDARD_SECRET):
        with suppress(ValueError):
            key = base64.b64decode(f"{secret.removeprefix(_STANDARD_SECRET)}==")
    signature = hmac.digest(key, f"{id}.{sent}.".encode() + body, "sha256")
    return {
        "webhook-id": id,
        "webhook-timestamp": str(sent),
        "webhook-signature": f"v1,{base64.b64encode(signature).decode()}",
    }
