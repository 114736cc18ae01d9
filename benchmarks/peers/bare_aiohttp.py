"""A bare aiohttp loop. It keeps nothing until the end, and handles no error."""

import asyncio

import aiohttp

from benchmarks.peers import rows


async def main():
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=rows.AT_ONCE)) as session:

        async def ask(prompt):
            body = {"model": rows.MODEL, "messages": [{"role": "user", "content": prompt}]}
            async with session.post(f"{rows.URL}/chat/completions", json=body) as response:
                return (await response.json())["choices"][0]["message"]["content"]

        return await asyncio.gather(*map(ask, rows.prompts()))


rows.write(asyncio.run(main()))
