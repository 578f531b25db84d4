"""What `audit` returns."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from uuid import uuid4

from msgspec import structs, to_builtins

from robfast.core.record import Record
from robfast.results.audit_text import is_loose, verdict_of, verdict_text
from robfast.results.result import Result, result_of
from robfast.store.audits import AUDIT_FILE, AUDIT_FOLDER, AuditRow, Bound, StoredAudit
from robfast.store.folder import Folder
from robfast.store.formats import sealed
from robfast.store.writers import FolderWriter, locked, write_json


def save(audit: StoredAudit, folder: Path) -> None:
    write_json(folder / AUDIT_FILE, sealed(to_builtins(audit)))


@dataclass(frozen=True, eq=False, repr=False)
class AuditReport:
    """What `audit` found. Printed, it gives each row, the verdict and the bound."""

    _audit: StoredAudit
    _result: Result
    _found: list[Record]  # that the result does not have yet

    @property
    def passed(self) -> bool:
        """Whether there is a bound, and no row failed. The bound says how much that shows."""
        return verdict_of(self._audit) == "passed"

    @property
    def bound(self) -> Bound | None:
        """None where AutoAttack does not apply."""
        return self._audit.bound

    @property
    def rows(self) -> dict[str, AuditRow]:
        """Each check, by name."""
        return {row.name: row for row in self._audit.rows}

    @property
    def found(self) -> list[int]:
        """The positions of the survivors that the audit has verified examples of."""
        return self._audit.found

    @property
    def passes(self) -> int:
        """The cost of its rows, forward and backward, in all."""
        return self._audit.passes

    def add_examples(self) -> Result:
        """The result with the examples that were `found`. If it has a folder, that gets them."""
        result = self._result
        store = result._store
        if not self._found:
            return result
        records = [replace(record) for record in self._found]  # a writer takes their examples
        if isinstance(store, Folder):
            with locked(store.path):
                save(self._audit, store.path / AUDIT_FOLDER)
                writer = FolderWriter(store.path, store.spec.keeps_images)
                facts = structs.replace(store.latest, invocation=uuid4().hex, seconds=0)
                writer.add(records, facts)
                writer.commit()
            return result_of(Folder(store.path), result._source)
        examples = {r.id: r.adversarial for r in records if r.adversarial is not None}
        added = replace(
            store,
            records=store.records | {record.id: record for record in records},
            examples={**store.examples, **examples},
            audit=self._audit,
        )
        return result_of(added, result._source, result.trace)

    def summary(self) -> dict[str, Any]:
        """Ready for JSON, with a format `version` of 1."""
        fields = dict(to_builtins(self._audit))
        del fields["subject"]
        return {"version": 1, "passed": self.passed, **fields}

    def __str__(self) -> str:
        audit = self._audit
        name_width = max(len(row.name) for row in audit.rows)
        verdict_width = max(len(row.verdict) for row in audit.rows)
        lines = [
            f"{row.name:{name_width}}  {row.verdict:{verdict_width}}  {row.figure}"
            for row in audit.rows
        ]
        lines += ["", verdict_text(audit)]
        if is_loose(audit):
            lines.append("A larger budget or a smaller width tightens the bound.")
        if audit.found:
            lines.append(f"It has verified examples of {len(audit.found):,} of the survivors.")
        return "\n".join(lines)

    def __repr__(self) -> str:
        return f"AuditReport({verdict_text(self._audit)})"
