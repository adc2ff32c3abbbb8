"""An image folder as batches: `listing` finds the files, `loader` decodes them ahead of use."""
