"""The API's routes for tenants. `GET /sessions?tenant=NAME` lists a tenant's sessions."""

from __future__ import annotations

from fastapi import APIRouter

from redraft.limits.tenants import TenantStatus
from redraft.web.access import Api, needs
from redraft.web.api import bodies
from redraft.web.api.bodies import Id

router = APIRouter(tags=["tenants"])


@router.get("/tenants/{name}")
@needs("viewer")
async def tenant_status(name: Id, client: Api) -> TenantStatus:
    """A tenant's open sessions, its usage, and how much of its budget is spent."""
    return await client.tenant(name).status()


@router.put("/tenants/{name}/budget")
@needs("admin")
async def set_tenant_budget(name: Id, body: bodies.Budget, client: Api) -> TenantStatus:
    """Cap its tokens, its cost or both, for each period. With neither, lift the cap."""
    return await client.tenant(name).set_budget(**dict(body))


@router.delete("/tenants/{name}")
@needs("admin")
async def purge_tenant(name: Id, client: Api, force: bool = False) -> dict[str, int]:
    """Delete its sessions. Open ones need `force`. Its usage and its budget stay."""
    return {"purged": await client.tenant(name).purge(force=force)}
