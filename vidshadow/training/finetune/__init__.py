"""`vidshadow finetune`: adapts a generator to one camera from unlabelled footage."""
