from pathlib import Path

import pytest

from quadtone.cluster.runtime import private_ray


def test_a_ray_that_does_not_start_is_quoted_and_leaves_no_folder(monkeypatch):
    def init(*_, _temp_dir, **options):
        folders.append(Path(_temp_dir))
        (logs := folders[0] / "session_latest/logs").mkdir(parents=True)
        (logs / "raylet.err").write_text("no port file\n")
        raise TimeoutError("timed out")

    folders = []
    monkeypatch.setattr("ray.init", init)
    monkeypatch.setattr("ray.shutdown", lambda: None)  # other tests may be sharing a cluster
    with pytest.raises(RuntimeError, match=r"did not start: timed out\nraylet\.err: no port file"), private_ray(1):
        pass
    assert not folders[0].exists()
