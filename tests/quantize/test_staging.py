"""The folder that `quantize` and `compare` write into, on file systems that lack locks or room."""

import errno
from unittest import mock

import pytest

from quadtone.api.files import whole_file
from quadtone.quantize.staging import staged


@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK])
def test_a_file_system_without_locks_will_do(tmp_path, number):
    with (
        mock.patch("fcntl.flock", side_effect=OSError(number, "No locks")) as flock,
        staged(tmp_path / "out") as folder,
    ):
        (folder / "a").touch()
    assert flock.called
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["a", "out"]


def test_a_full_disk_names_the_file_and_leaves_none_of_it(tmp_path):
    with pytest.raises(OSError, match=r"No space left.*a\.png"), whole_file(tmp_path / "a.png"):
        raise OSError(errno.ENOSPC, "No space left on device")
    assert not list(tmp_path.iterdir())
