"""Builders that several test files share."""

import shutil

from perfcore import sources
from perfcore.experiments import registry
from perfcore.results.types import Point

# The shell is the same engine without the browser's own windows, and takes a third less time.
_CHROMIUMS = ("chromium-headless-shell", "chromium", "chromium-browser")
CHROMIUM = next(filter(None, map(shutil.which, _CHROMIUMS)), None)


def point(experiment, device, variants=None, /, **given):
    declared = registry.find(experiment)
    return Point(experiment, declared.resolve(given, device), declared.choose_variants(variants))


def predicted(experiment, variant, gpu="h100-sxm", /, **given):
    source = sources.predicted(gpu)
    (row,) = source.predict([point(experiment, source.device, [variant], **given)])
    return row


def finish(job):
    assert job.finished.wait(300), f"still {job.stage}"
    return job


def measured(source, experiment, variants=None, /, **given):
    """Fresh rows by variant."""
    points = [point(experiment, source.device, variants, **given)]
    job = finish(source.measure("test", source.rows(points), again=True))
    assert job.error is None
    return {row.variant: row for row in source.rows(points)}


def settle(app):
    """Rerun an AppTest until its page starts no further job."""
    job = None
    while "job" in app.run().session_state and app.session_state["job"] is not job:
        job = finish(app.session_state["job"])
    assert not app.exception
    return app
