"""OpenAI's completions, and the tokenizer routes that lm-evaluation-harness asks for."""

import secrets
import time
from collections.abc import AsyncIterator
from typing import Annotated, Any, ClassVar

from fastapi import APIRouter, Response
from fastapi.responses import JSONResponse
from pydantic import BeforeValidator, Field, field_validator

from harness.serving.front.admission import Front
from harness.serving.front.completion import Choice, Completion, Delta
from harness.serving.front.http.adapter import (
    MOST_CANDIDATES,
    MOST_CHOICES,
    AboveZero,
    Body,
    Json,
    Natural,
    Penalty,
    Positive,
    Seed,
    Share,
    event,
    event_stream,
    listed,
)
from harness.serving.front.request import MOST_BAD_WORDS, MOST_STOPS, Request, ServingError, invalid
from harness.serving.front.text import Decoder, token_text
from harness.serving.wire import MOST_ALTERNATIVES, Sampling, Token

_Id = Annotated[str, Field(pattern=r"^-?[0-9]{1,10}$")]
Stops = Annotated[list[str], BeforeValidator(listed), Field(max_length=MOST_STOPS)]


class StreamOptions(Body):
    include_usage: bool = False

    unimplemented: ClassVar[Json] = {"include_obfuscation": False}


class CompletionBody(Body):
    model: str = Field("", description="Any name: the server has one model, and the reply names it")
    prompt: list[str] | list[list[int]] = Field(
        [""], description="A text or a list of ids, or a list of either", examples=["Hello"]
    )
    max_tokens: Natural = 16
    temperature: float = Field(1.0, ge=0, le=2)
    top_p: Share = 1.0
    n: int = Field(1, ge=1, le=MOST_CHOICES)
    best_of: int | None = Field(None, ge=1, le=MOST_CANDIDATES)
    stop: Stops = Field([])
    logprobs: int | None = Field(None, ge=0, le=MOST_ALTERNATIVES)
    echo: bool = False
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    logit_bias: dict[_Id, Annotated[float, Field(ge=-100, le=100)]] = Field({})
    seed: Seed | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    user: str = ""
    # Beyond OpenAI's.
    top_k: Natural = 0
    repetition_penalty: AboveZero = 1.0
    bad_words: list[str] = Field([], max_length=MOST_BAD_WORDS // 2)
    num_beams: Positive = 1
    length_penalty: float = 1.0
    stop_token_ids: list[Natural] = Field([], max_length=MOST_STOPS)
    ignore_eos: bool = False
    truncate_prompt_tokens: Positive | None = None

    unimplemented: ClassVar[Json] = {"suffix": ""}

    @field_validator("prompt", mode="before")
    @classmethod
    def _several(cls, prompt: Any) -> Any:
        kinds = set(map(type, listed(prompt)))
        if kinds <= {str}:
            return listed(prompt)
        if isinstance(prompt, list) and kinds == {int}:
            return [prompt]
        if kinds == {list} and all(type(token) is int for ids in prompt for token in ids):
            return prompt
        raise ValueError("It should be a text or a list of ids, or a list of either")


class TokenizeBody(Body):
    prompt: str
    add_special_tokens: bool = False


class DetokenizeBody(Body):
    tokens: list[Natural]


def error(failure: ServingError) -> tuple[int, Json]:
    kind = "server_error" if failure.status >= 500 else "invalid_request_error"
    code = {401: "invalid_api_key", 429: "rate_limit_exceeded"}.get(failure.status)
    fields = {"message": failure.message, "type": kind, "param": failure.param, "code": code}
    return failure.status, {"error": fields}


def routes(front: Front) -> APIRouter:
    router, model, tokenizer = APIRouter(), front.model, front.tokenizer
    card = {"id": model.name, "object": "model", "created": int(time.time()), "owned_by": "local"}

    @router.post("/v1/completions")
    async def completions(body: CompletionBody) -> Response:
        return await complete(front, body, model.name)

    @router.get("/v1/models")
    async def models() -> Json:
        return {"object": "list", "data": [card]}

    @router.get("/v1/models/{name:path}")
    async def one_model(name: str) -> Json:
        if name != model.name:
            raise ServingError(404, f"The only model here is {model.name}.", "model")
        return card

    @router.get("/tokenizer_info")
    async def tokenizer_info() -> Json:
        ids = {"eos_token": next(iter(model.eos_ids), None), "bos_token": model.bos_id}
        named = {key: None if i is None else tokenizer.id_to_token(i) for key, i in ids.items()}
        return {**named, "pad_token": None, "model_max_length": model.context}

    @router.post("/v1/tokenize")
    async def tokenize(body: TokenizeBody) -> Response:
        """Also at `/tokenize`, for a body that has `prompt`."""
        [ids] = await front.encode([body.prompt], body.add_special_tokens)
        return JSONResponse({"tokens": ids, "count": len(ids), "max_model_len": model.context})

    @router.post("/detokenize")
    def detokenize(body: DetokenizeBody) -> Json:
        model.check_ids(body.tokens, "tokens")
        return {"prompt": tokenizer.decode(body.tokens, skip_special_tokens=False)}

    return router


async def complete(front: Front, body: CompletionBody, model_name: str) -> Response:
    completion = await front.start(await _request(front, body))
    reply = _Reply(front, body, completion, model_name)
    if body.stream:
        return event_stream(reply.events(), lambda failure: event(error(failure)[1]))
    return JSONResponse(await reply.whole())


async def _request(front: Front, body: CompletionBody) -> Request:
    front.check_size(len(body.prompt))
    if "stream_options" in body.model_fields_set and not body.stream:
        raise invalid("stream_options needs stream=true.", "stream_options")
    texts = [prompt for prompt in body.prompt if isinstance(prompt, str)]
    prompts = await front.encode(texts) or [p for p in body.prompt if isinstance(p, list)]
    kept = slice(-(body.truncate_prompt_tokens or 0), None)
    # A word has other tokens after a space than at the start of a line.
    spellings = [space + word for word in body.bad_words if word for space in ("", " ")]
    searches = body.num_beams > 1 and "temperature" not in body.model_fields_set
    return Request(
        prompts=[prompt[kept] or front.model.start_ids for prompt in prompts],
        max_new_tokens=body.max_tokens,
        sampling=Sampling(
            logit_bias=[(int(token), bias) for token, bias in body.logit_bias.items()],
            repetition_penalty=body.repetition_penalty,
            presence_penalty=body.presence_penalty,
            frequency_penalty=body.frequency_penalty,
            bad_words=await front.encode(spellings),
            temperature=0 if searches else body.temperature,
            top_k=body.top_k,
            top_p=body.top_p,
        ),
        seed=body.seed,
        n=body.n,
        best_of=body.best_of,
        beams=body.num_beams,
        length_penalty=body.length_penalty,
        stop_ids=body.stop_token_ids + ([] if body.ignore_eos else front.model.eos_ids),
        stop=body.stop,
        logprobs=body.logprobs,
        prompt_logprobs=body.echo and body.logprobs is not None,
        stream=body.stream,
    )


class _Reply:
    def __init__(
        self, front: Front, body: CompletionBody, completion: Completion, model_name: str
    ) -> None:
        self._tokenizer = front.tokenizer
        self._body = body
        self._completion = completion
        self._envelope = {
            "id": f"cmpl-{secrets.token_hex(15)[:29]}",
            "object": "text_completion",
            "created": int(time.time()),
            "model": model_name,
        }
        self._prompts = [
            given
            if isinstance(given, str) and not body.truncate_prompt_tokens
            else front.tokenizer.decode(ids, skip_special_tokens=False)
            for given, ids in zip(body.prompt, completion.request.prompts, strict=True)
        ]

    async def whole(self) -> Json:
        best = await self._completion.best()
        choices = [self._choice(index, choice.deltas) for index, choice in enumerate(best)]
        return {**self._envelope, "choices": choices, "usage": self._usage()}

    async def events(self) -> AsyncIterator[str]:
        counted = self._body.stream_options.include_usage
        envelope = {**self._envelope, "usage": None} if counted else self._envelope
        async for delta in self._completion.deltas():
            yield event({**envelope, "choices": [self._choice(delta.choice.index, [delta])]})
        if counted:
            yield event({**envelope, "choices": [], "usage": self._usage()})
        yield event("[DONE]")

    def _choice(self, index: int, deltas: list[Delta]) -> Json:
        choice, finish = deltas[0].choice, deltas[-1].finish
        prompt = self._prompts[choice.prompt_index]
        echoes = self._body.echo and deltas[0] is choice.deltas[0]
        logprobs = None
        if self._body.logprobs is not None:
            placed = self._place_prompt(choice) if echoes else []
            placed += [(delta.token, len(prompt) + delta.offset) for delta in deltas if delta.token]
            logprobs = self._logprobs(placed)
        return {
            "text": (prompt if echoes else "") + "".join(delta.text for delta in deltas),
            "index": index,
            "finish_reason": "stop" if finish == "eos" else finish,
            "logprobs": logprobs,
        }

    def _place_prompt(self, choice: Choice) -> list[tuple[Token, int]]:
        decoder, offset, placed = Decoder(self._tokenizer, skip_special=False), 0, []
        for token in choice.prompt_tokens:
            placed.append((token, offset))
            offset += len(decoder.add(token.id))
        return placed

    def _logprobs(self, placed: list[tuple[Token, int]]) -> Json:
        return {
            "tokens": [token_text(self._tokenizer, token.id) for token, _ in placed],
            "token_logprobs": [token.logprob for token, _ in placed],
            "top_logprobs": [self._alternatives(token) for token, _ in placed],
            "text_offset": [offset for _, offset in placed],
        }

    def _alternatives(self, token: Token) -> dict[str, float] | None:
        if token.logprob is None:
            return None
        best: dict[str, float] = {}
        # Parts of a character all read U+FFFD. The likeliest comes first, and keeps the key.
        for other, logprob in [*token.top, (token.id, token.logprob)]:
            best.setdefault(token_text(self._tokenizer, other), logprob)
        return best

    def _usage(self) -> Json:
        prompt, new = self._completion.prompt_tokens, self._completion.new_tokens
        return {"prompt_tokens": prompt, "completion_tokens": new, "total_tokens": prompt + new}
