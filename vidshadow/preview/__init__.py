"""The page behind `vidshadow preview`: scrub, adjust, click shadows and render."""
