from pathlib import Path


def pytest_addoption(parser):
    parser.addoption("--picture", type=Path, help="where to save a picture of the notebook")
