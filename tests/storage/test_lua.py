"""What luacheck cannot see, because it reads one file at a time."""

import re

import pytest

from redraft.storage.redis.scripts import LUA, PACKAGE


@pytest.mark.parametrize(
    "path", sorted(PACKAGE.rglob("*.lua")), ids=lambda p: str(p.relative_to(PACKAGE))
)
def test_a_script_uses_only_what_its_modules_return(path):
    code = re.sub(r"--.*", "", path.read_text())
    required = re.findall(r"(?m)^local (\w+) = require 'lib/\1'$", code)
    assert len(required) == len(re.findall(r"\brequire\b", code)), "The loader knows one form only."
    for module in required:
        returned = (LUA / "lib" / f"{module}.lua").read_text().rpartition("\nreturn {")[2]
        used = set(re.findall(rf"(?<![\w.]){module}\.(\w+)", code))
        assert used <= set(re.findall(r"(\w+) =", returned))
