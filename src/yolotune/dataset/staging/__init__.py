"""The parts of `dataset/stage.py`: a copy's record, its files, what must change in it, and who is reading it."""
