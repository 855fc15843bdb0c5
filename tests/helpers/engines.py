"""The engine below the public class, on one rank, for tests that drive it step by step."""

from contextlib import contextmanager

from ringattn.config.engine import EngineOptions
from ringattn.config.model import ModelConfig
from ringattn.config.sampling import SamplingOptions
from ringattn.engine.blocking import BlockingEngine
from ringattn.engine.executor import Executor
from ringattn.engine.outputs import RequestOutput
from ringattn.engine.request import Request
from ringattn.tokenizer.inputs import InputProcessor
from ringattn.tokenizer.token_ids import TokenIds
from tests.helpers.tiny import SMALL_STEPS

TOKEN_BYTES = 512  # of the tiny model's KV in fp32


def processor_of(model, **options):
    return InputProcessor(ModelConfig(EngineOptions(model=str(model), **options)))


@contextmanager
def open_engine(model, base=SMALL_STEPS, **options):
    """On rank 0 of a test's ranks it gives the engine. The others serve it, and then get None."""
    with Executor.start(EngineOptions(model=str(model), **base | options)) as executor:
        if executor.rank:
            executor.serve()
        yield None if executor.rank else BlockingEngine(executor)


def request(prompt, max_tokens=5, sampling=None, **fields):
    options = SamplingOptions(max_tokens=max_tokens, **{"ignore_eos": True} | (sampling or {}))
    return Request(prompt if isinstance(prompt, TokenIds) else TokenIds.of(prompt), options, **fields)


def logprobs(output):
    return [found.logprob for found in output.prompt_scores]


class Stepper:
    """Adds requests to a core, and sums their deltas."""

    def __init__(self, engine):
        self.core, self.outputs, self.errors = engine.core, {}, {}

    def add(self, *args, **kwargs):
        output = RequestOutput(request(*args, **kwargs))
        self.core.add_request(output.request)
        self.outputs[output.request] = output
        return output

    def step(self):
        deltas = self.core.step()
        for delta in deltas:
            if delta.error:
                self.errors[delta.request] = delta.error
            self.outputs[delta.request].add(delta._replace(error=None))
        return deltas

    def until(self, condition):
        """Returns the number of steps that it took."""
        steps = 0
        while not condition():
            assert steps < 5000
            self.step()
            steps += 1
        return steps

    def finish(self):
        return self.until(lambda: not self.core.busy)
