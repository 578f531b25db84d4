"""The model, torch's flags and the random generators, as other threads see them."""

import copy
import pickle
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn

import robfast
from tests import toys

MODEL, IMAGES, LABELS, _ = toys.linear()
DRAWS = {"torch": lambda: torch.rand((), dtype=float).item(), "numpy": np.random.rand}
DRAWS["python"] = random.random


def test_calls_in_several_threads_leave_the_model_as_it_was():
    model = nn.Sequential(nn.BatchNorm2d(1), MODEL).train()
    job, before = (model, IMAGES, LABELS, 0.02), copy.deepcopy(model.state_dict())
    alone = robfast.evaluate(*job, tune="off").robust
    with ThreadPoolExecutor(4) as pool:
        calls = [pool.submit(f, *job, tune="off") for f in (robfast.evaluate, robfast.perturb) * 4]
    assert all(torch.equal(call.result().robust, alone) for call in calls[::2])
    assert model.training
    torch.testing.assert_close(model.state_dict(), before)


@pytest.mark.parametrize("name", DRAWS)
def test_another_threads_draws_are_not_rewound(name):
    drawn, is_over = [], threading.Event()

    def draw():
        while not is_over.wait(0.0005):
            drawn.append(DRAWS[name]())

    (thread := threading.Thread(target=draw)).start()
    robfast.evaluate(MODEL, [*zip(IMAGES, LABELS, strict=True)], eps=0.02)
    is_over.set()
    thread.join()
    drawn += [DRAWS[name]() for _ in range(100)]
    assert len(set(drawn)) == len(drawn) > 100


@pytest.mark.parametrize("name", DRAWS)
def test_the_models_own_draws_are_undone_beside_an_idle_thread(name):
    def next_draw(evaluate):
        torch.manual_seed(0), np.random.seed(0), random.seed(0)
        evaluate(lambda x: MODEL(x) + 0 * DRAWS[name](), IMAGES, LABELS, 0.02)
        return DRAWS[name]()

    with ThreadPoolExecutor(1) as pool:
        pool.submit(int)
        assert next_draw(robfast.evaluate) == next_draw(lambda *_: None)


def test_a_used_evaluator_can_be_pickled_and_copied():
    first = (evaluator := robfast.Evaluator(IMAGES, LABELS, 0.02, tune="frozen"))(MODEL)
    for other in (pickle.loads(pickle.dumps(evaluator)), copy.deepcopy(evaluator)):
        assert torch.equal(other(MODEL).robust, first.robust)
