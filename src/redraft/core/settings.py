"""Settings, from arguments, then `REDRAFT_*` variables, then `.env`."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal
from urllib.parse import unquote

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    SecretStr,
    ValidationError,
)
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict, SettingsError

from redraft.core.errors import InvalidInput, explain
from redraft.core.policy import Seconds
from redraft.core.text import as_list
from redraft.core.validation import MAX_BYTES, NAME_PATTERN, Frozen

Positive = Annotated[float, Field(gt=0)]

_URL_PASSWORD = re.compile(r"(://[^/:@\s]*:)([^\s]+)@|([?&]\w*password=)([^&\s]+)")
_SECRET_VARIABLE = re.compile(r"_(API_KEY|TOKEN|SECRET|SECRET_ACCESS_KEY|PASSWORD)$")


class RateLimit(Frozen):
    """The most that the whole fleet may ask of one model."""

    model_config = ConfigDict(extra="forbid")

    requests_per_minute: Positive | None = None
    tokens_per_minute: Positive | None = None
    in_flight: Annotated[int, Field(gt=0)] | None = None


class Price(Frozen):
    """US dollars for a million tokens. Cached input costs what other input does, unless it has a price."""

    model_config = ConfigDict(extra="forbid")

    input: Annotated[float, Field(ge=0)]
    output: Annotated[float, Field(ge=0)]
    cache_read: Annotated[float, Field(ge=0)] | None = None
    cache_write: Annotated[float, Field(ge=0)] | None = None


def _http_url(url: str) -> str:
    if not re.match(r"https?://[^/\s]", url):
        raise ValueError("must start with http:// or https://")
    return url


HttpUrl = Annotated[str, AfterValidator(_http_url)]


def _endpoint_name(name: str) -> str:
    if name == "local" or not re.fullmatch(NAME_PATTERN, name):
        raise ValueError("needs a name of letters, digits, '_', '.' and '-', other than 'local'")
    return name


class Endpoint(BaseModel, frozen=True, extra="forbid", hide_input_in_errors=True):
    """An OpenAI-compatible server, and the name of the variable that holds its key."""

    base_url: HttpUrl
    api_key_env: str | None = Field(None, pattern=r"^[A-Za-z_]\w*$")


class Settings(BaseSettings):
    """Each field is the variable of the same name in capitals, after `REDRAFT_`."""

    model_config = SettingsConfigDict(
        env_prefix="REDRAFT_",
        env_file=".env",
        env_file_encoding="utf-8-sig",
        env_ignore_empty=True,
        extra="ignore",
        frozen=True,
        hide_input_in_errors=True,
    )

    redis_url: str | None = Field(
        None, repr=False, description="Where Redis is. Without it, one is embedded."
    )
    database_url: str | None = Field(
        None, repr=False, description="Where the database is. Without it, that is a SQLite file."
    )
    # It is made absolute, so that a client and its worker still agree after a `chdir`.
    data_dir: Annotated[Path, AfterValidator(Path.absolute)] = Field(
        Path(".redraft"), description="The folder of the embedded Redis and the SQLite file."
    )
    namespace: str = Field(
        "redraft", pattern=f"^{NAME_PATTERN}$", description="The prefix of every key in Redis."
    )
    app: str | None = Field(None, description="Your `App`, as `MODULE:ATTR`.")

    model: str | None = Field(None, description="The model that writes.")
    models: Annotated[tuple[str, ...], NoDecode, BeforeValidator(as_list)] = Field(
        (), description="Further models that the console offers, with commas between them."
    )
    judge_model: str | None = Field(None, description="The model that judges, if it is another.")
    base_url: HttpUrl | None = Field(None, description="An OpenAI-compatible server.")
    api_key: SecretStr | None = Field(
        None, description="The key for that server, or else for the writing model's provider."
    )
    endpoints: dict[Annotated[str, AfterValidator(_endpoint_name)], Endpoint] = Field(
        default_factory=dict, description="More servers by name, each with its own key, as JSON."
    )
    max_output_tokens: int = Field(
        2048,
        ge=1,
        description="A call's output limit. Unless it is set, it is raised for thinking.",
    )
    prices: dict[str, Price] = Field(
        default_factory=dict, description="Each model's dollars for a million tokens, as JSON."
    )
    rate_limits: dict[str, RateLimit] = Field(
        default_factory=dict, description="The most that the fleet may ask of each model, as JSON."
    )

    concurrency: int = Field(1000, ge=1, description="The attempts that a process runs at once.")
    lease_seconds: float = Field(
        15, ge=0.5, le=3600, description="How soon a dead worker is noticed."
    )
    drain_seconds: Seconds = Field(25, description="How long attempts may go on after SIGTERM.")
    stuck_seconds: Seconds = Field(
        30, description="How long code may ignore its timeout before the process exits."
    )
    unknown_job_seconds: Seconds = Field(
        600, description="How long a job that no live worker knows may wait."
    )
    result_ttl: Seconds = Field(
        0,
        description="Seconds until a result is purged, or 0 for never. Give every process the same.",
    )
    max_bytes: int = Field(
        MAX_BYTES, ge=1024, le=16 * 1024 * 1024, description="The largest input or draft."
    )
    memory_high_water: float = Field(
        0.8, gt=0, le=1, description="The share of Redis's `maxmemory` that new work may fill."
    )
    schedules: Path = Field(
        Path("config/schedules.toml"), description="The schedules that workers load as they start."
    )
    log_format: Literal["text", "json"] = Field("text", description="`text` or `json`.")

    api_token: SecretStr | None = Field(None, description="An admin's token for `redraft serve`.")
    flower_url: HttpUrl = Field(
        "http://127.0.0.1:5555", description="Where the console links to Flower."
    )
    webhook_url: HttpUrl | None = Field(None, description="Where the webhook sends results.")
    webhook_secret: SecretStr | None = Field(None, description="What the webhook signs them with.")

    @classmethod
    def load(cls, **given: Any) -> Settings:
        """The settings, with `given` over the variables unless None. Raises `InvalidInput`."""
        if unknown := given.keys() - cls.model_fields.keys():
            raise InvalidInput(f"There is no setting named {', '.join(sorted(unknown))}.")
        try:
            return cls(**{name: value for name, value in given.items() if value is not None})
        except ValidationError as error:
            named = re.sub(
                r"(^|; )(\w+)", lambda m: f"{m[1]}REDRAFT_{m[2].upper()}", explain(error)
            )
            raise InvalidInput(f"A setting is not valid: {named}.") from None
        except UnicodeError:
            raise InvalidInput("Cannot read .env: it must be saved as UTF-8.") from None
        except SettingsError as error:
            name = re.search(r'"(\w+)"', str(error))
            raise InvalidInput(
                f"REDRAFT_{name[1].upper() if name else '*'} must be JSON."
            ) from None

    @property
    def fixes_output_limit(self) -> bool:
        """Whether the user has set `max_output_tokens`, which is then never raised."""
        return "max_output_tokens" in self.model_fields_set

    def redact(self, text: str) -> str:
        """`text` without any key, token or password that this process knows."""
        given = (self.api_key, self.api_token, self.webhook_secret)
        secrets = {secret.get_secret_value() for secret in given if secret}
        secrets.update(
            value
            for name, value in os.environ.items()
            if len(value) >= 8 and _SECRET_VARIABLE.search(name)
        )
        endpoints = self.endpoints.values()
        secrets.update(os.environ.get(each.api_key_env or "", "") for each in endpoints)
        for url in (
            self.redis_url,
            self.database_url,
            self.base_url,
            self.webhook_url,
            *(each.base_url for each in endpoints),
        ):
            for found in _URL_PASSWORD.finditer(url or ""):
                password = found[2] or found[4]
                secrets.update((password, unquote(password)))
        # A stand-in key such as "x" is no secret, and hiding it would shred the message.
        for secret in sorted((each for each in secrets if len(each) >= 4), key=len, reverse=True):
            text = text.replace(secret, "***")
        return _hide_passwords(text)


def _hide_passwords(text: str) -> str:
    """`text` with the password of each URL in it hidden."""
    return _URL_PASSWORD.sub(lambda m: f"{m[1]}***@" if m[1] else f"{m[3]}***", text)
