"""Optimizes six models from the Hugging Face hub with no LLM, then times each library as a user would.

    python benchmarks/hub_models.py FOLDER [--minutes 15] [--generate] [NAME ...]

The timing is apart from the run's own confirmation: one ordinary process, with the default allocator, in which eager,
`torch.compile`, `torch.compile` with freezing and the applied model take turns. Results stay in FOLDER, and what is
there is not done again. Run it on an idle machine. Exits with 1 if a goal is missed.
"""

import argparse
import copy
import json
import multiprocessing
import random
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import geometric_mean, median

import torch

import autokernel
from autokernel.graphs.workload import load_workload
from autokernel.harness.statistics import ratio
from autokernel.records import ModelFile

MODELS = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": "1,128",
    "distilbert/distilgpt2": "1,256",
    "sentence-transformers/all-MiniLM-L6-v2": "8,128",
    "facebook/dinov2-small": "1,3,224,224",
    "microsoft/resnet-50": "1,3,224,224",
    "openai/whisper-tiny": "1,80,3000",
}
TO_SPEED_UP, GOAL = list(MODELS)[:4], 1.25
ROUNDS, TOKENS = 30, 32
PROMPT = "The speed of light in a vacuum is a constant, and"


def optimize(name: str, folder: Path, minutes: float) -> dict:
    flags = ["--input-shape", MODELS[name], "--minutes", str(minutes), "--target", "cpu", "--json"]
    places = ["--out", str(folder / "library"), "--runs-dir", str(folder.parent / "runs")]
    started = time.monotonic()
    command = [sys.executable, "-m", "autokernel", "optimize", f"hf:{name}", *flags, *places]
    result = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    return result | {"wall_minutes": (time.monotonic() - started) / 60}


@torch.no_grad()
def race(name: str, folder: Path) -> dict:
    workload = load_workload(ModelFile(path=Path(f"hf:{name}"), input_shape=MODELS[name]), "cpu")
    models = {side: copy.deepcopy(workload.model) for side in ("eager", "compile", "freezing", "ours")}
    models["compile"].compile()
    models["freezing"] = torch.compile(lambda model=models["freezing"], **inputs: model(**inputs))
    autokernel.apply(models["ours"], folder / "library")
    outputs, times = {}, {side: [] for side in models}
    for side, model in models.items():
        with torch._inductor.config.patch(freezing=side == "freezing"):
            outputs[side] = [model(**workload.inputs.kwargs)[0] for _ in range(3)][-1]
    for _ in range(ROUNDS):
        for side in random.sample(list(models), len(models)):
            started = time.perf_counter()
            models[side](**workload.inputs.kwargs)
            times[side].append(time.perf_counter() - started)
    gain = ratio(times[min(("eager", "compile"), key=lambda side: median(times[side]))], times["ours"])
    return {
        "ms": {side: 1e3 * median(samples) for side, samples in times.items()},
        "gain": [gain.value, gain.interval.low, gain.interval.high],
        "over_freezing": ratio(times["freezing"], times["ours"]).value,
        "error": float((outputs["ours"] - outputs["eager"]).abs().max() / outputs["eager"].abs().max()),
    }


def generate(name: str, folder: Path) -> dict:
    """Greedy decoding with and without the library, and the kernels' hits in the first step and in the later ones."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    prompt = AutoTokenizer.from_pretrained(name)(PROMPT, return_tensors="pt")
    settings = {"do_sample": False, "min_new_tokens": TOKENS, "max_new_tokens": TOKENS}
    wanted, counts = model.generate(**prompt, **settings), []

    def count(_: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        counts.append(sum(each.hits for each in autokernel.hits(model).values()))
        return scores

    found = autokernel.apply(model, folder / "library").generate(**prompt, **settings, logits_processor=[count])
    return {"same": torch.equal(found, wanted), "prefill_hits": counts[0], "decode_hits": counts[-1] - counts[0]}


def stored(step, name: str, folder: Path, *more) -> dict:
    """A step's result, from FOLDER or else from a new process."""
    path = folder / f"{step.__name__}.json"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            path.write_text(json.dumps(pool.submit(step, name, folder, *more).result()))
    return json.loads(path.read_text())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", default=[""], help="only the models whose names hold one of these")
    parser.add_argument("--minutes", type=float, default=15)
    parser.add_argument("--generate", action="store_true", help="also compare the language models' greedy tokens")
    options = parser.parse_intermixed_args()
    gains, met = {}, True
    for name in [name for name in MODELS if any(part in name for part in options.names)]:
        folder = options.folder / name.partition("/")[2]
        run, found = stored(optimize, name, folder, options.minutes), stored(race, name, folder)
        gains[name], low, high = found["gain"]
        print(
            f"{name}: {len(run['kernels'])} kernels in {run['wall_minutes']:.1f} minutes. {run['summary']}\n ",
            *(f"{side} {ms:.1f} ms," for side, ms in found["ms"].items()),
            f"{gains[name]:.2f}x ({low:.2f} to {high:.2f}) over the faster baseline,",
            f"{found['over_freezing']:.2f}x over freezing, error {found['error']:.1e}",
            flush=True,
        )
        met &= found["error"] < 1e-4 and high >= 1
        if options.generate and name in TO_SPEED_UP[:2]:
            print("  generate:", decoded := stored(generate, name, folder), flush=True)
            met &= all(decoded.values())
    if gains.keys() >= set(TO_SPEED_UP):
        print(f"Geometric mean of the first four: {(mean := geometric_mean(map(gains.get, TO_SPEED_UP))):.2f}x")
        met &= mean >= GOAL
    return int(not met)


if __name__ == "__main__":
    sys.exit(main())
