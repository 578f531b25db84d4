import re
from pathlib import Path

import robfast

ROOT = Path(__file__).parents[1]


def test_the_example_of_an_attack_beats_a_few_steps_of_pgd():
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/own-attack.md").read_text(), re.S)
    exec(code, names := {"__name__": "__main__"})
    result, data = names["result"], (names["images"][:100], names["labels"][:100])
    weak = robfast.evaluate(names["bundled"].model(), *data, 0.1, robfast.PGD(steps=2))
    assert result.robust_accuracy < weak.robust_accuracy
    assert set(result.backwards[1:][result.robust[1:]].tolist()) == {9 * 3 + 15}


def test_links_lead_to_files():
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        for target in re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name}: {target}"
