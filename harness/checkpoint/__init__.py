"""Checkpoints: safetensors files of rows, committed by a JSON manifest."""
