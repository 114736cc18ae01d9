"""Product descriptions that name the product and its material, and make no wild claims."""

from pydantic import BaseModel

from redraft import Checks, Context, Policy, Score, webhook
from workers.app import app


class Product(BaseModel):
    sku: str
    name: str
    material: str
    features: list[str] = []


@app.job(policy=Policy(threshold=0.8, max_attempts=3))
async def describe(product: Product, ctx: Context) -> str:
    features = f" Mention: {', '.join(product.features)}." if product.features else ""
    return await ctx.chat(
        f"Write two sentences for a shop about this {product.material} {product.name}.{features}",
        max_tokens=200,
    )


describe.check(Checks(max_words=80, excludes=["best ever", "guaranteed", "miracle"]))
describe.check(lambda product: Checks(contains=[product.name, product.material]))


@describe.scorer
async def features(product: Product, draft: str) -> Score:
    missing = [feature for feature in product.features if feature.lower() not in draft.lower()]
    covered = 1 - len(missing) / max(1, len(product.features))
    return Score(covered, f"Also mention: {', '.join(missing)}." if missing else None)


describe.step(webhook, phase="post")
