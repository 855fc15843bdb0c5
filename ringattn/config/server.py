"""Options of the HTTP service."""

from dataclasses import dataclass

from ringattn.config.options import Options, option, parse_size
from ringattn.errors import InputError


@dataclass(frozen=True, kw_only=True)
class ServeOptions(Options):
    host: str = option("127.0.0.1", "The address to listen on.")
    port: int = option(8000, "0 takes a free one.", least=0, most=65535)
    api_key: str | None = option(None, "Clients must send this key. Default: the variable RINGATTN_API_KEY.")
    allow_unauthenticated: bool = option(False, "Serve other hosts without a key.")
    served_model_name: str | None = option(None, "The name that clients use. Default: that of --model.")
    document_dir: str | None = option(None, "Save documents in this folder, and load them at start.")
    max_queue: int = option(128, "Most requests that may wait. A call that would pass it gets 429.", least=1)
    max_body_size: str | int = option("32MiB", "Larger requests get 413.")
    heartbeat_seconds: float = option(10.0, "A stream gets a comment this often.", above=0)
    drain_seconds: int = option(25, "After SIGTERM, the time for open requests and for ending.", least=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        parse_size(self.max_body_size)
        if self.api_key is not None and not self.api_key.strip():
            raise InputError("api_key is empty.")
