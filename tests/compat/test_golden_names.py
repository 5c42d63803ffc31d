"""golden/names.txt lists exactly the names of gpud's that the golden files use."""

import stored


def test_the_golden_files_use_every_listed_name_and_no_other():
    lines = (stored.GOLDEN / "names.txt").read_text().splitlines()
    listed = {line for line in lines if line and not line.startswith("#")}
    files = [stored.read(path.stem) for path in stored.GOLDEN.glob("*.xz")]
    files.append((stored.GOLDEN / "parked-1.bin").read_bytes())
    assert set().union(*map(stored.names_in, files)) == listed
