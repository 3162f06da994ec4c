"""The pixel work of augmentation: noted by the loader's workers, and done on the training device."""
