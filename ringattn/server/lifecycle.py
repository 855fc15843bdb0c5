"""The service's life: listen, load, serve, drain."""

import ipaddress
import logging
import socket
import sys
import threading
from contextlib import closing
from pathlib import Path

import uvicorn

from ringattn.config.server import ServeOptions
from ringattn.documents.store import DocumentStore, prepare_folder
from ringattn.engine.blocking import BlockingEngine
from ringattn.engine.executor import Executor
from ringattn.errors import InputError
from ringattn.server.app import build_app
from ringattn.server.async_engine import AsyncEngine
from ringattn.server.connections import ImpatientProtocol
from ringattn.server.shutdown import end_in_time

log = logging.getLogger(__name__)

# The engine gives up the GIL at each of a step's many calls to torch, and a busy thread may then keep it
# this long. With Python's 5 ms, one large body would stall all answers.
_SWITCH_SECONDS = 1e-4


def run_service(executor: Executor, options: ServeOptions) -> None:
    with closing(_bind(options)) as listener:
        folder = Path(options.document_dir) if options.document_dir else None
        if folder:
            prepare_folder(folder)
        core = BlockingEngine(executor).core  # loaded and warmed up
        store = DocumentStore(core, folder)
        store.load_all()
        engine = AsyncEngine(core, options.max_queue)
        config = uvicorn.Config(
            build_app(engine, store, options),
            http=ImpatientProtocol,
            log_level="warning",
            access_log=False,
            timeout_graceful_shutdown=options.drain_seconds + 2,
        )
        server = uvicorn.Server(config)

        def serve() -> None:
            try:
                server.run([listener])
            finally:
                if not server.should_exit:  # it has crashed
                    engine.stop()

        def stop_listening() -> None:
            server.should_exit = True

        thread = threading.Thread(target=serve, daemon=True)
        end_in_time(engine, options.drain_seconds, stop_listening, thread.is_alive)
        sys.setswitchinterval(_SWITCH_SECONDS)
        listener.listen()
        thread.start()
        host, port = listener.getsockname()[:2]
        log.info(f"Listening on http://{f'[{host}]' if ':' in host else host}:{port}")
        try:
            engine.run()
        finally:
            stop_listening()
            thread.join(3)  # open requests get their error


def _bind(options: ServeOptions) -> socket.socket:
    """Before the model loads, so that a port in use is reported at once."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(
            options.host, options.port, type=socket.SOCK_STREAM
        )[0]
        if not (
            ipaddress.ip_address(address[0]).is_loopback or options.api_key or options.allow_unauthenticated
        ):
            raise InputError(
                f"Anyone who reaches {options.host} could read every document. "
                "Set --api-key or RINGATTN_API_KEY, or pass --allow-unauthenticated."
            )
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except OSError as error:
        raise InputError(
            f"Cannot listen on {options.host!r}, port {options.port}: {error.strerror}."
        ) from None
    return listener
