"""Text files as people save them."""

import pytest

from ringattn import InputError
from ringattn.cli.files import read_text

TEXT = "Café – naïve\nline two\n"  # noqa: RUF001


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le"])
def test_files_with_a_byte_order_mark_read_as_the_clean_one(tmp_path, encoding, newline):
    (tmp_path / "a").write_bytes(("\ufeff" + TEXT.replace("\n", newline)).encode(encoding))
    assert read_text(tmp_path / "a") == TEXT


def test_other_encodings_need_their_name(tmp_path):
    (tmp_path / "a").write_bytes(TEXT.encode("cp1252"))
    assert read_text(tmp_path / "a", "cp1252") == TEXT
    with pytest.raises(InputError, match="--encoding"):
        read_text(tmp_path / "a")


@pytest.mark.parametrize("data", [b"\x89PNG\r\n\x1a\n\0\0", b"\x7fELF\x02\x01\x01\0\0\0"])
def test_binary_files_are_named_as_such(tmp_path, data):
    (tmp_path / "a").write_bytes(data)
    with pytest.raises(InputError, match="binary file"):
        read_text(tmp_path / "a")
