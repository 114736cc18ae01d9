"""Submits one product and waits: `python -m producers.describe_one`."""

from redraft import Client

PRODUCT = {"sku": "A-1", "name": "kettle", "material": "steel", "features": ["quiet"]}


def main() -> None:
    with Client() as client:
        result = client.submit("describe", PRODUCT, key="A-1").wait(timeout=600)
    print(f"{result.status} after {len(result.attempts)} attempts: {result.output or result.error}")


if __name__ == "__main__":
    main()
