"""A real Prometheus on loopback."""

import json
import math
import sys
from pathlib import Path

from tests.support.pods import HOST, Server, free_port


class Prometheus(Server):
    def __init__(self, folder, jobs, rules):
        often = {"scrape_interval": "1s", "evaluation_interval": "1s"}
        config = {"global": often, "scrape_configs": jobs, "rule_files": ["rules.yaml"]}
        (folder / "rules.yaml").write_text(json.dumps(rules))
        (folder / "config.yaml").write_text(json.dumps(config))
        port = free_port()
        flags = [f"--config.file={folder}/config.yaml", f"--storage.tsdb.path={folder}/data"]
        program = Path(sys.executable).with_name("prometheus")
        super().__init__([program, *flags, f"--web.listen-address={HOST}:{port}"], port)

    def series(self, query, **params):
        answer = self.get("/api/v1/query", query=query, **params).json()
        assert answer["status"] == "success", (query, answer)
        return answer["data"]["result"]

    def values(self, query):
        found = [float(series["value"][1]) for series in self.series(query)]
        return [value for value in found if not math.isnan(value)]
