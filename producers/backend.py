"""A shop's backend: it submits products, and hears of their descriptions by webhook.

    uvicorn producers.backend:api --port 8100

Give the workers REDRAFT_WEBHOOK_URL=http://127.0.0.1:8100/webhooks/redraft, and give both sides
the same REDRAFT_WEBHOOK_SECRET.
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated

from fastapi import FastAPI, Header, HTTPException, Request
from pydantic import BaseModel

from redraft import AsyncClient, Result, Settings, Unavailable, verify_webhook

settings = Settings()
client = AsyncClient(settings=settings)
descriptions: dict[str, dict[str, object]] = {}  # a real backend has a database here


class Product(BaseModel):
    name: str
    material: str
    features: list[str] = []


@asynccontextmanager
async def lifespan(api: FastAPI) -> AsyncIterator[None]:
    async with client:
        yield


api = FastAPI(lifespan=lifespan)


@api.put("/products/{sku}", status_code=202)
async def put_product(sku: str, product: Product) -> dict[str, str]:
    """The same product again costs nothing. A changed one starts afresh."""
    try:
        session = await client.submit(
            "describe", {"sku": sku, **dict(product)}, key=sku, on_change="restart"
        )
    except Unavailable:
        raise HTTPException(503, "Try again shortly.") from None
    return {"session_id": session.id}


@api.get("/products/{sku}/description")
async def get_description(sku: str) -> dict[str, object]:
    if sku not in descriptions:
        raise HTTPException(404, "There is none yet.")
    return descriptions[sku]


@api.post("/webhooks/redraft", status_code=204)
async def on_result(
    request: Request, redraft_signature: Annotated[str | None, Header()] = None
) -> None:
    body, secret = await request.body(), settings.webhook_secret
    if not secret or not verify_webhook(body, redraft_signature, secret.get_secret_value()):
        raise HTTPException(401, "The signature is not valid.")
    result: Result = Result.model_validate_json(body)
    descriptions[result.key or result.session_id] = {"status": result.status, "text": result.output}
