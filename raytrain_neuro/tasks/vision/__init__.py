"""Image-to-response models: a shared convolutional core, and a Gaussian readout a session."""
