"""lm-deluge, with its SQLite cache, and its own rate limits out of the way."""

from lm_deluge import LLMClient
from lm_deluge.cache import SqliteCache
from lm_deluge.models import register_model

from benchmarks.peers import rows

register_model("stand-in", rows.MODEL, rows.URL, "OPENAI_API_KEY")
client = LLMClient(
    "stand-in",
    max_concurrent_requests=rows.AT_ONCE,
    max_requests_per_minute=10**7,
    max_tokens_per_minute=10**11,
    cache=SqliteCache("cache.db"),
)
rows.write(
    each.completion for each in client.process_prompts_sync(rows.prompts(), show_progress=False)
)
