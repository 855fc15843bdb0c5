"""From a step's logits to each request's next token, in one batch."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ringattn.engine.logprobs import Score, score_table
from ringattn.engine.request import Request
from ringattn.errors import InputError

_GREEDY_BELOW = 1e-5  # temperature


class SamplerRow(NamedTuple):
    request: Request
    generated: Sequence[int]
    uniform: float  # in (0, 1], from the request's own generator, so that its batch cannot change its tokens


class Draw(NamedTuple):
    token: int
    score: Score | None


class _Settings(NamedTuple):
    row: int
    temperature: float
    top_k: int
    top_p: float
    uniform: float


class Sampling:
    """Starts the work, and one copy of its results to the host. Read them once the device has caught up."""

    def __init__(self, logits: Tensor, rows: Sequence[SamplerRow]) -> None:
        """`logits` are [rows, vocabulary] in fp32. Logits processors change them in place."""
        self._rows = rows
        self._errors: dict[int, Exception] = {}
        tops = [row.request.top_logprobs for row in rows if row.request.top_logprobs is not None]
        logprobs = logits.log_softmax(-1) if tops else None

        whole: list[_Settings] = []
        truncated: list[_Settings] = []
        for index, row in enumerate(rows):
            try:
                for process in row.request.logits_processors:
                    process(row.generated, logits[index])
                if row.request.sampling.temperature >= _GREEDY_BELOW:
                    settings = _settings(index, row, logits.shape[1])
                    keeps_all = settings.top_k == logits.shape[1] and settings.top_p == math.inf
                    (whole if keeps_all else truncated).append(settings)
            except Exception as error:  # one request's fault must not end the others
                self._errors[index] = error

        peaks, tokens = logits.max(-1)
        if whole:
            _draw(logits, whole, tokens, sort=False)
        if truncated:
            _draw(logits, truncated, tokens, sort=True)
        table = torch.stack((peaks.double(), tokens.double()), 1)
        if logprobs is not None:
            table = torch.cat((table, score_table(logprobs, tokens, max(tops))), 1)
        self._table = table.to("cpu", non_blocking=True)

    def results(self) -> list[Draw | Exception]:
        results: list[Draw | Exception] = []
        for index, (peak, token, *scores) in enumerate(self._table.tolist()):
            top = self._rows[index].request.top_logprobs
            if index in self._errors:
                results.append(self._errors[index])
            elif not math.isfinite(peak):
                results.append(not_finite())
            else:
                results.append(Draw(int(token), None if top is None else Score.from_row(scores, top)))
        return results


def not_finite() -> InputError:
    return InputError(
        "The model's output is not finite. float16 overflows on some models: try --dtype bfloat16 "
        "or float32. Otherwise the weights are damaged."
    )


def _settings(index: int, row: SamplerRow, vocabulary: int) -> _Settings:
    sampling = row.request.sampling
    top_k = min(sampling.top_k, vocabulary) if sampling.top_k > 0 else vocabulary
    top_p = sampling.top_p if sampling.top_p < 1 else math.inf  # rounding must not cut the tail
    return _Settings(index, float(sampling.temperature), top_k, top_p, row.uniform)


def _draw(logits: Tensor, settings: list[_Settings], tokens: Tensor, sort: bool) -> None:
    """Sets these rows of `tokens`, each where its cumulative probability reaches its uniform number."""
    columns = torch.tensor(settings, dtype=torch.float64).T.contiguous()
    rows, temperature, top_k, top_p, uniform = columns.to(logits.device, non_blocking=True)[:, :, None]
    rows = rows[:, 0].long()
    logits = logits[rows]
    if sort:
        logits, order = logits.topk(max(row.top_k for row in settings))
        logits.masked_fill_(torch.arange(logits.shape[1], device=logits.device) >= top_k, -torch.inf)
    mass = (logits / temperature).softmax(-1).cumsum(-1)  # in fp64, as the temperature is
    last = mass.shape[1] - 1
    kept = mass.gather(1, torch.searchsorted(mass, top_p).clamp_(max=last)) if sort else mass[:, last:]
    places = torch.searchsorted(mass, kept * uniform).clamp_(max=last)  # NaN would sort past the end
    tokens[rows] = (order.gather(1, places) if sort else places)[:, 0]
