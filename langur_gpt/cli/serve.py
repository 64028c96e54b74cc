"""`serve`: run an OpenAI-compatible HTTP server."""

import ipaddress
import os
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from langur_gpt.cli.args import ServeArgs
from langur_gpt.errors import UserError
from langur_gpt.formats.loader import open_model
from langur_gpt.formats.model_builder import build_model
from langur_gpt.formats.stored import StoredModel
from langur_gpt.inference.scheduler import Scheduler
from langur_gpt.logging_utils import log_info
from langur_gpt.runtime.device import choose_device
from langur_gpt.serving.api_server import APIServer


def create_listener(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        raise UserError(
            f"Cannot listen on {host}, port {port}: {error.strerror}. Choose another --host or --port."
        ) from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # avoids a 40 ms Nagle delay
    return listener


def create_scheduler(args: ServeArgs, stored: StoredModel) -> Scheduler:
    device, allow = choose_device(args.device), args.allow_modified_code
    model = build_model(stored, device, args.precision, allow_modified_code=allow)
    return Scheduler(model, stored.tokenizer, args.batch_size, args.context, args.compile)


def run(args: ServeArgs) -> None:
    stored = open_model(args.model, args.base)
    with create_listener(args.host, args.port) as listener:
        # OpenMP keeps a worker pool per calling thread, and once workers outnumber cores they
        # sleep between operations. Building the model in a temporary thread frees its pool.
        with ThreadPoolExecutor(1) as executor:
            scheduler = executor.submit(create_scheduler, args, stored).result()
        address, port = listener.getsockname()[:2]
        is_loopback = ipaddress.ip_address(address).is_loopback
        api_key = args.api_key or os.environ.get("LANGUR_GPT_API_KEY")
        if not (is_loopback or api_key):
            log_info("Note: anyone who can reach this address can use the model. Set --api-key.")
        # Clients see the model name, so omit the parent directories.
        name = Path(args.model).resolve().name if os.path.isabs(stored.source) else stored.source
        server = APIServer(scheduler, name, api_key, is_loopback, args.max_queue)
        http_server = server.create_http_server()
        host = f"[{address}]" if ":" in address else address
        print(f"http://{host}:{port}/v1", flush=True)
        http_server.run([listener])
