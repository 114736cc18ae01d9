"""Runs a transformers model in this process. Calls that arrive together share one batch."""

from __future__ import annotations

import asyncio
import importlib.util
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from typing import Any

from jinja2 import TemplateError

from redraft.core.errors import import_extra
from redraft.core.interruptions import NamedFailure
from redraft.core.status import Reason
from redraft.llm.quirks import strict_turns
from redraft.llm.request import Reply, Request

_BATCH_SIZE = 8
_GATHER_SECONDS = 0.05
_TEMPERATURE = 0.7


class LocalModel:
    """A transformers model, with the thread that it runs in."""

    def __init__(self, name: str) -> None:
        for module in ("torch", "transformers"):
            if importlib.util.find_spec(module) is None:
                import_extra(module, "local")
        self._name = name
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="redraft-local")
        self._waiting: list[tuple[Request, asyncio.Future[Reply]]] = []
        self._runner: asyncio.Task[None] | None = None
        self._model: Any = None
        self._tokenizer: Any = None

    async def complete(self, request: Request) -> Reply:
        """Make one call, in a batch with others that are waiting."""
        future: asyncio.Future[Reply] = asyncio.get_running_loop().create_future()
        self._waiting.append((request, future))
        if self._runner is None or self._runner.done():
            self._runner = asyncio.create_task(self._run())
        reply = await future
        if request.on_text:
            request.on_text(reply.text)
        return reply

    async def _run(self) -> None:
        while self._waiting:
            await asyncio.sleep(_GATHER_SECONDS)
            self._waiting = [call for call in self._waiting if not call[1].done()]
            if not self._waiting:
                return
            temperature = _temperature(self._waiting[0][0])
            alike = [call for call in self._waiting if _temperature(call[0]) == temperature]
            batch = alike[:_BATCH_SIZE]
            outcomes: list[Reply | Exception]
            try:
                outcomes = await asyncio.wrap_future(self._thread.submit(self._generate, batch))
            except Exception as error:
                outcomes = [error] * len(batch)
            for (_, future), outcome in zip(batch, outcomes, strict=True):
                if future.done():
                    continue
                if isinstance(outcome, Exception):
                    future.set_exception(outcome)
                else:
                    future.set_result(outcome)

    def _load(self) -> None:
        import transformers

        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        try:
            self._tokenizer = transformers.AutoTokenizer.from_pretrained(
                self._name, padding_side="left"
            )
            self._model = transformers.AutoModelForCausalLM.from_pretrained(
                self._name, dtype="float32"
            )
        except (OSError, ValueError) as error:
            cause = str(error).splitlines()[0]
            raise NamedFailure(
                Reason.BAD_MODEL, f"Cannot load the model '{self._name}': {cause}"
            ) from None
        self._tokenizer.pad_token = self._tokenizer.pad_token or self._tokenizer.eos_token

    def _generate(
        self, batch: list[tuple[Request, asyncio.Future[Reply]]]
    ) -> list[Reply | Exception]:
        if self._model is None:
            self._load()
        prompts = [self._tokens(request) for request, _ in batch]
        window = getattr(self._model.config, "max_position_embeddings", None) or 10**9
        fit = [i for i, prompt in enumerate(prompts) if len(prompt) < window]
        replies = (
            self._sample([batch[i] for i in fit], [prompts[i] for i in fit], window) if fit else []
        )
        too_long = NamedFailure(
            Reason.BAD_REQUEST, f"The prompt is over the model's {window} tokens."
        )
        by_position = dict(zip(fit, replies, strict=True))
        return [by_position.get(i, too_long) for i in range(len(batch))]

    def _tokens(self, request: Request) -> list[int]:
        tokenizer = self._tokenizer
        if not tokenizer.chat_template:
            return list(tokenizer("\n\n".join(m.content for m in request.messages)).input_ids)

        def rendered(*, system_role: bool) -> str:
            turns = [
                asdict(each) for each in strict_turns(request.messages, system_role=system_role)
            ]
            return str(
                tokenizer.apply_chat_template(turns, add_generation_prompt=True, tokenize=False)
            )

        try:
            text = rendered(system_role=True)
        except TemplateError:
            text = rendered(system_role=False)
        return list(tokenizer(text, add_special_tokens=False).input_ids)

    def _sample(
        self,
        batch: list[tuple[Request, asyncio.Future[Reply]]],
        prompts: list[list[int]],
        window: int,
    ) -> list[Reply]:
        import torch

        inputs = self._tokenizer.pad({"input_ids": prompts}, return_tensors="pt")
        width = inputs.input_ids.shape[1]
        limits = [min(request.max_tokens, window - width) for request, _ in batch]

        def finished(tokens: Any, scores: Any, **_: Any) -> Any:
            # A row also stops when its caller has given up, so a timeout frees the CPU.
            written = tokens.shape[1] - width
            return torch.tensor(
                [
                    written >= limit or future.done()
                    for limit, (_, future) in zip(limits, batch, strict=True)
                ]
            )

        temperature = _temperature(batch[0][0])
        sampling = (
            {"do_sample": True, "temperature": temperature} if temperature else {"do_sample": False}
        )
        rows = self._model.generate(
            **inputs,
            **sampling,
            max_new_tokens=max(limits),
            stopping_criteria=[finished],
            pad_token_id=self._tokenizer.pad_token_id,
        )
        ends = self._model.generation_config.eos_token_id
        ends = set(ends) if isinstance(ends, list) else {ends}
        replies = []
        for row, prompt, limit in zip(rows, prompts, limits, strict=True):
            written = row[width : width + limit].tolist()
            end = next((i for i, token in enumerate(written) if token in ends), None)
            text = self._tokenizer.decode(written[:end], skip_special_tokens=True).strip()
            replies.append(Reply(text, len(prompt), len(written[:end]), truncated=end is None))
        return replies


def _temperature(request: Request) -> float:
    return float(request.settings.get("temperature", _TEMPERATURE))
