"""What must hold for every registered kind of head, the docs' example included."""

import copy
import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import tiny
from drafthead.heads.checkpoint import load_head, save_head
from drafthead.heads.kinds import build_head
from drafthead.heads.registry import BUILT_IN, REGISTERED
from drafthead.inference import Engine
from drafthead.inference.spec_decode.select import head_drafter
from drafthead.targets.kv_cache.batch import HostBatch
from drafthead.targets.kv_cache.cache import KVSequence
from drafthead.targets.kv_cache.layout import causal
from drafthead.targets.loading.pretrained import load_target
from drafthead.training.data.collate import collate
from drafthead.training.data.store import Example
from drafthead.training.objective.losses import Objective
from drafthead.training.objective.optimizer import make_optimizers
from drafthead.training.objective.unroll import unroll
from drafthead.training.recipe import TrainRecipe

exec(
    re.search(
        r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs/heads.md").read_text(), re.S
    )[1],
    {"__name__": __name__},
)

VARIANTS = {kind: (kind, {}) for kind in (*BUILT_IN, *REGISTERED)} | {
    "eagle3.1": (
        "eagle3",
        {"tap_norm": "each", "norm_output": True, "num_layers": 2, "taps": (0, 1, 2, 4)},
    ),
    "eagle3 without norm": ("eagle3", {"tap_norm": "none"}),
    "mtp for each depth": ("mtp", {"modules": 3}),
    "dflash with a bias": ("dflash", {"previous_token_rank": 8}),
}
# These differ from the others in their masks alone. A window of 2 also hides a draft's own first
# steps.
WINDOWS = {
    "eagle3, window": ("eagle3", {"sliding_window": 2}),
    "eagle3, one layer's window": (
        "eagle3",
        {"num_layers": 2, "sliding_window": 4, "full_attention_layers": [0]},
    ),
    "eagle, window": ("eagle", {"sliding_window": 3}),
    "mtp for each depth, window": ("mtp", {"modules": 3, "sliding_window": 3}),
    "dflash, window": ("dflash", {"sliding_window": 5}),
    "dflash, causal": ("dflash", {"causal_layers": "all"}),
    "dspark, mixed": (
        "dspark",
        {"sliding_window": 4, "full_attention_layers": [1], "causal_layers": "sliding"},
    ),
}
also_with_windows = pytest.mark.parametrize("head", VARIANTS | WINDOWS, indirect=True)
DEPTH = 3
MODEL = tiny.make_model("yarn")
TARGET = load_target(MODEL)
RECIPE = TrainRecipe(depth=DEPTH, depth_decay=0.5, follow_top=0, learning_rate=0.01)


@pytest.fixture(params=VARIANTS)
def head(request):
    kind, options = (VARIANTS | WINDOWS)[request.param]
    head = tiny.random_head(MODEL, kind, **options)
    scaled = build_head(
        replace(head.config, layer=replace(head.config.layer, rope_parameters=tiny.YARN))
    )
    scaled.load_state_dict(head.state_dict())
    return scaled.bind(TARGET)


def example(head, tokens, start):
    """From one plain forward, independent of the data writer."""
    output = MODEL(torch.tensor([tokens[:-1]]), output_hidden_states=True)
    log_probs, ids = output.logits[0, start - 1 :].log_softmax(-1).topk(48)
    states = torch.cat([output.hidden_states[tap][0] for tap in head.config.taps], -1)
    return Example(torch.tensor(tokens), start, ids, log_probs, states)


def by_anchor(head, examples):
    """{(anchor, depth): logits} from training's schedule."""
    levels = unroll(head, collate(examples, TARGET), DEPTH)
    return {
        (int(a), level.depth): row
        for level in levels
        for a, row in zip(level.anchors, level.logits, strict=True)
    }


TEXT, OTHER = [7, 3, 9, 14, 2, 30, 21, 5, 11, 40, 8, 19], [4, 4, 17, 6, 33, 1, 25]


@torch.no_grad()
@pytest.mark.parametrize("start", [1, 4])
@also_with_windows
def test_training_logits_equal_drafting_logits_at_every_depth(head, start):
    mine = example(head, TEXT, start)
    trained = by_anchor(head, [mine])
    drafter = head_drafter(copy.deepcopy(head).freeze(torch.float32), TARGET)
    sequence = KVSequence.alone(32)
    drafter.prefill(sequence, TEXT[: start + 1], mine.states[None, :start])
    root = start
    for accepted in 1, 3, 1:
        level = drafter.begin(HostBatch([sequence]), torch.tensor([TEXT[root]]))
        logits = level.logits[0, 0]
        visible = torch.zeros(1, 2, 0, dtype=torch.bool)
        for depth in range(min(DEPTH, len(TEXT) - root - 1)):
            # The true token as the second of two siblings, under the second of the level before.
            if depth:
                visible = torch.cat([visible[:, [1, 1]], torch.eye(2, dtype=torch.bool)[None]], -1)
                parents = torch.full((1, 2), min(depth - 1, 1))
                tokens = torch.tensor([[0, TEXT[root + depth]]])
                level = drafter.extend(level, tokens, parents, visible)
                logits = level.logits[0, 1]
            torch.testing.assert_close(logits, trained[root - start, depth], atol=1e-4, rtol=1e-4)
        emitted = torch.tensor([TEXT[root + 1 : root + 1 + accepted]])
        states = mine.states[None, root : root + accepted]
        drafter.commit(HostBatch([sequence]), emitted, states, [accepted])
        root += accepted


@torch.no_grad()
def test_each_prediction_is_held_to_the_targets_view_of_that_very_token(head):
    examples, expected, first = [example(head, OTHER, 2), example(head, TEXT, 4)], 0, 0
    batch = collate(examples, TARGET)
    states = {
        (int(a), lv.depth): s
        for lv in unroll(head, batch, DEPTH)
        for a, s in zip(lv.anchors, lv.state, strict=True)
    }
    logits = by_anchor(head, examples)
    for text, start in (OTHER, 2), (TEXT, 4):
        for root in range(start, len(text) - 1):
            for depth in range(min(DEPTH, len(text) - root - 1)):
                fresh = MODEL(torch.tensor([text[: root + depth + 1]]), output_hidden_states=True)
                p, key = fresh.logits[0, -1].softmax(0)[head.vocab], (first + root - start, depth)
                taps = torch.cat([fresh.hidden_states[tap][:, -1] for tap in head.config.taps], -1)
                log_q = logits.pop(key).log_softmax(0)
                token_loss = -(p * log_q).sum()
                expected += 0.5**depth * head.loss(token_loss[None], states[key][None], taps)[0]
                if head.config.kind == "dspark":
                    features = torch.cat(
                        [head.norm(states[key]), head.markov_w1.weight[text[root + depth]]]
                    )
                    chance, accepted = (
                        head.confidence(features)[0].sigmoid(),
                        torch.minimum(p, log_q.exp()).sum(),
                    )
                    expected -= 0.5**depth * (
                        accepted * chance.log() + (1 - accepted) * (1 - chance).log()
                    )
        first += len(text) - start - 1
    assert not logits
    torch.testing.assert_close(Objective(head, RECIPE)(batch), expected, atol=1e-3, rtol=1e-4)


@torch.no_grad()
def test_no_sight_of_future_tokens_or_states(head):
    mine = example(head, TEXT, 2)
    before, root = by_anchor(head, [mine]), 5
    for depth in range(DEPTH):
        tokens, states = mine.tokens.clone(), mine.states.clone()
        tokens[root + depth + 1 :], states[root:] = 0, 1.0
        after = by_anchor(head, [replace(mine, tokens=tokens, states=states)])
        torch.testing.assert_close(after[root - 2, depth], before[root - 2, depth])
        assert not torch.allclose(after[root - 1, 0], before[root - 1, 0])


@also_with_windows
def test_a_packed_neighbour_changes_neither_loss_nor_gradient(head):
    examples = [example(head, TEXT, 4), example(head, OTHER[:3], 1), example(head, OTHER, 2)]
    objective, weights = Objective(head, RECIPE), list(head.parameters())
    together, apart = (
        objective(collate(examples, TARGET)),
        sum(objective(collate([e], TARGET)) for e in examples),
    )
    torch.testing.assert_close(together, apart)
    torch.testing.assert_close(
        *(torch.autograd.grad(loss, weights) for loss in (together, apart)), atol=1e-3, rtol=1e-3
    )


def test_an_overfitted_head_drafts_its_answer_almost_whole(head):
    head = build_head(replace(head.config, draft_vocab_size=48)).bind(TARGET)
    answer = tiny.reference(MODEL, [7, 3, 9], 25)
    batch, recipe = (
        collate([example(head, [7, 3, 9, *answer], 3)], TARGET),
        replace(RECIPE, loss="hard_ce", depth_decay=1),
    )
    optimizers, objective = (
        make_optimizers(head, replace(recipe, learning_rate=0.02)),
        Objective(head, recipe),
    )
    for _ in range(80):
        objective(batch).backward()
        for optimizer in optimizers:
            optimizer.step()
        head.zero_grad()
    engine = tiny.engine_with(
        MODEL, head_drafter(head.freeze(torch.float32), TARGET), nodes=DEPTH + 1
    )
    (completion,) = engine.generate([[7, 3, 9]], 25)
    assert completion.token_ids == answer
    assert completion.tau >= 3  # of at most 4


TABLES = {
    "dflash with a bias": {"previous_in.weight", "previous_out.weight"},
    "dspark": {"markov_w1.weight", "markov_w2.weight"},
    "dflash2": {f"candidate_selector.{side}_codebook" for side in ("predecessor", "successor")},
}


# The MLP is 48 wide and the states 32, so these sizes look like those of hidden matrices.
@pytest.mark.parametrize("vocab", [31, 32, 48])
@pytest.mark.parametrize("variant", VARIANTS)
def test_muon_gets_every_matrix_but_the_tables_of_tokens(variant, vocab):
    kind, options = VARIANTS[variant]
    config = tiny.random_head(MODEL, kind, **options).config
    head = build_head(replace(config, draft_vocab_size=vocab, own_outputs=1))
    muon = set(make_optimizers(head, RECIPE)[0].param_groups[0]["params"])
    left = {name for name, x in head.named_parameters() if x.ndim == 2 and x not in muon}
    assert left == {"own_rows.0", *TABLES.get(variant, ())}


def test_save_and_load_are_exact(head, tmp_path):
    save_head(head, tmp_path, {"note": 1})
    stored = load_head(tmp_path)
    assert (stored.head.config, stored.provenance) == (head.config, {"note": 1})
    examples = [example(head, TEXT, 4)]
    torch.testing.assert_close(
        by_anchor(stored.bind(TARGET), examples), by_anchor(head, examples), atol=0, rtol=0
    )


@pytest.mark.parametrize("nodes", [2, 8, 40])
def test_greedy_output_equals_generate(head, nodes, tmp_path):
    save_head(head, tmp_path, {})
    prompts = tiny.random_prompts(4)
    completions = Engine.from_pretrained(tmp_path, MODEL, tree_nodes=nodes).generate(
        prompts, 16, batch_size=3
    )
    assert tiny.ids(completions) == [tiny.reference(MODEL, prompt, 16) for prompt in prompts]


@torch.no_grad()
@also_with_windows
def test_a_ragged_batch_and_a_reused_prefix_draft_as_a_fresh_row_does(head):
    head.freeze(torch.float32)
    drafter, texts = head_drafter(head, TARGET), [TEXT[:9], OTHER]
    sequences = KVSequence.several([32, 32])
    for sequence, text in zip(sequences, texts, strict=True):
        decoy = [*text[:4], 0, 1, 2]
        drafter.prefill(sequence, decoy, example(head, decoy, 1).states[None])
        sequence.length = 3
        drafter.prefill(sequence, text, example(head, text, 1).states[None, 3:])

    def second_level(sequences, roots):
        first = drafter.begin(HostBatch(sequences), roots)
        mask = causal(len(roots), 1, roots.device)
        return drafter.extend(first, roots[:, None], torch.zeros_like(roots)[:, None], mask).logits

    together = second_level(sequences, torch.tensor([text[-1] for text in texts]))
    for row, text in enumerate(texts):
        alone = KVSequence.alone(32)
        drafter.prefill(alone, text, example(head, text, 1).states[None])
        expected = second_level([alone], torch.tensor(text[-1:]))[0]
        torch.testing.assert_close(together[row], expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_with_large_activations(head, dtype):
    batch = collate([replace(e := example(head, TEXT, 4), states=e.states * 1000)], TARGET)
    with torch.autocast("cpu", torch.bfloat16):
        assert Objective(head, RECIPE)(batch).isfinite()
    target = load_target(copy.deepcopy(MODEL).to(dtype))
    drafter = head_drafter(head.bind(target).freeze(dtype), target)
    with torch.no_grad():
        sequence = KVSequence.alone(32)
        drafter.prefill(sequence, TEXT, batch.states[None].to(dtype))
        root = torch.tensor([TEXT[-1:]])
        first = drafter.begin(HostBatch([sequence]), root[0])
        second = drafter.extend(first, root, root * 0, causal(1, 1, root.device))
    assert torch.cat([first.logits, second.logits]).isfinite().all()
    prompts = [[1, 2], [3]]
    assert [
        len(tokens)
        for tokens in tiny.ids(tiny.engine_with(target.model, drafter).generate(prompts, 8))
    ] == [8, 8]
