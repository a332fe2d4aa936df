import json

import pytest

from keepgate import Cascade, CloudAnswer
from support.commands import keepgate
from support.learning import blobs, embedding_config


class Teacher:
    """A cloud that knows the answers that it has been told."""

    def __init__(self):
        self.answers = {}

    async def ask(self, request):
        return CloudAnswer(self.answers[tuple(json.loads(request.input_json))])


class Site:
    """A config in a folder, with traffic and commands."""

    def __init__(self, config):
        self.config, self.folder, self.seed = config, config.parent, 0

    def send(self, points, answers, labels=(), **columns):
        """`labels` go to the first requests."""
        teacher = Teacher()
        teacher.answers = dict(zip(map(tuple, points), answers, strict=True))
        items = [
            {"input": point, **{name: values[row] for name, values in columns.items()}}
            for row, point in enumerate(points)
        ]
        with Cascade(self.config, cloud=teacher) as cascade:
            replies = []
            for start in range(0, len(items), 50):
                replies += cascade.predict_batch(items[start : start + 50])
            pairs = [(r, label) for r, label in zip(replies, labels, strict=False) if label]
            if pairs:
                cascade.feedback_batch([{"id": r.id, "label": label} for r, label in pairs])
        return replies

    def traffic(self, count, **keys):
        self.seed += 1
        return blobs(count, self.seed, **keys)

    def learn(self, *arguments, source="cloud"):
        ran = keepgate(
            "learn", "-c", self.config, "--target", 0.1, "--source", source, "--json", *arguments
        )
        assert ran.code in (0, 3), ran.err
        found = json.loads(ran.out)
        assert found["feasible"] == (ran.code == 0)
        return found


@pytest.fixture
def make_site(tmp_path):
    return lambda **sections: Site(embedding_config(tmp_path, **sections))


@pytest.fixture
def site(make_site):
    return make_site()
