"""Checks and times training, for check.py."""

import math
import random
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor

from drafthead.benchmarks.gpu import bench
from drafthead.benchmarks.gpu.report import Report
from drafthead.cli import main as drafthead
from drafthead.evaluation.timing import seconds
from drafthead.heads.base import Head
from drafthead.heads.checkpoint import load_head
from drafthead.inference.cuda.capture import count_waits
from drafthead.targets.backends.base import Backend
from drafthead.targets.backends.select import choose_backend
from drafthead.training.data.collate import Batch, batch_order, collate
from drafthead.training.data.generation.local_teacher import LocalTeacher
from drafthead.training.data.store import Example
from drafthead.training.init.new_head import prepare_head
from drafthead.training.objective.kernels import (
    gradient_error,
    gradient_tolerance,
    gradients,
    prepare_for_device,
)
from drafthead.training.objective.optimizer import make_optimizers
from drafthead.training.objective.unroll import REFERENCE_KERNELS
from drafthead.training.plan import Plan
from drafthead.training.recipe import Recipe, load_recipe

T = TypeVar("T")


def _generate_data(report: Report, backend: Backend, recipe: Recipe) -> list[Example]:
    data = recipe.data
    rng = random.Random(0)
    teacher = LocalTeacher(backend, (), data.batch_size, data.max_length)
    lengths = [rng.randint(1, data.max_new_tokens // 2) for _ in range(data.batch_size)]
    prompts = bench.random_prompts(backend.target, lengths)
    teacher.answer(prompts, 3, 0, rng, math.inf)  # warms up
    started = time.perf_counter()
    examples = list(teacher.answer(prompts, data.max_new_tokens, 0, rng, math.inf).values())
    rate = len(examples) * data.max_new_tokens / (time.perf_counter() - started)
    report.record("generating", {"batch_size": data.batch_size, "tokens_per_second": rate})
    return examples


def _online_batch(backend: Backend, examples: list[Example], taps: tuple[int, ...]) -> Batch:
    texts = [example.tokens[:-1].tolist() for example in examples]
    all_states = backend.hidden_states(texts, taps)
    pairs = zip(examples, all_states, strict=True)
    return collate(
        [replace(example, states=states.clone()) for example, states in pairs], backend.target
    )


def _update(head: Head, optimizers: list[torch.optim.Optimizer], found: Sequence[Tensor]) -> None:
    for weight, gradient in zip(head.parameters(), found, strict=True):
        weight.grad = gradient
    torch.nn.utils.clip_grad_norm_(head.parameters(), 1.0)
    for optimizer in optimizers:
        optimizer.step()
    head.zero_grad()


def _timed(device: torch.device, function: Callable[..., T], *arguments: object) -> tuple[T, float]:
    results = []
    elapsed = seconds(lambda: results.append(function(*arguments)), device)
    return results[0], elapsed


def train(report: Report) -> None:
    device = report.device
    target = bench.stage_target(device)
    backend = choose_backend(target)
    # A random head would follow hardly any draft, and so look faster than a trained one.
    keys = ["train.follow_top=0", "train.precision=bfloat16", "train.learning_rate=1e-4"]
    if report.on_gpu:
        keys += ["data.max_new_tokens=256"]
    else:
        keys += ["data.max_new_tokens=12", "data.batch_size=6", "train.batch_tokens=30"]
    head, recipe, *_ = prepare_head(load_recipe(None, keys, target=target.name), target)
    examples = _generate_data(report, backend, recipe)
    bench.free_memory()

    kernels = prepare_for_device(head, target, recipe.train)
    optimizers = make_optimizers(head, recipe.train)
    order = batch_order([example.anchors for example in examples], recipe.train.batch_tokens, 0)
    rates: dict[str, list[float]] = defaultdict(list)
    errors = []
    peaks = []
    for _ in range(10 if report.on_gpu else 2):
        taken = [examples[index] for index in next(order)]
        if report.on_gpu:
            torch.cuda.reset_peak_memory_stats()
        batch, reading = _timed(device, _online_batch, backend, taken, head.config.taps)
        found, passing = _timed(device, gradients, head, recipe.train, batch, kernels)
        if report.on_gpu:
            peaks.append(torch.cuda.max_memory_allocated())
        expected, passing_plainly = _timed(
            device, gradients, head, recipe.train, batch, REFERENCE_KERNELS
        )
        errors.append(gradient_error(found, expected))
        finite = all(gradient.isfinite().all() for gradient in found)
        report.require("gradients are finite", finite)
        _, updating = _timed(device, _update, head, optimizers, found)
        del found, expected
        tokens = len(batch.anchors)
        rates["online"].append(tokens / (reading + passing + updating))
        rates["stored_states"].append(tokens / (passing + updating))
        rates["stored_states_plain_pass"].append(tokens / (passing_plainly + updating))
    report.record(
        "training_tokens_per_second", {name: statistics.median(rates[name]) for name in rates}
    )

    report.record("planned_memory_gb", Plan.of(recipe, head, target, None, 1, 1).total / 1e9)
    worst = float(torch.tensor(errors).max())
    if report.on_gpu:  # a CPU has only the plain pass
        report.record("peak_memory_gb", max(peaks) / 1e9)
        report.record("worst_gradient_error", worst)
    report.require_on_gpu(
        "gradients are near the plain pass's",
        lambda: worst <= gradient_tolerance(recipe.train, device),
    )
    one_pass = partial(gradients, head, recipe.train, batch, kernels)
    report.require_on_gpu("a pass never waits for the device", lambda: count_waits(one_pass) == 0)


def learn(report: Report) -> None:
    keys = ["dtype=bfloat16", "train.evaluations=1", "data.held_out=4", "data.max_new_tokens=16"]
    if report.on_gpu:
        keys += ["train.max_steps=100"]
    else:
        keys += ["--cpu", "train.max_steps=6", "data.tokens=300"]
    with tempfile.TemporaryDirectory() as folder:
        model = str(Path(folder, "target"))
        head = str(Path(folder, "head"))
        config = bench.tiny_config(vocab_size=16)
        target = bench.random_target(config, torch.device("cpu"), torch.bfloat16)
        target.model.save_pretrained(model)
        status = drafthead(["train", "--target", model, "--out", head, *keys])
        report.require("drafthead train passes", status == 0)
        report.record("acceptance_length", load_head(head).provenance["held_out_tau"])
        options = ["--device", report.device.type, "--dtype", "bfloat16", "--max-new-tokens", "8"]
        status = drafthead(["audit", "--head", head, "--samples", "50", *options])
        report.require("drafthead audit passes", status == 0)
