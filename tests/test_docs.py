import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
EXAMPLES = {
    page.name: "\n".join(blocks)
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if (blocks := re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL))
}


@pytest.mark.parametrize("page", EXAMPLES)
def test_a_pages_examples_run_in_order(page):
    names = {}
    exec(EXAMPLES[page], names)
    if page == "README.md":
        draws = names["mcmc"].get_samples()["coupling"]
        assert (draws.mean() - 0.4).abs() < 4 * draws.std()
