"""ringattn serve"""

import os
import signal
from dataclasses import replace

from ringattn.cli.ranks import lead
from ringattn.config.options import EngineOptions, ServeOptions


def serve(engine: EngineOptions, options: ServeOptions) -> None:
    """Serve OpenAI's protocol: prefill once, ask many times."""
    if options.api_key is None:
        options = replace(options, api_key=os.environ.get("RINGATTN_API_KEY") or None)
    if os.environ.get("RANK", "0") != "0":  # torchrun signals every rank, and rank 0 needs them to drain
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    with lead(engine) as team:
        from ringattn.server.lifecycle import run_service

        run_service(team, options)
