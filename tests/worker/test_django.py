"""redraft as a guest in a Django service that has a Celery app of its own."""

import re
import signal
import time
from collections import Counter
from contextlib import closing

import pytest

from tests.support.basics import ROOT, python_examples, until
from tests.support.deployment import kill, submit_many
from tests.support.django_shop import DjangoShop
from tests.support.model_server import Failure, Message, last_prompt
from tests.support.postgres import Postgres

MORE_JOBS = """

import time
from pathlib import Path

from django.db import connection


def count():
    return Customer.objects.count()


@app.job
def holding(input, ctx) -> int:
    with transaction.atomic():
        Customer.objects.count()
        time.sleep(0.1)
        return ctx.step("count", count)


@app.job
def locking(input, ctx) -> bool:
    connection.cursor().execute("SELECT pg_advisory_lock(1)")
    ctx.chat("Hello.")
    with connection.cursor() as cursor:
        cursor.execute("SELECT pg_advisory_unlock(1)")
        return cursor.fetchone()[0]


@app.job
def asking(input, ctx) -> str:
    count()
    return ctx.chat("Wait.") + str(count())


@app.job
async def awaiting(input) -> int:
    return await Customer.objects.acount()


@app.job
def mistaken(input) -> int:
    connection.cursor().execute("SET statement_timeout = 10; SELECT pg_sleep(1)")


def products():
    return Product.objects.values("id", "name", "customer").iterator()
"""


@pytest.fixture
def shop(new_redis, new_deployment, model):
    with closing(Postgres(durable=True)) as postgres:
        fleet = new_deployment(new_redis().url)
        fleet.use_database(postgres.new_database())
        fleet.set(model="stand-in", base_url=model.url)
        yield DjangoShop(fleet, postgres)
        fleet.close()
        fleet.processes = []


def with_more_jobs(shop):
    with (shop.code / "jobs.py").open("a") as file:
        file.write(MORE_JOBS)


def test_the_page_for_backends_shows_the_whole_integration_in_under_30_lines():
    code = (ROOT / "producers/shop/jobs.py").read_text()
    assert code in (ROOT / "docs/backends.md").read_text()
    assert len([line for line in code.splitlines() if line]) < 30
    assert python_examples(ROOT / "docs/backends.md")


@pytest.mark.long
def test_plain_jobs_share_a_few_connections_and_outlive_a_restart_of_postgres(shop, model):
    fleet, seen = shop.fleet, []
    with_more_jobs(shop)
    fleet.worker()
    holding = submit_many(fleet, "holding", [{}] * 150)
    until(lambda: seen.append(shop.connections()) or holding[-1].get().done)
    assert {each.wait(60).output for each in holding} == {2}
    assert 5 < max(seen) <= 25  # ten functions, each with a step inside, and a few that are closing
    assert fleet.client.submit("locking", {}).wait(60).output is True
    mistaken = fleet.client.submit("mistaken", {}, policy={"max_errors": 1}).wait(60)
    assert mistaken.reason == "max_errors"
    assert fleet.client.submit("awaiting", {}).wait(60).output == 2

    model.reply = lambda body: model.closing.wait() and "Done."
    asking = submit_many(fleet, "asking", [{}] * 30, policy={"max_errors": 1})
    until(lambda: model.in_flight == 30)
    until(lambda: shop.connections() == 1)  # that of Django's thread for async queries
    awaiting = fleet.client.submit("awaiting", {}, delay=1, policy={"max_errors": 1})
    shop.postgres.kill()
    model.closing.set()
    until(lambda: all(each.get().reason == "retry_later" for each in (asking[0], awaiting)))
    shop.postgres.start()
    assert {each.wait(60).output for each in asking} == {"Done.2"}
    assert (awaiting.wait(60).output, len(model.requests)) == (2, 31)
    assert "SynchronousOnlyOperation" not in fleet.logs()


@pytest.mark.long
def test_a_nightly_query_pays_only_for_the_rows_that_changed(shop, model):
    client, schedules = shop.fleet.client, shop.fleet.client.schedules
    with_more_jobs(shop)
    shop.fleet.set(webhook_url="")
    shop.fleet.worker()
    shop.query(
        "INSERT INTO shop_product (customer_id, name, text, indexed_text) "
        "SELECT 'acme', 'Mug ' || n, '', '' FROM generate_series(1, 600) n RETURNING id"
    )
    schedules.add("nightly", "0 2 * * *", job="describe", rows="producers.shop.jobs:products")
    assert client.wait(schedules.run("nightly"), 120).output["rows"] == {"passed": 600}
    shop.query("UPDATE shop_product SET name = 'Cup' WHERE id <= 3 RETURNING id")
    assert client.wait(schedules.run("nightly"), 120).output["rows"] == {"passed": 600}
    assert len(model.requests) == 603


@pytest.mark.long
@pytest.mark.timeout(600)
def test_a_service_gets_every_text_through_an_outage_a_restart_and_a_deploy(shop, model):
    fleet, client, bill, tries = shop.fleet, shop.fleet.client, Counter(), Counter()

    def reply(body):
        """Each name has its customer's. Some calls fail, and some first drafts are too long."""
        name = re.search(r"describe: (\w+ \w+)", body["messages"][0]["content"])[1]
        tries[name] += 1
        if name.endswith("3") and tries[name] == 1:
            return Failure(500)
        time.sleep(0.5)
        text = f"Meet the {name}."
        if name.endswith("7") and tries[name] == 1:
            text += "".join(f" Fact {n}." for n in range(40))
        usage = {"prompt_tokens": len(last_prompt(body)), "completion_tokens": len(text)}
        with model.lock:
            bill[name.split()[0]] += sum(usage.values())
        return Message(text, usage=usage | {"total_tokens": sum(usage.values())})

    def save(first, count):
        shop.shell(
            f"for n in range({first}, {first + count}):\n"
            "    customer = ('acme', 'globex')[n % 2]\n"
            "    Product.objects.create(customer_id=customer, name=f'{customer} mug{n}')"
        )

    def wrong():
        return shop.query(
            "SELECT * FROM shop_product WHERE indexed_text != 'Meet the ' || name || '.'"
        )

    model.reply = reply
    web, _, old = shop.web(), shop.celery(), fleet.worker()
    save(0, 100)
    until(lambda: not wrong(), 120)

    kill(web)
    save(100, 100)
    until(lambda: client.overview().behind == 100)
    assert "delivery of 100 results is behind" in fleet.cli("doctor", "--no-call", code=1).stdout
    shop.shell(
        "for product in Product.objects.filter(id__in=range(96, 106)):\n"
        "    for edit in 'abc':\n"
        "        product.name = f'{product.customer_id} cup{product.id}{edit}'\n"
        "        product.save()"
    )
    time.sleep(15)
    shop.web()

    save(200, 100)
    shop.postgres.kill()
    time.sleep(5)
    shop.postgres.start()

    save(300, 100)
    jobs = shop.code / "jobs.py"
    jobs.write_text(jobs.read_text().replace("@app.job\n", "@app.job(version=2)\n"))
    old.send_signal(signal.SIGTERM)
    assert old.wait(60) == 0
    save(400, 20)
    fleet.worker()

    until(lambda: not wrong(), 300)
    until(lambda: all(each.delivered for each in client.list(limit=1000)), 200)
    results = client.list(limit=1000).items
    assert (len(results), {each.version for each in results[:20]}) == (420, {"2"})
    lines = client.spend(by=["tenant", "month"])
    assert {each.tenant: each.input_tokens + each.output_tokens for each in lines} == bill
    assert not [each for each in client.troubles() if each.urgent]
