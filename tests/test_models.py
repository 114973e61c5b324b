"""The context encoder and its download."""

import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import media_helpers
import torch

from vidshadow.models.dinov2 import OUTPUT_LAYERS, Dinov2Encoder
from vidshadow.models.hub import get_encoder_checkpoint


def create_image(size):
    return torch.tensor(media_helpers.create_scene(size)[0]).permute(2, 0, 1)[None].contiguous() / 255


@torch.no_grad()
def test_the_encoder_matches_the_reference_implementation():
    from transformers import Dinov2Config, Dinov2Model

    config = Dinov2Config(hidden_size=384, num_attention_heads=6, image_size=518)
    reference = Dinov2Model.from_pretrained(get_encoder_checkpoint(None).parent, config=config).eval()
    image = create_image((208, 128))
    resized = torch.nn.functional.interpolate(image, (112, 182), mode="bilinear")
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    layers = reference((resized - mean) / std, output_hidden_states=True).hidden_states
    expected = torch.cat([torch.layer_norm(layers[index][:, 1:], [384], eps=1e-6) for index in OUTPUT_LAYERS], 2)
    assert (Dinov2Encoder(get_encoder_checkpoint(None))(image).flatten(1, 2) - expected).abs().max() < 2e-3


def test_a_warm_run_needs_neither_torch_nor_the_hub(clip, prepared_cache):
    code = (
        "import sys, vidshadow; vidshadow.process(sys.argv[1], backend='cpu');"
        " print({'torch', 'huggingface_hub'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code, clip], text=True).strip() == "set()"


def test_an_encoder_that_cannot_be_downloaded_is_a_clear_error_and_a_directory_replaces_it(
    clip, tmp_path, prepared_cache
):
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "hub")}
    result = media_helpers.run_cli("process", clip, env=offline | {"VIDSHADOW_CACHE": str(tmp_path / "cache")})
    media_helpers.assert_refused(result, "--encoder")
    assert [path.name for path in tmp_path.iterdir() if path.is_file()] == ["clip.mp4"]
    assert (
        media_helpers.run_cli("process", clip, "--encoder", get_encoder_checkpoint(None).parent, env=offline).returncode
        == 0
    )


def test_a_mirrors_timeout_of_decades_still_reaches_the_mirror(tmp_path):
    requested_paths = []

    class MirrorHandler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            requested_paths.append(self.path)
            self.send_error(404)

    with ThreadingHTTPServer(("127.0.0.1", 0), MirrorHandler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        mirror_variables = {
            "HF_ENDPOINT": f"http://localhost:{server.server_port}",
            "HF_HUB_ETAG_TIMEOUT": "1500000000",
        }
        cache_variables = {"HF_HUB_CACHE": str(tmp_path), "VIDSHADOW_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "0"}
        code = "import vidshadow; vidshadow.Deshadower(backend='cpu')"
        subprocess.run(
            [sys.executable, "-c", code], env=os.environ | mirror_variables | cache_variables, capture_output=True
        )
        server.shutdown()
    assert any("dinov2-small" in path for path in requested_paths)
