import lzma
import re
from pathlib import Path

import cv2
import media_helpers
import numpy as np
import pytest
import synthetic_scenes
import torch
from safetensors.torch import load_file

from vidshadow.errors import VidshadowError
from vidshadow.models.grid import FEATURE_CHANNELS
from vidshadow.models.migration import ADDED_LAYERS
from vidshadow.models.weights import load_generator
from vidshadow.training.agreement import MATTE_WEIGHT, compute_lit_agreement_loss
from vidshadow.training.batch import Batch, GeneratorOutput
from vidshadow.training.losses import GUIDED_ONLY, LOSS_FUNCTIONS
from vidshadow.training.optimizer import Muon
from vidshadow.training.paired import group_by_scene
from vidshadow.training.recipe import BUNDLED_RECIPE_DIRECTORY, Recipe
from vidshadow.training.run_directory import train_with_checkpoints
from vidshadow.training.train import train
from vidshadow.training.trainer import Trainer

CHECKPOINT_DIRECTORY = Path(__file__).parent / "fixtures/checkpoints"
FORMAT_1_RECIPES = {
    "guided": Recipe(loss_weights={"output_similarity": 1}, ema_decay=0.9),
    "s3r": Recipe(
        loss_weights={"output_similarity": 1, "adversarial": 1}, architecture="s3r", width=1, optimizer="adam"
    ),
}


def load_random_batch(batch_index, _pair_count):
    generator = torch.Generator().manual_seed(batch_index)
    image, target = torch.rand(2, 3, 3, 64, 64, generator=generator)
    return Batch(
        image=image,
        is_shadow_free=torch.tensor([False, False, True]),
        overlap_mask=torch.ones(1, 1, 64, 64),
        features=torch.randn(3, 4, 4, FEATURE_CHANNELS, generator=generator),
        plate=torch.zeros(3, 4, 32, 32),
        target=target,
        target_valid_mask=torch.ones(3, 1, 64, 64),
    )


@pytest.fixture
def istd_directory(tmp_path):
    size = (128, 96)
    for side in "AC":
        (tmp_path / "data" / f"train_{side}").mkdir(parents=True)
    whiteboard = synthetic_scenes.create_whiteboard((256, 192))[::2, ::2]
    for scene, lit in enumerate([synthetic_scenes.create_paving(size), synthetic_scenes.create_page(size), whiteboard]):
        for index in range(3):
            shadowed = synthetic_scenes.apply_shadow(
                lit, synthetic_scenes.create_hand_mask(size, (0.2 + 0.3 * index, 0.5))
            )
            for side, image in (("A", shadowed), ("C", lit)):
                cv2.imwrite(str(tmp_path / f"data/train_{side}/{scene}-{index}.png"), image)
    return tmp_path / "data"


def extract_format_1_checkpoint(architecture, directory):
    path = directory / "checkpoint.pt"
    path.write_bytes(lzma.decompress((CHECKPOINT_DIRECTORY / f"format-1-{architecture}.pt.xz").read_bytes()))
    return path


def test_resumed_run_equals_uninterrupted_run(tmp_path):
    recipe = Recipe(
        loss_weights={"truth": 1, "lit_agreement": 1}, learning_rate=0.01, lr_decay_fraction=1, ema_decay=0.5
    )
    results = []
    for name, stop_steps in (("uninterrupted", [None]), ("resumed", [1, None]), ("stopped", [1])):
        for stop_step in stop_steps:
            path = train_with_checkpoints(tmp_path / name, Trainer(recipe), load_random_batch, 3, stop_step=stop_step)
        results.append(torch.cat([tensor.flatten().float() for tensor in load_file(path).values()]))
    assert torch.equal(results[0], results[1])
    assert not torch.equal(results[0], results[2])


@pytest.mark.parametrize("architecture", FORMAT_1_RECIPES)
def test_format_1_checkpoint_resumes_and_is_saved_in_format_2(architecture, tmp_path):
    path = extract_format_1_checkpoint(architecture, tmp_path)
    trainer = Trainer(FORMAT_1_RECIPES[architecture])
    train_with_checkpoints(tmp_path, trainer, load_random_batch, 3)
    state = torch.load(path)
    assert (state["format"], state["step"], int(state["ema"]["n_averaged"])) == (2, 3, 3)
    assert [row["step"] for row in state["history"]] == [1, 2, 3]
    first_bias = {"guided": "head.color_embedding.bias", "s3r": "model.1.bias"}[architecture]
    assert state["optimizer"][first_bias]["step"] == 3
    assert all(parameter.isfinite().all() for parameter in trainer.generator.parameters())


@pytest.mark.parametrize("architecture", FORMAT_1_RECIPES)
def test_migration_keeps_each_tensor_with_its_parameter(architecture, tmp_path):
    """Format 1 stored moments by position, and renaming and adding layers keeps the order of the existing ones."""

    def is_added(name):
        return name.removeprefix("module.").rpartition(".")[0] in ADDED_LAYERS

    old_state = torch.load(path := extract_format_1_checkpoint(architecture, tmp_path))
    trainer = Trainer(FORMAT_1_RECIPES[architecture])
    trainer.load_checkpoint(path)
    trainer.save_checkpoint(path)
    state = torch.load(path)
    for old_key, key in (("generator", "generator"), ("average", "ema"), ("critic", "critic")):
        expected = list(old_state.get(old_key, {}).values())
        actual = [tensor for name, tensor in state.get(key, {}).items() if not is_added(name)]
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    moments = [
        state["optimizer"][name] for name, _ in trainer.generator.named_parameters() if name in state["optimizer"]
    ]
    for part, moment_name in zip(old_state["optimiser"]["parts"], ("exp_avg", "momentum_buffer"), strict=False):
        expected = [part["state"][index] for index in sorted(part["state"])]
        torch.testing.assert_close([entry for entry in moments if moment_name in entry], expected, rtol=0, atol=0)
    if architecture == "s3r":
        torch.testing.assert_close(state["critic_optimizer"]["state"], old_state["critic_optimiser"]["state"])


def test_unusable_checkpoint_is_refused_and_left_unchanged(tmp_path):
    path, recipe = extract_format_1_checkpoint("guided", tmp_path), FORMAT_1_RECIPES["guided"]
    content = path.read_bytes()
    for other_recipe in (FORMAT_1_RECIPES["s3r"], recipe.apply_overrides(optimizer="adam")):
        with pytest.raises(VidshadowError, match="another recipe"):
            train_with_checkpoints(tmp_path, Trainer(other_recipe), load_random_batch, 3)
    assert path.read_bytes() == content
    path.write_bytes(content[:1000])
    with pytest.raises(VidshadowError, match="corrupt"):
        Trainer(recipe).load_checkpoint(path)
    torch.save({"format": 3}, path)
    with pytest.raises(VidshadowError, match="format 3: upgrade"):
        Trainer(recipe).load_checkpoint(path)


def test_paper_learning_rate_falls_tenfold_after_each_third():
    multipliers = [Recipe.read("paper").get_lr_multiplier(9, progress) for progress in (0, 0.3, 0.34, 0.7)]
    assert multipliers == pytest.approx([1, 1, 0.1, 0.01])


def test_every_documented_recipe_key_sets_its_field(tmp_path):
    (path := tmp_path / "recipe.toml").write_text(
        "generator = 's3r'\nwidth = 8\nsize = [64, 48]\nsteps = 2\nepochs = 3\npairs = 4\noptimiser = 'adam'\n"
        "rate = 1\nwarm_up = 5\ndecay = 0.6\naverage = 0.7\nfrozen_norms = true\ncritic_steps = 6\nperceptual = 'a'\n"
        "feature = 'b'\nseed = 7\n[terms]\ntruth = 2",
        "utf-8-sig",
    )
    assert vars(Recipe.read(path)) == {
        "loss_weights": {"truth": 2},
        "architecture": "s3r",
        "width": 8,
        "size": (64, 48),
        "seed": 7,
        "steps": 2,
        "epochs": 3,
        "pairs_per_batch": 4,
        "optimizer": "adam",
        "learning_rate": 1,
        "warmup_steps": 5,
        "lr_decay_fraction": 0.6,
        "ema_decay": 0.7,
        "freeze_batch_norm": True,
        "critic_steps": 6,
        "perceptual_backbone": "a",
        "feature_backbone": "b",
    }


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("pairs = 1.5", "pairs: "),
        ("pairs = true", "pairs: "),
        ("average = 7", "average: "),
        ("frozen_norms = 'false'", "frozen_norms: "),
        ("rate = '0.1'", "rate: "),
        ("rate = inf", "rate: "),
        ("rate = 0", "rate: "),
        ("decay = 2", "decay: "),
        ("size = [100, 64]", "size.0: "),
        ("generator = 'unet'", "generator: "),
        ("colour = 1", "colour: unknown key"),
        ("terms.identity = -1", "terms.identity: "),
        ("terms.identity = nan", "terms.identity: "),
        ("rate = ", "Invalid value"),
    ],
)
def test_invalid_recipe_value_is_refused_by_key(tmp_path, line, cause):
    (path := tmp_path / "recipe.toml").write_text(f"terms.truth = 1\n{line}\n")
    with pytest.raises(VidshadowError, match=f"^cannot read the recipe .*{re.escape(cause)}[^\n]*$"):
        Recipe.read(path)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("steps = 1", "terms: "),
        ("steps = 1\nterms.truth = 0", "weight above 0"),
        ("terms.truth = 1", "neither steps nor epochs"),
        ("steps = 1\nterms.matte = 1", "needs mattes"),
        ("steps = 1\nterms.sharpness = 1", "no term sharpness: choose from adversarial"),
    ],
)
def test_recipe_that_cannot_train_is_refused(istd_directory, tmp_path, text, cause):
    (path := tmp_path / "recipe.toml").write_text(text)
    with pytest.raises(VidshadowError, match=cause):
        train(istd_directory, tmp_path / "run", Recipe.read(path))


def test_invalid_override_is_a_one_line_error(istd_directory, tmp_path):
    media_helpers.assert_refused(
        media_helpers.run_cli("train", istd_directory, "--size", "50x48", cwd=tmp_path), "size"
    )


@pytest.mark.usefixtures("prepared_cache")
@pytest.mark.parametrize("architecture", ["guided", "s3r"])
def test_every_term_without_mattes_trains_on_paired_images(istd_directory, tmp_path, architecture):
    names = [name for name in (*LOSS_FUNCTIONS, "lit_agreement") if name not in GUIDED_ONLY]
    recipe = Recipe(loss_weights=dict.fromkeys(names, 1), architecture=architecture, width=2, size=(64, 48), steps=1)
    train(istd_directory, tmp_path / "run", recipe)
    (losses,) = torch.load(tmp_path / "run/checkpoint.pt")["history"]
    assert all(np.isfinite(losses[name]) for name in names)
    assert losses["truth"] > 0.01


def test_supervised_term_other_than_truth_also_gets_the_ground_truth(istd_directory, tmp_path):
    recipe = Recipe(loss_weights={"glaring": 1}, architecture="s3r", width=2, size=(64, 48), steps=1)
    train(istd_directory, tmp_path / "run", recipe)
    # Without a valid target this loss is the constant sqrt(1e-4).
    assert torch.load(tmp_path / "run/checkpoint.pt")["history"][0]["glaring"] > 0.02


def test_images_are_grouped_by_scene():
    scenes = [synthetic_scenes.create_paving((320, 240)), synthetic_scenes.create_page((320, 240))]
    rng = np.random.default_rng(0)
    images = (synthetic_scenes.add_noise(scenes[index] * 0.9**index, rng) for index in (0, 1, 0, 1, 1))
    assert group_by_scene(images) == [[0, 2], [1, 3, 4]]


def test_paper_recipe_trains_resumes_and_writes_curves_and_samples(istd_directory, tmp_path, vgg):
    recipe_path, run_directory = tmp_path / "recipe.toml", tmp_path / "run"
    recipe_path.write_text(f"feature = '{vgg}'\n{(BUNDLED_RECIPE_DIRECTORY / 'paper.toml').read_text()}")
    options = ["--recipe", recipe_path, "--perceptual", vgg, "--width", 4, "--size", "64x48", "-o", run_directory]
    assert "9 images give 6 pairs" in media_helpers.run_cli("train", istd_directory, *options, "--steps", 2).stderr
    assert media_helpers.run_cli("train", istd_directory, *options, "--steps", 3).returncode == 0
    history = torch.load(run_directory / "checkpoint.pt")["history"]
    assert [row["step"] for row in history] == [2, 3]
    assert history[0].keys() == {"step", "critic", "held-out error", *Recipe.read("paper").loss_weights}
    assert (run_directory / "curves.svg").read_text().count("<polyline") == 8
    assert cv2.imread(str(run_directory / "samples.jpg")).shape == (48, 3 * 64, 3)
    assert load_generator(run_directory / "weights.safetensors").model[1].out_channels == 4


def test_lit_agreement_moves_only_the_shadowed_branch():
    image = torch.tensor([0.3, 0.6]).view(2, 1, 1, 1).expand(2, 3, 16, 16)
    relit, matte_logit = image.clone().requires_grad_(), torch.zeros(2, 1, 16, 16, requires_grad=True)
    overlap_mask = torch.ones(1, 1, 16, 16)
    overlap_mask[..., :8] = 0
    batch = Batch(image, torch.tensor([False, False]), overlap_mask)
    loss = compute_lit_agreement_loss(batch, GeneratorOutput(relit, image, relit, matte_logit))
    assert loss.item() == pytest.approx((0.3 + MATTE_WEIGHT * (1 - 0.33 / 0.63) * np.log(2)) / 2, rel=1e-4)
    loss.backward()
    for gradient in (relit.grad, matte_logit.grad):
        assert (gradient[0, ..., 8:] < 0).all()
        assert not gradient[0, ..., :8].any()
        assert not gradient[1].any()


@pytest.mark.parametrize("shape", [(16, 48), (48, 16)])
def test_float32_muon_matches_torch_muon(shape):
    torch.manual_seed(0)
    initial, gradients, results = torch.randn(shape), torch.randn(3, *shape), []
    for optimizer_class in (Muon, torch.optim.Muon):
        matrix = torch.nn.Parameter(initial.clone())
        optimizer = optimizer_class([matrix], lr=0.1, weight_decay=0.3, adjust_lr_fn="match_rms_adamw")
        for matrix.grad in gradients:
            optimizer.step()
        results.append(matrix.detach())
    assert (results[0] - results[1]).norm() < 0.03 * (results[1] - initial).norm()
