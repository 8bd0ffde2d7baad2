"""Forgery synthesis: random inpainting masks, inpainters, and the data sets made with them."""
