"""Prints the table of docs/reference/performance.md. Run it on a quiet machine."""

import argparse
import subprocess
import sys
from pathlib import Path

import torch
from huggingface_hub.utils import disable_progress_bars
from transformers.utils import logging

from benchmarks import cost, drafts, q4_k_m, speed
from benchmarks.adapters import adapters
from benchmarks.embeddings import embeddings
from benchmarks.fairness import fairness
from benchmarks.gateway import gateway
from benchmarks.hop import hop
from benchmarks.peers import THREADS, machine_limits
from benchmarks.rows import HEADER
from benchmarks.start import start
from benchmarks.telemetry import telemetry
from benchmarks.tensor_parallel import tensor_parallel

SUITES = {
    suite.__name__: suite
    for suite in (
        *(speed.f16, speed.quantized, speed.gemma, speed.experts),
        *(q4_k_m.gguf, q4_k_m.gguf_context, q4_k_m.gguf_quality),
        *(speed.large, speed.transformers, speed.split),
        *(speed.pipeline, speed.prefix, speed.speculation, speed.master),
        *(cost.memory, cost.quality, speed.growth, telemetry, fairness, start, gateway),
        *(drafts.draft, drafts.draft_stages, drafts.draft_pipeline, drafts.draft_load),
        *(drafts.tools, drafts.slow_link, hop, tensor_parallel, embeddings, adapters),
    )
}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"all by default: {', '.join(SUITES)}")
    parser.add_argument("--plot", type=Path, help="draw the rows with a peer engine to this file")
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - set(SUITES):
        parser.error(f"no such suite: {', '.join(unknown)}; choose from {', '.join(SUITES)}")
    disable_progress_bars()
    logging.disable_progress_bar()
    logging.set_verbosity_error()
    torch.set_num_threads(THREADS)

    print(machine_limits(), HEADER, sep="\n\n")
    rows = []
    for name in arguments.suites or SUITES:
        for row in SUITES[name]():
            print(row, flush=True)
            rows.append(row)
    engines = [row for row in rows if row.is_speed_against_an_engine]
    if arguments.plot and engines:
        from benchmarks.plot import draw

        draw(engines, arguments.plot)
    if arguments.suites:
        return
    if torch.cuda.is_available():
        subprocess.run([sys.executable, "-m", "benchmarks.gpu"], check=True)
    else:
        print("| On a GPU, one stream, 8B shape | unmeasured: there is no GPU | | | | |")


main()
