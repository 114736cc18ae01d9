"""Curator, with its cache, and its own rate limits out of the way."""

from bespokelabs import curator

from benchmarks.peers import rows

limits = {
    "max_concurrent_requests": rows.AT_ONCE,
    "max_requests_per_minute": 10**7,
    "max_tokens_per_minute": 10**11,
}
llm = curator.LLM(rows.MODEL, backend="openai", backend_params={"base_url": rows.URL, **limits})
rows.write(llm(rows.prompts()).dataset["response"])
