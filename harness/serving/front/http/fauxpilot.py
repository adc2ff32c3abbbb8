"""FauxPilot's routes, for editor plug-ins: OpenAI's shapes, with other defaults."""

from fastapi import APIRouter, Response
from pydantic import ConfigDict, Field

from harness.console import warn
from harness.serving.front.admission import Front
from harness.serving.front.http import openai
from harness.serving.front.http.adapter import (
    MOST_CHOICES,
    Body,
    Json,
    Natural,
    Share,
)
from harness.serving.wire import MOST_ALTERNATIVES

_MOST_NAMED = 10


class FauxPilotBody(Body):
    """Any other key is accepted and ignored, as FauxPilot did and its plug-ins expect."""

    model_config = ConfigDict(extra="allow")

    model: str = ""
    prompt: str = ""
    max_tokens: Natural = 16
    temperature: float = Field(0.6, ge=0, le=2)
    top_p: Share = 1.0
    n: int = Field(1, ge=1, le=MOST_CHOICES)
    frequency_penalty: float = Field(1.0, ge=0, description="A repetition penalty. 0 and 1 are off")
    stop: openai.Stops = Field([])
    logprobs: int | None = Field(None, ge=0, le=MOST_ALTERNATIVES)
    stream: bool = False


def routes(front: Front) -> APIRouter:
    router, warned = APIRouter(), False

    @router.post("/v1/engines/codegen/completions")
    @router.post("/v1/engines/copilot-codex/completions")
    async def engine_completions(body: FauxPilotBody) -> Response:
        nonlocal warned
        if body.model_extra and not warned:
            warned = True
            names = ", ".join(ascii(name[:40]) for name in list(body.model_extra)[:_MOST_NAMED])
            warn(f"FauxPilot's routes ignore {names}, as FauxPilot did. This is said only once.")
        keys = body.model_dump(include=set(FauxPilotBody.model_fields))
        keys["repetition_penalty"] = keys.pop("frequency_penalty") or 1.0
        return await openai.complete(front, openai.CompletionBody(**keys), "codegen")

    @router.get("/copilot_internal/v2/token")
    async def token() -> Json:
        """The plug-in sends this back as its key. If there is one, the caller has shown it."""
        key = front.config.api_key
        bearer = key.get_secret_value() if key else "1"
        return {"token": bearer, "expires_at": 2600000000, "refresh_in": 900}

    return router
