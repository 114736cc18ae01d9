import json

from django.db import transaction
from django.db.models.signals import post_save
from django.dispatch import receiver
from django.http import HttpResponse

from redraft import App, Checks, Client, verify_webhook, webhook

from .models import Customer, Product
from .tasks import reindex

app, client = App(), Client()


@app.job
def describe(product: dict, ctx) -> str:
    tone = Customer.objects.get(name=product["customer"]).tone
    return ctx.chat(f"In a {tone} tone, describe: {product['name']}")


describe.check(Checks(max_words=60))
describe.step(webhook, phase="post")
describe.step(lambda p: reindex.delay(p["id"]).id, name="reindex", phase="post", after="webhook")


@receiver(post_save, sender=Product)
def submit(instance, **_):
    product = {"id": instance.id, "name": instance.name, "customer": instance.customer_id}
    whose = {"key": str(instance.id), "tenant": instance.customer_id}
    transaction.on_commit(lambda: client.submit(describe, product, on_change="restart", **whose))


def receive(request):
    secret = app.settings.webhook_secret.get_secret_value()
    if not verify_webhook(request.body, request.headers.get("Redraft-Signature"), secret):
        return HttpResponse(status=403)
    if (result := json.loads(request.body))["passed"]:
        Product.objects.filter(id=result["input"]["id"]).update(text=result["output"])
    return HttpResponse(status=204)
