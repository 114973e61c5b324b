"""Measures what `finetune` gains. Each subcommand tunes on one part of its data and scores another.

python benchmarks/tuning.py srd SRD [--scene ID]...   PSNR gain on half of each holdout scene
python benchmarks/tuning.py camera CLIP...            color error, damage and MOG2's F-measure on each second half
python benchmarks/tuning.py timelapse                 PSNR gain with and without the two-branch loss
python benchmarks/tuning.py budget FOOTAGE            wall-clock time against --minutes, with one core taken
"""

import argparse
import multiprocessing
import re
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import cv2
import numpy as np
import srd
import timelapse

import vidshadow
from vidshadow.config import Encoding, Settings
from vidshadow.evaluation.evaluate import evaluate_pairs, measure_clip
from vidshadow.media.outputs import open_video_writer
from vidshadow.media.reader import open_video_reader, read_frames
from vidshadow.training.finetune.run import finetune
from vidshadow.training.recipe import BUNDLED_RECIPE_DIRECTORY

OBJECT_LABEL = 255
UNSCORED_LABELS = (85, 170)
"""CDnet's "outside the region of interest" and "unknown"."""

TIMELAPSE_SIZE = (384, 208)


def tune_weights(footage_paths, directory, arguments, *, two_branch=True):
    """Run `finetune`, print its verdict, and return the path of the weights that it returned."""
    recipe = (BUNDLED_RECIPE_DIRECTORY / "finetune.toml").read_text()
    recipe = recipe if two_branch else re.sub(r"(?m)^lit_agreement = .*", "", recipe)
    (recipe_path := directory / "recipe.toml").write_text(f"steps = {arguments.steps}\n{recipe}")
    options = {"minutes": arguments.minutes, "weights": arguments.weights, "recipe": recipe_path, "overwrite": True}
    try:
        result = finetune(list(map(str, footage_paths)), directory / "scene.safetensors", **options)
    except vidshadow.VidshadowError as error:
        print(f"  refused: {error}")
        return arguments.weights
    print(f"  {result.verdict.outcome} after {result.steps} steps on {result.pictures} frames", flush=True)
    return result.output


def compute_psnr(pairs, weights):
    return evaluate_pairs("", pairs, Settings(weights=weights)).scores["psnr"]


def measure_srd(arguments, directory):
    scenes, gains = defaultdict(list), []
    for row in srd.read_split(arguments.srd, "holdout"):
        scenes[row["scene"]].append((arguments.srd / row["shadow"], arguments.srd / row["free"]))
    for name in arguments.scene or scenes:
        tuned_weights = tune_weights([shadowed for shadowed, _ in scenes[name][0::2]], directory, arguments)
        before, after = (compute_psnr(scenes[name][1::2], weights) for weights in (arguments.weights, tuned_weights))
        gains.append(after - before)
        print(f"scene {name}: {before:.2f} to {after:.2f} dB", flush=True)
    print(f"mean gain {np.mean(gains):.2f} dB, minimum {min(gains):.2f} dB")


def copy_frames(source_path, output_path, indices):
    with (
        open_video_reader(source_path, video_only=True) as reader,
        open_video_writer(output_path, reader, Encoding(lossless=True), overwrite=True) as writer,
    ):
        for index, frame in enumerate(reader.iter_frames()):
            if index in indices:
                writer.write(frame)


def compute_mog2_f_measure(video_path, labels_path, *, detect_shadows):
    """Return the F-measure of MOG2's foreground against the pixels labelled as objects."""
    subtractor, counts = cv2.createBackgroundSubtractorMOG2(detectShadows=detect_shadows), np.zeros(2)
    for frame, labels in zip(read_frames(video_path), read_frames(labels_path), strict=True):
        label_map = labels.make_writable_planar()[1].planes[0]
        predicted = (subtractor.apply(frame.to_rgb_array(order="bgr")) == 255) & ~np.isin(label_map, UNSCORED_LABELS)
        expected = label_map == OBJECT_LABEL
        counts += 2 * (predicted & expected).sum(), predicted.sum() + expected.sum()
    return counts[0] / max(counts[1], 1)


def measure_camera(arguments, directory):
    first_path, second_path, output_path = (directory / f"{name}.mkv" for name in ("first", "second", "output"))
    labels_path = second_path.with_suffix(".labels.mkv")
    for clip_path in arguments.clips:
        frame_count = sum(1 for _ in read_frames(clip_path))
        second_half = range(frame_count // 2, frame_count)
        copy_frames(clip_path, first_path, range(second_half.start))
        copy_frames(clip_path, second_path, second_half)
        copy_frames(clip_path.with_suffix(".labels.mkv"), labels_path, second_half)
        tuned_weights = tune_weights([first_path], directory, arguments)
        for name, weights in (("untuned", arguments.weights), ("tuned", tuned_weights)):
            vidshadow.process(second_path, output_path, weights=weights, lossless=True, overwrite=True)
            scores = measure_clip(second_path, output_path).scores
            row = {key: scores[key] for key in ("removed", "delta_e", "object_damage", "contact_damage")}
            for key, detect_shadows in (("mog2_f", False), ("mog2_f_detect_shadows", True)):
                row[key] = compute_mog2_f_measure(output_path, labels_path, detect_shadows=detect_shadows)
            print(clip_path.stem, name, *(f"{key} {value:.3f}" for key, value in row.items()), sep=", ", flush=True)


def write_images(directory, name, images):
    paths = [directory / f"{name}-{index:03}.png" for index in range(len(images))]
    for path, image in zip(paths, images, strict=True):
        cv2.imwrite(str(path), image[..., ::-1])
    return paths


def measure_timelapse(arguments, directory):
    """The test frames are of another day, with longer shadows."""
    training_paths = write_images(directory, "training", timelapse.render_timelapse(TIMELAPSE_SIZE, 24)[0])
    test_frames, ground_truth = timelapse.render_timelapse(TIMELAPSE_SIZE, 10, length_scale=1.15, seed=1)
    (truth_path,) = write_images(directory, "truth", [ground_truth])
    pairs = [(path, truth_path) for path in write_images(directory, "test", test_frames)]
    print(f"untuned: {compute_psnr(pairs, arguments.weights):.2f} dB", flush=True)
    for name, two_branch in (("with", True), ("without", False)):
        psnr = compute_psnr(pairs, tune_weights(training_paths, directory, arguments, two_branch=two_branch))
        print(f"{name} the two-branch loss: {psnr:.2f} dB", flush=True)


def occupy_core():
    while True:
        pass


def measure_budget(arguments, directory):
    command = [sys.executable, "-m", "vidshadow", "finetune", arguments.footage, "--minutes", str(arguments.minutes)]
    command += ["--weights", arguments.weights or "default", "-o", str(directory / "scene.safetensors")]
    competitor = multiprocessing.Process(target=occupy_core, daemon=True)
    competitor.start()
    start_time = time.monotonic()
    subprocess.run(command, check=True)
    seconds = time.monotonic() - start_time
    competitor.terminate()
    print(f"{seconds:.1f} s, {seconds / (60 * arguments.minutes) - 1:+.1%} against the budget")


def main():
    options = argparse.ArgumentParser(add_help=False)
    options.add_argument("--minutes", type=float, default=3)
    options.add_argument("--steps", type=int, default=0, help="also stop after this many steps")
    options.add_argument("--weights", help="the initial weights, such as s3r")
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    subparsers, commands = parser.add_subparsers(required=True), {}
    for measure in (measure_srd, measure_camera, measure_timelapse, measure_budget):
        name = measure.__name__.removeprefix("measure_")
        commands[name] = subparsers.add_parser(name, parents=[options])
        commands[name].set_defaults(measure=measure)
    commands["srd"].add_argument("srd", type=Path)
    commands["srd"].add_argument("--scene", action="append")
    commands["camera"].add_argument("clips", type=Path, nargs="+")
    commands["budget"].add_argument("footage")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        arguments.measure(arguments, Path(directory))


if __name__ == "__main__":
    main()
