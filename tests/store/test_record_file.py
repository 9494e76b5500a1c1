import numpy as np

from d3ds.store.records import RecordFile


def test_it_behaves_as_a_list_whatever_a_crash_has_torn(tmp_path):
    file, expected = RecordFile(tmp_path / "a.bin", np.dtype("<u4")), []
    generator = np.random.default_rng(0)
    assert (file.read(0).tolist(), file.mapped().tolist(), file.shorten(0)) == ([], [], False)
    for _ in range(200):
        index, count, torn = generator.integers([len(expected) + 3, 4, 4]).tolist()
        if generator.random() < 0.2:
            file.shorten(index)
            del expected[index:]
            continue
        values = generator.integers(1, 99, count).astype("<u4")
        with file.path.open("ab") as raw:
            raw.write(b"\xff" * torn)
        file.write_at(index, values.tobytes())
        expected = [*expected, 0, 0][:index] + values.tolist()
        assert file.mapped().tolist() == expected
        assert file.read(count, index).tolist() == expected[count:][:index]
