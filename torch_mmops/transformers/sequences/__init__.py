"""Running a language model on sequences that lie end to end: packed samples, or a batch less its padding."""
