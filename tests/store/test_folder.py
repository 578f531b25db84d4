"""Results folders from Python: resuming, identity, and carrying a result over."""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
import torch

import robfast
from robfast import InputError, bundled
from robfast.model.fingerprint import NOISE
from robfast.model.independence import PLACES
from robfast.pipeline.resume import SPOT_CHECKS
from robfast.store import writers
from robfast.store.folder import Folder
from robfast.store.writers import locked
from tests import toys

EPS = 0.02
VERSION_1 = Path(__file__).with_name("version-1")


def test_a_record_says_what_broke_the_sample(tmp_path):
    model, images, labels = toys.wavy()
    labels[0] = (labels[0] + 1) % 5
    cascade = [robfast.PGD(steps=1), "apgd-t"]
    result = robfast.evaluate(model, images, labels, EPS, cascade, out=tmp_path)
    records, logits = Folder(tmp_path).records, model(result.adversarial)
    assert {(r.verdict, r.attack) for r in records.values()} == {
        ("wrong", None),
        ("robust", None),
        ("broken", "pgd"),
        ("broken", "apgd-t"),
    }
    for index, record in records.items():
        assert (record.margin > 0) == (record.verdict == "robust")
        if record.broken:
            assert record.target == logits[index].argmax()
            lead = logits[index, labels[index]] - logits[index].max()
            assert record.margin == pytest.approx(lead.item(), abs=1e-5)


@pytest.mark.usefixtures("untuned")
def test_a_committed_sample_is_not_run_again(tmp_path):
    model, images, labels = toys.wavy()
    rows, budget = [], 170

    def count(_, inputs):
        rows.append(len(inputs[0]))
        if sum(rows) > budget:
            raise KeyboardInterrupt

    model.register_forward_pre_hook(count)
    with pytest.raises(KeyboardInterrupt):
        robfast.evaluate(model, images, labels, EPS, batch_size=1, out=tmp_path)
    committed = list(Folder(tmp_path).records)
    with pytest.raises(InputError, match=f"only {len(committed)} of 24"):
        robfast.load(tmp_path)
    rows, budget = [], 10**9
    result = robfast.evaluate(model, images, labels, EPS, out=tmp_path)
    fresh = [index for index in range(1, 24) if index not in committed]
    identifying = 2 * len(NOISE) + 2 * sum(not result.robust[index] for index in committed)
    assert 0 in committed
    overhead = toys.CHECKS + PLACES + identifying + toys.CALIBRATION + toys.PROXY_TRACE
    assert sum(rows) == overhead + result.forwards[fresh].sum()
    rows = []
    assert robfast.evaluate(model, images, labels, EPS, out=tmp_path).summary() == result.summary()
    assert sum(rows) == toys.CHECKS + 2 * len(NOISE) + 2 * SPOT_CHECKS


@pytest.mark.parametrize("what", ["eps", "seed", "attacks", "weights", "data"])
def test_another_identity_is_refused_by_name(tmp_path, what):
    model, images, labels = toys.wavy()
    robfast.evaluate(model, images, labels, EPS, out=tmp_path)
    changes = {"eps": {"eps": 0.03}, "seed": {"seed": 1}, "attacks": {"effort": "fast"}}
    model.first.data[0, 0] += 1e-6 * (what == "weights")
    labels[3] = (labels[3] + (what == "data")) % 5
    with pytest.raises(InputError, match=rf"another job \({what} [^;]+ there, [^;]+ here\)"):
        robfast.evaluate(
            model, images, labels, **{"eps": EPS} | changes.get(what, {}), out=tmp_path
        )


def test_the_refusal_names_both_attacks_in_words(tmp_path):
    robfast.evaluate(*toys.wavy(), EPS, effort="fast", out=tmp_path)
    with pytest.raises(InputError, match=r"\[race, fast effort\] there, \[race, standard effort\]"):
        robfast.evaluate(*toys.wavy(), EPS, out=tmp_path)


@pytest.mark.usefixtures("untuned")
def test_a_second_job_is_refused_and_without_locks_would_do_no_harm(tmp_path):
    one, two = tmp_path / "one", tmp_path / "two"
    expected = robfast.evaluate(*toys.wavy(), EPS, out=one)
    with locked(one), pytest.raises(InputError, match="another job is writing"):
        robfast.evaluate(*toys.wavy(), EPS, out=one)
    robfast.evaluate(*toys.wavy(), EPS, out=two)
    shutil.copytree(two, one, dirs_exist_ok=True)
    (one / "records-0-killed.jsonl").touch()
    assert torch.equal(robfast.load(one, *toys.wavy()[1:]).adversarial, expected.adversarial)


@pytest.mark.usefixtures("untuned")
def test_only_survivors_are_attacked_and_the_worst_case_is_reported(tmp_path):
    job, weak = (*toys.wavy(), EPS), tmp_path / "weak"
    first = robfast.evaluate(*job, robfast.PGD(steps=1), out=weak)
    second = robfast.evaluate(*job, survivors_of=weak, out=tmp_path / "both")
    alone, fell = robfast.evaluate(*job), ~first.robust
    assert torch.equal(second.robust, first.robust & alone.robust)
    assert torch.equal(second.adversarial[fell], first.adversarial[fell])
    assert torch.equal(second.forwards, first.forwards + alone.forwards * first.robust)
    with pytest.raises(InputError, match="larger eps"):
        robfast.evaluate(*toys.wavy(), EPS / 2, survivors_of=weak)


def test_without_images_there_are_only_verdicts(tmp_path):
    result = robfast.evaluate(*toys.wavy(), EPS, out=tmp_path, keep_images=False)
    assert torch.equal(result.robust, robfast.evaluate(*toys.wavy(), EPS).robust)
    with pytest.raises(InputError, match="without its adversarial images"):
        _ = result.adversarial


def test_a_damaged_or_newer_folder_is_named(tmp_path):
    robfast.evaluate(*toys.wavy(), EPS, out=tmp_path)
    next(tmp_path.glob("records-*")).write_text("not a database" * 99)
    with pytest.raises(InputError, match="is damaged"):
        robfast.load(tmp_path)
    (tmp_path / "job.json").write_text(json.dumps({"version": 4}))
    with pytest.raises(InputError, match="upgrade robfast"):
        robfast.load(tmp_path)


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_folder_opens_whole_and_verifies(run, version):
    result = robfast.load(folder := VERSION_1.with_name(f"version-{version}"))
    assert run(f"verify {folder}")[0] == 0
    images, labels = (part[:30] for part in bundled.data())
    assert (result.clean.sum(), result.robust.sum(), result.eps) == (23, 20, 0.1)
    assert torch.equal(bundled.model()(result.adversarial).argmax(1) == labels, result.robust)
    assert (result.adversarial.double() - images).abs().max() <= 0.1


def test_a_folder_of_version_1_is_returned_by_its_job_and_serves_as_a_start(tmp_path):
    job = bundled.model(), *(part[:30] for part in bundled.data()), 0.1
    old = shutil.copytree(VERSION_1, tmp_path / "old")
    stored = robfast.load(old)
    assert robfast.evaluate(*job, out=old).summary() == stored.summary()
    later = robfast.evaluate(*job, survivors_of=old)
    assert torch.equal(later.adversarial[~stored.robust], stored.adversarial[~stored.robust])


def test_an_unfinished_folder_of_another_revision_goes_on_and_says_so(run):
    old = shutil.copytree(VERSION_1, "old")
    with closing(sqlite3.connect(next(Path(old).glob("records-*")))) as db, db:
        db.execute("DELETE FROM samples WHERE id >= 25")
    status, _, err = run("evaluate -n 30 --out old")
    assert (status, "another revision" in err) == (0, True)
    assert run("verify old")[0] == 0
    stored, continued = robfast.load(VERSION_1), robfast.load("old")
    assert torch.equal(continued.adversarial[:25], stored.adversarial[:25])
    assert torch.equal(continued.clean, stored.clean)
    assert "earlier revision" in continued.methods()
    assert "earlier revision" not in stored.methods()


def test_an_attack_of_ones_own_is_not_resumed_across_revisions(tmp_path, monkeypatch):
    class Mine(robfast.PGD):
        revision = 1

    monkeypatch.setattr(writers, "COMMIT_SECONDS", 0)
    robfast.evaluate(*toys.wavy(), EPS, Mine(steps=1), out=tmp_path, batch_size=4)
    log = next(tmp_path.glob("records-*"))
    log.write_text(log.read_text().splitlines(keepends=True)[0])
    Mine.revision = 2
    with pytest.raises(InputError, match=r"another revision.*survivors_of"):
        robfast.evaluate(*toys.wavy(), EPS, Mine(steps=1), out=tmp_path)


@pytest.mark.usefixtures("untuned")
def test_a_commit_that_was_cut_off_is_done_again(tmp_path):
    expected = robfast.evaluate(*toys.wavy(), EPS, out=tmp_path)
    log = next(tmp_path.glob("records-*"))
    log.write_bytes(log.read_bytes()[:-9])
    assert not Folder(tmp_path).is_finished
    result = robfast.evaluate(*toys.wavy(), EPS, out=tmp_path)
    assert torch.equal(result.adversarial, expected.adversarial)


def test_provenance_of_any_kind_is_stored_or_refused_at_once(tmp_path):
    model, images, labels = toys.wavy()
    evaluator = robfast.Evaluator(images, labels, EPS)
    evaluator(model, out=tmp_path, provenance={"data": Path("a"), "epoch": torch.tensor(3)})
    assert Folder(tmp_path).provenance == {"data": "a", "epoch": 3}
    with pytest.raises(InputError, match="does not say where"):
        _ = robfast.load(tmp_path).adversarial
    with pytest.raises(InputError, match="text keys"):
        evaluator(model, out=tmp_path / "other", provenance={(1, 2): 3})
