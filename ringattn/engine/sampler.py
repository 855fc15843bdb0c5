"""From a step's logits to each request's next token, in one batch."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ringattn.engine.logprobs import Score, score_table
from ringattn.engine.request import Request
from ringattn.errors import RequestError

_GREEDY_BELOW = 1e-5  # temperature


class SamplerRow(NamedTuple):
    request: Request
    generated: Sequence[int]
    uniform: float  # in (0, 1], from the request's own generator, so that its batch cannot change its tokens
    seen: Tensor | None = None  # from the request's last draw
    drafted: tuple[int, ...] = ()  # these logits hold if the answer goes on with these tokens


class Draw(NamedTuple):
    token: int
    score: Score | None
    seen: Tensor | None = None  # under a repetition penalty: [vocabulary], true for all its tokens so far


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

        penalized = [index for index, row in enumerate(rows) if row.request.sampling.repetition_penalty != 1]
        penalty = _RepetitionPenalty(logits, rows, penalized) if penalized else None

        whole: list[_Settings] = []
        truncated: list[_Settings] = []
        for index, row in enumerate(rows):
            try:
                for process in row.request.logits_processors:
                    process([*row.generated, *row.drafted] if row.drafted else row.generated, logits[index])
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
        self._seen = penalty.seen_with(tokens) if penalty else {}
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
                score = None if top is None else Score.from_row(scores, top)
                results.append(Draw(int(token), score, self._seen.get(index)))
        return results


class _RepetitionPenalty:
    """Applies it to these rows. Which tokens each has seen stays on the device from step to step."""

    def __init__(self, logits: Tensor, rows: Sequence[SamplerRow], indices: list[int]) -> None:
        penalties = [rows[index].request.sampling.repetition_penalty for index in indices]
        on_device, penalty = torch.tensor([indices, penalties]).to(logits.device, non_blocking=True)
        self._indices, self._on_device = indices, on_device.long()
        self._seen = torch.stack([_seen(rows[index], logits) for index in indices])
        if drafted := [(n, token) for n, index in enumerate(indices) for token in rows[index].drafted]:
            places = torch.tensor([n * logits.shape[1] + token for n, token in drafted])
            self._seen.view(-1).index_fill_(0, places.to(logits.device, non_blocking=True), True)
        own, penalty = logits[self._on_device], penalty[:, None]
        lowered = torch.where(own > 0, own / penalty, own * penalty)
        logits[self._on_device] = torch.where(self._seen, lowered, own)

    def seen_with(self, tokens: Tensor) -> dict[int, Tensor]:
        """By row, once these tokens have been drawn."""
        self._seen.scatter_(1, tokens[self._on_device, None], True)
        return dict(zip(self._indices, self._seen, strict=True))


def _seen(row: SamplerRow, logits: Tensor) -> Tensor:
    if row.seen is not None:
        return row.seen
    in_prompt = np.zeros(logits.shape[1], np.bool_)
    in_prompt[row.request.prompt.head] = in_prompt[row.request.prompt.tail] = True
    return torch.from_numpy(in_prompt).to(logits.device, non_blocking=True)


def not_finite() -> RequestError:
    return RequestError(
        "The model's output is not finite.",
        "float16 overflows on some models: try --dtype bfloat16 or float32. "
        "Otherwise the weights are damaged.",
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
