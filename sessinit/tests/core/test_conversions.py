import numpy as np
import pytest

from sessinit.core.conversions import ChannelsLast, Concat, Flip, Reorder, Reshape, Stack, Transpose


@pytest.mark.parametrize(
    ("conversion", "count"),
    [
        (Transpose((1, 2, 0)), 1),
        (Reshape((12, 4)), 1),
        (Reorder(0, (1, 2, 0)), 1),
        (ChannelsLast(2), 1),
        (Flip((0, 1)), 1),
        (Concat(1), 3),
        (Stack(), 2),
    ],
)
def test_a_conversion_knows_its_shape_and_its_inverse(conversion, count):
    arrays = list(np.arange(48.0 * count).reshape(count, 6, 2, 4))
    result, shapes = conversion.apply(*arrays), [(6, 2, 4)] * count
    assert result.shape == conversion.output_shape(*shapes)
    np.testing.assert_array_equal(conversion.undo(result, shapes), arrays)
