"""Plants bugs and harmless changes in language models, and scores the checks that tell them apart."""
