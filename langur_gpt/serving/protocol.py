"""Schemas of OpenAI's completion and chat requests. Unknown fields are rejected by name."""

from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from langur_gpt.inference.sampling_params import SamplingParams

MAX_SEQUENCES = 128  # per request: the number of prompts times n
MAX_NEW_TOKENS = 32_768
# These do not affect the completion.
IGNORED_PARAMS = {"model", "user", "metadata", "store", "service_tier", "parallel_tool_calls"}
IGNORED_PARAMS |= {"prompt_cache_key", "prompt_cache_retention", "safety_identifier"}
# Unimplemented parameters, accepted only with these values.
NO_OP_VALUES: dict[str, list[Any]] = {
    "presence_penalty": [0],
    "frequency_penalty": [0],
    "logit_bias": [{}],
    "echo": [False],
    "suffix": [""],
    "best_of": [1],
    "tools": [[]],
    "tool_choice": ["none", "auto"],
    "response_format": [{"type": "text"}],
    "modalities": [["text"]],
}
ERROR_TYPES = {401: "authentication", 429: "rate_limit", 500: "server", 503: "server"}
StopString = Annotated[str, Field(min_length=1, max_length=256)]


class APIError(Exception):
    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        error_type = f"{ERROR_TYPES.get(status, 'invalid_request')}_error"
        self.status = status
        self.body = {
            "error": {"message": message, "type": error_type, "param": param, "code": code}
        }


class BaseRequest(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    max_tokens: int | None = Field(None, ge=1, le=MAX_NEW_TOKENS)
    temperature: float = Field(1.0, ge=0, le=100)
    top_p: float = Field(1.0, ge=0, le=1)
    top_k: int = Field(0, ge=-1)
    min_p: float = Field(0.0, ge=0, le=1)
    repetition_penalty: float = Field(1.0, ge=0.01, le=100)
    seed: int | None = None
    n: int = Field(1, ge=1, le=MAX_SEQUENCES)
    stop: StopString | Annotated[list[StopString], Field(max_length=16)] = []
    stream: bool = False
    stream_options: dict[str, bool | None] = {}

    def get_top_logprob_count(self) -> int | None:
        """Return the number of alternatives per token, or None if logprobs are not requested."""
        raise NotImplementedError

    def get_sampling_params(self) -> SamplingParams:
        return SamplingParams(
            temperature=self.temperature,
            top_k=max(0, self.top_k),
            top_p=self.top_p,
            min_p=self.min_p,
            repetition_penalty=self.repetition_penalty,
            seed=None if self.seed is None else self.seed % 2**64,
            logprobs=self.get_top_logprob_count() is not None,
        )


class CompletionRequest(BaseRequest):
    prompt: str | list[str] | list[int] | list[list[int]]
    max_tokens: int | None = Field(16, ge=1, le=MAX_NEW_TOKENS)
    logprobs: int | None = Field(None, ge=0, le=20)

    def get_top_logprob_count(self) -> int | None:
        return self.logprobs


class ChatRequest(BaseRequest):
    messages: list[dict[str, Any]] = Field(min_length=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)

    def get_top_logprob_count(self) -> int | None:
        return self.top_logprobs if self.logprobs else None


def parse_request(schema: type[BaseRequest], body: Any) -> BaseRequest:
    if not isinstance(body, dict):
        raise APIError(400, "The body must be a JSON object.")
    params = {
        name: value
        for name, value in body.items()
        if name not in IGNORED_PARAMS and value not in (None, *NO_OP_VALUES.get(name, ()))
    }
    if params.get("top_logprobs") and not params.get("logprobs"):
        raise APIError(400, "top_logprobs requires logprobs=true.", "top_logprobs")
    length_param = "max_completion_tokens" if "max_completion_tokens" in params else "max_tokens"
    if length_param in params:
        params["max_tokens"] = params.pop(length_param)
    try:
        return schema.model_validate(params)
    except ValidationError as error:
        # A union field has one error per member type. Prefer a constraint error to a type error.
        detail = min(error.errors(), key=lambda item: item["type"].endswith("_type"))
        name = str(next(iter(detail["loc"]), "The body"))[:100].replace("max_tokens", length_param)
        if detail["type"] == "extra_forbidden":
            message = f"{name} is not supported. Remove it."
            raise APIError(400, message, name, "unsupported_parameter") from None
        raise APIError(400, f"{name}: {detail['msg']}.", name) from None
