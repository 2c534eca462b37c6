"""The GENEActiv reader."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from tests.device_files import write_geneactiv
from tests.readers.devices.helpers import make_random_samples, read_device_file


@pytest.mark.parametrize(
    "corrupt_page",
    [
        pytest.param(lambda page: page.replace(b"Time:2024", b"Time:2924"), id="wrong date"),
        pytest.param(lambda page: page[:-50] + b"?" + page[-49:], id="invalid digit"),
        pytest.param(lambda page: page[:-50] + page[-38:], id="missing sample"),
    ],
)
def test_a_corrupt_page_is_a_counted_gap(tmp_path, corrupt_page):
    samples = make_random_samples(1500)
    path = write_geneactiv(tmp_path / "a.bin", samples)
    # The temperature also gets a decimal comma. The first section is the header.
    sections = path.read_bytes().replace(b"21.5", b"21,5").split(b"Recorded Data")
    sections[3] = corrupt_page(sections[3])
    path.write_bytes(b"Recorded Data".join(sections))
    data = read_device_file(path)
    remaining_indices = np.r_[:600, 900:1500]
    assert data.lost == {"damaged pages": 1}
    assert_allclose(data.acceleration, samples[remaining_indices], atol=2e-3)
    assert_allclose(data.times_s, remaining_indices / 100, atol=1e-6)
    assert set(data.channels["temperature"]) == {21.5}
    assert set(data.channels["light"]) == {1600}
