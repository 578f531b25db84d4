"""Random calls of the extension, valid and not. `make sanitize` runs them under ASan and UBSan,
which is why they import no torch."""

import os
from contextlib import suppress
from importlib import import_module

import numpy as np
import pytest

core = import_module(os.environ.get("ROBFAST_CORE", "robfast._core"))
COMMAND = np.dtype(core.COMMAND_FIELDS)
WILD_INTEGERS = [-(2**31), -1, 0, 1, 7, 64, 2**16, 2**31 - 1]
WILD_FLOATS = [np.nan, np.inf, -np.inf, -1, 0, 1e-45, 3e38]
COLUMNS = len(core.Stat) + len(core.Measure)
EPS = 0.125
STARTS = [move for move in core.Move if core.Move.CLEAN <= move <= core.Move.SHELF]
REFUSALS = ValueError, IndexError

seeds = pytest.mark.parametrize("seed", range(8))


def pick(rng, options):
    return list(options)[rng.integers(len(options))]


def step(state, gradient, words, threads=2):
    stats = np.empty((len(words), COLUMNS), np.float32)
    core.step(state, gradient, words, 1, threads, stats)
    return stats


def new_state(rng, shelves, slots, length):
    return rng.integers(0, 9, (core.Plane.SHELF + shelves, slots, length)).astype(np.float32) / 8


def command_table(rng, slots, height, width):
    table = np.zeros(slots, COMMAND)
    for name in ("slot", "seat", "row"):
        table[name] = rng.permutation(slots)
    for name, end in (("move", len(core.Move)), ("rule", len(core.Rule)), ("shelf", 2)):
        table[name] = rng.integers(0, end, slots)
    table["norm"], table["support"] = rng.integers(0, 3, (2, slots))
    table["emptied_top"], table["emptied_left"] = rng.integers(
        0, [height + 1, width + 1], (slots, 2)
    ).T
    table["loss"] = rng.normal(size=slots)
    table["flags"] = rng.integers(0, 1 << len(core.Flag), slots) & ~int(core.Flag.SAVE)
    table["height"], table["width"], table["high"] = height, width, 1
    table["top"], table["bottom"] = np.sort(rng.integers(0, height + 1, (2, slots)), 0)
    table["left"], table["right"] = np.sort(rng.integers(0, width + 1, (2, slots)), 0)
    table["eps"] = table["radius"] = EPS
    for name in ("size", "inertia", "noise", "beta_scale"):
        table[name] = rng.choice([0, EPS], slots)
    return table


@seeds
def test_a_command_table_is_refused_or_stays_in_its_slots(seed):
    rng, refused = np.random.default_rng(seed), 0
    for _ in range(300):
        slots, channels, height, width = rng.integers(2, 6), *rng.integers(1, [4, 9, 40])
        state = new_state(rng, 2, slots, channels * height * width)
        table = command_table(rng, slots, height, width)[1:]
        for name in rng.choice(COMMAND.names, rng.integers(3)):
            table[name][0] = pick(rng, WILD_INTEGERS if COMMAND[name].kind == "i" else WILD_FLOATS)
        gradient = rng.choice([-1, 0, 2, np.nan, np.inf], state.shape[1:]).astype(np.float32)
        before = state.copy()
        try:
            step(state, gradient, table.view(np.int32).reshape(len(table), -1))
        except ValueError:
            refused += 1
            assert np.array_equal(state, before)
            continue
        idle = np.setdiff1d(range(slots), table["slot"])
        assert np.array_equal(state[: core.Plane.SHELF, idle], before[: core.Plane.SHELF, idle])
        assert np.array_equal(state[core.Plane.CLEAN], before[core.Plane.CLEAN])
    assert 30 < refused < 200


def random_plan(rng, boundary=core.Boundary.NONE):
    squares, has_checkpoints = rng.random() < 0.2, rng.random() < 0.5
    steps = [
        core.Step(
            *(rng.uniform(0, 2), 1.0, pick(rng, [0, 0.5]), pick(rng, [0, 1])),
            pick(rng, [-np.inf, -np.inf, -1]),
            pick(rng, core.Judge) if i else core.Judge.MARGIN,
            bool(rng.integers(2)),
            bool(has_checkpoints and rng.integers(2)),
            *rng.choice([0, 0, 0.5], 3),
        )
        for i in range(rng.integers(1, 8))
    ]
    start = pick(rng, STARTS)
    later = core.Switch(rng.random(), pick(rng, core.Rule), rng.random())
    kind = squares, coin(rng), later, boundary, rng.random() < 0.2, rng.random() < 0.2
    return core.Plan(steps, start, pick(rng, core.Rule), 1, -np.inf, 0.25, *kind)


def coin(rng):
    return bool(rng.integers(2))


def random_runs(rng, classes):
    shelves = rng.permutation(2)[: rng.integers(1, 3)].tolist()
    return [
        (
            random_plan(rng),
            int(rng.integers(3)),
            int(rng.integers(classes)),
            s,
            s,
            -np.inf,
            1,
            0,
            None,
        )
        for s in shelves
    ]


def random_output(rng, rows, classes):
    values = rng.normal(size=(rows, classes + 1)).astype(np.float32)
    values[rng.random(values.shape) < 0.03] = pick(rng, WILD_FLOATS)
    return values[:, 1:].copy(), values[:, 0].copy()


def begin(scheduler, rng, sample_slot, classes):
    while True:
        try:
            return scheduler.begin(sample_slot, random_runs(rng, classes))
        except ValueError as error:
            if "no earlier run has filled" not in str(error):
                raise


@seeds
def test_random_runs_end_with_every_pass_counted_and_in_the_ball(seed):
    rng, slots, classes = np.random.default_rng(seed), 5, 3
    norm, order = [*zip(core.Norm, [np.inf, 2, 1], strict=True)][seed % 3]
    problem = core.Problem(classes, 2, 3, norm, EPS, 0, 1, 1, pick(rng, [0, 0.1]), seed)
    scheduler, state = core.Scheduler(slots, slots, 2, problem), new_state(rng, 2, slots, 12)
    stats, passes = np.empty((0, COLUMNS), np.float32), np.zeros(slots, int)
    lists_left = dict.fromkeys(range(slots), 12)
    for sample_slot in lists_left:
        scheduler.admit(sample_slot, sample_slot, sample_slot % classes)
        begin(scheduler, rng, sample_slot, classes)
    while lists_left:
        step(state, state[0, :0], scheduler.start_runs())
        kind = pick(rng, [kind for kind in core.BatchKind if scheduler.waiting()[kind]])
        (rows, _, _, sample_slots), _ = scheduler.select(kind, int(rng.integers(1, 5)))
        if rng.random() < 0.1:
            scheduler.put_back()
            continue
        np.add.at(passes, sample_slots, 1)
        changes = state.reshape(-1, 12)[rows].astype(float) - state[core.Plane.CLEAN, sample_slots]
        assert np.linalg.norm(changes, order, 1).max() <= EPS
        if kind == core.BatchKind.VERIFY:
            settled = rng.random(len(rows)) < 0.2
            ended = [sample_slot for sample_slot, _ in scheduler.resume(settled)] + sample_slots[
                settled
            ].tolist()
        else:
            scheduler.absorb(stats)
            outcomes, words = scheduler.observe(*random_output(rng, len(rows), classes))
            stats = step(state, random_output(rng, len(rows), 12)[0], words)
            ended = [sample_slot for sample_slot, _ in outcomes]
        for sample_slot in ended:
            lists_left[sample_slot] -= 1
            if lists_left[sample_slot]:
                begin(scheduler, rng, sample_slot, classes)
            else:
                del lists_left[sample_slot]
    assert [scheduler.counts(sample_slot)[0] for sample_slot in range(slots)] == passes.tolist()
    assert scheduler.spare_slots() == slots


@seeds
def test_calls_in_any_order_give_only_commands_that_fit_the_state(seed):
    rng, commands = np.random.default_rng(seed), 0

    def number():
        return pick(rng, WILD_INTEGERS) if rng.random() < 0.1 else int(rng.integers(3))

    for _ in range(30):
        scheduler = core.Scheduler(
            4,
            pick(rng, [3, 4]),
            3,
            core.Problem(3, 2, 3, pick(rng, core.Norm), EPS, 0, 1, 1, 0, seed),
        )
        for call in rng.integers(8, size=200):
            rows, table = int(rng.integers(3)), None
            with suppress(*REFUSALS):
                if call == 0:
                    scheduler.admit(number(), number(), number())
                elif call == 1:
                    plan = random_plan(
                        rng, pick(rng, core.Boundary) if coin(rng) else core.Boundary.NONE
                    )
                    radius = 1 if coin(rng) else pick(rng, WILD_FLOATS)
                    run = (
                        plan,
                        number(),
                        number(),
                        number(),
                        number(),
                        -np.inf,
                        radius,
                        number(),
                        None,
                    )
                    scheduler.begin(number(), [run])
                elif call == 2:
                    table = scheduler.start_runs()
                elif call == 3:
                    scheduler.select(pick(rng, core.BatchKind), rows)
                elif call == 4:
                    _, table = scheduler.observe(*random_output(rng, rows, pick(rng, [3, 3, 2])))
                elif call == 5:
                    scheduler.resume(rng.random(rows) < 0.5, coin(rng))
                elif call == 6:
                    scheduler.absorb(np.zeros((rows, COLUMNS), np.float32))
                else:
                    scheduler.put_back()
                    scheduler.counts(number())
                    scheduler.best_loss(number())
            if table is not None:
                core.check_commands(table, core.Plane.SHELF + 3, 4, 6, rows)
                commands += len(table)
    assert commands > 30


@seeds
def test_a_convolution_of_any_size_is_refused_or_writes_its_output(seed):
    rng, panel, done = np.random.default_rng(seed), core.PANEL, 0
    for _ in range(60):
        count, inputs, outputs, height, width, size, stride = rng.integers(
            1, [12, 5, 60, 9, 9, 5, 4]
        )
        spread, is_winograd = pick(rng, [1, 1, 2]), bool(coin(rng))
        if is_winograd:
            inputs, outputs, size, stride, spread = (
                panel * inputs,
                panel * (1 + outputs % 5),
                3,
                1,
                1,
            )
        window = list(map(int, [size, stride, rng.integers(size), spread, rng.integers(spread)]))
        depth, taps = -(-outputs * spread**2 // panel) * panel, 36 if is_winograd else size * size
        source = np.ones((count, height, width, inputs), np.float32).transpose(0, 3, 1, 2)
        out = np.full((count, *rng.integers(1, 9, 2), outputs), np.nan, np.float32)
        weights, bias = np.zeros(depth * taps * inputs, np.float32), np.ones(depth, np.float32)
        given = [source, out.transpose(0, 3, 1, 2), weights, bias, *window, 2]
        if is_spoilt := rng.random() < 0.3:
            at = rng.integers(len(given))
            given[at] = given[at][:-1] if at < 4 else pick(rng, [-1, 2**20, 2**31 - 1])
        packed = *given[2:4], given[4:9], is_winograd
        arguments = *given[:2], packed, given[9], int(rng.integers(core.INSTRUCTION_SETS))
        if is_spoilt:
            with pytest.raises(ValueError, match="do not fit"):
                core.convolve(*arguments)
        else:
            core.convolve(*arguments)
            assert (out == 1).all()
            done += 1
    assert done > 20


def random_layer(rng, shapes, is_last):
    """Of ones and zeros, and with any source and addend, so that many do not fit."""
    source = len(shapes) - 2 if rng.random() < 0.8 else int(rng.integers(-2, len(shapes)))
    takes = shapes[min(source + 1, len(shapes) - 1)]
    operation = core.Operation.CONVOLVE
    if source >= 0 and not is_last:
        operation = pick(rng, list(core.Operation))
    is_convolution = operation == core.Operation.CONVOLVE
    keeps = operation == core.Operation.COPY or coin(rng)
    sides = takes[1:] if keeps else map(int, rng.integers(1, 7, 2))
    gives = (core.PANEL * int(rng.integers(1, 3)) if is_convolution else takes[0], *sides)
    size = int(rng.integers(1, 4))
    window = [size, int(rng.integers(1, 3)), int(rng.integers(size)), 1, 0]

    def packed(inputs, outputs):
        depth = -(-outputs // core.PANEL) * core.PANEL
        weights = np.ones(depth * size * size * inputs, np.float32)
        return weights, np.zeros(depth, np.float32), window, False

    is_plain = is_last or operation == core.Operation.MAXIMUM
    addends = [n for n, shape in enumerate(shapes[1:]) if shape == gives and not is_plain]
    shapes.append(gives)
    return core.Layer(
        *(operation, source, int(pick(rng, [core.NOTHING, *addends])), takes, gives, window),
        [packed(takes[0], gives[0]), packed(gives[0], takes[0])] if is_convolution else None,
        *[np.ones(takes[0], np.float32) if keeps else None] * 2,
        core.Activation.NONE if is_plain else pick(rng, list(core.Activation)),
        (0, pick(rng, [6, np.inf]), 0, False),
        np.ones(gives[0], np.float32),
    )


@seeds
def test_a_network_of_any_layers_is_refused_or_stays_in_its_memory(seed):
    rng, done = np.random.default_rng(seed), 0
    for _ in range(60):
        shapes, depth = [tuple(map(int, rng.integers(1, 7, 3)))], rng.integers(1, 6)
        try:
            network = core.Network(
                [random_layer(rng, shapes, i == depth) for i in range(depth + 1)]
            )
            rows = rng.integers(3, size=rng.integers(1, 20))
            outputs = np.full((len(rows), *shapes[-1]), np.nan, np.float32)
            gradient = np.full((len(rows), *shapes[0]), -0.123, np.float32)
            widths = rng.random(len(rows), np.float32)
            saved = np.empty(len(rows) * network.saved_size, np.float32)
            images, where = np.ones((3, *shapes[0]), np.float32), (2, done % core.INSTRUCTION_SETS)
            network.forward(images, rows, outputs, widths, saved, *where)
        except ValueError:
            continue
        network.backward(np.ones_like(outputs), rows % len(rows), gradient, widths, saved, *where)
        assert not (gradient == np.float32(-0.123)).any()
        with pytest.raises(ValueError, match="do not fit"):
            network.forward(images, rows + 3, outputs, widths, saved, *where)
        done += 1
    assert done > 10


@seeds
def test_soft_slopes_of_any_size_are_refused_or_write_their_output(seed):
    rng, done = np.random.default_rng(seed), 0
    for _ in range(60):
        count, channels, height, width, *sides = rng.integers(1, [3, 20, 9, 9, 9, 9])
        shape, is_pooling = (count, height, width, channels), coin(rng)
        x, out = rng.normal(size=shape).astype(np.float32), np.full(shape, 9e9, np.float32)
        x[rng.random(shape) < 0.05] = pick(rng, WILD_FLOATS)
        widths = rng.choice([0, 1], count).astype(np.float32)
        if is_pooling:
            window = [tuple(rng.integers(least, 4, 2).tolist()) for least in (1, 1, 0)]
            gradient = np.ones((count, *sides, channels), np.float32)
            arrays, rest = [x, gradient, out, widths, np.ones(channels, np.float32)], window
        else:
            arrays, rest = [x, out, widths, np.ones(width, np.float32)], [coin(rng)]
        kernel = core.share_among_windows if is_pooling else core.sigmoid_slope
        if rng.random() < 0.3:
            at = rng.integers(len(arrays))
            arrays[at] = arrays[at][:-1]
            with pytest.raises(ValueError, match="do not fit"):
                kernel(*arrays, *rest, 2)
        else:
            kernel(*arrays, *rest, 2)
            assert not (out > 100).any()
            done += 1
    assert done > 20
