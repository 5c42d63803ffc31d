"""Where the elements of a view lie in a copy of its base, and which array a view lies on."""

import random

import numpy as np
from gpud._adapters.layouts import Layout, translate
from gpud._remote.places import Place, Spans, layout_of


def some_view(dice, array):
    steps = [dice.choice([1, 1, 2, -1]) for _ in array.shape]
    cuts = [
        slice(dice.randrange(size), None, step)
        for size, step in zip(array.shape, steps, strict=True)
    ]
    return array[tuple(cuts)].transpose(dice.sample(range(array.ndim), array.ndim))


def test_a_view_of_a_copy_becomes_the_same_view_of_the_original():
    dice = random.Random(0)
    for _ in range(300):
        original = some_view(dice, np.arange(336).reshape(6, 7, 8))
        copy = original.copy(order=dice.choice("CFK"))
        view = some_view(dice, copy)
        view = view[0] if dice.random() < 0.3 else view
        made = Place.of(view, copy).on(original)
        assert np.array_equal(made, view)
        assert np.shares_memory(made, original)


def test_no_strides_describe_a_flat_view_of_rows_that_lie_apart():
    original = np.arange(12).reshape(3, 4)[:, :2]
    copy = original.copy()
    assert translate(*map(layout_of, (copy.reshape(-1), copy, original))) is None
    assert Place.of(copy.reshape(-1)[1::2], copy).on(original).tolist() == [1, 5, 9]


def test_the_array_around_some_addresses_is_found_if_there_is_one():
    dice, bounds = random.Random(0), {}
    spans = Spans(lambda key: Layout(bounds[key][0], (bounds[key][1] - bounds[key][0],), (1,), 1))
    for key in range(200):
        start = dice.randrange(1000)
        bounds[key] = start, start + dice.randrange(1, 60)
        spans.add(key)
        start = dice.randrange(1000)
        end = start + dice.randrange(1, 20)
        around = {each for each, (low, high) in bounds.items() if low <= start and end <= high}
        assert spans.around(start, end) in (around or {None})


def test_an_array_that_has_moved_is_found_at_its_new_place():
    starts = {"x": 0}
    spans = Spans(lambda key: Layout(starts[key], (8,), (1,), 1))
    spans.add("x")
    assert spans.around(2, 4) == "x"
    starts["x"] = 100
    assert (spans.around(2, 4), spans.around(102, 104)) == (None, "x")
    spans.discard("x")
    assert not spans
