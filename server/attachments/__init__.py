"""Reads attached images, PDFs and text files. This code blocks, so it runs in threads."""
