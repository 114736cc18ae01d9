"""A user, and the roles."""

from __future__ import annotations

from datetime import datetime
from typing import Literal, get_args

from redraft.core.validation import Frozen

Role = Literal["viewer", "reviewer", "editor", "admin"]
ROLES: tuple[Role, ...] = get_args(Role)
"""Each may do all that those before it may."""
LONGEST_NAME = 80


class User(Frozen):
    """Someone with a token of their own. With a `tenant`, they see nothing of any other."""

    name: str
    role: Role
    tenant: str | None = None
    created_at: datetime | None = None

    def may(self, role: Role) -> bool:
        """Whether they have this role, or a higher one."""
        return ROLES.index(self.role) >= ROLES.index(role)
