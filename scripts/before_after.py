"""Renders the README's image from the demo clip: python scripts/before_after.py docs/before-after.jpg"""

import sys
from itertools import islice

import numpy as np
from PIL import Image

import vidshadow
from vidshadow.files import DEMO_CLIP
from vidshadow.media.reader import read_frames

deshadower = vidshadow.Deshadower(order="rgb")
for frame in islice(read_frames(DEMO_CLIP), 40):
    before = frame.to_rgb_array()
    after = deshadower(before, frame.time)
Image.fromarray(np.hstack([before, after])).save(sys.argv[1], quality=88)
