"""Each check of the audit passes on a sound engine, and fails on the fault that it is there for."""

import re

import pytest
import torch

import tiny
from drafthead.inference.sampling.sampler import Sampler
from drafthead.inference.spec_decode import rejection as acceptance
from drafthead.targets.kv_cache.batch import HostBatch


@pytest.fixture
def audit(cli, toy_head):
    def run(*words):
        status, report, _ = cli(
            "audit", "--device", "cpu", "--head", toy_head, "--max-new-tokens", 16, *words
        )
        failed = re.findall(r"^FAILED +(.*?):", report, re.M)
        assert status == bool(failed)
        return failed, report

    return run


@pytest.mark.parametrize("words", [[], ["--acceptance", "ratio"], ["--dtype", "bfloat16"]])
def test_a_sound_engine_passes(audit, words):
    failed, report = audit(*words)
    assert (failed, report.count("\nok ")) == ([], 4)


def test_a_cache_that_commits_the_wrong_nodes(audit, monkeypatch):
    commit = HostBatch.commit

    def wrong(self, paths):
        # The probe's short path, as by a fault that shows only later.
        spared = self.sequences[0].length == 4
        commit(self, [path if spared else list(range(len(path))) for path in paths])

    monkeypatch.setattr(HostBatch, "commit", wrong)
    assert "node logits" in audit()[0]


def test_a_rule_that_accepts_too_much(audit, monkeypatch):
    monkeypatch.setitem(
        acceptance.RULES,
        "match",
        lambda tree, *rest: acceptance.match(tree, *rest)._replace(accepted=tree.tokens >= 0),
    )
    failed, report = audit()
    assert {"greedy output", "sampled distribution"} <= set(failed)
    assert re.search(r"first differs at token \d+, with a logit gap of", report)


def test_a_wrong_temperature(audit, monkeypatch):
    process = Sampler.process
    monkeypatch.setattr(Sampler, "process", lambda *arguments: process(*arguments) * 1.6)
    assert audit()[0] == ["sampled distribution"]


def test_a_head_on_other_weights_of_the_same_shape(audit, tmp_path):
    other = tiny.make_model(seed=5, vocab_size=12, max_position_embeddings=48).to(torch.float32)
    assert audit("--target", tiny.save(other, tmp_path))[0] == ["recorded τ"]


def test_a_distribution_too_flat_to_test_is_not_called_ok(cli, tmp_path):
    flat = tiny.save(tiny.make_model(vocab_size=2000, initializer_range=0.02), tmp_path)
    report = cli(
        "audit", "--device", "cpu", "--target", flat, "--max-new-tokens", 2, "--samples", 50
    )[1]
    assert "skipped sampled distribution" in report


def test_a_lossy_rule(audit):
    assert "acceptance rule" in audit("--acceptance", "typical")[0]
