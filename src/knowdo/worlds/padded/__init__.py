"""Questions that take two facts, and the text that pads them (Levy et al., arXiv 2402.14848)."""
