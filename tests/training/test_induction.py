"""The first weights of a new head."""

import pytest
import torch
from drafts import Chains

import tiny
from drafthead.heads.checkpoint import load_head
from drafthead.heads.kinds import new_head
from drafthead.targets.loading.pretrained import load_target
from drafthead.training.init.induction import init_induction_heads

VOCAB = 200


@pytest.mark.parametrize("kv_heads", [2, 4])
def test_before_any_training_a_wired_head_continues_a_text_that_repeats(kv_heads):
    sizes = {"vocab_size": VOCAB, "hidden_size": 256, "initializer_range": 0.02}
    model = tiny.make_model(num_key_value_heads=kv_heads, **sizes)
    target = load_target(model)
    head = new_head("eagle3", target, VOCAB).bind(target)
    generator = torch.Generator().manual_seed(0)
    text = torch.randperm(VOCAB, generator=generator)[:30].tolist() * 2

    def num_right():
        chains = Chains(head, target, text)
        return sum(chains.at(root, 1)[0] == [text[root + 1]] for root in range(32, 57))

    assert num_right() <= 1
    tokens = torch.randint(VOCAB, [30, 60], generator=generator)
    states = model(tokens, output_hidden_states=True).hidden_states
    taps = torch.cat([states[tap] for tap in head.config.taps], -1).flatten(0, 1)
    head.calibrate(taps)
    init_induction_heads(head, target, taps, tokens.flatten(), torch.ones(VOCAB), seed=0)
    assert num_right() >= 16


def test_a_run_wires_a_new_head_unless_told_not_to(train):
    def first_query_is_its_key(*keys):
        out = train(f"run{len(keys)}", "train.max_steps=1", "train.learning_rate=1e-9", *keys)
        attention = load_head(out).head.layers[0].self_attn
        return torch.allclose(attention.q_proj.weight[0], attention.k_proj.weight[0])

    assert first_query_is_its_key()
    assert not first_query_is_its_key("train.wiring=false")


def test_the_mlp_has_the_width_that_is_asked_for(train):
    first = train("first", "train.max_steps=1", "head.intermediate_size=24")
    assert load_head(first).head.layers[0].mlp.up_proj.out_features == 24
    other = "train.max_steps=1", "head.intermediate_size=16"
    assert "has 24. Leave the key out" in train("more", *other, f"head.init={first}", status=1)
    assert "takes no head.intermediate_size" in train("mtp", *other, "head.kind=mtp", status=1)
