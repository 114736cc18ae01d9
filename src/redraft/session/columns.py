"""How the headers of a table become field names."""

import re
import unicodedata
from functools import lru_cache


@lru_cache(4096)
def column_name(header: str) -> str:
    """The same name however it was typed: 'Max Words ', 'max-words' and 'MAX_WORDS' agree."""
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFKC", header).strip().lower())


def loose_name(header: str) -> str:
    """For matching a column to a field, where 'maxWords' agrees with those too."""
    return column_name(header).replace("_", "")


def source_column(placeholder: str) -> str:
    """The column that a placeholder such as `spec.colour` or `tags[0]` reaches into."""
    return re.split(r"[.\[]", placeholder)[0]
