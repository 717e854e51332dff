"""`python -m benchmarks [topic ...]` measures some topics, or all, and rewrites docs/performance.md.

Topics that are not named keep their last results from build/. The page is written once all have some.
"""

import argparse
import json
from dataclasses import asdict
from pathlib import Path

from benchmarks import page
from benchmarks.harness import Result, in_fresh_process, measure
from benchmarks.peers import DEVICE

TOPICS = {
    "all_pairs": "The smoother on all pairs",
    "skipping": "Small bandwidths",
    "scaling": "Growth with n",
    "tuning": "Tuning, and degree 1",
    "variety": "Other kernels, options and shapes",
    "selection": "Learning an embedding",
    "manifolds": "Manifold outputs",
    "ridge": "Kernel ridge",
    "accuracy": "Accuracy on tables, with no settings",
    "scale": "Default fits at scale",
    "uncertainty": "Uncertainty",
    "tasks": "Lightning tasks",
    "rates": "Rates of convergence",
}
FOLDER = Path(__file__).parents[1] / "build" / "benchmarks" / DEVICE


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("topics", nargs="*", metavar="topic", help=", ".join(TOPICS))
    topics = parser.parse_args().topics or list(TOPICS)
    if unknown := set(topics) - set(TOPICS):
        parser.error(f"unknown topics: {', '.join(sorted(unknown))}")
    FOLDER.mkdir(parents=True, exist_ok=True)
    files = {topic: FOLDER / f"{topic}.json" for topic in TOPICS}
    for topic in topics:
        results = in_fresh_process(measure, topic)
        print(f"\n{TOPICS[topic]}\n{page.table(results)}", flush=True)
        files[topic].write_text(json.dumps([asdict(result) for result in results], default=float))
    if all(file.exists() for file in files.values()):
        saved = {TOPICS[topic]: json.loads(file.read_text()) for topic, file in files.items()}
        page.write(DEVICE, {title: [Result(**fields) for fields in rows] for title, rows in saved.items()})


if __name__ == "__main__":
    main()
