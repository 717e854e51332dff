import logging

import pytest


@pytest.fixture(autouse=True)
def in_a_quiet_folder(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", ["pytest"])
    caplog.set_level(logging.ERROR, "pytorch_lightning")
