"""HTTP routes, access control and request limits."""

import asyncio
import hmac
import json
import re
import time
from collections.abc import AsyncIterator
from contextlib import aclosing
from dataclasses import dataclass
from functools import partial
from typing import Any

import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route

from gpt import create_generators
from langur_gpt.data.chat_template import ChatTemplate
from langur_gpt.errors import summarize_error
from langur_gpt.inference.scheduler import ScheduledSequence, Scheduler, Token
from langur_gpt.logging_utils import log_info
from langur_gpt.serving import protocol
from langur_gpt.serving.completions import ResponseBuilder, encode_prompts
from langur_gpt.serving.protocol import APIError, BaseRequest, ChatRequest, CompletionRequest

MAX_BODY_BYTES = 2**20
# With DNS rebinding, a web page can reach 127.0.0.1 under its own host name and read responses.
LOCAL_HOST = re.compile(r"(https?://)?(localhost|127(\.\d{1,3}){3}|\[::1\])(:\d+)?", re.IGNORECASE)


def create_json_response(body: Any, status: int = 200) -> Response:
    headers = {"Retry-After": "1"} if status == 429 else None
    return Response(json.dumps(body), status, headers, "application/json")


def format_event(body: Any) -> str:
    return f"data: {json.dumps(body)}\n\n"


async def handle_error(_: Request, error: Any) -> Response:
    if not isinstance(error, APIError):
        error = APIError(getattr(error, "status_code", 400), f"{getattr(error, 'detail', error)}.")
    return create_json_response(error.body, error.status)


async def read_json_body(http_request: Request) -> Any:
    body, content_length = bytearray(), int(http_request.headers.get("content-length", 0))
    if content_length <= MAX_BODY_BYTES:
        async for chunk in http_request.stream():
            body += chunk
            if len(body) > MAX_BODY_BYTES:
                break
    if max(content_length, len(body)) > MAX_BODY_BYTES:
        raise APIError(413, f"The request body exceeds {MAX_BODY_BYTES:,} bytes.")
    try:
        return json.loads(body)
    except (ValueError, RecursionError) as error:
        raise APIError(400, f"The body is not valid JSON: {summarize_error(error)}.") from None


@dataclass
class APIServer:
    scheduler: Scheduler
    model_name: str
    api_key: str | None = None
    is_loopback: bool = True
    max_queue: int = 256  # sequences

    def __post_init__(self) -> None:
        self.template, self.created_at = ChatTemplate(self.scheduler.tokenizer), int(time.time())
        self.pending_count = 0  # running and queued sequences

    def create_app(self) -> Starlette:
        complete_text = partial(self.handle_completion, CompletionRequest)
        complete_chat = partial(self.handle_completion, ChatRequest)
        routes = [
            Route("/v1/models", self.handle_models),
            Route("/v1/models/{name:path}", self.handle_models),
            Route("/v1/completions", complete_text, methods=["POST"]),
            Route("/v1/chat/completions", complete_chat, methods=["POST"]),
        ]
        handlers: Any = dict.fromkeys((APIError, HTTPException, ClientDisconnect), handle_error)
        return Starlette(routes=routes, exception_handlers=handlers)

    def create_http_server(self) -> uvicorn.Server:
        scheduler = self.scheduler

        class HTTPServer(uvicorn.Server):
            async def startup(self, sockets: Any = None) -> None:
                scheduler.thread.start()
                await super().startup(sockets)

            async def shutdown(self, sockets: Any = None) -> None:
                scheduler.close(
                    APIError(503, "The server is stopping.")
                )  # first, so that in-flight requests receive a 503
                await super().shutdown(sockets)

        config = uvicorn.Config(self.create_app(), log_level="warning", timeout_graceful_shutdown=5)
        return HTTPServer(config)

    def check_access(self, http_request: Request) -> None:
        headers = http_request.headers
        hosts = [headers.get("host", ""), headers.get("origin", "localhost")]
        if self.is_loopback and not all(map(LOCAL_HOST.fullmatch, hosts)):
            raise APIError(403, "Host and Origin must be localhost. Set --host to allow others.")
        credentials = headers.get("authorization", "").encode("latin-1")
        if self.api_key and not hmac.compare_digest(credentials, f"Bearer {self.api_key}".encode()):
            raise APIError(401, "The API key is missing or invalid.", code="invalid_api_key")

    async def handle_models(self, http_request: Request) -> Response:
        self.check_access(http_request)
        name, params = self.model_name, http_request.path_params
        if params.get("name", name) != name:
            raise APIError(404, f"This server serves only {name}.", "model", "model_not_found")
        card = {"id": name, "object": "model", "created": self.created_at, "owned_by": "langur-gpt"}
        return create_json_response(card if params else {"object": "list", "data": [card]})

    def create_sequences(self, request: BaseRequest) -> list[ScheduledSequence]:
        runner, sampling = self.scheduler.runner, request.get_sampling_params()
        prompts = encode_prompts(request, self.template, runner.context)
        # As in `generate`, a completion may exceed max_seq_len, but not a smaller --context.
        # An overridden `GPT.generate` cannot be interrupted, so it is also limited to the context.
        is_limited = (
            runner.context < runner.model.config.max_seq_len or runner.forward.uses_model_generate
        )
        sequences = []
        for index, rng in enumerate(create_generators(sampling.seed, len(prompts) * request.n)):
            prompt = list(prompts[index // request.n])
            available = runner.context + 1 - len(prompt)
            limit = available if is_limited else protocol.MAX_NEW_TOKENS
            max_tokens = min(request.max_tokens or available, limit)
            sequence = ScheduledSequence(index, prompt, rng, max_tokens, sampling)
            sequence.top_logprob_count = request.get_top_logprob_count() or 0
            sequences.append(sequence)
        return sequences

    async def handle_completion(self, schema: type[BaseRequest], http_request: Request) -> Response:
        self.check_access(http_request)
        request = protocol.parse_request(schema, await read_json_body(http_request))
        sequences, capacity = self.create_sequences(request), self.scheduler.size + self.max_queue
        if self.pending_count and self.pending_count + len(sequences) > capacity:
            raise APIError(429, "The request queue is full. Retry later.", code="queue_full")
        builder = ResponseBuilder(request, sequences, self.scheduler.tokenizer, self.model_name)
        updates = self.run_sequences(http_request, builder)
        await anext(updates)  # enqueue before the next request's capacity check
        if request.stream:
            events = self.stream_events(builder, updates)
            return StreamingResponse(events, media_type="text/event-stream")
        async for _ in updates:
            pass
        choices = [builder.flush_choice(index) for index in range(len(sequences))]
        body = builder.metadata | {"choices": choices, "usage": builder.get_usage()}
        return create_json_response(body)

    async def run_sequences(self, http_request: Request, builder: ResponseBuilder) -> Any:
        """Yield None once enqueued, then each new token's choice index, until disconnection."""
        queue: asyncio.Queue[Token | Exception] = asyncio.Queue()

        async def wait_for_disconnect() -> None:
            while (await http_request.receive())["type"] != "http.disconnect":
                pass
            queue.put_nowait(ClientDisconnect())

        def release_sequences(_: object) -> None:
            self.pending_count -= len(builder.sequences)
            for sequence in builder.sequences:
                sequence.is_active = False

        loop = asyncio.get_running_loop()
        for sequence in builder.sequences:
            sequence.on_output = lambda token: loop.call_soon_threadsafe(queue.put_nowait, token)
        self.pending_count += len(builder.sequences)
        disconnect_task = asyncio.create_task(wait_for_disconnect())
        disconnect_task.add_done_callback(release_sequences)  # also runs on cancellation
        self.scheduler.submit(builder.sequences)
        try:
            yield None
            while not builder.is_finished:
                if isinstance(item := await queue.get(), ClientDisconnect):
                    return
                if isinstance(item, APIError):
                    raise item
                if isinstance(item, Exception):
                    log_info(f"A request failed: {type(item).__name__}: {summarize_error(item)}")
                    raise APIError(500, "Generation failed. See the server log for the cause.")
                if builder.add_token(item):
                    yield item.index
        finally:
            disconnect_task.cancel()

    async def stream_events(self, builder: ResponseBuilder, updates: Any) -> AsyncIterator[str]:
        metadata = builder.metadata
        try:
            async with aclosing(updates):
                async for index in updates:
                    yield format_event(metadata | {"choices": [builder.flush_choice(index)]})
        except APIError as error:
            yield format_event(error.body)
        else:
            if builder.request.stream_options.get("include_usage"):
                yield format_event(metadata | {"choices": [], "usage": builder.get_usage()})
            yield "data: [DONE]\n\n"
