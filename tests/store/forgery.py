"""Edits a log and mends its checksums, to reach the checks that lie behind them."""

import json

from robfast.store.formats import sealed


def forge(folder, old, new):
    (log,) = folder.glob("records-*")
    text = log.read_text()
    assert old in text
    lines = []
    checksum = 0
    for line in text.replace(old, new, 1).splitlines():
        lines.append(sealed(json.loads(line), checksum))
        checksum = lines[-1]["checksum"]
    log.write_text("".join(json.dumps(line) + "\n" for line in lines))
