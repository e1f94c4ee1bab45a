"""Whole models: load one, swap its linear layers for quantized ones, and measure the damage."""
