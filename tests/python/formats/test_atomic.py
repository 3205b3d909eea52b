import os

import pytest

from logitcheck.errors import InputError
from logitcheck.formats.atomic import atomic_path, refuse_overwrite


def test_a_failed_write_keeps_the_old_file_and_leaves_nothing_behind(tmp_path):
    path = tmp_path / "golden.jsonl"
    path.write_text("old")

    def write_half():
        with atomic_path(path) as temporary:
            temporary.write_text("half")
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write_half()
    assert path.read_text() == "old"
    assert list(tmp_path.iterdir()) == [path]


def test_a_new_file_has_normal_permissions_and_a_replaced_one_keeps_its_own(tmp_path):
    (tmp_path / "plain").touch()
    path = tmp_path / "new" / "folder" / "file"
    with atomic_path(path) as temporary:
        temporary.chmod(0o600)
    assert path.stat().st_mode == (tmp_path / "plain").stat().st_mode
    path.chmod(0o640)
    with atomic_path(path):
        pass
    assert path.stat().st_mode & 0o777 == 0o640


def test_a_link_is_followed(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "target")
    with atomic_path(tmp_path / "link") as temporary:
        temporary.write_text("new")
    assert (tmp_path / "link").is_symlink()
    assert (tmp_path / "target").read_text() == "new"


def test_a_folder_is_not_replaced(tmp_path):
    with pytest.raises(InputError, match="not a regular file"), atomic_path(tmp_path):
        pass


def test_an_input_is_recognised_under_another_name(tmp_path):
    (tmp_path / "input").touch()
    os.link(tmp_path / "input", tmp_path / "alias")
    with pytest.raises(InputError, match="also an input"):
        refuse_overwrite(tmp_path / "alias", [None, tmp_path / "input"])
