"""A stack that does the wrong thing quickly must get no score."""

import tempfile
import unittest
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

import throughput
from load import Load
from scenarios import BenchError, Keys, Scenario, Stack
from servers import Servers


class Checks(unittest.TestCase):
    def setUp(self) -> None:
        folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.cleanup = self.enterContext(ExitStack())
        self.servers = Servers(folder, self.cleanup)

    def load(self, stack: Stack, keys: Keys = "fresh") -> Load:
        return Load(Scenario("", "", stack, keys), self.servers, self.cleanup)

    def assert_no_score(self, load: Load, cause: str) -> None:
        self.assertRaisesRegex(BenchError, cause, throughput.measure, [load], 0.5)
        self.assertRaisesRegex(BenchError, cause, load.latency, 1, 20)

    def test_a_retry_that_runs_again(self) -> None:
        load = self.load(Stack("none"), "replay")
        self.assert_no_score(load, "wrong")

    def test_an_error_from_the_filter(self) -> None:
        load = self.load(Stack())
        load.deployment.stores[0].process.kill()
        self.assert_no_score(load, "503")

    def test_another_body(self) -> None:
        load = self.load(Stack("none"))
        load.body = load.body.lower()
        load.body_file.write_bytes(load.body)
        self.assert_no_score(load, "wrong")

    def test_a_service_that_runs_twice(self) -> None:
        load = self.load(Stack("none"))
        runs = load.deployment.upstream.runs
        with patch.object(load.deployment.upstream, "runs", lambda: 2 * runs()):
            self.assert_no_score(load, "the service ran")
