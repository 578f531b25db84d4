"""Takes over an earlier result, so that only its survivors are attacked."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from robfast.attacks.run import Note
from robfast.engine.job import Record
from robfast.errors import InputError
from robfast.results.identity import PIXEL_KEYS, differences
from robfast.results.ledger import finished_folder


class Earlier:
    def __init__(self, path: Path, identity: dict[str, Any]) -> None:
        self.folder, self.keeps_images = finished_folder(path), identity["images"]
        theirs = self.folder.identity
        if changed := differences(identity, theirs, ("weights", "data", *PIXEL_KEYS)):
            raise InputError(f"{path} is of another model or other data ({changed})")
        if theirs["eps"] > identity["eps"]:
            raise InputError(
                f"{path} has the larger eps {theirs['eps']:g}, so its successes do not count"
            )
        if self.keeps_images and not theirs["images"]:
            raise InputError(f"{path} has no adversarial images, so leave them out here too")

    def is_settled(self, index: int) -> bool:
        return self.folder.records[index].verdict != "robust"

    def settled(self, index: int) -> Record:
        image = self.folder[index] if self.keeps_images and index in self.folder else None
        return replace(self.record(index), adversarial=image)

    def record(self, index: int) -> Record:
        """Without its audit, which was of the earlier attack."""
        record = self.folder.records[index]
        return replace(record, notes=record.notes - {Note.AUDITED, Note.AUDIT_SURVIVED})
