"""Reaching a Redis that has ACL users or TLS."""

import asyncio
import re
import socket
import subprocess

import pytest

from redraft import Client, InvalidInput, Unavailable
from redraft.storage.redis import rights
from redraft.storage.redis.address import Address
from tests.support.basics import ROOT, free_port, listening, program, until

RULES = re.search(
    r"ACL SETUSER redraft (on .*)", (ROOT / "docs/reference/operating.md").read_text()
)[1]


@pytest.fixture
def as_user(new_redis, new_deployment):
    """A deployment whose user has the rights that the docs list, with these changes."""

    def make(*changes):
        server = new_redis("--appendonly", "yes")
        fleet = new_deployment(server.url.replace("//", "//redraft:PASSWORD@"))
        rules = RULES.replace("redraft:*", f"{fleet.namespace}:*").split()
        server.db.execute_command("ACL", "SETUSER", "redraft", *rules, *changes)
        fleet.db = server.db
        return fleet

    return make


@pytest.mark.long
def test_the_rights_in_the_docs_are_all_that_a_fleet_needs(as_user):
    fleet = as_user()
    fleet.worker()
    assert fleet.client.submit("work", {"scores": [0, 1]}).wait(30).passed
    assert fleet.client.submit_batch("work", [{}, {"n": 1}]).wait(30).counts["passed"] == 2
    assert (
        "1 node online" in fleet.run("celery", "-A", "tests.support.jobs:celery", "status").stdout
    )
    # Redis 6 counts CLIENT SETINFO as dangerous, and Celery does without it.
    assert {each["object"] for each in fleet.db.acl_log()} <= {"client"}
    assert "fail rights" not in fleet.command("doctor").stdout


@pytest.mark.parametrize(
    ("change", "missing"),
    [
        ("resetchannels", "allchannels"),
        ("-@scripting", "+evalsha +script|load"),
        ("-info", "+info"),
        ("-zadd", "+zadd"),
        ("-@transaction", "+@transaction"),
        ("resetkeys", "~t"),
    ],
)
def test_doctor_names_each_right_that_is_missing(as_user, change, missing):
    assert f"ACL SETUSER NAME {missing}" in as_user(change).command("doctor", code=1).stdout


@pytest.mark.parametrize("change", ["-@scripting", "resetkeys", "-time"])
def test_a_missing_right_is_a_clear_error(as_user, change):
    with pytest.raises(Unavailable, match="its user lacks a right"):
        as_user(change).client.submit("work", {})


def test_a_user_with_no_channels_and_no_info_still_stores_whole_and_stops_when_full(as_user):
    fleet = as_user("resetchannels", "-info")
    session = fleet.client.submit("work", {})
    assert session.cancel().status == "cancelled" and fleet.client.purge(session.id)
    fleet.db.config_set("maxmemory", 1)
    with pytest.raises(Unavailable, match="near its memory limit"):
        fleet.client.submit("work", {})


def test_a_server_that_is_silent_about_rights_is_said_to_be(monkeypatch):
    monkeypatch.setattr(rights, "REPLY_SECONDS", 0.05)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = Address(f"redis://127.0.0.1:{silent.getsockname()[1]}")
        with pytest.raises(Unavailable, match="unavailable: no reply"):
            asyncio.run(rights.missing_rights(address, "n"))


def test_an_unknown_option_of_the_url_is_named():
    with pytest.raises(InvalidInput, match="it has no option tls"):
        Client("redis://127.0.0.1:1/0?tls=true")


@pytest.mark.long
@pytest.mark.parametrize("scheme", ["redis", "sentinel"])
def test_tls_options_reach_the_server_the_sentinels_and_celery(new_deployment, tmp_path, scheme):
    make = "req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -subj /CN=test"
    make += " -addext subjectAltName=IP:127.0.0.1 -keyout key.pem -out cert.pem"
    subprocess.run([program("openssl"), *make.split()], check=True, capture_output=True)
    cert, master, sentinel = tmp_path / "cert.pem", free_port(), free_port()
    place = f"{master}/0" if scheme == "redis" else f"{sentinel}/main"
    fleet = new_deployment(f"{scheme}://127.0.0.1:{place}?ssl=true&ssl_ca_certs={cert}")
    tls = f"--port 0 --bind 127.0.0.1 --tls-cert-file {cert} --tls-key-file {tmp_path}/key.pem"
    tls += f" --tls-ca-cert-file {cert} --tls-auth-clients no --tls-replication yes --tls-port"
    server = program("redis-server", "valkey-server")
    (fleet.folder / "sentinel.conf").write_text(f"sentinel monitor main 127.0.0.1 {master} 1\n")
    fleet.start(server, *tls.split(), master)
    fleet.start(server, "sentinel.conf", "--sentinel", *tls.split(), sentinel)
    until(lambda: listening(master) and listening(sentinel))
    fleet.worker()
    assert fleet.client.submit("work", {}).wait(30).passed
    assert (
        "1 node online" in fleet.run("celery", "-A", "tests.support.jobs:celery", "status").stdout
    )
