"""The benchmark of graph replay needs a GPU, but its bookkeeping must not fail after a long run there."""

from pathlib import Path

import pytest
import torch


def test_every_job_is_compared_with_its_bars(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2])
    replay = pytest.importorskip("benchmarks.replay")

    def measure(job, variant):
        ms = 1.0 if variant == "graphs" and job is not replay.DROPOUT else 9.0
        times = dict.fromkeys(("seen_ms", "new_ms", "long_run_ms"), ms)
        return times | {"result": torch.ones(()), "reserved_gb": 1.0, "device_ms": {"rest": ms}}

    monkeypatch.setattr(replay, "measure", measure)
    monkeypatch.setattr(replay, "in_new_process", lambda function, job: function(job))
    missed = {result["name"]: result["missed"] for result in replay.run(inductor=False)}
    assert missed.pop(replay.DROPOUT.title) == ["dropout"] and len(missed) > 10 and not any(missed.values())
