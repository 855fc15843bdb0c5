"""A config file means what the flags mean, and no flag is dropped."""

from pathlib import Path
from typing import Annotated

import pytest
import typer
from hypothesis import given
from hypothesis import strategies as st

from ringattn import InputError
from ringattn.cli.config_file import NUMBERS
from ringattn.cli.options import Command, changed, expand_options
from ringattn.config.engine import EngineOptions
from ringattn.config.sampling import SamplingOptions
from ringattn.config.server import ServeOptions


def collect(
    engine: EngineOptions,
    sampling: SamplingOptions,
    service: ServeOptions,
    prompt: str = "",
    lengths: Annotated[str, typer.Option(metavar=NUMBERS)] = "",
):
    return engine, sampling, service, prompt, lengths


@pytest.fixture(scope="module")
def parsed(tmp_path_factory):
    app, path = typer.Typer(), tmp_path_factory.mktemp("config") / "a.yaml"
    app.command(cls=Command)(expand_options(collect))
    command = typer.main.get_command(app)

    def parse(*flags, config=""):
        path.write_text(config)
        return command(["--model=m", f"--config={path}", *flags], standalone_mode=False)

    return parse


@pytest.mark.parametrize(
    ("config", "flags"),
    [
        ("api_key: 01234567", ["--api-key=01234567"]),
        ("stop: [Yes, No, null, 1.50]", ["--stop=Yes", "--stop=No", "--stop=null", "--stop=1.50"]),
        ("prompt: 12:30\nrevision: 1e5", ["--prompt=12:30", "--revision=1e5"]),
        ("prompt: 2026-1-2\nmax_tokens: 0100", ["--prompt=2026-1-2", "--max-tokens=100"]),
        ("lengths:\n- 0100\n- 2_000", ["--lengths=0100,2_000"]),
        (
            "sparse: yes\nenable_prefix_caching: off\nseed: null\nranks:",
            ["--sparse", "--no-enable-prefix-caching"],
        ),
        (
            "rope_parameters: {rope_type: yarn, factor: 010, rope_theta: 1e6, truncate: no, a: ['1', ~]}",
            [
                '--rope-parameters={"rope_type": "yarn", "factor": 10, "rope_theta": 1e6, "truncate": false, '
                '"a": ["1", null]}'
            ],
        ),
    ],
)
def test_a_value_means_what_its_flag_means(parsed, config, flags):
    assert parsed(config=config) == parsed(*flags) != parsed()


@given(
    st.from_regex(
        r"[-+.]?[0-9][0-9a-fxo_.:eE+-]{0,8}[0-9]|[Yy]es|NO|[Oo]n|True|\.inf|\.NaN|=|<<", fullmatch=True
    )
)
def test_text_stays_as_it_is_written(parsed, text):
    assert parsed(config=f"prompt: {text}\nstop: {text}") == parsed(f"--prompt={text}", f"--stop={text}")


@pytest.mark.parametrize("value", ["[INST]", "{name}", "!important news", "&a [*a]"])
def test_what_yaml_reads_as_more_than_text_needs_quotes(parsed, value):
    with pytest.raises(InputError, match=r"Cannot read prompt .* quotes"):
        parsed(config=f"prompt: {value}")


def test_a_settings_file_is_read_the_same_way(tmp_path):
    Path(tmp_path / "a.yaml").write_text("revision: 0123456\nmax_model_len: 0100\nrope_parameters: null")
    base = EngineOptions(model="m", sparse=True, rope_parameters={"factor": 2})
    _, options = changed(base, str(tmp_path / "a.yaml"), "candidate")
    assert options == EngineOptions(model="m", sparse=True, revision="0123456", max_model_len=100)


@pytest.mark.parametrize(
    "args",
    [
        "generate --prompt a --prompt b",
        "generate --document a --document=b",
        "generate --config a --config b",
        "generate --rope-parameters {} --rope-parameters {}",
        "serve --model a --model b",
        "prefill --system a --system b",
        "eval perplexity --file a --file b",
        "bench --lengths 1 --lengths 2",
    ],
)
def test_a_repeated_flag_is_refused(cli, args):
    status, _, err = cli(*args.split())
    assert status == 2 and "given twice" in err and args.split("--")[1].split()[0] in err


def test_a_list_grows_and_a_setting_is_overridden_aloud(parsed, caplog):
    engine, sampling, *_ = parsed(
        "--stop=a", "--stop=b", "--seed=1", "--seed=2", "--device=cuda", "--device=cpu"
    )
    assert (sampling.stops, sampling.seed, engine.device) == (["a", "b"], 2, "cpu")
    assert [record.args for record in caplog.records] == [("--seed",), ("--device",)]
