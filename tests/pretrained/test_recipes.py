"""The page of Hugging Face recipes works as it is written, in a kernel that is not gpud's."""

import front_end
import pages


def test_the_recipes_print_what_the_page_shows(tmp_path):
    with front_end.starter(tmp_path) as start:
        pages.follow("docs/huggingface.md", tmp_path, start(name="python3"))
    assert (tmp_path / "adapter/adapter_model.safetensors").exists()
