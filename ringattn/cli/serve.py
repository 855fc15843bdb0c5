"""ringattn serve"""

import os
import signal
from dataclasses import replace

from ringattn.cli.ranks import on_rank_0
from ringattn.config.engine import EngineOptions
from ringattn.config.server import ServeOptions


def serve(engine: EngineOptions, options: ServeOptions) -> None:
    """Serve OpenAI's protocol: prefill once, ask many times."""
    if options.api_key is None:
        options = replace(options, api_key=os.environ.get("RINGATTN_API_KEY") or None)
    if os.environ.get("RANK", "0") != "0":  # torchrun signals every rank, and rank 0 needs them to drain
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    with on_rank_0(engine) as executor:
        from ringattn.server.lifecycle import run_service

        run_service(executor, options)
